//! Finding messages, at a cost that does not grow with the tables.
//!
//! A page walks the narrowest index that fits the filter, and stops after a fixed number of
//! entries whether or not it has found enough.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use sqlx::{Postgres, QueryBuilder};
use tokio::time::{Instant, sleep_until};
use uuid::Uuid;

use super::{Result, Store, Use, dry_runs::Target, idempotency::batch_key_digest};
use crate::model::{
    DeliveryStatus, Filter, Filters, Headers, PayloadPattern, Status, lifecycle::DeliveryId,
    subscription::Subscription, topic,
};
use crate::runtime::duty_cycle::DutyCycle;

const ENTRIES_PER_PAGE: i64 = 10_000;
/// How far the time in a message's id may differ from its `accepted_at`. The id has the clock of the
/// instance that made it, and `accepted_at` has the database's.
pub(super) const CLOCK_SKEW: TimeDelta = TimeDelta::minutes(1);
const PAYLOAD_CANDIDATES: usize = 1000;
/// Searches take turns, and rest this many times as long as they work, so senders keep most of Postgres.
const DUTY_CYCLE: DutyCycle = DutyCycle { rest_factor: 2, longest_rest: Duration::from_secs(1) };
/// Postgres compresses a larger payload or stores it out of line. So SQL looks only into smaller ones,
/// and the others are read later, within a memory budget.
const SMALL_PAYLOAD_BYTES: usize = 2000;

const A_DELIVERY: &str = "EXISTS (SELECT FROM ackgate.delivery_states AS d WHERE message_id = m.id";

type Sql = QueryBuilder<Postgres>;

pub struct Page {
    pub ids: Vec<Uuid>,
    /// Where to go on from, unless nothing is left.
    pub next: Option<Uuid>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    NewestFirst,
    OldestFirst,
}

/// The least id that a message accepted at this time could have.
pub(super) fn id_at(time: DateTime<Utc>) -> Uuid {
    Uuid::from_u128((time.timestamp_millis().clamp(0, (1 << 48) - 1) as u128) << 80)
}

impl Store {
    pub async fn search(
        &self,
        filter: &Filter,
        direction: Direction,
        cursor: Option<Uuid>,
        limit: usize,
    ) -> Result<Page> {
        let pattern = filter.payload.as_deref().map(PayloadPattern::new);
        let keys = [&filter.idempotency_key, &filter.correlation_id, &filter.ordering_key];
        let is_narrow = filter.message_ids.is_some()
            || filter.caused_by.is_some()
            || keys.iter().any(|key| key.is_some());
        let missed_by = Filters::of(filter.missed_by.as_deref());
        let needs_content = pattern.is_some() || !missed_by.is_empty();
        if is_narrow && !needs_content {
            return self.candidates(filter, direction, cursor, limit).await;
        }
        let mut not_before = self.search_turn.lock().await;
        sleep_until(*not_before).await;
        let started = Instant::now();
        let most = if needs_content { limit.max(PAYLOAD_CANDIDATES) } else { limit };
        let mut page = self.candidates(filter, direction, cursor, most).await?;
        if needs_content {
            let clue = pattern.as_ref().map_or("", PayloadPattern::clue);
            let is_hit = |payload: &[u8], headers: &Headers| {
                pattern.as_ref().is_none_or(|pattern| pattern.matches(payload))
                    && missed_by.filtered_out(payload, headers).is_empty()
            };
            page = self.judge_payloads(page, clue, is_hit, limit).await?;
        }
        *not_before = Instant::now() + DUTY_CYCLE.rest_after(started.elapsed());
        Ok(page)
    }

