//! Consuming over HTTP.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    extract::{FromRequestParts, State},
    http::request::Parts,
    response::Response,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;
use utoipa_axum::routes;
use uuid::Uuid;

use super::{
    Api, Problem, Routes, answer,
    auth::Caller,
    extract::{Body, NoParameters, Query, Segment, seconds},
};
use crate::{
    consume::{
        self,
        pull::{Leased, Pull},
    },
    model::{
        Headers, Invalid, json,
        lifecycle::{DeliveryChange, Outcome, Report},
        limits,
        subscription::{Mode, Subscription},
    },
};

const DEFAULT_WAIT: Duration = Duration::from_secs(20);
/// Lets a burst that the broker is still sending come in one answer.
const LINGER: Duration = Duration::from_millis(10);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(pull))
        .routes(routes!(ack))
        .routes(routes!(nack))
        .routes(routes!(extend))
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

/// The subscription that the path names, if the caller may consume it.
struct Named(Arc<Subscription>);

impl FromRequestParts<Api> for Named {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, Problem> {
        let Segment(name) = Segment::from_request_parts(parts, api).await?;
        if !Caller::from_request_parts(parts, api).await?.0.may_consume(&name) {
            return Err(Problem::forbidden(
                "this subscription is not among the key's `subscriptions`",
            ));
        }
        Query::<NoParameters>::from_request_parts(parts, api).await?;
        api.store
            .subscription(&name)
            .await?
            .map(Self)
            .ok_or_else(|| Problem::not_found("no such subscription"))
    }
}

impl Named {
    /// The lease that was asked for, or else the subscription's.
    fn lease(&self, asked: Option<f64>) -> Result<Duration, Problem> {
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

    /// Reports on a lease, and gives its new end.
    async fn report_on_lease(
        self,
        api: &Api,
        message_id: Uuid,
        change: DeliveryChange,
    ) -> Result<Option<DateTime<Utc>>, Problem> {
        match record(api, vec![(message_id, Report::new(&self.0.name, change))]).await?.remove(0) {
            Outcome::Applied(applied) => Ok(applied.lease_expires_at),
            Outcome::Ignored => {
                Err(Problem::conflict("stale_attempt", "this attempt does not hold the lease"))
            }
            Outcome::NotFound | Outcome::Unreadable => {
                Err(Problem::not_found("this subscription has no such message"))
            }
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"max": 10})))]
struct PullRequest {
    /// 1 if absent.
    #[schema(minimum = 1, maximum = 1000)]
    max: Option<usize>,
    /// How long to wait for a first message; 20 if absent.
    #[schema(minimum = 0, maximum = 120)]
    wait_seconds: Option<f64>,
    /// The subscription's `lease` if absent.
    #[schema(exclusive_minimum = 0, maximum = 43200)]
    lease_seconds: Option<f64>,
}

#[derive(Serialize, ToSchema)]
struct Pulled {
    messages: Vec<PulledMessage>,
}

#[derive(Serialize, ToSchema)]
struct PulledMessage {
    message_id: Uuid,
    routing_key: String,
    /// The exact bytes that were sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Value>)]
    payload: Option<Box<RawValue>>,
    /// In place of `payload`, if someone else published a body that is not JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    payload_base64: Option<String>,
    #[schema(value_type = HashMap<String, Value>)]
    headers: Headers,
    correlation_id: Option<String>,
    priority: u8,
    /// From 1.
    attempt: i32,
    lease_expires_at: DateTime<Utc>,
}

impl From<Leased> for PulledMessage {
    fn from(Leased { message_id, event, attempt, lease_expires_at, .. }: Leased) -> Self {
        // One body that a consumer's parser gives up on would cost it the whole answer.
        let payload = serde_json::from_slice::<Box<RawValue>>(&event.payload).ok();
        let payload = payload.filter(|payload| !json::nests_too_deep(payload.get()));
        Self {
            message_id,
            routing_key: event.routing_key,
            payload_base64: payload.is_none().then(|| BASE64_STANDARD.encode(&event.payload)),
            payload,
            headers: event.headers,
            correlation_id: event.correlation_id,
            priority: event.priority,
            attempt,
            lease_expires_at,
        }
    }
}

