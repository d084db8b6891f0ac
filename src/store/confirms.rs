//! Records those of the broker's answers that need no state machine.
//!
//! An answer counts only while its row still bears the claim that it was sent under, so an instance
//! that wakes from a long pause undoes nothing.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::{Result, Store, array_literal, column};
use crate::model::{
    Matched, Outgoing,
    lifecycle::{CLAIM_FOR, SLACK},
    subscription,
};

impl Store {
    /// The state machine's `Confirmed` as one statement, for the plain case that nearly every
    /// message is: confirmed at its first try, with the catalog unchanged since `catalog_version`
    /// and every matching queue bound. Takes the copies in id order, and gives the ids of those
    /// that are not such a case, which it leaves for the machine.
    pub async fn confirm_plainly(
        &self,
        confirmed: &[(&Outgoing, Matched)],
        catalog_version: Uuid,
    ) -> Result<HashSet<Uuid>> {
        if confirmed.is_empty() {
            return Ok(HashSet::new());
        }
        let (mut distinct, mut known) = (Vec::new(), HashMap::new());
        let places = column(confirmed, |(_, matched)| {
            *known.entry(matched).or_insert_with(|| {
                distinct.push(matched);
                distinct.len() as i32
            })
        });
        // The distinct claim tokens. A batch passed in memory has one for each intake commit.
        let mut claims = column(confirmed, |(copy, _)| copy.claimed_until);
        claims.dedup();
        let sent_after = claims.iter().min().map(|claim| *claim - CLAIM_FOR);
        let query = sqlx::query_scalar(
            "WITH sent AS (
                DELETE FROM ackgate.outbox
                WHERE message_id = ANY ($1) AND subscription = '' AND claimed_until = ANY ($5)
                    AND (resend OR maybe_sent) IS FALSE AND (SELECT version FROM ackgate.catalog_version) = $6
                RETURNING message_id
            ), published AS (
                UPDATE ackgate.tracker
                SET published_at = now(), publish_attempts = publish_attempts + 1,
                    -- A consumer may have been quicker than we are. Its report then stands, and has
                    -- listed the subscriptions and opened their deliveries.
                    changed_at = CASE WHEN tracked IS NULL THEN now() ELSE changed_at END,
                    status = CASE status WHEN 'pending' THEN 'published' ELSE status END,
                    -- On a sorted array, width_bucket is array_position by binary search.
                    tracked = coalesce(tracked, ($3::text[])[($2::integer[])[width_bucket(id, $1)]]::text[]),
                    untracked = coalesce(untracked, ($4::text[])[$2[width_bucket(id, $1)]]::text[])
                WHERE id = ANY (ARRAY(SELECT message_id FROM sent))
                RETURNING id, tracked, changed_at
            ), opened AS (
                INSERT INTO ackgate.open_deliveries (message_id, subscription, priority, open_since, sent_after, expected_by)
                SELECT id, unnest(tracked), ($9::smallint[])[width_bucket(id, $1)],
                    ($10::timestamptz[])[width_bucket(id, $1)], $7, now() + make_interval(secs => $8)
                FROM published WHERE tracked <> '{}' AND changed_at = now()
            )
            SELECT id FROM unnest($1) AS id WHERE (SELECT count(*) FROM sent) < cardinality($1)
            EXCEPT SELECT message_id FROM sent",
        )
        .bind(column(confirmed, |(copy, _)| copy.message_id))
        .bind(places)
        .bind(column(&distinct, |matched| array_literal(&matched.tracked)))
        .bind(column(&distinct, |matched| array_literal(&matched.untracked)))
        .bind(claims)
        .bind(catalog_version)
        .bind(sent_after)
        .bind(SLACK.as_secs_f64())
        .bind(column(confirmed, |(copy, _)| copy.priority))
        .bind(column(confirmed, |(copy, _)| copy.due_at));
        Ok(self.run(async |db| query.fetch_all(db).await).await?.into_iter().collect())
    }

    /// Deletes the rows of confirmed copies that were for one subscription each. A copy that went
    /// out later than was planned is expected in its queue that much later. So is one that was
    /// due before a queue was declared again, or healing would take it for lost with the old queue.
    pub async fn confirm_copies(
        &self,
        copies: &[&Outgoing],
        redeclared_at: Option<DateTime<Utc>>,
    ) -> Result<()> {
        if copies.is_empty() {
            return Ok(());
        }
        let query = sqlx::query(
            "WITH sent AS (
                DELETE FROM ackgate.outbox
                USING unnest($1::uuid[], $2::text[], $3::timestamptz[], $4::float8[]) AS given (id, name, claim, delay)
                WHERE message_id = ANY (ARRAY[id]) AND subscription = ANY (ARRAY[name]) AND claimed_until = claim
                RETURNING id, name, now() + make_interval(secs => delay + $5) AS in_queue_by,
                    setbacks > 0 OR due_at < greatest(now() - make_interval(secs => $5), $6) AS is_late
            ), late AS MATERIALIZED (
                -- The state machine locks the tracker before these copies, so waiting could deadlock.
                SELECT id, name, in_queue_by FROM sent, LATERAL (
                    SELECT FROM ackgate.tracker WHERE id = sent.id FOR NO KEY UPDATE SKIP LOCKED) AS locked
                WHERE is_late
            )
            UPDATE ackgate.open_deliveries SET expected_by = greatest(expected_by, in_queue_by)
            FROM late WHERE message_id = ANY (ARRAY[id]) AND subscription = ANY (ARRAY[name]) AND expected_by IS NOT NULL",
        )
        .bind(column(copies, |copy| copy.message_id))
        .bind(column(copies, |copy| copy.subscription.as_str()))
        .bind(column(copies, |copy| copy.claimed_until))
        .bind(column(copies, |copy| subscription::delay_behind(&copy.exchange).as_secs_f64()))
        .bind(SLACK.as_secs_f64())
        .bind(redeclared_at);
        self.run(async |db| query.execute(db).await.map(drop)).await
    }

    /// Gives up the claims on rows that may have been sent, and makes each due after its delay.
    pub async fn postpone(&self, copies: &[(&Outgoing, Duration)]) -> Result<()> {
        if copies.is_empty() {
            return Ok(());
        }
        let query = sqlx::query(
            "UPDATE ackgate.outbox
            SET claimed_until = NULL, resend = true, maybe_sent = true, setbacks = setbacks + 1,
                due_at = now() + make_interval(secs => after)
            FROM unnest($1::uuid[], $2::text[], $3::timestamptz[], $4::float8[]) AS given (id, name, claim, after)
            WHERE message_id = ANY (ARRAY[id]) AND subscription = ANY (ARRAY[name]) AND claimed_until = claim",
        )
        .bind(column(copies, |(copy, _)| copy.message_id))
        .bind(column(copies, |(copy, _)| copy.subscription.as_str()))
        .bind(column(copies, |(copy, _)| copy.claimed_until))
        .bind(column(copies, |(_, after)| after.as_secs_f64()));
        self.run(async |db| query.execute(db).await.map(drop)).await
    }
}