    /// The messages that meet every condition that SQL can check. Their payloads have yet to be checked.
    async fn candidates(
        &self,
        filter: &Filter,
        direction: Direction,
        cursor: Option<Uuid>,
        limit: usize,
    ) -> Result<Page> {
        let skewed = |time: Option<DateTime<Utc>>, skew| time?.checked_add_signed(skew).map(id_at);
        let mut after = skewed(filter.since, -CLOCK_SKEW).unwrap_or(Uuid::nil());
        let mut before = skewed(filter.until, CLOCK_SKEW).unwrap_or(Uuid::max());
        let order = match direction {
            Direction::NewestFirst => {
                before = before.min(cursor.unwrap_or(before));
                "DESC"
            }
            Direction::OldestFirst => {
                after = after.max(cursor.unwrap_or(after));
                "ASC"
            }
        };

        let mut sql = Sql::new(
            "SELECT id, is_hit, place FROM (SELECT id, row_number() OVER () AS place, EXISTS (",
        );
        push_conditions(&mut sql, filter);
        // OFFSET 0 keeps this a look-up for each entry, rather than one pass over the table.
        sql.push(" OFFSET 0) AS is_hit FROM (SELECT id FROM (");
        push_index(&mut sql, filter);
        sql.push(") AS entries (id) WHERE id > ")
            .push_bind(after)
            .push(" AND id < ")
            .push_bind(before);
        sql.push(format_args!(
            " ORDER BY id {order} LIMIT {ENTRIES_PER_PAGE}) AS entries) AS judged"
        ));
        sql.push(format_args!(" WHERE is_hit OR place = {ENTRIES_PER_PAGE} LIMIT "))
            .push_bind(limit as i64 + 1);
        let mut rows: Vec<(Uuid, bool, i64)> =
            self.read(Use::Query, async |db| sql.build_query_as().fetch_all(db).await).await?;

        let has_more =
            rows.len() > limit || rows.last().is_some_and(|(.., place)| *place == ENTRIES_PER_PAGE);
        rows.truncate(limit);
        Ok(Page {
            next: rows.last().filter(|_| has_more).map(|(id, ..)| *id),
            ids: rows.into_iter().filter_map(|(id, is_hit, _)| is_hit.then_some(id)).collect(),
        })
    }

    /// The deliveries of these messages that have one of `statuses`, and fit the filter's
    /// subscription, reader and error. An untracked delivery counts only while its own copy is in the outbox.
    pub async fn deliveries_among(
        &self,
        ids: &[Uuid],
        statuses: &[DeliveryStatus],
        filter: &Filter,
    ) -> Result<Vec<DeliveryId>> {
        let query = sqlx::query_as(
            "SELECT message_id, subscription FROM ackgate.delivery_states AS d
            WHERE message_id = ANY ($1) AND status = ANY ($2) AND coalesce(subscription = $3, true)
                AND (status <> 'untracked' OR EXISTS (
                    SELECT FROM ackgate.outbox WHERE message_id = d.message_id AND subscription = d.subscription OFFSET 0))
                AND ($4::text IS NULL OR strpos(last_error, $4) > 0)
                AND ($5::text IS NULL OR ackgate.error_shape(last_error) = (SELECT ackgate.error_shape($5)))
                AND (status = 'dead' AND due_at > $6 OR status = 'consumed' AND due_at >= $6) IS NOT TRUE
                AND (subscription LIKE ANY ($7)) IS NOT FALSE
            ORDER BY message_id",
        )
        .bind(ids)
        .bind(statuses)
        .bind(&filter.subscription)
        .bind(&filter.error)
        .bind(&filter.error_like)
        .bind(filter.stopped_by)
        .bind(filter.reader.as_ref().map(|reader| reader.subscriptions.like_patterns()));
        self.read(Use::Query, async |db| query.fetch_all(db).await).await
    }

    /// The messages that are still to be published, and that have no open delivery but these.
    pub async fn unsent_with_only(&self, deliveries: &[Target]) -> Result<Vec<Uuid>> {
        let query = sqlx::query_scalar(
            "SELECT id FROM (
                SELECT id, array_agg(name) AS names FROM unnest($1::uuid[], $2::text[]) AS given (id, name) GROUP BY id) AS given
            WHERE EXISTS (SELECT FROM ackgate.outbox WHERE message_id = id AND subscription = '' OFFSET 0)
                AND NOT EXISTS (SELECT FROM ackgate.deliveries WHERE message_id = id AND subscription <> ALL (names) OFFSET 0)",
        )
        .bind(super::column(deliveries, |it| it.message_id))
        .bind(super::column(deliveries, |it| it.subscription.as_str()));
        self.read(Use::Query, async |db| query.fetch_all(db).await).await
    }
}

