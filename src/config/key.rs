//! `[keys.NAME]`

use std::{num::NonZeroU32, sync::Arc};

use serde::Deserialize;

use super::{Mistake, OneOrMore, check_patterns, check_section_name, require};
use crate::model::{
    RateLimit, Source,
    access::{self, Keys, Rights},
    subscription::Subscription,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    sha256: OneOrMore,
    #[serde(default)]
    publish: Vec<String>,
    #[serde(default)]
    subscriptions: Vec<String>,
    #[serde(default)]
    operator: bool,
    #[serde(default)]
    monitor: bool,
    rate_limit: Option<NonZeroU32>,
}

impl Section {
    pub(super) fn add_to(
        &self,
        keys: &mut Keys,
        name: &str,
        subscriptions: &[Subscription],
    ) -> Result<(), Mistake> {
        check_section_name(name)?;
        check_patterns("publish", &self.publish)?;
        for wanted in &self.subscriptions {
            let exists = subscriptions.iter().any(|each| each.name == *wanted);
            require(exists, "subscriptions", &format!("this file has no subscription {wanted:?}"))?;
        }
        require(
            self.rate_limit.is_none() || !self.publish.is_empty(),
            "rate_limit",
            "applies only with `publish`",
        )?;
        let rights = Arc::new(Rights {
            source: Source::key(name),
            publish: self.publish.clone(),
            subscriptions: Some(self.subscriptions.clone()),
            is_operator: self.operator,
            is_monitor: self.monitor,
            rate_limit: self.rate_limit.map(RateLimit::per_second),
        });
        require(
            !self.sha256.as_slice().is_empty(),
            "sha256",
            "needs a hash; `ackgate key` makes one",
        )?;
        for text in self.sha256.as_slice() {
            let mut digest = [0; 32];
            let is_hash = hex::decode_to_slice(text.trim(), &mut digest).is_ok();
            require(
                is_hash,
                "sha256",
                "must be the key's SHA-256 as 64 hex digits, not the key itself",
            )?;
            require(digest != access::digest(""), "sha256", "is the hash of an empty key")?;
            require(
                keys.insert(digest, rights.clone()).is_none(),
                "sha256",
                "is listed twice in this file",
            )?;
        }
        Ok(())
    }
}
