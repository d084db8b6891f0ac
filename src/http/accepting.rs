//! What every route that takes events does with them: checks the caller's rights, the schemas and the
//! request's headers, and hands them to intake.

use axum::{
    Json,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use utoipa::ToSchema;

use super::{Api, Problem, auth::Caller, extract::header_text, waiting::Wait};
use crate::{
    accept::{Sameness, Submission, schemas},
    model::{
        Accepted, Event, Headers, Invalid, check_name, cloud_event::Attributes, json, traceparent,
    },
    runtime::budget::Share,
    telemetry::traces::{Span, Step},
};

const IDEMPOTENCY_KEY: &str = "Idempotency-Key";

#[derive(Serialize, ToSchema)]
pub struct AcceptedBatch {
    /// In the order of the events.
    messages: Vec<Accepted>,
}

pub async fn accept_batch(
    api: &Api,
    caller: &Caller,
    headers: &HeaderMap,
    batch_key: Option<String>,
    events: Vec<Event>,
    sameness: Sameness,
    memory: Share,
) -> Result<AcceptedBatch, Problem> {
    caller.admit(&events, true)?;
    let violations = schemas::check(&api.config().schemas, &events, batch_key.is_some()).await?;
    let submission = Submission::new(caller.0.source.clone(), events, sameness, memory);
    let messages =
        submit(api, headers, Submission { batch_key, violations, ..submission }).await??;
    Ok(AcceptedBatch { messages })
}

pub async fn accept_one(
    api: &Api,
    caller: &Caller,
    headers: HeaderMap,
    wait: &Wait,
    mut event: Event,
    sameness: Sameness,
    memory: Share,
) -> Result<Accepted, Problem> {
    if let Some(key) = idempotency_key(&headers)? {
        if event.idempotency_key.as_ref().is_some_and(|own| *own != key) {
            return Err(Invalid::field(
                "idempotency_key",
                "differs from the Idempotency-Key header",
            )
            .into());
        }
        event.idempotency_key = Some(key);
    }
    let waiter = wait.join(api)?;
    caller.admit(std::slice::from_ref(&event), false)?;
    let violations = schemas::check(&api.config().schemas, std::slice::from_ref(&event), false)
        .await
        .map_err(|invalid| Invalid { index: None, ..invalid })?;
    let submission = Submission::new(caller.0.source.clone(), vec![event], sameness, memory);
    let mut accepted = store_one(api, &headers, Submission { violations, ..submission }).await?;
    // They would keep one of the connection's buffers for the whole wait.
    drop(headers);
    if let Some(waiter) = waiter {
        accepted.status = waiter.follow(accepted.message_id, accepted.status).await;
    }
    Ok(accepted)
}

pub async fn store_one(
    api: &Api,
    headers: &HeaderMap,
    submission: Submission,
) -> Result<Accepted, Problem> {
    let accepted = submit(api, headers, submission).await?;
    Ok(accepted.map_err(|invalid| Invalid { index: None, ..invalid })?.remove(0))
}

impl IntoResponse for AcceptedBatch {
    fn into_response(self) -> Response {
        (StatusCode::ACCEPTED, Json(self)).into_response()
    }
}

impl IntoResponse for Accepted {
    fn into_response(self) -> Response {
        let location = format!("/messages/{}", self.message_id);
        (StatusCode::ACCEPTED, [(header::LOCATION, location)], Json(self)).into_response()
    }
}

async fn submit(
    api: &Api,
    headers: &HeaderMap,
    mut submission: Submission,
) -> Result<crate::accept::Answer, Problem> {
    let parent = header_text(headers, traceparent::HEADER);
    let parent = parent.filter(|parent| traceparent::is_valid(parent)).map(str::to_owned);
    let states = headers.get_all(traceparent::STATE_HEADER).iter();
    let state = traceparent::state(states.filter_map(|value| value.to_str().ok()));
    if let Some(state) = state.filter(|_| parent.is_some()) {
        let all = submission.events.iter_mut().map(|event| &mut event.headers);
        let has_own = |own: &Headers| {
            own.contains(traceparent::HEADER) || own.contains(traceparent::STATE_HEADER)
        };
        all.filter(|own| !has_own(own))
            .for_each(|own| own.insert(traceparent::STATE_HEADER, &state));
    }
    let span = Span::start(Step::Accept, || parent.clone());
    let parent = span.as_ref().map(Span::traceparent).or(parent);
    submission.events.iter_mut().for_each(|event| event.traceparent.clone_from(&parent));
    Ok(api.intake.submit(submission).await?)
}

/// The header's value, bare or, as the IETF draft has it, in quotes.
pub fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>, Invalid> {
    let Some(value) = headers.get(IDEMPOTENCY_KEY) else { return Ok(None) };
    let text = json::text(value.as_bytes()).map_err(|invalid| invalid.in_field(IDEMPOTENCY_KEY))?;
    let key = serde_json::from_str(text).unwrap_or_else(|_| text.to_owned());
    check_name(IDEMPOTENCY_KEY, &key)?;
    Ok(Some(key))
}

pub fn cloud_event_attributes(headers: &HeaderMap) -> Result<Attributes, Invalid> {
    Attributes::among(headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())))
}
