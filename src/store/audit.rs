//! The audit log: which key did what, and to how many messages.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::{Map, Value};
use sqlx::types::Json;
use utoipa::ToSchema;

use super::{Result, Store};

#[derive(Serialize, ToSchema, sqlx::FromRow)]
pub struct AuditEntry {
    #[serde(skip)]
    pub id: i64,
    pub at: DateTime<Utc>,
    /// `key:NAME`, or `anonymous`.
    #[schema(examples("key:on-call"))]
    pub key: String,
    /// `replay`, `discard`, `cancel`, `erase`, `pause`, `resume` or `backfill`. Later versions may add more.
    pub action: String,
    /// After any erasure, a value that could quote a message reads `(hidden)`.
    #[sqlx(json)]
    #[schema(value_type = HashMap<String, Value>)]
    pub selector: Map<String, Value>,
    /// How many messages were changed; for a pause or a resume, how many subscriptions.
    pub matched: i64,
}

impl Store {
    /// Gives the entry's id. It has matched nothing yet.
    pub async fn add_audit_entry(
        &self,
        key: &str,
        action: &str,
        selector: &Map<String, Value>,
        quoted_parts: &Map<String, Value>,
    ) -> Result<i64> {
        let query = sqlx::query_scalar(
            "INSERT INTO ackgate.audit (key, action, selector, quoted_parts, matched)
            VALUES ($1, $2, $3, nullif($4::jsonb, '{}'), 0) RETURNING id",
        );
        let query = query.bind(key).bind(action).bind(Json(selector)).bind(Json(quoted_parts));
        self.run(async |db| query.fetch_one(db).await).await
    }

    pub async fn add_to_audit_entry(&self, id: i64, matched: u64) -> Result<()> {
        let query = sqlx::query("UPDATE ackgate.audit SET matched = matched + $2 WHERE id = $1");
        self.run(async |db| query.bind(id).bind(matched as i64).execute(db).await.map(drop)).await
    }

    /// Nothing says which messages an old selector quoted, so an erasure takes all such values.
    pub async fn forget_quotes_in_audit(&self) -> Result<()> {
        let query = sqlx::query(
            "UPDATE ackgate.audit SET quoted_parts = NULL WHERE quoted_parts IS NOT NULL",
        );
        self.run(async |db| query.execute(db).await.map(drop)).await
    }

    /// Newest first.
    pub async fn audit_entries(&self, before: i64, limit: usize) -> Result<Vec<AuditEntry>> {
        let query = sqlx::query_as(
            "SELECT id, at, key, action, selector || coalesce(quoted_parts, '{}') AS selector, matched
            FROM ackgate.audit WHERE id < $1 ORDER BY id DESC LIMIT $2",
        );
        self.run(async |db| query.bind(before).bind(limit as i64).fetch_all(db).await).await
    }

    pub async fn delete_old_audit_entries(&self, period: Duration, limit: u64) -> Result<()> {
        let query = sqlx::query(
            "DELETE FROM ackgate.audit WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM ackgate.audit WHERE at < now() - make_interval(secs => $1)
                ORDER BY at LIMIT $2 FOR UPDATE SKIP LOCKED))",
        );
        let query = query.bind(period.as_secs_f64()).bind(limit as i64);
        self.run(async |db| query.execute(db).await.map(drop)).await
    }
}
