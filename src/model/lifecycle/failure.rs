//! What follows a failed attempt. A dead letter should mean that the message is bad, so three rules decide:
//!
//! - **The ladder.** Each failure waits for the next delay of `retry`, and the one after the last is final.
//! - **An outage** suspends the ladder's end, and its own end gives each waiting delivery a fresh ladder. That is
//!   called sparing it. Bad messages among good ones look like many short outages, so there is a limit.
//! - **Isolation.** When a worker dies, all that it held fails without an answer, and any of them may be the
//!   cause. Such a *suspect* is parked until it can be tried with no other suspect beside it.

use std::time::Duration;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::{NewCopy, Retry, Streak, transition::Transition};
use crate::model::{
    DeliveryStatus::{Dead, Retrying},
    Event, limits,
};

pub const MOST_SPARINGS: usize = 3;
/// After an outage, what was waiting comes due within this time.
pub const RECOVERY_SPREAD: Duration = Duration::from_secs(3);
/// The bounds on the time between two tries in an outage.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(300);
/// A parked suspect's `due_at` is put off by this, which is far beyond any real delay. So nothing that goes by the
/// clock needs to know of isolation.
pub const PARKED_FOR: Duration = Duration::from_secs(1000 * 365 * 24 * 3600);
/// A copy cannot be taken out of a wait queue, so bringing its retry forward makes a duplicate. Only a longer wait
/// than this is worth one.
const LONGEST_WAIT_IN_BROKER: Duration = Duration::from_secs(60);

/// A number from 0 to 1 that sets a message apart from those that failed with it. An id ends in random bits.
fn jitter(message_id: Uuid) -> f64 {
    f64::from(message_id.as_u128() as u16) / f64::from(u16::MAX)
}

fn scaled(time: Duration, factor: f64) -> Duration {
    Duration::from_millis(time.mul_f64(factor).as_millis() as u64)
}

