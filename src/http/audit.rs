//! Reading the audit log.

use axum::{extract::State, response::Response};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{
    Api, Problem, Routes, answer,
    auth::Operator,
    extract::{Paging, Query},
};
use crate::store::audit::AuditEntry;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_audit_entries))
}

#[derive(Serialize, ToSchema)]
struct AuditPage {
    entries: Vec<AuditEntry>,
    /// Null on the last page.
    next_cursor: Option<String>,
}

/// See who changed what
#[utoipa::path(get, path = "/audit", tag = "operations", params(Paging),
    responses((status = 200, body = AuditPage, description = "Newest first")),
)]
async fn list_audit_entries(
    State(api): State<Api>,
    _: Operator,
    Query(paging): Query<Paging>,
) -> Result<Response, Problem> {
    let (before, limit) = (paging.cursor(|cursor| cursor.parse().ok())?, paging.limit()?);
    let mut entries = api.store.audit_entries(before.unwrap_or(i64::MAX), limit + 1).await?;
    let next_cursor = entries.get(limit).map(|_| entries[limit - 1].id.to_string());
    entries.truncate(limit);
    answer::within_budget(answer::to_json(&AuditPage { entries, next_cursor }))
}
