//! The calls that change many messages: replays, discards, erasures and backfills.

use std::{num::NonZeroU64, time::Duration};

use axum::{Json, extract::State};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{
    Api, Problem, Routes,
    auth::{May, Operate, Operator, Team},
    extract::{Body, Query, seconds},
    subscriptions,
};
use crate::{
    maintain::{
        action::Action,
        bulk::{BulkCall, Progress},
    },
    model::{Filter, Invalid, Source, json, lenient, time},
    store::{
        self,
        audit::Audit,
        dry_runs::CallDigest,
        effects::{Effect, Effects},
    },
};

const LONGEST_STEP: Duration = Duration::from_secs(3600);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(replay))
        .routes(routes!(discard))
        .routes(routes!(erase))
        .routes(routes!(backfill))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Step {
    /// Answer after about this long, with a `next_cursor` if more is left.
    #[param(minimum = 0, maximum = 3600)]
    step_seconds: Option<f64>,
    /// A `next_cursor`, with the same body as gave it.
    cursor: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"subscription": "billing", "error": "timeout", "dry_run": true})))]
struct Discard {
    /// Count, but change nothing.
    #[serde(default, deserialize_with = "lenient::flag")]
    dry_run: Option<bool>,
    /// The `as_of` of a dry run with the same selector, from the last 24 hours. Only what that counted is changed.
    #[serde(default, deserialize_with = "time::optional")]
    as_of: Option<DateTime<Utc>>,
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
    /// The `as_of` of a dry run with the same selector, from the last 24 hours. Only what that counted is changed.
    #[serde(default, deserialize_with = "time::optional")]
    as_of: Option<DateTime<Utc>>,
    #[serde(flatten)]
    #[schema(value_type = Filter)]
    filter: Map<String, Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"since": "2030-01-01T00:00:00Z", "per_second": 1000})))]
struct Backfill {
    /// Accepted at or after this time.
    #[serde(default, deserialize_with = "time::optional")]
    since: Option<DateTime<Utc>>,
    /// Accepted before this time.
    #[serde(default, deserialize_with = "time::optional")]
    until: Option<DateTime<Utc>>,
    /// Spread the messages out at this rate. The answer does not wait for that.
    #[schema(minimum = 0.001)]
    #[serde(default, deserialize_with = "lenient::number")]
    per_second: Option<f64>,
    /// Count, but change nothing.
    #[serde(default, deserialize_with = "lenient::flag")]
    dry_run: Option<bool>,
    /// The `as_of` of a dry run with the same period, from the last 24 hours. Only what that counted is sent.
    #[serde(default, deserialize_with = "time::optional")]
    as_of: Option<DateTime<Utc>>,
}

#[derive(Serialize, ToSchema)]
struct MatchCount {
    /// How many messages were changed, or in a dry run would be.
    matched: u64,
    /// How many of those a replay has not sent, because they were past their expiry. Absent if none was.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u64>)]
    expired: Option<NonZeroU64>,
    /// Only for a discard or an erasure: what it does in each subscription. Absent if it touches none.
    #[serde(skip_serializing_if = "Effects::is_empty")]
    #[schema(value_type = Vec<Effect>, required = false)]
    subscriptions: Effects,
    /// Only in a dry run: the time up to which it has counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    as_of: Option<DateTime<Utc>>,
    /// Only with `step_seconds`, and while more is left.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_cursor: Option<String>,
}

/// Send messages again
///
/// Revives `failed` and `unroutable` messages, and `dead` deliveries on a fresh ladder. With
/// `"status": "published"`, sends `queued` and `retrying` deliveries again. With `"consumed"` and a
/// `subscription`, has that subscription handle the messages once more.
#[utoipa::path(post, path = "/replays", tag = "operations", params(Step), request_body = Replay,
    responses((status = 200, body = MatchCount, description = "The change is stored")),
)]
async fn replay(
    State(api): State<Api>,
    team: Team,
    Query(step): Query<Step>,
    Body(Replay { dry_run, per_second, as_of, filter }): Body<Replay>,
) -> Result<Json<MatchCount>, Problem> {
    let call = Call::selecting(&api, &team, Action::Replay, filter).await?;
    Call { dry_run, per_second, as_of, ..call }.run(&api, &team.0.source, step).await
}

/// Give messages up
///
/// Ends `failed` and `unroutable` messages and `dead` deliveries. Those that are `scheduled`,
/// `pending` or `published` are ended only if `status` names them. A copy that RabbitMQ or a consumer has already
/// cannot be taken back, and the answer counts those.
#[utoipa::path(post, path = "/discards", tag = "operations", params(Step), request_body = Discard,
    responses((status = 200, body = MatchCount, description = "The change is stored")),
)]
async fn discard(
    State(api): State<Api>,
    team: Team,
    Query(step): Query<Step>,
    Body(Discard { dry_run, as_of, filter }): Body<Discard>,
) -> Result<Json<MatchCount>, Problem> {
    let call = Call::selecting(&api, &team, Action::Discard, filter).await?;
    Call { dry_run, as_of, ..call }.run(&api, &team.0.source, step).await
}

