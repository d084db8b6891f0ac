//! Storing events, and telling those who wait for them.

mod insert;

use std::time::Duration;

use insert::{Inserted, Routes, insert};
use sqlx::{Connection, PgConnection};
use uuid::Uuid;

use super::{
    Error, Result, Store,
    idempotency::{FirstUse, IdempotencyKey},
};
use crate::model::{Event, Outgoing, Source, subscription::Subscription};

pub struct NewMessage<'a> {
    pub id: Uuid,
    pub source: &'a Source,
    pub event: &'a Event,
}

/// Where new messages start out.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    /// Those that are neither scheduled nor expire are stored with a claim of this length, if there is one.
    Outbox { claim: Option<Duration> },
    /// Someone else has published them into this subscription's queue.
    Adopted(&'a Subscription),
}

impl Store {
    /// Stores every message with its outbox row and its deliveries, or none, and tells the relay and the
    /// waiting pulls. Fails as a race if an idempotency key is taken.
    pub async fn insert_messages(
        &self,
        messages: &[NewMessage<'_>],
        batch_keys: &mut [(IdempotencyKey<'_>, FirstUse)],
        start: Start<'_>,
    ) -> Result<()> {
        let mut catalog = self.catalog();
        loop {
            let routes = Routes::new(messages, &catalog, start);
            let insert = async |db: &mut PgConnection| {
                insert(db, messages, batch_keys, (&routes, catalog.version), start).await
            };
            let inserted = self.run(insert).await?;
            if inserted.are_keys_new && inserted.catalog_version == catalog.version {
                self.announce_insert(messages, &routes, &inserted, start);
                return Ok(());
            } else if !inserted.are_keys_new {
                return Err(Error::KeyTaken);
            }
            catalog = self.current_catalog().await?;
        }
    }

    fn announce_insert(
        &self,
        messages: &[NewMessage<'_>],
        routes: &Routes<'_>,
        inserted: &Inserted,
        start: Start<'_>,
    ) {
        let now = inserted.now;
        let leased = routes.subscriptions.iter().flatten().filter(|each| each.is_leased());
        leased.for_each(|each| self.signals.wake_pulls(&each.name));
        let Start::Outbox { claim } = start else { return };
        let is_behind = |key: &String| inserted.keys_behind.contains(key);
        let routed = messages.iter().zip(&routes.of_message).filter_map(|(new, route)| {
            Some((new, (*route)?))
                .filter(|_| !new.event.ordering_key.as_ref().is_some_and(is_behind))
        });
        let routed = Vec::from_iter(routed);
        let claimed = routed.iter().filter(|(new, _)| new.event.expiry.is_none());
        let claimed = claimed.filter_map(|(NewMessage { id, event, .. }, route)| {
            let (claimed_until, needs_no_queue) = (now + claim?, routes.needs_no_queue(*route));
            Some(Outgoing::first(*id, event, now, claimed_until, needs_no_queue))
        });
        let claimed = Vec::from_iter(claimed);
        let has_unclaimed = claimed.len() < routed.len() || inserted.has_copies;
        self.signals.live.put(claimed, has_unclaimed);
        if routed.len() < messages.len() {
            self.signals.unrouted.notify_one();
        }
    }

    /// Stores a made-up event and rolls it back, to see whether a real one could be stored.
    pub async fn rehearse_insert(&self) -> Result<()> {
        let (source, event) = (Source::anonymous(), Event::default());
        let messages = [NewMessage { id: Uuid::now_v7(), source: &source, event: &event }];
        let (catalog, start) = (self.current_catalog().await?, Start::Outbox { claim: None });
        let routes = Routes::new(&messages, &catalog, start);
        self.run(async |db| {
            let mut transaction = db.begin().await?;
            insert(&mut transaction, &messages, &mut [], (&routes, catalog.version), start).await?;
            transaction.rollback().await
        })
        .await
    }
}
