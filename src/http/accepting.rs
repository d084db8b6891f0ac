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
    accept::{
        Submission,
        schemas::{self, Violations},
    },
    model::{
        Accepted, Event, Headers, Invalid, Source, check_name, cloud_event, json, traceparent,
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
    mut memory: Share,
) -> Result<Response, Problem> {
    memory.grow(size_of_val(&events[..]))?;
    caller.admit(&events, true)?;
    let violations = schemas::check(&api.config().schemas, &events, batch_key.is_some())?;
    let submission =
        Submission { source: caller.0.source.clone(), events, batch_key, violations, memory };
    let messages = submit(api, headers, submission).await??;
    Ok((StatusCode::ACCEPTED, Json(AcceptedBatch { messages })).into_response())
}

pub async fn accept_one(
    api: &Api,
    caller: &Caller,
    headers: &HeaderMap,
    wait: &Wait,
    mut event: Event,
    memory: Share,
) -> Result<Accepted, Problem> {
    if let Some(key) = idempotency_key(headers)? {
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
        .map_err(|invalid| Invalid { index: None, ..invalid })?;
    let mut accepted =
        store_one(api, headers, caller.0.source.clone(), event, violations, memory).await?;
    if let Some(waiter) = waiter {
        accepted.status = waiter.follow(accepted.message_id, accepted.status).await;
    }
    Ok(accepted)
}

pub async fn store_one(
    api: &Api,
    headers: &HeaderMap,
    source: Source,
    event: Event,
    violations: Violations,
    memory: Share,
) -> Result<Accepted, Problem> {
    let submission =
        Submission { source, events: vec![event], batch_key: None, violations, memory };
    let accepted = submit(api, headers, submission).await?;
    Ok(accepted.map_err(|invalid| Invalid { index: None, ..invalid })?.remove(0))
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
    let state = header_text(headers, traceparent::STATE_HEADER);
    if let Some(state) =
        state.filter(|state| parent.is_some() && state.len() <= traceparent::STATE_BYTES)
    {
        let all = submission.events.iter_mut().map(|event| &mut event.headers);
        for own in all.filter(|own| !own.contains_key(traceparent::HEADER)) {
            own.entry(traceparent::STATE_HEADER).or_insert_with(|| state.into());
        }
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

pub fn cloud_event_attributes(headers: &HeaderMap) -> Result<Headers, Invalid> {
    cloud_event::attributes(headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())))
}
