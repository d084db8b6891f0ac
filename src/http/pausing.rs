//! Pausing and resuming a subscription.

use axum::{Json, extract::State};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{
    Api, Problem, Routes,
    auth::Operator,
    extract::{Body, NoParameters, Segment},
    subscriptions,
};
use crate::{
    model::{
        limits,
        subscription::{Mode, Pause},
    },
    store::audit::Audit,
};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(pause)).routes(routes!(resume))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Reason {
    /// For the audit log and, while it is paused, for `detail` in the stats. Cut to 2 KiB.
    #[schema(examples("the new version charges twice"))]
    reason: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct PauseState {
    paused: bool,
}

/// Stop handing messages out
///
/// Holds on every instance and across restarts. Messages wait in the queue, and acks still count.
#[utoipa::path(post, path = "/subscriptions/{name}/pause", tag = "operations",
    params(("name" = String, Path, example = "billing")), request_body = Reason,
    responses((status = 200, body = PauseState, description = "Paused, now or before")),
)]
async fn pause(
    State(api): State<Api>,
    operator: Operator,
    Segment(name): Segment,
    _: NoParameters,
    Body(reason): Body<Reason>,
) -> Result<Json<PauseState>, Problem> {
    if let Mode::Amqp { .. } = subscriptions::find(&api, &name).await?.mode {
        let detail =
            "AMQP consumers read their queue themselves, so only pull and push can be paused";
        return Err(Problem::conflict("wrong_mode", detail));
    }
    set(&api, operator, &name, reason, true).await
}

/// Hand messages out again
#[utoipa::path(post, path = "/subscriptions/{name}/resume", tag = "operations",
    params(("name" = String, Path, example = "billing")), request_body = Reason,
    responses((status = 200, body = PauseState, description = "It is not paused")),
)]
async fn resume(
    State(api): State<Api>,
    operator: Operator,
    Segment(name): Segment,
    _: NoParameters,
    Body(reason): Body<Reason>,
) -> Result<Json<PauseState>, Problem> {
    subscriptions::find(&api, &name).await?;
    set(&api, operator, &name, reason, false).await
}

async fn set(
    api: &Api,
    Operator(rights): Operator,
    name: &str,
    Reason { reason }: Reason,
    paused: bool,
) -> Result<Json<PauseState>, Problem> {
    let reason = reason.filter(|text| !text.trim().is_empty()).map(|text| limits::storable(&text));
    let selector = json!({"subscription": name, "reason": reason});
    let mut audit = Audit::new(&rights.source, if paused { "pause" } else { "resume" }, selector);
    let pause = paused.then(|| Pause { by: rights.source.as_str().to_owned(), reason });
    api.store.set_pause(name, pause.as_ref(), &mut audit).await?;
    api.store.current_catalog().await?;
    Ok(Json(PauseState { paused }))
}
