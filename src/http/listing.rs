//! Finding messages.

use axum::{extract::State, response::Response};
use serde::Serialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{
    Api, Problem, Routes, answer,
    auth::Caller,
    extract::{Paging, Query},
    messages::readable,
    subscriptions,
};
use crate::{
    model::{Filter, Invalid, Message, json, limits::MIB},
    store::search::Direction,
};

/// A page ends with the message that takes it past this, as long lists of failures can.
const PAGE_BYTES: usize = 2 * MIB;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_messages))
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
    Query(mut conditions): Query<serde_json::Map<String, serde_json::Value>>,
) -> Result<Response, Problem> {
    let paging = ["limit", "cursor"].into_iter().filter_map(|name| conditions.remove_entry(name));
    let paging: Paging = json::with_field_names(serde_json::Map::from_iter(paging))?;
    // The parser's own error would offer `message_ids`, which only bulk calls take.
    let filters = Vec::from_iter(Filter::into_params(|| None).into_iter().map(|each| each.name));
    if let Some(unknown) = conditions.keys().find(|name| !filters.contains(name)) {
        let reason = format!("is no filter of a list; those are {}", filters.join(", "));
        return Err(Invalid::field(unknown, reason).into());
    }
    let filter = Filter { reader: rights.reader(), ..json::with_field_names(conditions)? };
    filter.check()?;
    if filter.subscription.is_some() {
        subscriptions::check_filter(&*api.store.catalog_for_caller().await?, &filter)?;
    }
    let cursor = paging.cursor(|cursor| api.cursors.open(cursor))?;
    let page = api.store.search(&filter, Direction::NewestFirst, cursor, paging.limit()?).await?;
    let (messages, is_cut_short) = api.store.messages(&page.ids, PAGE_BYTES).await?;
    let next = messages.last().filter(|_| is_cut_short).map(|last| last.message_id).or(page.next);
    let next_cursor = next.map(|id| api.cursors.seal(id));
    let messages = readable(&api, &rights, messages).await?;
    answer::within_budget(answer::to_json(&MessagePage { messages, next_cursor }))
}
