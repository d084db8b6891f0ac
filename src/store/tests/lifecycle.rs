//! The state machine's stories, played on Postgres.

use std::time::Duration;

use chrono::{DateTime, Utc};
use proptest::{
    strategy::{Strategy, ValueTree},
    test_runner::TestRunner,
};
use uuid::Uuid;

use super::new_store;
use crate::{
    model::{
        Event, Outgoing, Source, fuzz,
        lifecycle::{
            Change, Context, Facts, Outcome, Publish, PublishChange,
            simulation::{self, Keeper},
        },
    },
    store::{
        Store,
        apply::read,
        events::{NewMessage, Start},
        outbox::{Claim, Lane},
    },
};

struct InPostgres<'a> {
    store: &'a Store,
    id: Uuid,
    claimed: Option<Outgoing>,
    plain_confirms: usize,
}

impl InPostgres<'_> {
    /// Claims either the first publish or the copies, as if their time had come.
    async fn claim_rows(&self, is_first: bool) -> Vec<Outgoing> {
        let is_wanted = format!("(subscription = '') = {is_first}");
        self.store
            .sql(&format!(
                "UPDATE ackgate.outbox SET due_at = CASE WHEN {is_wanted} THEN now() ELSE now() + '1h' END,
                    claimed_until = claimed_until - CASE WHEN {is_wanted} THEN interval '1h' ELSE '0' END
                WHERE due_at < 'infinity'"
            ))
            .await;
        let mut copies = Vec::new();
        for lane in [Lane::Fresh, Lane::Resend] {
            let claim = Claim { lane, rows: 10, bytes: 1000, duration: Duration::from_secs(600) };
            copies.extend(self.store.claim(&claim, &mut Default::default()).await.unwrap().copies);
        }
        copies
    }

    /// Tries the relay's shortcut. If it takes the message, it must do just what the machine would.
    async fn confirm_plainly(&mut self, change: &Change) -> Option<Outcome> {
        let catalog = self.store.catalog();
        let matched = catalog.matching("events", "a");
        let mut expected = self.facts().await;
        let copy = self.claimed.as_ref()?;
        let plain = PublishChange::Confirmed { claim: copy.claimed_until, bound: matched.clone() };
        if *change != Change::Publish(plain) {
            return None;
        }
        let copies = [(copy, matched)];
        assert_eq!(
            self.store.confirm_plainly(&copies, Uuid::nil()).await.unwrap(),
            [self.id].into()
        );
        let left = self.store.confirm_plainly(&copies, catalog.version).await.unwrap();
        let facts = self.facts().await;
        if !left.is_empty() {
            assert_eq!(facts, expected);
            return None;
        }
        let Publish::Confirmed { at: now } = facts.publish else { panic!("{facts:?}") };
        let outcome = expected.apply(change, Context { catalog: &catalog, now });
        assert_eq!(facts, expected);
        self.plain_confirms += 1;
        Some(outcome)
    }
}

impl Keeper for InPostgres<'_> {
    /// Also checks that the stored status is the one that follows from the facts.
    async fn facts(&mut self) -> Facts {
        let anything = [(self.id, Change::Publish(PublishChange::Cancelled))];
        let snapshot = self.store.run(async |db| read::lock(db, &anything).await).await;
        let message = snapshot.unwrap().unwrap().messages.remove(&self.id).unwrap();
        assert_eq!(message.stored_status, message.facts.status());
        message.facts
    }

    async fn apply(&mut self, change: Change) -> Outcome {
        match self.confirm_plainly(&change).await {
            Some(outcome) => outcome,
            None => self.store.apply(&[(self.id, change)]).await.unwrap().remove(0).unwrap(),
        }
    }

    async fn claim(&mut self) -> Option<DateTime<Utc>> {
        Some(self.claimed.insert(self.claim_rows(true).await.pop()?).claimed_until)
    }

    async fn send_copies(&mut self) -> Vec<(String, i32)> {
        let copies = self.claim_rows(false).await;
        self.store.confirm_copies(&Vec::from_iter(&copies), None).await.unwrap();
        copies.into_iter().map(|copy| (copy.subscription, copy.attempt.unwrap())).collect()
    }
}

#[tokio::test]
async fn no_story_gives_a_wrong_status_or_strands_an_outbox_row() {
    let store = new_store().await;
    for subscription in simulation::catalog().subscriptions {
        store.record_subscription(&subscription, None).await.unwrap();
    }
    store.current_catalog().await.unwrap();
    let (source, mut plain_confirms) = (Source::anonymous(), 0);
    let event = Event {
        exchange: "events".into(),
        routing_key: "a".to_owned(),
        priority: 4,
        ..Event::default()
    };
    let mut runner = TestRunner::new(fuzz::config(150));
    for case in 0..runner.config().cases {
        let mut story = simulation::stories().new_tree(&mut runner).unwrap().current();
        // Gives the shortcut a starting state of every kind: whatever the story does until it settles.
        if case % 2 == 0 {
            story.retain(|step| {
                !matches!(step, simulation::Step::Publish(..) | simulation::Step::Settle)
            });
            story.insert(0, simulation::Step::Publish(None, [true; 3]));
        }
        let id = Uuid::now_v7();
        let new = [NewMessage { id, source: &source, event: &event }];
        store.insert_messages(&new, &mut [], Start::Outbox { claim: None }).await.unwrap();
        let mut keeper = InPostgres { store: &store, id, claimed: None, plain_confirms: 0 };
        println!("{story:?}");

        simulation::play(&mut keeper, &story).await;

        plain_confirms += keeper.plain_confirms;
    }
    assert!(plain_confirms > 20);
}
