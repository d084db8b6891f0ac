//! Locks lines and reads their fronts. `model/lifecycle/line.rs` has the rule for whose turn it is.
//!
//! While someone holds an old snapshot, no vacuum can take a line's ended deliveries out of the index, nor
//! the old versions of its own row. So the row says where scans may begin, and is updated only now and then.

use std::collections::BTreeMap;

use sqlx::PgConnection;

use super::read::{DeliveryRow, Locked};
use crate::{
    model::{
        Catalog,
        lifecycle::{Delivery, DeliveryId, EventFacts, LineId},
    },
    store::column,
};

/// About one in so many changes to a line moves its start on.
const MOVE_START_EVERY: u32 = 32;

/// None of a line's deliveries has a lower `sequence`, and none without one has a lower `place`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct LineStart {
    sequence: i64,
    place: i64,
}

pub(super) fn of_event<'a>(
    event: &'a EventFacts,
    catalog: &'a Catalog,
) -> impl Iterator<Item = LineId> + 'a {
    let ordered = catalog.matching(&event.exchange, &event.routing_key).filter(|it| it.ordered);
    ordered.filter_map(|each| Some((each.name.clone(), event.ordering_key.clone()?)))
}

pub(super) fn of_delivery(((_, name), delivery): (&DeliveryId, &Delivery)) -> Option<LineId> {
    Some((name.clone(), delivery.position.as_ref()?.ordering_key.clone()))
}

