//! Ending and extending leases over HTTP.

use std::time::Duration;

use axum::{Json, extract::State};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use uuid::Uuid;

use super::{
    Api, Problem, Routes,
    auth::Caller,
    extract::{Body, seconds},
    subscriptions::Named,
};
use crate::model::{
    Invalid, lenient,
    lifecycle::{Applied, DeliveryChange, Outcome, Report, Retry},
    limits,
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(ack))
        .routes(routes!(nack))
        .routes(routes!(extend))
        .routes(routes!(release))
}

/// Fails if Postgres refuses any of the reports, though it has then recorded the others.
async fn record(api: &Api, reports: Vec<(Uuid, Report)>) -> Result<Vec<Outcome>, Problem> {
    let ids: Vec<Uuid> = reports.iter().map(|(id, _)| *id).collect();
    let outcomes = api.reports.record(reports).await?;
    let refused = |id| {
        let detail = format!("Postgres refused the change to {id}; any others are recorded");
        Problem::unavailable("database_unavailable", detail)
    };
    outcomes.into_iter().zip(ids).map(|(outcome, id)| outcome.map_err(|_| refused(id))).collect()
}

fn check_count(field: &str, count: usize) -> Result<(), Invalid> {
    match count {
        ..=limits::PULL_MESSAGES => Ok(()),
        _ => Err(Invalid::field(field, format!("holds at most {}", limits::PULL_MESSAGES))),
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Lease {
    message_id: Uuid,
    #[serde(deserialize_with = "lenient::required_whole")]
    attempt: i32,
}

impl Named {
    /// Fails unless the attempt holds the lease.
    async fn report_on_lease(
        &self,
        api: &Api,
        message_id: Uuid,
        change: DeliveryChange,
    ) -> Result<Applied, Problem> {
        match record(api, vec![(message_id, Report::new(&self.0.name, change))]).await?.remove(0) {
            Outcome::Applied(applied) => Ok(applied),
            Outcome::Ignored => {
                Err(Problem::conflict("stale_attempt", "this attempt does not hold the lease"))
            }
            Outcome::NotFound | Outcome::Unreadable => {
                Err(Problem::not_found("this subscription has no such message"))
            }
        }
    }

    /// Gives the earliest new end of a lease, and the messages whose attempt holds none.
    async fn report_on_leases(
        &self,
        api: &Api,
        leases: &[Lease],
        change: impl Fn(i32) -> DeliveryChange,
    ) -> Result<(Option<DateTime<Utc>>, Vec<Uuid>), Problem> {
        check_count("leases", leases.len())?;
        let report =
            |lease: &Lease| (lease.message_id, Report::new(&self.0.name, change(lease.attempt)));
        let outcomes = record(api, leases.iter().map(report).collect()).await?;
        let end = outcomes.iter().filter_map(|outcome| outcome.applied()?.lease_expires_at).min();
        let stale = leases.iter().zip(&outcomes).filter(|(_, outcome)| outcome.applied().is_none());
        Ok((end, stale.map(|(lease, _)| lease.message_id).collect()))
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Ack {
    #[schema(max_items = 1000)]
    message_ids: Vec<Uuid>,
}

#[derive(Serialize, ToSchema)]
struct Acked {
    /// The ids that are not this subscription's messages.
    unknown: Vec<Uuid>,
}

/// Mark messages as consumed
///
/// Late and repeated acks succeed. After a replay of a consumed message, an ack counts only once the new
/// copy has been leased. For an AMQP consumer this does what a `consumed` receipt does.
#[utoipa::path(post, path = "/subscriptions/{name}/ack", tag = "subscriptions",
    params(("name" = String, Path, example = "billing")), request_body = Ack,
    responses((status = 200, body = Acked, description = "Recorded")),
)]
async fn ack(
    State(api): State<Api>,
    Caller(rights): Caller,
    Named(subscription): Named,
    Body(ack): Body<Ack>,
) -> Result<Json<Acked>, Problem> {
    check_count("message_ids", ack.message_ids.len())?;
    // Joining a message gives the right to read it, which the key must therefore have already.
    let joins_subscription = rights.is_operator && subscription.is_bound_elsewhere();
    let consumed = Report {
        joins_subscription,
        ..Report::new(&subscription.name, DeliveryChange::Consumed { attempt: None })
    };
    let outcomes =
        record(&api, ack.message_ids.iter().map(|id| (*id, consumed.clone())).collect()).await?;
    let unknown = ack
        .message_ids
        .into_iter()
        .zip(outcomes)
        .filter(|(_, outcome)| matches!(outcome, Outcome::NotFound | Outcome::Unreadable));
    Ok(Json(Acked { unknown: unknown.map(|(id, _)| id).collect() }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Nack {
    message_id: Uuid,
    #[serde(deserialize_with = "lenient::required_whole")]
    attempt: i32,
    /// Cut to 2 KiB.
    #[schema(examples("card declined"))]
    error: Option<String>,
    /// False gives up at once; true if absent.
    #[serde(default, deserialize_with = "lenient::flag")]
    retry: Option<bool>,
    /// The wait before this one retry, in place of the ladder's. It still uses an attempt.
    #[schema(minimum = 0, maximum = 2592000)]
    #[serde(default, deserialize_with = "lenient::number")]
    delay_seconds: Option<f64>,
}

#[derive(Serialize, ToSchema)]
struct Nacked {}

/// Report that an attempt failed
#[utoipa::path(post, path = "/subscriptions/{name}/nack", tag = "subscriptions",
    params(("name" = String, Path, example = "billing")), request_body = Nack,
    responses((status = 200, body = Nacked, description = "Recorded")),
)]
async fn nack(
    State(api): State<Api>,
    named: Named,
    Body(nack): Body<Nack, { limits::NACK_BYTES }>,
) -> Result<Json<Nacked>, Problem> {
    named.lease(None)?;
    let error = limits::shortened(
        nack.error.as_deref().unwrap_or("nacked by the consumer"),
        limits::ERROR_BYTES,
    );
    drop(nack.error);
    let retry =
        match (nack.retry, seconds("delay_seconds", nack.delay_seconds, limits::RETRY_DELAY)?) {
            (Some(false), Some(_)) => {
                return Err(
                    Invalid::field("delay_seconds", "cannot go with `\"retry\": false`").into()
                );
            }
            (_, Some(delay)) => Retry::After(delay),
            (retry, None) => Retry::by_ladder_if(retry.unwrap_or(true)),
        };
    let change = DeliveryChange::Nacked { attempt: nack.attempt, error, retry };
    named.report_on_lease(&api, nack.message_id, change).await?;
    Ok(Json(Nacked {}))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Extend {
    /// With `attempt`, for one lease.
    #[schema(nullable = false)]
    message_id: Option<Uuid>,
    #[schema(nullable = false)]
    #[serde(default, deserialize_with = "lenient::whole")]
    attempt: Option<i32>,
    /// In place of those two, for several.
    #[schema(max_items = 1000)]
    leases: Option<Vec<Lease>>,
    /// Counted from now; the subscription's `lease` if absent.
    #[schema(exclusive_minimum = 0, maximum = 43200)]
    #[serde(default, deserialize_with = "lenient::number")]
    lease_seconds: Option<f64>,
}

#[derive(Serialize, ToSchema)]
struct Extended {
    /// Null if no lease was extended.
    lease_expires_at: Option<DateTime<Utc>>,
    /// Those of `leases` that are no longer held. Stop working on them.
    stale: Vec<Uuid>,
}

/// Ask for more time
#[utoipa::path(post, path = "/subscriptions/{name}/extend", tag = "subscriptions",
    params(("name" = String, Path, example = "billing")), request_body = Extend,
    responses((status = 200, body = Extended, description = "The new end of the leases")),
)]
async fn extend(
    State(api): State<Api>,
    named: Named,
    Body(extend): Body<Extend>,
) -> Result<Json<Extended>, Problem> {
    let lease = named.lease(extend.lease_seconds)?;
    let change = |attempt| DeliveryChange::Extended { attempt, lease };
    let (lease_expires_at, stale) = match (extend.message_id, extend.attempt, extend.leases) {
        (Some(id), Some(attempt), None) => {
            (named.report_on_lease(&api, id, change(attempt)).await?.lease_expires_at, Vec::new())
        }
        (None, None, Some(leases)) => named.report_on_leases(&api, &leases, change).await?,
        (_, _, Some(_)) => {
            return Err(Invalid::field("leases", "cannot go with `message_id` or `attempt`").into());
        }
        (id, _, None) => {
            let missing = if id.is_none() { "message_id" } else { "attempt" };
            return Err(Invalid::field(missing, "is needed, unless `leases` is given").into());
        }
    };
    Ok(Json(Extended { lease_expires_at, stale }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Release {
    #[schema(max_items = 1000)]
    leases: Vec<Lease>,
}

#[derive(Serialize, ToSchema)]
struct Released {
    /// Those that were no longer held.
    stale: Vec<Uuid>,
}

/// Give messages back unstarted
///
/// They go to the back of the queue, and use no attempt.
#[utoipa::path(post, path = "/subscriptions/{name}/release", tag = "subscriptions",
    params(("name" = String, Path, example = "billing")), request_body = Release,
    responses((status = 200, body = Released, description = "Recorded")),
)]
async fn release(
    State(api): State<Api>,
    named: Named,
    Body(release): Body<Release>,
) -> Result<Json<Released>, Problem> {
    named.lease(None)?;
    let change = |attempt| DeliveryChange::Released { attempt, after: Duration::ZERO };
    let (_, stale) = named.report_on_leases(&api, &release.leases, change).await?;
    Ok(Json(Released { stale }))
}
