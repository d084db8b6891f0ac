//! Sending events.

use axum::{
    Json,
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{
    Api, Problem, Routes,
    auth::Caller,
    body, cloudevents,
    extract::{NoParameters, Query, Segment, header_text},
    waiting::Wait,
};
use crate::{
    accept::{
        Submission,
        schemas::{self, Violations},
    },
    model::{
        Accepted, Event, Invalid, Source, batch, check_name, cloud_event,
        envelope::{self, Envelope},
        headers, json, lenient, limits, traceparent,
    },
    observe::waiting::Goal,
    runtime::budget::Share,
    telemetry::traces::{Span, Step},
};

const IDEMPOTENCY_KEY: &str = "Idempotency-Key";

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(send_event))
        .routes(routes!(send_batch))
        .routes(routes!(send_to_topic))
}

/// Send an event
#[utoipa::path(post, path = "/events", tag = "events",
    params(("Idempotency-Key" = Option<String>, Header, nullable = false, description = "In place of `idempotency_key`"), Wait),
    request_body = Envelope,
    responses((status = 202, body = Accepted, description = "Stored",
        headers(("Location" = String, description = "Where to follow the message")))),
)]
async fn send_event(
    State(api): State<Api>,
    caller: Caller,
    Query(wait): Query<Wait>,
    request: Request,
) -> Result<Accepted, Problem> {
    let ((request, body), config) = (request.into_parts(), api.config());
    let limit = config.rules.max_payload + limits::ENVELOPE_BYTES;
    let (body, memory) = body::read(&request.headers, body, limit, &api.budgets.requests).await?;
    let event = envelope::read_one(&body, &config.rules)?;
    // Or a waiter would keep it in memory, outside the budget.
    drop(body);
    accept_one(&api, &caller, &request.headers, &wait, event, memory).await
}

#[derive(Serialize, ToSchema)]
pub struct AcceptedBatch {
    /// In the order of the events.
    messages: Vec<Accepted>,
}

/// Send up to 1,000 events
///
/// All are stored, or none.
#[utoipa::path(post, path = "/events/batch", tag = "events",
    params(("Idempotency-Key" = Option<String>, Header, nullable = false, description = "Covers the whole batch")),
    request_body(content((Vec<Envelope> = "application/json"), (String = "application/x-ndjson"))),
    responses((status = 202, body = AcceptedBatch, description = "Stored")),
)]
async fn send_batch(
    State(api): State<Api>,
    caller: Caller,
    _: Query<NoParameters>,
    request: Request,
) -> Result<Response, Problem> {
    let ((request, body), config) = (request.into_parts(), api.config());
    let (body, memory) =
        body::read(&request.headers, body, limits::BATCH_BYTES, &api.budgets.requests).await?;
    let events = batch::read(&body, &config.rules)?;
    let batch_key = idempotency_key(&request.headers)?;
    accept_batch(&api, &caller, &request.headers, batch_key, events, memory).await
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

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct TopicParameters {
    exchange: Option<String>,
    correlation_id: Option<String>,
    #[param(minimum = 0, maximum = 10)]
    #[serde(default, deserialize_with = "lenient::whole")]
    priority: Option<i64>,
    idempotency_key: Option<String>,
    ordering_key: Option<String>,
    #[param(format = DateTime)]
    deliver_at: Option<String>,
    #[param(minimum = 0)]
    delay_seconds: Option<f64>,
    #[param(format = DateTime)]
    expires_at: Option<String>,
    #[param(exclusive_minimum = 0)]
    ttl_seconds: Option<f64>,
    /// A JSON object, as in an envelope.
    properties: Option<String>,
    /// As on `POST /events`.
    #[param(inline)]
    #[serde(default, deserialize_with = "lenient::optional_word")]
    wait: Option<Goal>,
    #[param(minimum = 0, maximum = 120)]
    timeout: Option<f64>,
}

/// Send a bare payload
///
/// The body is the payload itself, and the envelope's other fields are query parameters.
#[utoipa::path(post, path = "/topics/{routing_key}", tag = "events",
    params(
        ("routing_key" = String, Path, example = "order.created"),
        ("Idempotency-Key" = Option<String>, Header, nullable = false, description = "In place of `idempotency_key`"),
        TopicParameters,
    ),
    request_body(content = Value, content_type = "application/json", example = json!({"order_id": 42})),
    responses((status = 202, body = Accepted, description = "Stored",
        headers(("Location" = String, description = "Where to follow the message")))),
)]
async fn send_to_topic(
    State(api): State<Api>,
    caller: Caller,
    Segment(routing_key): Segment,
    Query(given): Query<TopicParameters>,
    request: Request,
) -> Result<Accepted, Problem> {
    let ((request, body), config) = (request.into_parts(), api.config());
    let limit = config.rules.max_payload + '\u{feff}'.len_utf8();
    let (body, memory) = body::read(&request.headers, body, limit, &api.budgets.requests).await?;
    let properties = given.properties.as_deref().map(json::object).transpose();
    // A CloudEvent in binary mode keeps its attributes here too. This route never refused any.
    let attributes = cloudevents::attributes(&request.headers);
    let envelope = Envelope {
        exchange: given.exchange,
        correlation_id: given.correlation_id,
        priority: given.priority,
        idempotency_key: given.idempotency_key,
        ordering_key: given.ordering_key,
        deliver_at: given.deliver_at,
        delay_seconds: given.delay_seconds,
        expires_at: given.expires_at,
        ttl_seconds: given.ttl_seconds,
        properties: properties.map_err(|invalid| invalid.in_field("properties"))?,
        headers: attributes.ok().filter(|all| {
            all.contains_key(cloud_event::VERSION_HEADER) && headers::check(all).is_ok()
        }),
        ..Envelope::bare(routing_key)
    };
    let event = envelope.around(&body, &config.rules)?;
    let wait = Wait { wait: given.wait, timeout: given.timeout };
    drop(body);
    accept_one(&api, &caller, &request.headers, &wait, event, memory).await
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
fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>, Invalid> {
    let Some(value) = headers.get(IDEMPOTENCY_KEY) else { return Ok(None) };
    let text = json::text(value.as_bytes()).map_err(|invalid| invalid.in_field(IDEMPOTENCY_KEY))?;
    let key = serde_json::from_str(text).unwrap_or_else(|_| text.to_owned());
    check_name(IDEMPOTENCY_KEY, &key)?;
    Ok(Some(key))
}
