//! The stories, played on the bare machine.

use proptest::prelude::*;

use super::*;

struct InMemory {
    facts: Facts,
    copies: BTreeMap<String, i32>,
    catalog: Catalog,
    now: DateTime<Utc>,
}

impl Keeper for InMemory {
    async fn facts(&mut self) -> Facts {
        self.facts.clone()
    }

    async fn apply(&mut self, change: Change) -> Outcome {
        let outcome = self.facts.apply(&change, Context { catalog: &self.catalog, now: self.now });
        let copies = outcome.applied().into_iter().flat_map(|applied| &applied.copies);
        self.copies.extend(copies.map(|copy| (copy.subscription.clone(), copy.attempt)));
        outcome
    }

    async fn claim(&mut self) -> Option<DateTime<Utc>> {
        let Publish::Unsent(unsent @ Unsent { due_at: Some(_), .. }) = &mut self.facts.publish
        else {
            return None;
        };
        self.now += Duration::from_secs(1);
        unsent.maybe_sent |= unsent.claimed_until.replace(self.now).is_some();
        Some(self.now)
    }

    async fn send_copies(&mut self) -> Vec<(String, i32)> {
        let unsent = std::mem::take(&mut self.facts.unsent_copies);
        unsent.into_iter().map(|name| (name.clone(), self.copies[&name])).collect()
    }
}

proptest! {
    #![proptest_config(crate::model::fuzz::config(2000))]

    #[test]
    fn no_story_gives_a_wrong_status_or_strands_a_message(story in stories()) {
        let now = DateTime::UNIX_EPOCH;
        let facts = Facts {
            event: EventFacts { exchange: "events".to_owned(), priority: 4, ..EventFacts::default() },
            publish: Publish::Unsent(Unsent { due_at: Some(now), ..Unsent::default() }),
            ..Facts::default()
        };
        let mut keeper = InMemory { facts, copies: BTreeMap::new(), catalog: catalog(), now };
        futures_util::FutureExt::now_or_never(play(&mut keeper, &story)).unwrap();
    }
}
