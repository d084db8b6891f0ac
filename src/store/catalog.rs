//! The settings that all instances share, and this instance's copy of them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use sqlx::{PgConnection, types::Json};
use uuid::Uuid;

use super::{Result, Store, Use, audit::Audit, column};
use crate::model::{
    Catalog, EventRules,
    lifecycle::{Change, DeliveryChange},
    subscription::{Binding, Pause, Subscription},
};

#[derive(serde::Deserialize)]
struct Row {
    settings: Subscription,
    bindings: BTreeSet<Binding>,
    delays_ms: Vec<u64>,
    pause: Option<Pause>,
}

fn delays_ms(subscription: &Subscription) -> Vec<i64> {
    subscription.delays.iter().map(|delay| delay.as_millis() as i64).collect()
}

impl Store {
    /// One statement, so that the version is that of the rows. This is also the gate that turns away a
    /// version that is too old for the database.
    async fn read_catalog(
        &self,
        db: &mut PgConnection,
        with_half_pruned: bool,
    ) -> sqlx::Result<Catalog> {
        let query = sqlx::query_as(
            "SELECT catalog_version, array_to_string(oldest_version, '.'), CASE WHEN oldest_version <= $2 THEN (
                SELECT coalesce(jsonb_agg(row ORDER BY name COLLATE \"C\"), '[]') FROM (
                    SELECT name, settings, bindings, delays_ms, pause FROM ackgate.subscriptions WHERE $1 OR NOT is_pruned) AS row)
            END FROM ackgate.deployment",
        );
        let version = env!("CARGO_PKG_VERSION");
        let numbers =
            Vec::from_iter(version.split(['.', '-']).map_while(|part| part.parse::<i32>().ok()));
        let query = query.bind(with_half_pruned).bind(numbers);
        let (catalog_version, oldest, rows): (_, String, Option<Json<Vec<Row>>>) =
            query.fetch_one(db).await?;
        let Some(Json(rows)) = rows else {
            let reason =
                format!("the database needs Ackgate {oldest} or later, and this is {version}");
            let _ = self.outdated.set(reason.clone());
            return Err(sqlx::Error::InvalidArgument(reason));
        };
        let subscription = |Row { settings, bindings, delays_ms, pause }| {
            let delays = delays_ms.into_iter().map(Duration::from_millis).collect();
            Arc::new(Subscription { bindings, delays, pause, ..settings })
        };
        Ok(Catalog {
            version: catalog_version,
            subscriptions: rows.into_iter().map(subscription).collect(),
        })
    }

    /// Returns, with the reason, once a migration has made this version too old for the database.
    pub async fn until_outdated(&self) -> &str {
        self.outdated.wait().await
    }

    /// The catalog as this instance last read it, which may be a few seconds ago.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.lock().clone()
    }

    pub async fn current_catalog(&self) -> Result<Arc<Catalog>> {
        self.run(async |db| self.refresh_catalog(db).await).await
    }

    async fn refresh_catalog(&self, db: &mut PgConnection) -> sqlx::Result<Arc<Catalog>> {
        let query = sqlx::query_scalar("SELECT catalog_version FROM ackgate.deployment");
        let version = query.fetch_one(&mut *db).await?;
        self.catalog_at(db, version).await
    }

    /// The catalog of this version, or of a later one.
    pub(super) async fn catalog_at(
        &self,
        db: &mut PgConnection,
        version: Uuid,
    ) -> sqlx::Result<Arc<Catalog>> {
        let mut catalog = self.catalog();
        if catalog.version != version {
            catalog = Arc::new(self.read_catalog(db, false).await?);
            *self.catalog.lock() = catalog.clone();
        }
        Ok(catalog)
    }

    /// Asks Postgres before saying no, since another instance may have added it a moment ago.
    pub async fn subscription(&self, name: &str) -> Result<Option<Arc<Subscription>>> {
        let mut catalog = self.catalog();
        if catalog.get(name).is_none() {
            catalog = self.read(Use::Query, async |db| self.refresh_catalog(db).await).await?;
        }
        Ok(catalog.get(name).cloned())
    }

    /// Includes the subscriptions whose pruning was interrupted.
    pub async fn catalog_with_half_pruned(&self) -> Result<Catalog> {
        self.run(async |db| self.read_catalog(db, true).await).await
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

    /// Adds or updates a subscription. It keeps the bindings and delays that it had.
    pub async fn record_subscription(
        &self,
        subscription: &Subscription,
        audit: Option<&mut Audit>,
    ) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO ackgate.subscriptions AS old (name, settings, bindings, delays_ms)
            VALUES ($1, $2, $3, $4)
            ON CONFLICT (name) DO UPDATE SET settings = $2, is_pruned = false,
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

    /// Leaves a subscription only the bindings and delays that it has here.
    pub async fn trim_subscription(
        &self,
        subscription: &Subscription,
        audit: &mut Audit,
    ) -> Result<()> {
        let query = sqlx::query(
            "UPDATE ackgate.subscriptions SET bindings = $2, delays_ms = $3 WHERE name = $1",
        )
        .bind(&subscription.name)
        .bind(Json(&subscription.bindings))
        .bind(delays_ms(subscription));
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

    /// Counts a subscription's open deliveries a page at a time, and makes the change to each if there is one.
    pub async fn change_open_deliveries(
        &self,
        subscription: &str,
        change: Option<DeliveryChange>,
        mut audit: Option<&mut Audit>,
    ) -> Result<u64> {
        let change = change.map(|change| Change::to_delivery(subscription, change));
        let (mut next, mut count) = (Some(Uuid::nil()), 0);
        while let Some(after) = next {
            // A page is of all subscriptions' rows, so that its cost is bounded.
            let query = sqlx::query_as(
                "SELECT ARRAY(SELECT message_id FROM ackgate.deliveries
                    WHERE message_id > $2 AND message_id <= coalesce(last, $3) AND subscription || '' = $1), last
                FROM (SELECT (SELECT message_id FROM ackgate.deliveries
                    WHERE message_id > $2 ORDER BY message_id OFFSET 1000 LIMIT 1) OFFSET 0) AS page (last)",
            );
            let query = query.bind(subscription).bind(after).bind(Uuid::max());
            let ids: Vec<Uuid>;
            (ids, next) = self.run(async |db| query.fetch_one(db).await).await?;
            count += ids.len() as u64;
            let changes =
                Vec::from_iter(ids.into_iter().filter_map(|id| Some((id, change.clone()?))));
            self.apply_audited(&changes, audit.as_deref_mut())
                .await?
                .into_iter()
                .try_for_each(|it| it.map(drop))?;
        }
        Ok(count)
    }

    pub async fn remove_subscription(&self, name: &str) -> Result<()> {
        let query = sqlx::query(
            "WITH waits AS (DELETE FROM ackgate.push_waits WHERE subscription = $1),
                streak AS (DELETE FROM ackgate.streaks WHERE subscription = $1)
            DELETE FROM ackgate.subscriptions WHERE name = $1",
        );
        self.run(async |db| query.bind(name).execute(db).await.map(drop)).await
    }
}
