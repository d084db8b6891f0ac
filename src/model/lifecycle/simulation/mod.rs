//! Plays random stories against one message, with a pretend broker, relay, consumers and operator.
//!
//! `in_memory` runs the stories on the bare machine, and `store::tests` runs them on Postgres.
//! A ledger of what each party has done judges the status after every step. After the story all
//! goes well, and the message must then reach an end with no copy left behind.

mod in_memory;
mod stories;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
pub use stories::{Ending, Step, stories};

use super::*;
use crate::model::subscription::{Binding, Mode, Subscription};

pub const NAMES: [&str; 3] = ["plain", "pull", "receipts"];
const PULL: usize = 1;
const RETRIES: usize = 2;
const NOW: Duration = Duration::ZERO;

pub fn catalog() -> Catalog {
    let amqp = |receipts| Mode::Amqp { receipts, delivery_limit: 5 };
    let subscription = |(name, mode): (&str, Mode)| {
        Arc::new(Subscription {
            name: name.to_owned(),
            queue: name.to_owned(),
            queue_type: None,
            mode,
            retry: vec![Duration::from_secs(1); RETRIES],
            dead_letter_queue: false,
            receipt_timeout: NOW,
            ordered: false,
            pause: None,
            on_dead: Default::default(),
            bindings: [Binding { exchange: "events".to_owned(), topic: "#".to_owned() }].into(),
            delays: Default::default(),
        })
    };
    let modes = [amqp(false), Mode::Pull { lease: NOW }, amqp(true)];
    Catalog {
        subscriptions: NAMES.into_iter().zip(modes).map(subscription).collect(),
        ..Catalog::default()
    }
}

/// Where the message under test is kept.
pub trait Keeper {
    async fn facts(&mut self) -> Facts;
    async fn apply(&mut self, change: Change) -> Outcome;
    /// Claims the first publish, unless it is parked or gone, however far off it is due.
    async fn claim(&mut self) -> Option<DateTime<Utc>>;
    /// Takes the copies out of the outbox, and gives the subscription and attempt of each.
    async fn send_copies(&mut self) -> Vec<(String, i32)>;
}

/// One subscription, as its queue and its consumer know it.
#[derive(Default)]
struct Ledger {
    /// The attempt of each copy in the queue.
    queue: VecDeque<i32>,
    in_hand: Option<i32>,
    has_had_a_copy: bool,
    has_lost_a_copy: bool,
    failures_on_this_ladder: usize,
    resends_of_this_attempt: usize,
    is_consumed: bool,
    is_dead: bool,
    is_discarded: bool,
}

struct Play<'a, K> {
    keeper: &'a mut K,
    ledgers: [Ledger; 3],
    /// The answer that the relay has yet to record.
    answer: Option<PublishChange>,
    /// The status that the first publish alone would give.
    of_publish: Status,
}

pub async fn play(keeper: &mut impl Keeper, story: &[Step]) {
    let mut play =
        Play { keeper, ledgers: Default::default(), answer: None, of_publish: Status::Pending };
    for step in story {
        play.take(step).await;
    }
    play.take(&Step::Settle).await;
    // The operator replays only what the status shows to be failed, so that must be enough.
    if play.keeper.facts().await.status() == Status::Failed {
        play.take(&Step::Operate(PublishChange::Replayed { after: NOW })).await;
    }
    for step in [Step::Publish(None, [true; 3]), Step::Settle] {
        play.take(&step).await;
    }
    play.drain().await;
    for which in PULL..3 {
        if std::mem::take(&mut play.ledgers[which].has_lost_a_copy) {
            play.take(&Step::Heal(which)).await;
        }
    }
    play.drain().await;

    let facts = play.keeper.facts().await;
    assert!(
        !matches!(facts.publish, Publish::Unsent(_))
            && facts.unsent_copies.is_empty()
            && facts.open.is_empty(),
        "{facts:?}"
    );
    let ends = [Status::Consumed, Status::Dead, Status::Discarded, Status::Cancelled];
    assert!(ends.contains(&facts.status()), "{facts:?}");
    for ledger in play.ledgers.iter().filter(|_| play.of_publish == Status::Published) {
        assert!(ledger.has_had_a_copy || ledger.is_discarded, "a listed queue never got it");
    }
}

