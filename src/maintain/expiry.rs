//! The job that removes the subscriptions that nobody has read for their `expires_after`.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use crate::{
    model::{Source, subscription::Subscription},
    runtime::{
        job::{Job, Run},
        watch::Watch,
    },
    store::{
        Store,
        catalog::{Edit, Records},
        pruning::Revision,
    },
    subscriptions::{Declared, Topology},
};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A longer gap between two passes suggests an outage of the gateway, Postgres or the broker, which
/// may have kept consumers away.
const LONGEST_GAP: Duration = Duration::from_secs(3);
/// After such a gap, consumers get this long to come back, or their `expires_after` if that is
/// shorter.
const TIME_TO_RETURN: Duration = Duration::from_secs(300);

pub struct Expirer {
    store: Store,
    topology: Arc<Topology>,
    watch: Watch,
    /// The queue's depth at the last pass, for each subscription in mode `amqp`.
    depths: HashMap<String, u32>,
    /// The subscriptions that have been read. A name stays here until Postgres has recorded the read.
    read: HashSet<String>,
}

impl Expirer {
    pub fn new(store: Store, topology: Arc<Topology>) -> Self {
        let watch = Watch::new(LONGEST_GAP);
        Self { store, topology, watch, depths: HashMap::new(), read: HashSet::new() }
    }

    /// A consumer that polls with `basic.get` is not in the queue's consumer count, so a queue that
    /// has got shorter counts as read too. So does a queue that cannot be inspected.
    fn has_amqp_consumers(&mut self, subscription: &Subscription, declared: &Declared) -> bool {
        let found = declared.queues.get(&subscription.name).and_then(|queue| queue.found);
        found.is_none_or(|found| {
            let before = self.depths.insert(subscription.name.clone(), found.messages);
            found.consumers > 0 || before > Some(found.messages)
        })
    }
}

impl Job for Expirer {
    fn name(&self) -> &'static str {
        "expiry"
    }

    async fn pass(&mut self, _: &Run) -> anyhow::Result<Duration> {
        let (catalog, declared) = (self.store.catalog(), self.topology.declared().ok());
        self.read.extend(self.store.signals.take_read());
        self.depths.retain(|name, _| catalog.get(name).is_some());
        let expiring =
            Vec::from_iter(catalog.subscriptions.iter().filter(|it| it.expires_after.is_some()));
        for each in &expiring {
            let amqp = declared.as_ref().filter(|_| !each.is_leased());
            // A paused subscription counts as read, because whoever paused it means to come back
            // for its messages.
            if each.pause().is_some() || amqp.is_some_and(|it| self.has_amqp_consumers(each, it)) {
                self.read.insert(each.name.clone());
            }
        }
        let being_read = Vec::from_iter(self.read.iter().map(String::as_str));
        let mut unread = match expiring.is_empty() {
            true => Vec::new(),
            false => self.store.unread_subscriptions(&being_read).await?,
        };
        self.read.clear();

        if declared.is_none() {
            self.watch.restart();
        }
        let watched_for = self.watch.look();
        unread.retain(|Revision { name, .. }| {
            let period = catalog.get(name).and_then(|it| it.expires_after);
            period.is_some_and(|period| watched_for >= period.min(TIME_TO_RETURN))
        });
        if !unread.is_empty() {
            let decide = |records: &Records| {
                let edit = |Revision { name, changed_at }: &Revision| {
                    let record = records.get(name).filter(|it| it.changed_at == *changed_at)?;
                    Some(Edit::removing(&record.subscription, &Source::expiry(), "remove"))
                };
                anyhow::Ok(unread.iter().filter_map(edit).collect())
            };
            self.store.edit_records(decide).await?;
        }
        Ok(LOOK_EVERY)
    }
}