impl Locked {
    /// Each line comes with the number of its deliveries that may end or be leased. The front that is read
    /// has all that have had a turn, that many more, and the one behind those.
    pub(super) async fn lock_lines(
        &mut self,
        db: &mut PgConnection,
        changes: BTreeMap<LineId, usize>,
    ) -> sqlx::Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let mut missing = Vec::from_iter(changes.keys());
        let most_turns = changes.values().max().unwrap_or(&0) + 1;
        // This goes round only if another transaction adds one of the lines at the same moment.
        while !missing.is_empty() {
            self.lock_or_add(db, &missing, most_turns, changes.values().sum()).await?;
            missing.retain(|line| !self.lines.contains_key(*line));
        }
        let query = sqlx::query_as(
            "SELECT front.* FROM unnest($1::text[], $2::text[], $3::bigint[], $4::bigint[], $5::bigint[])
                AS line (name, key, least_sequence, least_place, changes), LATERAL (
                (SELECT * FROM ackgate.deliveries
                    WHERE subscription = name AND ordering_key = key AND sequence >= least_sequence ORDER BY sequence)
                UNION ALL (
                    SELECT * FROM ackgate.deliveries
                    WHERE subscription = name AND ordering_key = key AND sequence IS NULL AND place >= least_place
                    ORDER BY sequence, place LIMIT changes + 1)) AS front",
        );
        let lines = Vec::from_iter(changes);
        let query = query
            .bind(column(&lines, |((name, _), _)| name.as_str()))
            .bind(column(&lines, |((_, key), _)| key.as_str()))
            .bind(column(&lines, |(line, _)| self.lines[line].sequence))
            .bind(column(&lines, |(line, _)| self.lines[line].place))
            .bind(column(&lines, |(_, changes)| *changes as i64));
        let rows: Vec<DeliveryRow> = query.fetch_all(db).await?;
        self.stored.deliveries.extend(rows.into_iter().map(<(_, _)>::from));
        Ok(())
    }

    /// The numbers are drawn once the locks are held, so they are higher than any in these lines.
    ///
    /// Postgres grants a lock to whoever has waited longest. Without `lock_timeout`, a long queue would give
    /// each transaction its locks just before its deadline, and none would ever commit.
    async fn lock_or_add(
        &mut self,
        db: &mut PgConnection,
        lines: &[&LineId],
        most_turns: usize,
        most_replays: usize,
    ) -> sqlx::Result<()> {
        let query = sqlx::query_as(
            "WITH found AS MATERIALIZED (
                SELECT name, key, least_sequence, least_place
                FROM set_config('lock_timeout', '2s', true), unnest($1::text[], $2::text[]) AS given (name, key)
                LEFT JOIN LATERAL (
                    SELECT least_sequence, least_place FROM ackgate.lines
                    WHERE subscription = name AND ordering_key = key FOR UPDATE) AS line ON true
            ), added AS (
                INSERT INTO ackgate.lines (subscription, ordering_key) SELECT name, key FROM found WHERE least_place IS NULL
                ON CONFLICT DO NOTHING RETURNING subscription, ordering_key, least_sequence, least_place
            )
            SELECT coalesce(array_agg((name, key, least_sequence, least_place)), '{}'), ackgate.reserve_sequences($3),
                (SELECT min(nextval('ackgate.ordering_numbers')) FROM generate_series(0, $4))
            FROM (SELECT * FROM found WHERE least_place IS NOT NULL UNION ALL SELECT * FROM added) AS locked",
        )
        .bind(column(lines, |(name, _)| name.as_str()))
        .bind(column(lines, |(_, key)| key.as_str()))
        .bind(most_turns as i32)
        .bind(most_replays as i32);
        let locked: Vec<(String, String, i64, i64)>;
        (locked, self.next_sequence, self.next_place) = query.fetch_one(db).await?;
        let line = |(name, key, sequence, place)| ((name, key), LineStart { sequence, place });
        self.lines.extend(locked.into_iter().map(line));
        Ok(())
    }

    /// A start must move back for a delivery that joins ahead of it, as one from a backfill does.
    pub(super) async fn write_line_starts(&self, db: &mut PgConnection) -> sqlx::Result<()> {
        let mut starts = BTreeMap::new();
        // Only the front has been read, so the start can move no further than where that began.
        for (id, delivery) in self.stored.deliveries.iter().chain(&self.changed.deliveries) {
            let (Some(line), Some(position)) = (of_delivery((id, delivery)), &delivery.position)
            else {
                continue;
            };
            let start =
                starts.entry(line).or_insert(LineStart { sequence: i64::MAX, place: i64::MAX });
            match position.sequence {
                Some(sequence) => start.sequence = start.sequence.min(sequence),
                None => start.place = start.place.min(position.place),
            }
        }
        let moved = self.lines.iter().filter_map(|(line, stored)| {
            let found = starts.get(line).copied();
            let start = LineStart {
                sequence: found.map_or(i64::MAX, |it| it.sequence).min(self.next_sequence),
                place: found.map_or(i64::MAX, |it| it.place).min(self.next_place),
            };
            let is_due = start.place < stored.place || rand::random_ratio(1, MOVE_START_EVERY);
            is_due.then_some((line, start))
        });
        let moved = Vec::from_iter(moved);
        if moved.is_empty() {
            return Ok(());
        }
        let query = sqlx::query(
            "UPDATE ackgate.lines SET least_sequence = sequence, least_place = place, touched_at = now()
            FROM unnest($1::text[], $2::text[], $3::bigint[], $4::bigint[]) AS given (name, key, sequence, place)
            WHERE subscription = ANY (ARRAY[name]) AND ordering_key = ANY (ARRAY[key])",
        )
        .bind(column(&moved, |((name, _), _)| name.as_str()))
        .bind(column(&moved, |((_, key), _)| key.as_str()))
        .bind(column(&moved, |(_, start)| start.sequence))
        .bind(column(&moved, |(_, start)| start.place));
        query.execute(db).await.map(drop)
    }

    /// For an erasure, which must not leave the ordering key behind.
    pub(super) async fn delete_empty_lines(&self, db: &mut PgConnection) -> sqlx::Result<()> {
        let lines = Vec::from_iter(self.lines.keys().cloned());
        crate::store::lines::delete_if_empty(db, &lines).await
    }
}
