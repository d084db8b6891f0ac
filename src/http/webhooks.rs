//! Receiving webhooks. The signature takes the place of an API key.

use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{
    Api, Problem, Routes, body, events,
    extract::{Segment, header_text},
};
use crate::model::{Accepted, Source};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(receive_webhook))
}

#[derive(Serialize, ToSchema)]
struct Ignored {
    ignored: bool,
}

/// Receive a signed webhook
///
/// Routed as `<name>.<event type>`, and deduplicated by the provider's id.
#[utoipa::path(post, path = "/webhooks/{name}", tag = "events",
    params(("name" = String, Path, example = "github")),
    request_body(content = Value, content_type = "application/json"),
    responses(
        (status = 202, body = Accepted, description = "Stored"),
        (status = 200, body = Ignored, description = "Genuine, but its type is not among `events`"),
    ),
)]
async fn receive_webhook(
    State(api): State<Api>,
    Segment(name): Segment,
    request: Request,
) -> Result<Response, Problem> {
    let webhook = api.webhooks.iter().find(|webhook| webhook.name == name);
    let webhook = webhook.ok_or_else(|| Problem::not_found("no such webhook"))?;
    let (request, body) = request.into_parts();
    let (body, memory) =
        body::read(&request.headers, body, webhook.body_limit(), &api.budgets.webhooks).await?;
    let received = webhook.receive(&|name| header_text(&request.headers, name), &body);
    let Some(event) = received? else { return Ok(Json(Ignored { ignored: true }).into_response()) };
    Ok(events::store_one(&api, &request.headers, Source::webhook(&name), event, memory)
        .await?
        .into_response())
}
