//! The relay's side of the outbox: claiming rows, and recording the results that change no status.
//!
//! A result counts only while its row still bears the claim that it was sent under, so an instance
//! that wakes from a long pause undoes nothing.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use chrono::{DateTime, Utc};
use sqlx::{FromRow, Row, postgres::PgRow};
use uuid::Uuid;

use super::{Error, Result, Store, array_literal, bookmark::Bookmark, column};
use crate::model::{
    Matched, Outgoing,
    lifecycle::{CLAIM_FOR, SLACK},
    subscription,
};

/// The outbox's rows queue in two lanes, so that resends cannot hold up new messages.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lane {
    /// First publishes that have not been tried.
    Fresh,
    /// Further tries at a first publish, and all copies for one subscription.
    Resend,
}

pub struct Claim {
    pub lane: Lane,
    pub rows: usize,
    /// The last row may pass this, so that a large one is not stuck.
    pub bytes: usize,
    pub duration: Duration,
}

#[derive(Default)]
pub struct Claimed {
    pub copies: Vec<Outgoing>,
    /// Rows that this version cannot read. They come up again when their claim runs out.
    pub unreadable: Vec<(Uuid, Error)>,
    /// More may be due.
    pub is_full: bool,
}

impl Claimed {
    pub(super) fn read(rows: &[PgRow]) -> sqlx::Result<Self> {
        let mut claimed = Self::default();
        for row in rows {
            match Outgoing::from_row(row) {
                Ok(copy) => claimed.copies.push(copy),
                Err(error) => claimed.unreadable.push((row.try_get("message_id")?, error.into())),
            }
        }
        Ok(claimed)
    }
}

impl Store {
    /// Takes the rows that have been due longest.
    pub async fn claim(&self, claim: &Claim, bookmark: &mut Bookmark) -> Result<Claimed> {
        let query = sqlx::query(
            "WITH due AS MATERIALIZED (
                SELECT ctid, payload_bytes FROM ackgate.outbox
                WHERE resend = $1 AND due_at BETWEEN coalesce(now() - make_interval(secs => $5), '-infinity') AND now()
                    AND (claimed_until IS NULL OR claimed_until < now())
                ORDER BY due_at LIMIT $2 FOR UPDATE SKIP LOCKED
            ), claimed AS (
                UPDATE ackgate.outbox
                SET claimed_until = now() + make_interval(secs => $4),
                    maybe_sent = maybe_sent OR claimed_until IS NOT NULL
                WHERE ctid = ANY (ARRAY(
                    SELECT ctid FROM (
                        SELECT ctid, sum(payload_bytes) OVER (ROWS UNBOUNDED PRECEDING)
                            - payload_bytes AS bytes_before
                        FROM due
                    ) AS sized WHERE bytes_before < $3))
                RETURNING message_id, subscription, attempt, exchange, setbacks, was_nacked, claimed_until, sequence,
                    extract(epoch FROM now() - due_at)::float8 AS age
            )
            SELECT message_id, subscription, attempt, setbacks, was_nacked, claimed_until, age,
                coalesce(claimed.exchange, events.exchange) AS exchange, routing_key, payload,
                priority, correlation_id, headers, properties, traceparent, accepted_at, expires_at, ordering_key, sequence,
                greatest(accepted_at, deliver_at) AS due_at,
                (SELECT version FROM ackgate.catalog_version) AS catalog_version
            FROM claimed, LATERAL (SELECT * FROM ackgate.events WHERE id = message_id OFFSET 0) AS events",
        )
        .bind(claim.lane == Lane::Resend)
        .bind(claim.rows as i64)
        .bind(claim.bytes as i64)
        .bind(claim.duration.as_secs_f64());
        let scan = async |look_back| {
            let rows = self.run(async |db| query.bind(look_back).fetch_all(db).await).await?;
            let claimed = Claimed::read(&rows)?;
            let bytes: usize = claimed.copies.iter().map(|copy| copy.payload.len()).sum();
            let is_full = rows.len() == claim.rows || bytes >= claim.bytes;
            let youngest = rows.iter().map(|row| row.get("age")).reduce(f64::min);
            Ok((Claimed { is_full, ..claimed }, youngest.filter(|_| is_full)))
        };
        bookmark.scan(scan).await
    }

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

    /// Whether a resend has been due for this long, and no relay has got to it.
    pub async fn are_resends_behind_by(&self, time: Duration) -> Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM ackgate.outbox
                WHERE resend AND due_at < now() - make_interval(secs => $1) AND claimed_until IS NULL)",
        );
        self.run(async |db| query.bind(time.as_secs_f64()).fetch_one(db).await).await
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

    /// Whether a retry has yet to be sent to this exchange of ours.
    pub async fn has_copies_for(&self, exchange: &str) -> Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM ackgate.outbox WHERE resend AND exchange = $1)",
        );
        self.run(async |db| query.bind(exchange).fetch_one(db).await).await
    }

    pub async fn drop_copies_of(&self, subscription: &str) -> Result<()> {
        let query = sqlx::query("DELETE FROM ackgate.outbox WHERE resend AND subscription = $1");
        self.run(async |db| query.bind(subscription).execute(db).await.map(drop)).await
    }
}
