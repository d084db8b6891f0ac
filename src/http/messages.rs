//! Following a message.

use axum::{Json, extract::State, http::StatusCode, response::Response};
use serde_json::json;
use utoipa_axum::routes;
use uuid::Uuid;

use super::{
    Api, Problem, Routes, answer,
    auth::Caller,
    extract::{MessageId, NoParameters, Query},
    waiting::Wait,
};
use crate::{
    maintain::audit::Audit,
    model::{
        Message, Status,
        lifecycle::{Change, PublishChange},
    },
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(get_message))
        .routes(routes!(get_payload))
        .routes(routes!(cancel_message))
}

/// The same for another team's message, so that its existence is not given away.
fn no_such_message() -> Problem {
    Problem::not_found("no such message; it may be past retention")
}

async fn read(api: &Api, Caller(rights): &Caller, id: Uuid) -> Result<Message, Problem> {
    let message = api.store.messages(&[id]).await?.pop();
    let mut message =
        message.filter(|message| rights.may_read(message)).ok_or_else(no_such_message)?;
    rights.hide_others_failures(&mut message);
    Ok(message)
}

/// See what became of a message
#[utoipa::path(get, path = "/messages/{id}", tag = "messages",
    params(("id" = Uuid, Path), Wait),
    responses((status = 200, body = Message, description = "The message")),
)]
async fn get_message(
    State(api): State<Api>,
    caller: Caller,
    MessageId(id): MessageId,
    Query(wait): Query<Wait>,
) -> Result<Json<Message>, Problem> {
    let waiter = wait.join(&api)?;
    let mut message = read(&api, &caller, id).await?;
    if let Some(waiter) = waiter {
        waiter.follow(id, message.status).await;
        message = read(&api, &caller, id).await?;
    }
    Ok(Json(message))
}

/// Get a message's payload
#[utoipa::path(get, path = "/messages/{id}/payload", tag = "messages",
    params(("id" = Uuid, Path)),
    responses((status = 200, body = Value, description = "The exact bytes that were sent")),
)]
async fn get_payload(
    State(api): State<Api>,
    caller: Caller,
    MessageId(id): MessageId,
    _: NoParameters,
) -> Result<Response, Problem> {
    if read(&api, &caller, id).await?.erased_at.is_some() {
        return Err(Problem::new(
            StatusCode::GONE,
            "erased",
            "an operator has erased this message",
        ));
    }
    let payload = api.store.payload(id).await?.ok_or_else(no_such_message)?;
    answer::within_budget(&api, payload)
}

/// Cancel a message
///
/// Succeeds only if the message cannot have reached a queue, and then it never will.
#[utoipa::path(post, path = "/messages/{id}/cancel", tag = "messages",
    params(("id" = Uuid, Path)),
    responses((status = 200, body = Message, description = "Cancelled, now or before")),
)]
async fn cancel_message(
    State(api): State<Api>,
    caller: Caller,
    MessageId(id): MessageId,
    _: NoParameters,
) -> Result<Json<Message>, Problem> {
    if !caller.0.may_cancel(&read(&api, &caller, id).await?) {
        return Err(Problem::forbidden("only its sender or an operator may cancel a message"));
    }
    let outcome =
        api.store.apply(&[(id, Change::Publish(PublishChange::Cancelled))]).await?.remove(0)?;
    // Any sender may ask, so a cancel that changes nothing must not be able to fill the audit log.
    if outcome.applied().is_some() {
        Audit::new(&api.store, &caller.0.source, "cancel", json!({"message_ids": [id]}))
            .count(1)
            .await?;
    }
    let message = read(&api, &caller, id).await?;
    if message.status.known() != Some(Status::Cancelled) {
        return Err(Problem::conflict(
            "not_cancellable",
            "the message may have reached a queue, is in its ordering key's line, or has already ended",
        ));
    }
    Ok(Json(message))
}