/// A query for ids among which are all that the filter matches.
fn push_index(sql: &mut Sql, filter: &Filter) {
    use Status::{Cancelled, Dead, Discarded, Expired, Failed, Pending, Scheduled, Unroutable};
    match filter {
        Filter { message_ids: Some(ids), .. } => sql.push("SELECT DISTINCT unnest(").push_bind(ids).push(")"),
        Filter { idempotency_key: Some(key), .. } => sql
            .push("SELECT id FROM ackgate.events WHERE idempotency_key = ")
            .push_bind(key)
            .push(" UNION SELECT unnest(message_ids) FROM ackgate.batches WHERE idempotency_key = ")
            .push_bind(batch_key_digest(key)),
        Filter { caused_by: Some(id), .. } => {
            sql.push("SELECT id FROM ackgate.events WHERE caused_by = ").push_bind(id)
        }
        Filter { correlation_id: Some(id), .. } => {
            sql.push("SELECT id FROM ackgate.events WHERE correlation_id = ").push_bind(id)
        }
        Filter { ordering_key: Some(key), .. } => {
            sql.push("SELECT id FROM ackgate.events WHERE ordering_key = ").push_bind(key)
        }
        Filter { status: Some(Dead), subscription: Some(name), .. } => sql
            .push("SELECT message_id FROM ackgate.deliveries WHERE status = 'dead' AND subscription = ")
            .push_bind(name),
        Filter { status: Some(Dead), .. } => {
            sql.push("SELECT DISTINCT message_id FROM ackgate.deliveries WHERE status || '' = 'dead'")
        }
        // The literals let the planner use the partial indexes.
        Filter { status: Some(status @ (Cancelled | Discarded | Expired)), .. } => sql
            .push("SELECT DISTINCT message_id FROM ackgate.tracker WHERE status IN ('cancelled', 'discarded', 'expired') AND status = ")
            .push_bind(status),
        Filter { status: Some(status @ (Unroutable | Failed)), .. } => sql
            .push("SELECT message_id FROM ackgate.outbox WHERE status IN ('unroutable', 'failed') AND status = ")
            .push_bind(status),
        Filter { status: Some(Pending | Scheduled), .. } => {
            sql.push("SELECT message_id FROM ackgate.outbox WHERE subscription = ''")
        }
        _ => sql.push("SELECT id FROM ackgate.events"),
    };
}

/// A query that has a row if the message `entries.id` matches.
fn push_conditions(sql: &mut Sql, filter: &Filter) {
    sql.push("SELECT FROM ackgate.messages AS m WHERE m.id = entries.id");
    for (column, text) in [
        ("routing_key", &filter.routing_key),
        ("correlation_id", &filter.correlation_id),
        ("ordering_key", &filter.ordering_key),
    ] {
        if let Some(text) = text {
            sql.push(format_args!(" AND {column} = ")).push_bind(text);
        }
    }
    if let Some(id) = filter.caused_by {
        sql.push(" AND caused_by = ").push_bind(id);
    }
    if let Some(pattern) = &filter.topic {
        sql.push(" AND '.' || routing_key ~ ").push_bind(topic::regex(pattern));
    }
    if let Some(pattern) = filter.payload.as_deref().map(PayloadPattern::new) {
        sql.push(format_args!(" AND (SELECT length(payload) > {SMALL_PAYLOAD_BYTES}"));
        for clue in [pattern.clue(), PayloadPattern::ESCAPE] {
            sql.push(" OR position(").push_bind(clue.as_bytes()).push(" IN payload) > 0");
        }
        sql.push(" FROM ackgate.events WHERE id = entries.id)");
    }
    if filter.skips_expired {
        sql.push(" AND (expires_at <= now()) IS NOT TRUE");
    }
    // A batch's key still leads to those of its messages that are erased.
    if filter.skips_erased || filter.idempotency_key.is_some() {
        sql.push(" AND erased_at IS NULL");
    }
    if let Some(subscription) = &filter.missed_by {
        push_missed_by(sql, subscription);
    }
    if let Some(reader) = &filter.reader {
        sql.push(" AND (source = ").push_bind(reader.source.as_str());
        sql.push(format_args!(" OR {A_DELIVERY} AND subscription LIKE ANY ("));
        sql.push_bind(reader.subscriptions.like_patterns()).push(") OFFSET 0))");
    }
    // Without `message_ids`, the index scan has already selected by this key, batch keys included.
    if let (Some(key), Some(_)) = (&filter.idempotency_key, &filter.message_ids) {
        sql.push(" AND idempotency_key = ").push_bind(key);
    }
    for (comparison, time) in [(">=", filter.since), ("<", filter.until)] {
        if let Some(time) = time {
            sql.push(format_args!(" AND accepted_at {comparison} ")).push_bind(time);
        }
    }
    let delivery_statuses = filter.subscription.as_ref().and(filter.status).and_then(of_deliveries);
    if let (Some(status), None) = (filter.status, delivery_statuses) {
        // No delivery may hide that a message has yet to be published.
        let column = if Status::UNSENT.contains(&status) { "publish_status" } else { "m.status" };
        sql.push(format_args!(" AND {column} = ")).push_bind(status);
    }
    let has_error = filter.error.is_some() || filter.error_like.is_some();
    if let Some(name) = &filter.subscription {
        sql.push(format_args!(" AND {A_DELIVERY} AND subscription = ")).push_bind(name);
        if let Some(statuses) = delivery_statuses {
            sql.push(" AND d.status = ANY (").push_bind(statuses).push(")");
        }
        if has_error {
            push_delivery_error(sql, filter);
        }
        sql.push(" OFFSET 0)");
    } else if has_error {
        sql.push(" AND (true");
        push_error(sql, "m.last_error", filter);
        sql.push(format_args!(" OR {A_DELIVERY}"));
        push_delivery_error(sql, filter);
        sql.push(" OFFSET 0))");
    }
    if let Some(time) = filter.stopped_by {
        push_stopped_by(sql, time, filter);
    }
}