/// Take messages under a lease
///
/// Waits for a first message, then answers with up to `max`. Each must be acked or nacked before
/// its lease ends, or the attempt counts as failed.
#[utoipa::path(post, path = "/subscriptions/{name}/pull", tag = "subscriptions",
    params(("name" = String, Path, example = "billing")), request_body = PullRequest,
    responses((status = 200, body = Pulled, description = "Empty if nothing came in time")),
)]
async fn pull(
    State(api): State<Api>,
    named: Named,
    Body(request): Body<PullRequest>,
) -> Result<Response, Problem> {
    let pull = Pull {
        max: request.max.unwrap_or(1),
        wait: seconds("wait_seconds", request.wait_seconds, limits::WAIT)?.unwrap_or(DEFAULT_WAIT),
        linger: LINGER,
        lease: named.lease(request.lease_seconds)?,
    };
    if !(1..=limits::PULL_MESSAGES).contains(&pull.max) {
        return Err(Invalid::field("max", format!("must be 1 to {}", limits::PULL_MESSAGES)).into());
    }
    match api.puller.pull(&named.0, &pull, &api.stop).await {
        Ok(mut leased) => {
            let memory: Vec<_> = leased.iter_mut().map(|message| message.memory.take()).collect();
            let pulled = Pulled { messages: leased.into_iter().map(Into::into).collect() };
            Ok(answer::holding(answer::to_json(&pulled), memory))
        }
        Err(consume::Error::Store(error)) => Err(error.into()),
        Err(consume::Error::Broker(error)) => {
            Err(Problem::unavailable("broker_unavailable", error))
        }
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
/// Late and repeated acks succeed. For an AMQP consumer this does what a `consumed` receipt does.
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
    if ack.message_ids.len() > limits::PULL_MESSAGES {
        return Err(Invalid::field(
            "message_ids",
            format!("holds at most {}", limits::PULL_MESSAGES),
        )
        .into());
    }
    // With no topics, someone else's bindings decide what it gets, so its word must be taken. But
    // joining a message gives the right to read it, which the key must therefore have already.
    let proves_receipt = rights.is_operator
        && subscription.bindings.is_empty()
        && matches!(subscription.mode, Mode::Amqp { .. })
        && subscription.queue_type.is_none();
    let consumed = Report {
        proves_receipt,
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
    attempt: i32,
    /// Cut to 2 KiB.
    #[schema(examples("card declined"))]
    error: Option<String>,
    /// False gives up at once; true if absent.
    retry: Option<bool>,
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
    let change =
        DeliveryChange::Nacked { attempt: nack.attempt, error, retry: nack.retry.unwrap_or(true) };
    named.report_on_lease(&api, nack.message_id, change).await?;
    Ok(Json(Nacked {}))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Extend {
    message_id: Uuid,
    attempt: i32,
    /// Counted from now; the subscription's `lease` if absent.
    #[schema(exclusive_minimum = 0, maximum = 43200)]
    lease_seconds: Option<f64>,
}

#[derive(Serialize, ToSchema)]
struct Extended {
    lease_expires_at: Option<DateTime<Utc>>,
}

/// Ask for more time
#[utoipa::path(post, path = "/subscriptions/{name}/extend", tag = "subscriptions",
    params(("name" = String, Path, example = "billing")), request_body = Extend,
    responses((status = 200, body = Extended, description = "The lease's new end")),
)]
async fn extend(
    State(api): State<Api>,
    named: Named,
    Body(extend): Body<Extend>,
) -> Result<Json<Extended>, Problem> {
    let change = DeliveryChange::Extended {
        attempt: extend.attempt,
        lease: named.lease(extend.lease_seconds)?,
    };
    Ok(Json(Extended {
        lease_expires_at: named.report_on_lease(&api, extend.message_id, change).await?,
    }))
}
