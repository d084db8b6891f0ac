//! Storing events, and telling those who wait for them.

mod insert;

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use insert::{Inserted, Routes, insert};
use sqlx::{Connection, PgConnection};
use uuid::Uuid;

use super::{
    Error, Result, Store,
    apply::News,
    idempotency::{FirstUse, IdempotencyKey},
};
use crate::model::{
    Catalog, Event, Expiry, Outgoing, Source, lifecycle::EventFacts, subscription::Subscription,
};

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

fn facts(event: &Event, ordering_number: Option<i64>, now: DateTime<Utc>) -> EventFacts {
    EventFacts {
        exchange: event.exchange.to_string(),
        routing_key: event.routing_key.clone(),
        priority: event.priority.into(),
        payload_bytes: event.payload.len() as i32,
        due_at: now,
        expires_at: event.expiry.map(|expiry| match expiry {
            Expiry::At(time) => time,
            Expiry::After(ttl) => now + ttl,
        }),
        ordering_key: event.ordering_key.clone(),
        ordering_number,
    }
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
            let (inserted, news) =
                self.insert_routed(messages, batch_keys, (&routes, &catalog), start).await?;
            if inserted.has_stored(&catalog) {
                self.announce_insert(messages, &routes, &inserted, start, news);
                return Ok(());
            } else if !inserted.are_keys_new {
                return Err(Error::KeyTaken);
            }
            catalog = self.current_catalog().await?;
        }
    }

    /// One statement, unless an ordered subscription wants some of the messages.
    async fn insert_routed(
        &self,
        messages: &[NewMessage<'_>],
        batch_keys: &mut [(IdempotencyKey<'_>, FirstUse)],
        (routes, catalog): (&Routes<'_>, &Arc<Catalog>),
        start: Start<'_>,
    ) -> Result<(Inserted, News)> {
        let joins_lines = matches!(start, Start::Outbox { .. })
            && (0..routes.subscriptions.len()).any(|route| routes.has_ordered(route));
        let work = async |db: &mut PgConnection| {
            let inserted =
                insert(db, messages, batch_keys, (routes, catalog.version), start).await?;
            let mut news = News::default();
            if joins_lines && inserted.has_stored(catalog) {
                let ordered = inserted
                    .routed(messages, routes)
                    .filter(|(_, route, _)| routes.has_ordered(*route));
                let events = Vec::from_iter(
                    ordered
                        .map(|(new, _, number)| (new.id, facts(new.event, number, inserted.now))),
                );
                news = self.join_lines(db, &events, catalog).await?;
            }
            Ok((inserted, news))
        };
        if joins_lines { self.run_atomically(work).await } else { self.run(work).await }
    }

    fn announce_insert(
        &self,
        messages: &[NewMessage<'_>],
        routes: &Routes<'_>,
        inserted: &Inserted,
        start: Start<'_>,
        mut news: News,
    ) {
        let Inserted { now, catalog_version, .. } = *inserted;
        let leased = routes.subscriptions.iter().flatten().filter(|each| each.is_leased());
        let is_adopted = matches!(start, Start::Adopted(_));
        news.ready.extend(
            leased.filter(|each| is_adopted || !each.ordered).map(|each| each.name.clone()),
        );
        self.signals.announce(news);
        let Start::Outbox { claim } = start else { return };
        let routed = Vec::from_iter(inserted.routed(messages, routes));
        let claimed = routed.iter().filter(|(new, ..)| new.event.expiry.is_none()).filter_map(
            |(new, route, _)| {
                let needs_no_queue = routes.needs_no_queue(*route);
                Some(Outgoing::first(
                    new.id,
                    new.event,
                    now,
                    now + claim?,
                    catalog_version,
                    needs_no_queue,
                ))
            },
        );
        let claimed = Vec::from_iter(claimed);
        let has_unclaimed = claimed.len() < routed.len();
        self.signals.fresh.put(claimed, has_unclaimed);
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
