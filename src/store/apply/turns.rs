//! Finds whose turn has come in the lines that a transaction has touched.
//!
//! Whoever changes a keyed message first takes its key's lock, so a line has one writer at a time.
//! Intake takes none, or callers of `enqueue` could deadlock.

use std::collections::BTreeSet;

use sqlx::PgConnection;
use uuid::Uuid;

use super::{Locked, Messages};
use crate::{
    model::{
        Catalog,
        lifecycle::{Change, TurnCame},
        topic,
    },
    store::column,
};

impl Locked {
    /// The subscription and key of each line that may now lack a head.
    fn touched_lines<'a>(&'a self, catalog: &'a Catalog) -> Vec<(&'a str, &'a str)> {
        let Self { stored, facts, .. } = self;
        let Some(ordering) = &facts.event.ordering else { return Vec::new() };
        let has_left = |name: &&String| stored.turn(name).is_some() && facts.turn(name).is_none();
        let left = stored.open.keys().filter(has_left);
        let joined = facts.open.keys().filter(|name| facts.is_held(name));
        // Later messages may have been waiting for this one to join, or to be cancelled.
        let awaited_in = facts.matching_lines(catalog).filter(|_| facts.publish != stored.publish);
        let names = left.chain(joined).map(String::as_str).chain(awaited_in);
        names.map(|name| (name, ordering.key.as_str())).collect()
    }
}

/// The first in a line gets its turn, unless an earlier message has yet to join. The relay works out
/// of order, but any message that was accepted before this one was sent is visible in the outbox.
/// One that failed before the subscription was added will never join by itself, and does not count.
pub(super) async fn that_have_come(
    db: &mut PgConnection,
    messages: &Messages,
    catalog: &Catalog,
) -> sqlx::Result<Vec<(Uuid, Change)>> {
    let touched = messages.values().flat_map(|message| message.touched_lines(catalog));
    let lines = Vec::from_iter(BTreeSet::from_iter(touched));
    if lines.is_empty() {
        return Ok(Vec::new());
    }
    let names = BTreeSet::from_iter(lines.iter().map(|(name, _)| *name));
    let subscriptions = names.into_iter().filter_map(|name| catalog.get(name));
    let bindings = Vec::from_iter(
        subscriptions.flat_map(|each| each.bindings.iter().map(|binding| (&each.name, binding))),
    );
    let query = sqlx::query_as(
        "SELECT message_id, name, ackgate.next_sequence()
        FROM unnest($1::text[], $2::text[]) AS line (name, key), LATERAL (
            SELECT message_id, place FROM ackgate.open_deliveries
            WHERE subscription = name AND ordering_key = key ORDER BY place LIMIT 1) AS first
        WHERE place > 0 AND NOT EXISTS (
            SELECT FROM ackgate.outbox
            WHERE ordering_key = key AND ordering_number < place AND isfinite(due_at) AND EXISTS (
                SELECT FROM ackgate.events, unnest($3::text[], $4::text[], $5::text[]) AS binding (owner, source, topic)
                WHERE id = outbox.message_id AND owner = name AND exchange = binding.source AND '.' || routing_key ~ topic
                OFFSET 0)
            OFFSET 0)",
    )
    .bind(column(&lines, |(name, _)| *name))
    .bind(column(&lines, |(_, key)| *key))
    .bind(column(&bindings, |(name, _)| name.as_str()))
    .bind(column(&bindings, |(_, binding)| binding.exchange.as_str()))
    .bind(column(&bindings, |(_, binding)| topic::regex(&binding.topic)));
    let change =
        |(id, subscription, sequence)| (id, Change::TurnCame(TurnCame { subscription, sequence }));
    Ok(query.fetch_all(db).await?.into_iter().map(change).collect())
}
