//! The `{name}` in `/subscriptions/{name}/…`.

use std::{sync::Arc, time::Duration};

use axum::{extract::FromRequestParts, http::request::Parts};

use super::{
    Api, Problem,
    auth::{Consume, May},
    extract::{NoParameters, seconds},
};
use crate::model::{
    Catalog, Filter, Invalid, limits,
    subscription::{Mode, Subscription},
};

/// The subscription that the path names, if the caller may consume it.
pub struct PathSubscription(pub Arc<Subscription>);

impl FromRequestParts<Api> for PathSubscription {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, Problem> {
        let May { name, .. } = May::<Consume>::from_request_parts(parts, api).await?;
        NoParameters::from_request_parts(parts, api).await?;
        let subscription = find(api, &name).await?;
        api.store.signals.note_read(&subscription);
        Ok(Self(subscription))
    }
}

pub async fn find(api: &Api, name: &str) -> Result<Arc<Subscription>, Problem> {
    let unknown = || Problem::not_found(format!("no such subscription: {name:?}"));
    api.store.subscription(name).await?.ok_or_else(unknown)
}

/// Refuses a misspelt `subscription`, which would otherwise look like one with no messages.
pub fn check_filter(catalog: &Catalog, filter: &Filter) -> Result<(), Problem> {
    // What a prune of release 0.2 has left is stored under such a name.
    let name = filter.subscription.as_ref().filter(|name| !name.starts_with("(pruned) "));
    let Some(name) = name else { return Ok(()) };
    if catalog.get(name).is_none() {
        let reason = format!("there is no subscription named {name:?}");
        return Err(Invalid::field("subscription", reason).into());
    }
    Ok(())
}

impl PathSubscription {
    /// The length of the lease that was asked for, or else the subscription's default. Fails unless
    /// the mode is `pull`.
    pub fn lease(&self, asked: Option<f64>) -> Result<Duration, Problem> {
        let Mode::Pull { lease } = self.0.mode else {
            return Err(Problem::conflict(
                "wrong_mode",
                "this subscription's mode is not \"pull\"",
            ));
        };
        match seconds("lease_seconds", asked, limits::LEASE)? {
            Some(Duration::ZERO) => {
                Err(Invalid::field("lease_seconds", "must be more than 0").into())
            }
            asked => Ok(asked.unwrap_or(lease)),
        }
    }
}
