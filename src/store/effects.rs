//! What a discard or an erasure does in each subscription, and which copies it cannot reach.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Result, Store, Use, column, dry_runs::Target};
use crate::model::subscription::Subscription;

#[derive(Serialize, Deserialize, ToSchema, sqlx::FromRow)]
pub struct Effect {
    #[schema(examples("billing"))]
    pub subscription: String,
    /// The unfinished or dead deliveries that the call ends.
    pub discarded: i64,
    /// The messages of which RabbitMQ or a consumer may still hold a copy. The call cannot take those back.
    pub out_of_reach: i64,
}

/// At most one for each subscription, in the order of their names.
#[derive(Default, Serialize, Deserialize)]
pub struct Effects(pub Vec<Effect>);

impl Effects {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, more: Self) {
        for effect in more.0 {
            match self.0.binary_search_by(|known| known.subscription.cmp(&effect.subscription)) {
                Ok(at) => {
                    self.0[at].discarded += effect.discarded;
                    self.0[at].out_of_reach += effect.out_of_reach;
                }
                Err(at) => self.0.insert(at, effect),
            }
        }
    }
}

impl Store {
    /// An erasure is about every copy, so it also counts those of deliveries that were discarded earlier.
    /// `with_untracked` adds the copies that the targets' messages have in untracked queues.
    pub async fn effects_of_ending(
        &self,
        targets: &[Target],
        is_erasure: bool,
        with_untracked: bool,
    ) -> Result<Effects> {
        let catalog = self.catalog();
        let names = |test: fn(&Subscription) -> bool| {
            let passing = catalog.subscriptions.iter().filter(|each| test(each));
            Vec::from_iter(passing.map(|each| each.name.as_str()))
        };
        let query = sqlx::query_as(
            "WITH reached AS (
                SELECT id, subscription, status, attempts, due_at, bool_or(name = subscription) AS is_named,
                    bool_or(name = '') AS stops_publish,
                    bool_or(history ? 'is_withdrawn') AS is_withdrawn,
                    bool_or(history ? 'failures' AND history ? 'operations') AS may_have_died,
                    -- A retry that was sent again may have an earlier copy in a wait queue.
                    bool_or(status <> 'retrying' AND attempts > coalesce((history ->> 'ladder_start')::integer, 0)) AS was_retrying
                FROM unnest($1::uuid[], $2::text[]) AS target (id, name), LATERAL (
                    SELECT subscription, status, attempts, due_at, history FROM ackgate.delivery_states
                    WHERE message_id = id AND (name IN ('', subscription) OR $7 AND status = 'untracked') OFFSET 0
                ) AS delivery
                GROUP BY 1, 2, 3, 4, 5
            ), effects AS (
                SELECT subscription,
                    count(*) FILTER (WHERE status IN ('held', 'queued', 'processing', 'retrying', 'dead')
                        OR status = 'untracked' AND (is_named OR stops_publish AND is_unsent)) AS discarded,
                    count(*) FILTER (WHERE status = 'processing'
                        OR subscription = ANY ($4) AND NOT is_unsent
                            AND (status IN ('queued', 'retrying', 'untracked') OR $3 AND is_withdrawn)
                        OR subscription = ANY ($6) AND (status = 'dead' OR $3 AND may_have_died)) AS out_of_reach
                FROM reached, LATERAL (
                    -- No copy for the current attempt is in the queue before this time.
                    SELECT coalesce(
                        (SELECT sent_after FROM ackgate.deliveries WHERE message_id = id AND subscription = reached.subscription),
                        due_at) AS sent_after
                ) AS earliest, LATERAL (
                    -- A copy that has never left the outbox is stopped there. The first publish is for all bound
                    -- queues at once, so it goes on unless the whole message ends.
                    SELECT NOT was_retrying AND sent_after >= due_at AND EXISTS (
                        SELECT FROM ackgate.outbox WHERE message_id = id AND (subscription <> '' OR stops_publish)
                            AND subscription = CASE WHEN reached.subscription = ANY ($5) AND reached.attempts = 0
                                AND sent_after <= now() THEN '' ELSE reached.subscription END
                            AND NOT maybe_sent AND NOT was_nacked AND claimed_until IS NULL OFFSET 0) AS is_unsent
                ) AS copy
                GROUP BY subscription
            )
            SELECT * FROM effects WHERE discarded + out_of_reach > 0",
        )
        .bind(column(targets, |target| target.message_id))
        .bind(column(targets, |target| target.subscription.as_str()))
        .bind(is_erasure)
        .bind(names(|each| !each.is_leased()))
        .bind(names(Subscription::is_bound_to_exchange))
        .bind(names(|each| each.dead_letter_queue))
        .bind(with_untracked);
        self.read(Use::Query, async |db| query.fetch_all(db).await.map(Effects)).await
    }
}
