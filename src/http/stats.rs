//! What is going on, for people and for the console.

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use url::Position;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{
    Api, Problem, Routes,
    auth::{Monitor, MonitorOrTeam, Team},
    extract::Query,
};
use crate::{
    model::lenient,
    observe::stats::Stats,
    store::{counts::TotalsAt, dead_letters::DeadLetterGroup},
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(get_stats))
        .routes(routes!(get_history))
        .routes(routes!(count_dead_letters))
}

/// See the backlog, the broker, the subscriptions and the jobs
///
/// A key with only `operate` gets just `counted_at`, `broker` and its own `subscriptions`.
#[utoipa::path(get, path = "/stats", tag = "operations",
    responses((status = 200, body = Stats, description = "The broker's state is as this instance sees it")),
)]
async fn get_stats(
    State(api): State<Api>,
    MonitorOrTeam(rights): MonitorOrTeam,
) -> Result<Response, Problem> {
    let (mut stats, config) = (api.stats.stats().await?, api.config());
    if !rights.may_monitor() {
        return Ok(Json(stats.for_team(&rights)).into_response());
    } else if !rights.is_operator {
        stats.hide_messages(&rights);
        return Ok(Json(stats).into_response());
    }
    for each in &mut stats.subscriptions {
        let endpoint = config.endpoints.iter().find(|endpoint| endpoint.subscription == each.name);
        each.url = endpoint.map(|endpoint| &endpoint.url).map(|url| {
            format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterPath])
        });
    }
    Ok(Json(stats).into_response())
}

#[derive(Serialize, ToSchema)]
struct TotalsHistory {
    /// Oldest first.
    samples: Vec<TotalsAt>,
}

/// See the totals of the last ten minutes
#[utoipa::path(get, path = "/stats/history", tag = "operations",
    responses((status = 200, body = TotalsHistory, description = "No older than this instance")),
)]
async fn get_history(State(api): State<Api>, _: Monitor) -> Json<TotalsHistory> {
    Json(TotalsHistory { samples: api.history.samples() })
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Grouping {
    /// Join the errors that the filter `error_like` takes for the same, among the newest 10,000.
    #[serde(default, deserialize_with = "lenient::flag")]
    alike: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct DeadLetters {
    groups: Vec<DeadLetterGroup>,
}

/// Count dead letters by subscription and error
///
/// For each subscription, the 100 largest groups among its newest 100,000 dead letters. Each subscription gets less if
/// many have dead letters.
#[utoipa::path(get, path = "/stats/dead-letters", tag = "operations", params(Grouping),
    responses((status = 200, body = DeadLetters, description = "Largest first")),
)]
async fn count_dead_letters(
    State(api): State<Api>,
    Team(rights): Team,
    Query(Grouping { alike }): Query<Grouping>,
) -> Result<Json<DeadLetters>, Problem> {
    let groups = api.stats.dead_letters(rights.team().as_ref(), alike.unwrap_or(false)).await?;
    Ok(Json(DeadLetters { groups }))
}
