//! The settings that all instances share, and this instance's copy of them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde_json::Value;
use sqlx::{PgConnection, types::Json};
use uuid::Uuid;

use super::{Result, Store, audit::Audit, column};
use crate::model::{
    Catalog, EventRules, UnreadableSubscription,
    subscription::{Binding, Pause, Subscription},
};

#[derive(serde::Deserialize)]
struct Row {
    name: String,
    settings: Value,
    bindings: BTreeSet<Binding>,
    delays_ms: Vec<u64>,
    pause: Option<Pause>,
}

fn delays_ms(subscription: &Subscription) -> Vec<i64> {
    subscription.delays.iter().map(|delay| delay.as_millis() as i64).collect()
}

/// One statement, so that the version is that of the rows.
async fn read(db: &mut PgConnection, with_half_pruned: bool) -> sqlx::Result<Catalog> {
    let query = sqlx::query_as(
        "SELECT version, (
            SELECT coalesce(jsonb_agg(row ORDER BY name COLLATE \"C\"), '[]') FROM (
                SELECT name, settings, bindings, delays_ms, pause FROM ackgate.subscriptions WHERE $1 OR NOT is_pruned) AS row)
        FROM ackgate.catalog_version",
    );
    let (version, Json::<Vec<Row>>(rows)) = query.bind(with_half_pruned).fetch_one(db).await?;
    let mut catalog = Catalog { version, ..Catalog::default() };
    for Row { name, settings, bindings, delays_ms, pause } in rows {
        let delays = delays_ms.into_iter().map(Duration::from_millis).collect();
        match serde_json::from_value(settings) {
            Ok(known) => {
                catalog.subscriptions.push(Subscription { bindings, delays, pause, ..known }.into())
            }
            Err(error) => {
                let reason = format!("only a newer version can read its settings: {error}");
                catalog.unreadable.push(UnreadableSubscription { name, bindings, reason });
            }
        }
    }
    Ok(catalog)
}

impl Store {
    /// The catalog as this instance last read it, which may be a few seconds ago.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.lock().clone()
    }

    pub async fn current_catalog(&self) -> Result<Arc<Catalog>> {
        self.run(async |db| {
            let query = sqlx::query_scalar("SELECT version FROM ackgate.catalog_version");
            let version = query.fetch_one(&mut *db).await?;
            self.catalog_at(db, version).await
        })
        .await
    }

    /// The catalog of this version, or of a later one.
    pub(super) async fn catalog_at(
        &self,
        db: &mut PgConnection,
        version: Uuid,
    ) -> sqlx::Result<Arc<Catalog>> {
        let mut catalog = self.catalog();
        if catalog.version != version {
            catalog = Arc::new(read(db, false).await?);
            *self.catalog.lock() = catalog.clone();
        }
        Ok(catalog)
    }

    /// Asks Postgres before saying no, since another instance may have added it a moment ago.
    pub async fn subscription(&self, name: &str) -> Result<Option<Arc<Subscription>>> {
        match self.catalog().get(name) {
            Some(subscription) => Ok(Some(subscription.clone())),
            None => Ok(self.current_catalog().await?.get(name).cloned()),
        }
    }

    /// Includes the subscriptions whose pruning was interrupted.
    pub async fn catalog_with_half_pruned(&self) -> Result<Catalog> {
        self.run(async |db| read(db, true).await).await
    }

    /// Tells `ackgate.enqueue` the settings.
    pub async fn record_rules(&self, rules: &EventRules) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO ackgate.event_rules (exchange, other_exchanges, max_payload) VALUES ($1, $2, $3)
            ON CONFLICT (is_the_row) DO UPDATE SET exchange = $1, other_exchanges = $2, max_payload = $3",
        )
        .bind(&*rules.exchange)
        .bind(column(&rules.other_exchanges, |name| &**name))
        .bind(rules.max_payload as i32);
        self.run(async |db| query.execute(db).await.map(drop)).await
    }

    /// Adds or updates a subscription. It keeps the bindings and delays that it had, and the
    /// settings that only a newer version knows.
    pub async fn record_subscription(
        &self,
        subscription: &Subscription,
        audit: Option<&mut Audit>,
    ) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO ackgate.subscriptions AS old (name, settings, bindings, delays_ms)
            VALUES ($1, $2, $3, $4)
            ON CONFLICT (name) DO UPDATE SET settings = old.settings || $2, is_pruned = false,
                bindings = (SELECT coalesce(jsonb_agg(DISTINCT value), '[]')
                    FROM jsonb_array_elements(old.bindings || $3)),
                delays_ms = ARRAY(SELECT DISTINCT unnest(old.delays_ms || $4))",
        )
        .bind(&subscription.name)
        .bind(Json(subscription))
        .bind(Json(&subscription.bindings))
        .bind(delays_ms(subscription));
        self.run_audited(audit, async |db| query.execute(db).await.map(|_| ((), Some(1)))).await
    }

    /// Leaves a subscription only the bindings and delays that it has here. The first release would
    /// take the `forgotten` parts for lost, unless they leave its list of those that it has seen.
    pub async fn trim_subscription(
        &self,
        subscription: &Subscription,
        forgotten: &[String],
        audit: &mut Audit,
    ) -> Result<()> {
        let query = sqlx::query(
            "UPDATE ackgate.subscriptions
            SET bindings = $2, delays_ms = $3, seen = ARRAY(SELECT unnest(seen) EXCEPT SELECT unnest($4::text[]))
            WHERE name = $1",
        )
        .bind(&subscription.name)
        .bind(Json(&subscription.bindings))
        .bind(delays_ms(subscription))
        .bind(forgotten);
        self.run_audited(Some(audit), async |db| query.execute(db).await.map(|_| ((), Some(0))))
            .await
    }

    /// The entry counts 0 if the subscription was just so already.
    pub async fn set_pause(
        &self,
        name: &str,
        pause: Option<&Pause>,
        audit: &mut Audit,
    ) -> Result<()> {
        let query = sqlx::query(
            "UPDATE ackgate.subscriptions SET pause = $2 WHERE name = $1 AND pause IS DISTINCT FROM $2",
        );
        let query = query.bind(name).bind(pause.map(Json));
        self.run_audited(Some(audit), async |db| {
            Ok(((), Some(query.execute(db).await?.rows_affected())))
        })
        .await
    }

    pub async fn mark_pruned(&self, name: &str, audit: &mut Audit) -> Result<()> {
        let query =
            sqlx::query("UPDATE ackgate.subscriptions SET is_pruned = true WHERE name = $1")
                .bind(name);
        self.run_audited(Some(audit), async |db| query.execute(db).await.map(|_| ((), Some(0))))
            .await
    }

    pub async fn remove_subscription(&self, name: &str) -> Result<()> {
        let query = sqlx::query(
            "WITH waits AS (DELETE FROM ackgate.push_waits WHERE subscription = $1)
            DELETE FROM ackgate.subscriptions WHERE name = $1",
        );
        self.run(async |db| query.bind(name).execute(db).await.map(drop)).await
    }
}