/// Erase messages
///
/// Discards what is open, in every subscription. Then removes the payload, the headers, the keys and the failure
/// texts from Postgres. A copy that RabbitMQ or a consumer has already stays, and the answer counts those. Without
/// `status`, it takes messages of every status.
#[utoipa::path(post, path = "/erasures", tag = "operations", params(Step), request_body = Discard,
    responses((status = 200, body = MatchCount, description = "They are erased")),
)]
async fn erase(
    State(api): State<Api>,
    Operator(rights): Operator,
    Query(step): Query<Step>,
    Body(Discard { dry_run, as_of, filter }): Body<Discard>,
) -> Result<Json<MatchCount>, Problem> {
    let team = Team(rights);
    let call = Call::selecting(&api, &team, Action::Erase, filter).await?;
    Call { dry_run, as_of, ..call }.run(&api, &team.0.source, step).await
}

/// Give a subscription the past
///
/// Sends it the stored messages that match its topics and `where` and that it never had, oldest first. No other
/// queue gets a copy, and a repeat matches none.
#[utoipa::path(post, path = "/subscriptions/{name}/backfill", tag = "operations",
    params(("name" = String, Path, example = "billing"), Step), request_body = Backfill,
    responses((status = 200, body = MatchCount, description = "The change is stored")),
)]
async fn backfill(
    State(api): State<Api>,
    May { name, rights, .. }: May<Operate>,
    Query(step): Query<Step>,
    Body(Backfill { since, until, per_second, dry_run, as_of }): Body<Backfill>,
) -> Result<Json<MatchCount>, Problem> {
    api.store.current_catalog().await?;
    let missed_by = Some(subscriptions::find(&api, &name).await?);
    let filter = Filter { since, until, missed_by, ..Filter::default() };
    let selector = json!({"subscription": name, "since": since, "until": until});
    Call { action: Action::Backfill, filter, selector, dry_run, per_second, as_of }
        .run(&api, &rights.source, step)
        .await
}

struct Call {
    action: Action,
    filter: Filter,
    /// The filter as the audit log has it.
    selector: Value,
    dry_run: Option<bool>,
    per_second: Option<f64>,
    as_of: Option<DateTime<Utc>>,
}

impl Call {
    /// The filter is read in a second step, because serde cannot refuse unknown fields in a flattened
    /// struct, and a misspelt condition would widen the selection.
    async fn selecting(
        api: &Api,
        team: &Team,
        action: Action,
        fields: Map<String, Value>,
    ) -> Result<Self, Problem> {
        let mut filter: Filter = json::with_field_names(fields)?;
        action.check(&filter)?;
        team.confine(&mut filter)?;
        subscriptions::check_filter(&*api.store.current_catalog().await?, &filter)?;
        Ok(Self {
            action,
            selector: json!(filter),
            filter,
            dry_run: None,
            per_second: None,
            as_of: None,
        })
    }

    async fn run(self, api: &Api, by: &Source, step: Step) -> Result<Json<MatchCount>, Problem> {
        let Self { action, filter, selector, per_second, as_of, .. } = self;
        if per_second.is_some_and(|rate| rate < 0.001) {
            return Err(Invalid::field("per_second", "must be at least 0.001").into());
        }
        let refusal = || Invalid::field("cursor", "must be a `next_cursor` of this call");
        let from = step.cursor.map(|it| read_cursor(&it, api).ok_or_else(refusal)).transpose()?;
        let step = seconds("step_seconds", step.step_seconds, LONGEST_STEP)?;
        let (store, dry_run) = (&api.store, self.dry_run.unwrap_or(false));
        let digest = CallDigest::of(action.name(), &selector);
        let mut audit = (!dry_run).then(|| Audit::new(by, action.name(), selector));
        let audit = audit.as_mut();
        let done = BulkCall { store, action, filter, dry_run, per_second, digest, as_of, audit }
            .run(from, step)
            .await
            .map_err(|error| match error {
                store::Error::DryRunTooOld => Invalid::field("as_of", error.to_string()).into(),
                error => Problem::from(error),
            })?;
        Ok(Json(MatchCount {
            matched: done.matched,
            expired: NonZeroU64::new(done.expired),
            subscriptions: done.effects,
            as_of: dry_run.then_some(done.as_of),
            next_cursor: done.next.map(|next| write_cursor(&next, api)),
        }))
    }
}

fn write_cursor(progress: &Progress, api: &Api) -> String {
    let last_id = progress.last_id.map(|id| api.cursors.seal(id));
    BASE64_URL_SAFE_NO_PAD.encode(json!([progress, last_id]).to_string())
}

fn read_cursor(cursor: &str, api: &Api) -> Option<Progress> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(cursor).ok()?;
    let (mut progress, last_id): (Progress, Option<String>) =
        serde_json::from_slice(&bytes).ok()?;
    if let Some(sealed) = last_id {
        progress.last_id = Some(api.cursors.open(&sealed)?);
    }
    Some(progress)
}
