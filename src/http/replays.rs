//! Replays and discards.

use axum::{Json, extract::State};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{
    Api, Problem, Routes,
    auth::Operator,
    extract::{Body, NoParameters, Query},
};
use crate::{
    maintain::replay::{Action, OperatorCall},
    model::{Filter, Invalid, json, lenient, limits},
};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(replay)).routes(routes!(discard))
}

#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"subscription": "billing", "error": "timeout", "dry_run": true})))]
struct Discard {
    /// Count, but change nothing.
    #[serde(default, deserialize_with = "lenient::flag")]
    dry_run: Option<bool>,
    #[serde(flatten)]
    #[schema(value_type = Filter)]
    filter: Map<String, Value>,
}

#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"status": "dead", "subscription": "billing", "per_second": 100})))]
struct Replay {
    /// Count, but change nothing.
    #[serde(default, deserialize_with = "lenient::flag")]
    dry_run: Option<bool>,
    /// Spread the messages out at this rate. The answer does not wait for that.
    #[schema(minimum = 0.001)]
    #[serde(default, deserialize_with = "lenient::number")]
    per_second: Option<f64>,
    #[serde(flatten)]
    #[schema(value_type = Filter)]
    filter: Map<String, Value>,
}

#[derive(Serialize, ToSchema)]
struct MatchCount {
    /// How many messages were changed, or in a dry run would be.
    matched: u64,
}

/// Send messages again
///
/// Revives `failed` and `unroutable` messages, and `dead` deliveries on a fresh ladder. With
/// `"status": "published"`, sends `queued` and `retrying` deliveries again.
#[utoipa::path(post, path = "/replays", tag = "operations", request_body = Replay,
    responses((status = 200, body = MatchCount, description = "The change is stored")),
)]
async fn replay(
    State(api): State<Api>,
    operator: Operator,
    _: Query<NoParameters>,
    Body(replay): Body<Replay>,
) -> Result<Json<MatchCount>, Problem> {
    if replay.per_second.is_some_and(|rate| rate < 0.001) {
        return Err(Invalid::field("per_second", "must be at least 0.001").into());
    }
    run(
        &api,
        operator,
        Action::Replay { per_second: replay.per_second },
        replay.filter,
        replay.dry_run,
    )
    .await
}

/// Give messages up
///
/// Ends `failed` and `unroutable` messages and `dead` deliveries. Those that are `scheduled`,
/// `pending` or `published` are ended only if `status` names them.
#[utoipa::path(post, path = "/discards", tag = "operations", request_body = Discard,
    responses((status = 200, body = MatchCount, description = "The change is stored")),
)]
async fn discard(
    State(api): State<Api>,
    operator: Operator,
    _: Query<NoParameters>,
    Body(discard): Body<Discard>,
) -> Result<Json<MatchCount>, Problem> {
    run(&api, operator, Action::Discard, discard.filter, discard.dry_run).await
}

async fn run(
    api: &Api,
    Operator(rights): Operator,
    action: Action,
    filter: Map<String, Value>,
    dry_run: Option<bool>,
) -> Result<Json<MatchCount>, Problem> {
    // Read in a second step, because serde cannot refuse unknown fields in a flattened struct,
    // and a misspelt condition would widen the selection.
    let selector = serde_json::json!(filter);
    let filter: Filter = json::with_field_names(filter)?;
    action.check(&filter)?;
    let catalog = api.store.current_catalog().await?;
    let dry_run = dry_run.unwrap_or(false);
    if filter.subscription.as_ref().is_some_and(|name| catalog.get(name).is_none()) {
        return Err(Invalid::field("subscription", "there is no subscription of this name").into());
    }
    let matched = OperatorCall { store: &api.store, action, dry_run }.run(&filter).await?;
    if !dry_run {
        let action = if action == Action::Discard { "discarded" } else { "replayed" };
        tracing::info!(
            action,
            matched,
            subscription = filter.subscription,
            by = rights.source.as_str(),
            selector = limits::shortened(&selector.to_string(), limits::ERROR_BYTES),
            "an operator changed messages"
        );
    }
    Ok(Json(MatchCount { matched }))
}
