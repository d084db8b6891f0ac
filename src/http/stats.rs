//! What is going on, for people and for the console.

use axum::{Json, extract::State};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{
    Api, Problem, Routes,
    auth::{Monitor, Operator},
};
use crate::{observe::stats::Stats, store::counts::DeadLetterGroup};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_stats)).routes(routes!(count_dead_letters))
}

/// See the backlog, the broker, the subscriptions and the jobs
#[utoipa::path(get, path = "/stats", tag = "operations",
    responses((status = 200, body = Stats, description = "The broker's state is as this instance sees it")),
)]
async fn get_stats(State(api): State<Api>, _: Monitor) -> Result<Json<Stats>, Problem> {
    Ok(Json(api.stats.stats().await?))
}

#[derive(Serialize, ToSchema)]
struct DeadLetters {
    groups: Vec<DeadLetterGroup>,
}

/// Count dead letters by subscription and error
///
/// The 100 largest groups among each subscription's newest 100,000.
#[utoipa::path(get, path = "/stats/dead-letters", tag = "operations",
    responses((status = 200, body = DeadLetters, description = "Largest first")),
)]
async fn count_dead_letters(
    State(api): State<Api>,
    _: Operator,
) -> Result<Json<DeadLetters>, Problem> {
    Ok(Json(DeadLetters { groups: api.stats.dead_letters().await? }))
}