fn push_stopped_by(sql: &mut Sql, time: DateTime<Utc>, filter: &Filter) {
    match filter.status {
        Some(Status::Dead) => sql
            .push(format_args!(
                " AND {A_DELIVERY} AND d.status = 'dead' AND coalesce(subscription = "
            ))
            .push_bind(&filter.subscription)
            .push(", true) AND d.due_at <= ")
            .push_bind(time)
            .push(" OFFSET 0)"),
        Some(Status::Failed) => sql.push(" AND publish_due_at <= ").push_bind(time),
        _ => sql,
    };
}

fn push_error(sql: &mut Sql, column: &str, filter: &Filter) {
    if let Some(part) = &filter.error {
        sql.push(format_args!(" AND strpos({column}, ")).push_bind(part).push(") > 0");
    }
    if let Some(example) = &filter.error_like {
        sql.push(format_args!(" AND ackgate.error_shape({column}) = (SELECT ackgate.error_shape("));
        sql.push_bind(example).push("))");
    }
}

fn push_missed_by(sql: &mut Sql, subscription: &Subscription) {
    // A publish that is still to come will reach a queue that is bound to the exchange.
    sql.push(" AND (publish_status = 'published' OR publish_status = 'pending' AND ");
    sql.push_bind(!subscription.is_bound_to_exchange());
    sql.push(format_args!(") AND NOT {A_DELIVERY} AND subscription = "))
        .push_bind(&subscription.name);
    // An API key can name its subscription after a queue that others once sent to, and must not get
    // those messages.
    let queue = subscription.is_from_file().then_some(&subscription.queue);
    sql.push(" OFFSET 0) AND (exchange = '' AND routing_key = ").push_bind(queue);
    for binding in &subscription.bindings {
        sql.push(" OR exchange = ").push_bind(&binding.exchange);
        sql.push(" AND '.' || routing_key ~ ").push_bind(topic::regex(&binding.topic));
    }
    sql.push(")");
}

/// Looks only in the errors that the reader may see, or searching would give the others away.
fn push_delivery_error(sql: &mut Sql, filter: &Filter) {
    push_error(sql, "d.last_error", filter);
    if let Some(reader) = &filter.reader {
        sql.push(" AND (source = ").push_bind(reader.source.as_str());
        sql.push(" OR subscription LIKE ANY (")
            .push_bind(reader.subscriptions.like_patterns())
            .push("))");
    }
}

/// The statuses of a delivery that would give its message this status, were it the only one.
fn of_deliveries(status: Status) -> Option<&'static [DeliveryStatus]> {
    use DeliveryStatus::{
        Consumed, Dead, Discarded, Expired, Held, Processing, Queued, Retrying, Untracked,
    };
    match status {
        Status::Published => Some(&[Held, Queued, Processing, Retrying, Untracked]),
        Status::Consumed => Some(&[Consumed]),
        Status::Dead => Some(&[Dead]),
        Status::Discarded => Some(&[Discarded]),
        Status::Expired => Some(&[Expired]),
        _ => None,
    }
}
