//! Finding messages.

use axum::{extract::State, response::Response};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use uuid::Uuid;

use super::{Api, Problem, Routes, answer, auth::Caller, extract::Query};
use crate::model::{Filter, Invalid, Message, json};

const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 200;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_messages))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Paging {
    /// 50 if absent.
    #[param(minimum = 1, maximum = 200)]
    limit: Option<usize>,
    /// A `next_cursor`, with the same filters as gave it.
    #[param(value_type = Option<String>)]
    cursor: Option<Uuid>,
}

#[derive(Serialize, ToSchema)]
struct MessagePage {
    messages: Vec<Message>,
    /// Null on the last page. A page may be short, or empty, and still have one.
    next_cursor: Option<String>,
}

/// List messages, newest first
#[utoipa::path(get, path = "/messages", tag = "messages", params(Filter, Paging),
    responses((status = 200, body = MessagePage, description = "Those that the key may read")),
)]
async fn list_messages(
    State(api): State<Api>,
    Caller(rights): Caller,
    Query(paging): Query<Paging>,
    Query(mut conditions): Query<serde_json::Map<String, serde_json::Value>>,
) -> Result<Response, Problem> {
    conditions.retain(|name, _| name != "limit" && name != "cursor");
    // The parser's own error would offer `message_ids`, which only replays and discards take.
    let filters = Vec::from_iter(Filter::into_params(|| None).into_iter().map(|each| each.name));
    if let Some(unknown) = conditions.keys().find(|name| !filters.contains(name)) {
        let reason = format!("is no filter of a list; those are {}", filters.join(", "));
        return Err(Invalid::field(unknown, reason).into());
    }
    let filter = Filter { reader: rights.reader(), ..json::with_field_names(conditions)? };
    filter.check()?;
    let limit = paging.limit.unwrap_or(DEFAULT_LIMIT);
    if !(1..=MAX_LIMIT).contains(&limit) {
        return Err(Invalid::field("limit", format!("must be 1 to {MAX_LIMIT}")).into());
    }
    let page = api.store.search(&filter, paging.cursor, limit).await?;
    let next_cursor = page.next.map(|id| id.simple().to_string());
    let mut messages = api.store.messages(&page.ids).await?;
    messages.iter_mut().for_each(|message| rights.hide_others_failures(message));
    let page = MessagePage { messages, next_cursor };
    answer::within_budget(&api, answer::to_json(&page))
}
