//! Receiving CloudEvents.

use axum::{
    extract::{Request, State},
    http::header,
    response::{IntoResponse, Response},
};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{
    Api, Problem, Routes,
    accepting::{AcceptedBatch, accept_batch, accept_one, cloud_event_attributes},
    auth::Caller,
    body,
    extract::{Query, header_text},
    waiting::Wait,
};
use crate::model::{Accepted, Invalid, cloud_event, json, limits};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(send_cloud_events))
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the answer in the spec")]
enum OneOrBatch {
    One(Accepted),
    Batch(AcceptedBatch),
}

/// Send CloudEvents
///
/// Takes CloudEvents 1.0 with JSON data, in binary, structured and batch mode. `type` is the routing
/// key, `source` and `id` together are the idempotency key, and `partitionkey` is the ordering key.
#[utoipa::path(post, path = "/cloudevents", tag = "events", params(Wait),
    request_body(
        content((Value = "application/cloudevents+json", example = json!({
            "specversion": "1.0", "id": "1", "source": "/shop", "type": "order.created", "data": {"order_id": 42}
        }))),
        description = "Or an array as `application/cloudevents-batch+json`, or the data alone with `ce-` headers",
    ),
    responses((status = 202, body = OneOrBatch, description = "Stored")),
)]
async fn send_cloud_events(
    State(api): State<Api>,
    caller: Caller,
    Query(wait): Query<Wait>,
    request: Request,
) -> Result<Response, Problem> {
    let ((request, body), config) = (request.into_parts(), api.config());
    let (headers, rules) = (&request.headers, &config.rules);
    let limit = limits::BATCH_BYTES.max(rules.max_payload + limits::ENVELOPE_BYTES);
    let (body, memory) = body::read(headers, body, limit, &api.budgets.requests).await?;
    let attributes = cloud_event_attributes(headers)?;
    let is_structured = body::media_type(headers).starts_with("application/cloudevents");
    let event = if !is_structured && !attributes.is_empty() {
        cloud_event::read_binary(
            attributes,
            header_text(headers, header::CONTENT_TYPE),
            &body,
            rules,
        )?
    } else if !json::text(&body)?.trim_start().starts_with('[') {
        cloud_event::read_structured(&body, rules)?
    } else if wait.wait.is_some() {
        return Err(Invalid::field("wait", "applies only to a single event").into());
    } else {
        let events = cloud_event::read_batch(&body, rules)?;
        return accept_batch(&api, &caller, headers, None, events, memory).await;
    };
    drop(body);
    // The event's own source and id are its key, whatever a client library has put beside them.
    let mut headers = request.headers;
    headers.remove("idempotency-key");
    Ok(accept_one(&api, &caller, &headers, &wait, event, memory).await?.into_response())
}