impl<K: Keeper> Play<'_, K> {
    async fn take(&mut self, step: &Step) {
        match step.clone() {
            Step::Publish(cause, queues) => self.publish(cause, queues).await,
            Step::Settle => self.settle().await,
            Step::SendCopies => {
                for (name, attempt) in self.keeper.send_copies().await {
                    self.ledgers[NAMES.iter().position(|each| *each == name).unwrap()]
                        .receive(attempt);
                }
            }
            Step::Take(which, is_kept) => self.hand_out(which, is_kept).await,
            Step::Finish(which, ending) => self.finish(which, ending).await,
            Step::Lose(which) => {
                self.ledgers[which].queue.clear();
                self.ledgers[which].has_lost_a_copy = true;
            }
            Step::Heal(which) => self.heal(which).await,
            Step::Operate(change) => self.operate(change).await,
            Step::OperateOn(which, change) => self.operate_on(which, change).await,
        }
        let facts = self.keeper.facts().await;
        assert_eq!(facts.status(), self.expected_status(), "after {step:?}: {facts:?}");
        let is_open =
            |which: &usize| facts.subscriptions.is_some() && !self.ledgers[*which].has_ended();
        let open = (PULL..3).filter(is_open).map(|which| NAMES[which]);
        assert!(facts.open.keys().eq(open), "after {step:?}: {facts:?}");
    }

    /// The consumers succeed with all that is on its way to them.
    async fn drain(&mut self) {
        self.take(&Step::SendCopies).await;
        for which in 0..3 {
            while self.ledgers[which].in_hand.is_some() || !self.ledgers[which].queue.is_empty() {
                self.take(&Step::Take(which, false)).await;
                self.take(&Step::Finish(which, Ending::Succeed)).await;
            }
        }
    }

    async fn heal(&mut self, which: usize) {
        let subscription = NAMES[which].to_owned();
        let missing = Missing { subscription, expected_before: DateTime::<Utc>::MAX_UTC };
        let outcome = self.keeper.apply(Change::Missing(missing)).await;
        let (Some(applied), ledger) = (outcome.applied(), &mut self.ledgers[which]) else { return };
        assert!(!ledger.has_ended(), "healed after its end");
        if applied.delivery_status == Some(DeliveryStatus::Dead) {
            assert!(which != PULL && ledger.resends_of_this_attempt == 3, "gave up too soon");
            ledger.is_dead = true;
        }
        ledger.resends_of_this_attempt += usize::from(applied.is_recovery);
        assert!(which == PULL || ledger.resends_of_this_attempt <= 3);
    }

    fn expected_status(&self) -> Status {
        let any = |holds: fn(&Ledger) -> bool| self.ledgers.iter().any(holds);
        let tracked = &self.ledgers[PULL..];
        match self.of_publish {
            Status::Cancelled | Status::Failed => self.of_publish,
            _ if any(|each| each.is_dead) => Status::Dead,
            _ if tracked.iter().any(|each| !each.is_consumed && !each.is_discarded) => {
                self.of_publish
            }
            _ if any(|each| each.is_discarded) => Status::Discarded,
            _ => Status::Consumed,
        }
    }

    /// Whether the change was applied. One that was not must leave no trace.
    async fn apply(&mut self, change: Change) -> bool {
        let before = self.keeper.facts().await;
        let is_applied = self.keeper.apply(change).await.applied().is_some();
        assert!(is_applied || self.keeper.facts().await == before);
        is_applied
    }

    /// Applies a change twice, since any message between two parties may be repeated.
    async fn apply_with_repeat(&mut self, change: Change) -> bool {
        let is_applied = self.apply(change.clone()).await;
        assert!(!self.apply(change.clone()).await, "a repeat counted: {change:?}");
        is_applied
    }

    async fn publish(&mut self, cause: Option<SetbackCause>, queues: [bool; 3]) {
        let Some(claim) = self.keeper.claim().await else { return };
        if let Some(overtaken) = self.answer.take() {
            assert!(!self.apply(Change::Publish(overtaken)).await, "a lost claim counted");
        }
        let maybe_sent =
            matches!(cause, None | Some(SetbackCause::QueueFull | SetbackCause::NoAnswer));
        let mut bound = Matched::default();
        for which in (0..3).filter(|which| maybe_sent && queues[*which]) {
            self.ledgers[which].receive(1);
            bound.add(NAMES[which], which >= PULL);
        }
        self.answer = Some(match cause {
            None => PublishChange::Confirmed { claim, bound },
            Some(cause) => {
                let setback = Setback { cause, error: "no".to_owned(), maybe_sent };
                PublishChange::NotConfirmed { claim, setback }
            }
        });
    }

    async fn settle(&mut self) {
        let Some(answer) = self.answer.take() else { return };
        let is_known_to_be_queued = self.keeper.facts().await.subscriptions.is_some();
        if self.apply_with_repeat(Change::Publish(answer.clone())).await {
            self.of_publish = match answer {
                PublishChange::NotConfirmed { setback, .. } => match setback.cause {
                    SetbackCause::Refused if !is_known_to_be_queued => Status::Failed,
                    SetbackCause::Refused | SetbackCause::Unroutable => Status::Unroutable,
                    _ => Status::Pending,
                },
                _ => Status::Published,
            };
        } else {
            assert_eq!(self.of_publish, Status::Discarded, "the broker's answer was lost");
        }
    }

    async fn hand_out(&mut self, which: usize, is_kept: bool) {
        let ledger = &mut self.ledgers[which];
        let Some(attempt) = ledger.queue.pop_front_if(|_| ledger.in_hand.is_none()) else { return };
        ledger.queue.extend(is_kept.then_some(attempt));
        let has_ended = ledger.has_ended();
        let arrival = report(which, DeliveryChange::Arrived { attempt, lease: NOW });
        if which != PULL || self.apply_with_repeat(arrival).await {
            assert!(which != PULL || !has_ended, "handed out after its end");
            self.ledgers[which].in_hand = Some(attempt);
        }
    }

    async fn finish(&mut self, which: usize, ending: Ending) {
        let Some(attempt) = self.ledgers[which].in_hand.take() else { return };
        let (error, retry) = (String::new(), ending != Ending::GiveUp);
        let change = match ending {
            // A consumer without receipts only acks the broker.
            Ending::Succeed if which < PULL => return,
            Ending::Succeed => DeliveryChange::Consumed { attempt: Some(attempt) },
            _ if which != PULL => DeliveryChange::Rejected { attempt: Some(attempt), error, retry },
            Ending::Release => DeliveryChange::Released { attempt, after: NOW },
            Ending::RunOut => DeliveryChange::LeaseRanOut { is_excused: false },
            Ending::Fail | Ending::GiveUp => {
                DeliveryChange::Nacked { attempt, error, retry: Retry::by_ladder_if(retry) }
            }
        };
        let is_applied = self.apply_with_repeat(report(which, change.clone())).await;
        let ledger = &mut self.ledgers[which];
        match change {
            DeliveryChange::Consumed { .. } => {
                (ledger.is_consumed, ledger.is_dead, ledger.is_discarded) = (true, false, false);
            }
            DeliveryChange::Released { .. } => {}
            _ if is_applied => {
                assert!(!ledger.has_ended(), "failed after its end");
                ledger.failures_on_this_ladder += 1;
                ledger.resends_of_this_attempt = 0;
                ledger.is_dead = !retry || ledger.failures_on_this_ladder > RETRIES;
            }
            _ => {}
        }
    }

    async fn operate(&mut self, change: PublishChange) {
        let shown = self.expected_status();
        let is_applied = self.apply_with_repeat(Change::Publish(change.clone())).await;
        match change {
            PublishChange::Replayed { .. } => {
                assert_eq!(is_applied, matches!(shown, Status::Failed | Status::Unroutable));
                self.of_publish = if is_applied { Status::Pending } else { self.of_publish };
            }
            PublishChange::Cancelled if is_applied => {
                assert!(!self.ledgers.iter().any(|each| each.has_had_a_copy), "cancelled too late");
                self.of_publish = Status::Cancelled;
            }
            PublishChange::Discarded if is_applied => {
                self.of_publish = Status::Discarded;
                self.ledgers.iter_mut().for_each(Ledger::discard);
            }
            _ => {}
        }
    }

    async fn operate_on(&mut self, which: usize, change: DeliveryChange) {
        // An operator sees only the deliveries that a message lists.
        if self.keeper.facts().await.subscriptions.is_none() {
            return;
        }
        let is_applied =
            self.apply(Change::Delivery(Report::new(NAMES[which], change.clone()))).await;
        let ledger = &mut self.ledgers[which];
        match change {
            DeliveryChange::Replayed { .. } => {
                assert_eq!(is_applied, ledger.is_dead);
                if is_applied {
                    (ledger.is_dead, ledger.failures_on_this_ladder) = (false, 0);
                    ledger.resends_of_this_attempt = 0;
                }
            }
            DeliveryChange::Discarded => ledger.discard(),
            _ => assert!(!is_applied || !ledger.has_ended()),
        }
    }
}

impl Ledger {
    fn receive(&mut self, attempt: i32) {
        self.queue.push_back(attempt);
        self.has_had_a_copy = true;
    }

    fn discard(&mut self) {
        (self.is_discarded, self.is_dead) = (!self.is_consumed, false);
    }

    fn has_ended(&self) -> bool {
        self.is_consumed || self.is_dead || self.is_discarded
    }
}

fn report(which: usize, change: DeliveryChange) -> Change {
    Change::Delivery(Report::from_queue(NAMES[which], change))
}