impl Transition<'_> {
    /// For a failure that the consumer has reported or caused.
    pub fn fail_in_streak(
        &mut self,
        (message_id, streak): (Uuid, &mut Streak),
        attempt: i32,
        error: &str,
        retry: Retry,
    ) {
        streak.note_failure(message_id, None, self.now);
        // The end of an outage passes over a delivery that is due or leased, which is therefore spared here.
        self.spare_if_waiting_at(streak.recovered_at);
        let is_protected = self.may_be_spared() && !self.subscription.retry.is_empty();
        let outage = self.time_in_outage(streak).filter(|_| is_protected);
        self.fail_with(message_id, outage, attempt, error, retry);
    }

    /// For a failure that says nothing about the consumer.
    pub fn fail(&mut self, attempt: i32, error: &str, retry: Retry) {
        self.fail_with(Uuid::nil(), None, attempt, error, retry);
    }

    /// `outage` is how long an outage has kept the delivery waiting, if that protects it.
    fn fail_with(
        &mut self,
        message_id: Uuid,
        outage: Option<Duration>,
        attempt: i32,
        error: &str,
        retry: Retry,
    ) {
        let (ladder, history) = (&self.subscription.retry, &mut self.delivery.history);
        let rung = (attempt - history.current_ladder_start() - 1).max(0) as usize;
        let is_unanswered =
            matches!(retry, Retry::Unanswered { .. }) && self.subscription.is_tracked();
        let was_unanswered = std::mem::replace(&mut history.was_unanswered, is_unanswered);
        if rung > ladder.len() {
            history.make_room_in_an_outage();
        }
        history.add_failure(attempt, error, self.now);
        (history.resends, history.is_suspect, history.not_before) = (0, false, None);
        (self.delivery.attempts, self.delivery.sent_after) = (attempt, None);
        self.applied.is_failure = true;

        let own_delay = match (ladder.get(rung).copied(), outage) {
            (None, None) => return self.die(attempt, error),
            (Some(delay), None) => delay,
            (Some(delay), Some(_)) => delay.min(LONGEST_INTERVAL),
            (None, Some(waited)) => {
                self.interval_in_outage(message_id, waited, ladder.last().copied())
            }
        };
        let is_on_ladder = rung < ladder.len();
        let (delay, asked_for) = match retry {
            Retry::Never => return self.die(attempt, error),
            Retry::After(delay) if is_on_ladder => (delay, delay),
            // Those that failed together should not come back together.
            Retry::Unanswered { at_least } if is_unanswered && is_on_ladder => {
                (scaled(own_delay, 1.0 + jitter(message_id) / 2.0).max(at_least), at_least)
            }
            Retry::After(at_least)
            | Retry::ByLadder { at_least }
            | Retry::Unanswered { at_least } => (own_delay.max(at_least), at_least),
        };
        let history = &mut self.delivery.history;
        history.not_before = (!asked_for.is_zero()).then(|| self.now + asked_for);
        // A worker may die once for any reason, so that is not worth isolation unless only one try is left.
        history.is_suspect = is_unanswered && (was_unanswered || rung + 1 >= ladder.len());
        if history.is_suspect {
            return self.wait(Retrying, PARKED_FOR + delay);
        }
        self.wait(Retrying, delay);
        // The end of the outage will bring a longer wait forward, which it can do only in the outbox.
        if outage.is_none() || delay <= RECOVERY_SPREAD {
            self.wait_in_broker(delay);
        }
    }

    fn die(&mut self, attempt: i32, error: &str) {
        self.enter(Dead, Duration::ZERO);
        // A dead letter's copy is a record, and never expires.
        let record = NewCopy {
            exchange: self.subscription.dead_exchange(),
            attempt,
            after: Duration::ZERO,
            expires_at: None,
            error: Some(limits::storable(error)),
        };
        self.copy = Some(self.subscription.dead_letter_queue.then_some(record));
    }

    /// A TTL expires only at the head of a queue, where urgent messages would keep the others waiting. So a wait
    /// queue holds one priority, and all other retries wait in the outbox. So do those that expire, since a
    /// message's own TTL would not outlast a wait queue.
    fn wait_in_broker(&mut self, delay: Duration) {
        let (delivery, subscription) = (&mut *self.delivery, self.subscription);
        if let Some(Some(copy)) = &mut self.copy
            && subscription.delays.contains(&delay)
            && delivery.expires_at.is_none()
            && delivery.priority() == i16::from(Event::DEFAULT_PRIORITY)
        {
            (copy.exchange, copy.after) = (subscription.wait_queue(delay), Duration::ZERO);
            // In a line, the duplicate would come out of order.
            if subscription.ordered || subscription.is_tracked() && delay <= LONGEST_WAIT_IN_BROKER
            {
                delivery.history.not_before = Some(delivery.due_at);
            }
        }
    }

    /// The message never reached the endpoint, so it gets its attempt back for as long as `outage_limit` lasts.
    pub fn fail_to_connect(&mut self, (message_id, streak): (Uuid, &mut Streak), error: &str) {
        streak.note_failure(message_id, Some(&limits::storable(error)), self.now);
        match self.time_in_outage(streak) {
            None => self.fail(self.delivery.attempts, error, Retry::by_ladder_if(true)),
            Some(waited) => {
                self.delivery.attempts -= 1;
                self.wait(Retrying, self.interval_in_outage(message_id, waited, None));
            }
        }
    }

    /// `None` outside an outage, and once this delivery has waited for `outage_limit`.
    fn time_in_outage(&self, streak: &Streak) -> Option<Duration> {
        let since = streak.failing_since?.max(self.delivery.open_since);
        let waited = (self.now - since).to_std().unwrap_or_default();
        (waited < self.subscription.outage_limit).then_some(waited)
    }

    fn interval_in_outage(
        &self,
        message_id: Uuid,
        waited: Duration,
        last_rung: Option<Duration>,
    ) -> Duration {
        let grown = (waited / 3).max(last_rung.unwrap_or_default()).max(SHORTEST_INTERVAL);
        let longest = LONGEST_INTERVAL.min(self.subscription.outage_limit - waited);
        scaled(grown, 1.0 + jitter(message_id) / 2.0).min(longest)
    }

    fn may_be_spared(&self) -> bool {
        self.delivery.history.spared_after.len() < MOST_SPARINGS
            && !self.subscription.outage_limit.is_zero()
    }

    /// Gives a fresh ladder if the last failure on this one was no later than the end of an outage.
    fn spare_if_waiting_at(&mut self, recovered_at: Option<DateTime<Utc>>) {
        let may_be_spared = self.may_be_spared();
        let history = &mut self.delivery.history;
        let last = history.failures.last().filter(|last| Some(last.at) <= recovered_at);
        let attempt = last.map(|last| last.attempt).filter(|_| may_be_spared);
        let attempt = attempt.filter(|attempt| *attempt > history.current_ladder_start());
        history.spared_after.extend(attempt);
    }

    /// Brings a retry forward at the end of an outage. False if the delivery is to wait as it does.
    pub fn recover(&mut self, message_id: Uuid, recovered_at: DateTime<Utc>) -> bool {
        let history = &self.delivery.history;
        let asked_for = history.not_before.and_then(|time| (time - self.now).to_std().ok());
        let delay = scaled(RECOVERY_SPREAD, jitter(message_id)).max(asked_for.unwrap_or_default());
        let has_failed_since = history.failures.last().is_some_and(|last| last.at > recovered_at);
        if has_failed_since || !self.may_be_spared() || self.now + delay >= self.delivery.due_at {
            return false;
        }
        self.spare_if_waiting_at(Some(recovered_at));
        self.delivery.history.is_suspect = false;
        self.wait(Retrying, delay);
        true
    }
}
