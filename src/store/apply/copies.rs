//! Puts the machine's new copies in the outbox.

use sqlx::PgConnection;

use super::{Locked, Messages};
use crate::{
    model::{
        Outgoing,
        lifecycle::{CLAIM_FOR, Turn},
    },
    runtime::hand_over::BATCH_BYTES,
    store::{column, outbox::Claimed},
};

/// The copies of one transaction that should go out at once.
#[derive(Default)]
pub(super) struct DueCopies {
    pub claimed: Vec<Outgoing>,
    pub has_unclaimed: bool,
}

impl DueCopies {
    pub async fn insert(
        &mut self,
        db: &mut PgConnection,
        messages: &Messages,
        may_claim: bool,
    ) -> sqlx::Result<()> {
        // A later change in the same transaction may have taken a copy back.
        let wanted =
            messages.iter().flat_map(|(id, Locked { copies, facts, payload_bytes, .. })| {
                let wanted =
                    copies.values().filter(|copy| facts.unsent_copies.contains(&copy.subscription));
                wanted.map(|copy| (*id, *payload_bytes, facts.turn(&copy.subscription), copy))
            });
        let rows = Vec::from_iter(wanted);
        if rows.is_empty() {
            return Ok(());
        }
        let due = rows.iter().filter(|(.., copy)| copy.after.is_zero());
        let due_bytes: usize = due.clone().map(|(_, bytes, ..)| *bytes as usize).sum();
        // A copy's time to live counts from its claim, so one that expires must not wait in memory.
        let may_claim =
            may_claim && due.clone().all(|(id, ..)| messages[id].facts.event.expires_at.is_none());
        let claim = (may_claim && due_bytes <= BATCH_BYTES).then_some(CLAIM_FOR.as_secs_f64());
        self.has_unclaimed |= claim.is_none() && due.count() > 0;
        let query = sqlx::query(
            "WITH added AS (
                INSERT INTO ackgate.outbox (message_id, subscription, exchange, attempt, due_at, resend, payload_bytes,
                    sequence, claimed_until)
                SELECT id, name, exchange, attempt, now() + make_interval(secs => after), true, bytes,
                    sequence, CASE after WHEN 0 THEN now() + make_interval(secs => $8) END
                FROM unnest($1::uuid[], $2::integer[], $3::text[], $4::text[], $5::integer[], $6::float8[], $7::bigint[])
                    AS given (id, bytes, name, exchange, attempt, after, sequence)
                RETURNING message_id, subscription, attempt, exchange, setbacks, was_nacked, claimed_until, sequence
            )
            SELECT added.*, events.*, (SELECT version FROM ackgate.catalog_version) AS catalog_version
            FROM added, LATERAL (
                SELECT routing_key, payload, priority, correlation_id, headers, properties, traceparent, accepted_at,
                    expires_at, ordering_key, greatest(accepted_at, deliver_at) AS due_at
                FROM ackgate.events WHERE id = message_id OFFSET 0) AS events
            WHERE claimed_until IS NOT NULL",
        )
        .bind(column(&rows, |(id, ..)| *id))
        .bind(column(&rows, |(_, bytes, ..)| *bytes))
        .bind(column(&rows, |(.., copy)| copy.subscription.as_str()))
        .bind(column(&rows, |(.., copy)| copy.exchange.as_str()))
        .bind(column(&rows, |(.., copy)| copy.attempt))
        .bind(column(&rows, |(.., copy)| copy.after.as_secs_f64()))
        .bind(column(&rows, |(_, _, turn, _)| turn.and_then(Turn::sequence)))
        .bind(claim);
        self.claimed.extend(Claimed::read(&query.fetch_all(db).await?)?.copies);
        Ok(())
    }
}
