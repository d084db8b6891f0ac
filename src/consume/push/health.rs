//! What one instance makes of an endpoint's answers: when to call it, and what becomes of a message.

use std::time::Duration;

use tokio::time::Instant;
use uuid::Uuid;

use super::{
    answer::{Answer, Kind},
    blame::Blame,
    pace::Pace,
};
use crate::model::lifecycle::{DeliveryChange, Holder, Retry};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Below this chance, a message's refusals are put down to the message, and do not slow the endpoint.
const SUSPECT: f64 = 0.02;
/// Below these it uses an attempt. Sound messages get 429 all the time, so that takes more proof.
const GUILTY_OF_OUTAGE: f64 = 0.002;
const GUILTY_OF_429: f64 = 0.000_002;
/// A message that is turned away again waits this much longer each time, up to ten times this.
const HOLD_BACK: Duration = Duration::from_millis(100);
/// An endpoint that has failed on this many messages in a row is more likely broken than they are. Going
/// on at full speed would use up a whole queue's attempts, and the other subscriptions' share of Postgres.
const BROKEN_AFTER: usize = 1000;
/// How many messages a broken endpoint gets, and how often, until one succeeds.
const RATION: (usize, Duration) = (50, Duration::from_millis(100));

#[derive(Default)]
pub struct EndpointHealth {
    /// During an outage: when the next message may try the endpoint, and the pause after that.
    outage: Option<(Instant, Duration)>,
    /// From a `Retry-After`. No success ends this early.
    not_before: Option<Instant>,
    last_error: String,
    failures_in_a_row: usize,
    next_ration: Option<Instant>,
    pace: Pace,
    blame: Blame,
}

impl EndpointHealth {
    /// Why nothing is getting through, if that is so.
    pub fn pause(&self) -> Option<String> {
        let is_paused = self.outage.is_some() || self.pace.is_stalled();
        let is_held = || self.held_for() > LONGEST_PAUSE;
        (is_paused || is_held()).then(|| match self.last_error.as_str() {
            "" => "the endpoint has asked for a pause with Retry-After".to_owned(),
            error => error.to_owned(),
        })
    }

    pub fn held_for(&self) -> Duration {
        self.not_before.map_or(Duration::ZERO, |until| until - Instant::now())
    }

    pub fn hold_for(&mut self, time: Duration) {
        self.not_before = self.not_before.max(Some(Instant::now() + time));
    }

    /// How many messages to lease now, or how long to wait. In an outage one message at a time finds
    /// out whether the endpoint is back, and unless it gets through the next waits twice as long.
    pub fn allowance(&mut self) -> Result<usize, Duration> {
        let now = Instant::now();
        let is_broken = self.failures_in_a_row >= BROKEN_AFTER;
        let until = self.not_before.max(self.outage.map(|(until, _)| until));
        let until = until.max(self.next_ration.filter(|_| is_broken));
        if let Some(until) = until.filter(|until| *until > now) {
            return Err(until - now);
        }
        let mut allowed = self.pace.allowance(now)?;
        if is_broken {
            (allowed, self.next_ration) = (allowed.min(RATION.0), Some(now + RATION.1));
        }
        let Some((until, pause)) = &mut self.outage else { return Ok(allowed) };
        *pause = (*pause * 2).min(LONGEST_PAUSE);
        *until = now + *pause;
        Ok(1)
    }

    pub fn is_down(&self) -> bool {
        self.outage.is_some()
    }

    /// Whether a message that is in hand may go now, since much may have happened while it waited.
    pub fn admit(&mut self, is_probe: bool) -> bool {
        self.held_for().is_zero()
            && (is_probe || !self.is_down())
            && self.pace.admit(Instant::now())
    }

    pub fn note(
        &mut self,
        subscription: &str,
        message_id: Uuid,
        holder: Holder,
        answer: Answer,
    ) -> DeliveryChange {
        let (Answer { kind, error, retry_after }, now) = (answer, Instant::now());
        let by_ladder = Retry::ByLadder { at_least: retry_after };
        if kind != Kind::Down && self.outage.take().is_some() {
            tracing::info!(subscription, "the endpoint is back; push goes on");
        }
        let guilty = match kind {
            Kind::TooManyRequests => GUILTY_OF_429,
            Kind::Down => GUILTY_OF_OUTAGE,
            Kind::Success | Kind::Failure | Kind::FinalFailure => {
                self.blame.note_handled(message_id);
                self.pace.note_passed(now);
                self.count_failures(subscription, kind == Kind::Success);
                return match kind {
                    Kind::Success => DeliveryChange::Consumed { holder },
                    Kind::Failure => DeliveryChange::Nacked { holder, error, retry: by_ladder },
                    _ => DeliveryChange::Nacked { holder, error, retry: Retry::Never },
                };
            }
        };
        let (record, have_others_passed) = self.blame.note_turned_away(message_id);
        if have_others_passed && record.chance < guilty {
            return DeliveryChange::Nacked { holder, error, retry: by_ladder };
        }
        if record.chance >= SUSPECT {
            self.slow_down(subscription, kind, error, retry_after);
        }
        // The jitter keeps a message from meeting the same moment of the endpoint's second each time.
        let hold_back =
            (HOLD_BACK * (record.tries - 1).min(10)).mul_f64(rand::random_range(0.5..1.5));
        DeliveryChange::Released { holder, after: retry_after + hold_back }
    }

    fn count_failures(&mut self, subscription: &str, has_succeeded: bool) {
        if has_succeeded && self.failures_in_a_row >= BROKEN_AFTER {
            tracing::info!(subscription, "the endpoint has succeeded again; push is at full speed");
        }
        self.failures_in_a_row = if has_succeeded { 0 } else { self.failures_in_a_row + 1 };
        if self.failures_in_a_row == BROKEN_AFTER {
            tracing::warn!(subscription, "the endpoint fails on every message; push is slowed");
        }
    }

    fn slow_down(&mut self, subscription: &str, kind: Kind, error: String, retry_after: Duration) {
        let now = Instant::now();
        self.hold_for(retry_after);
        if kind == Kind::TooManyRequests {
            self.pace.note_refused(now);
        } else if self.outage.is_none() {
            // The answer's body may quote a message, and a log cannot be erased.
            let error =
                if error.starts_with("HTTP ") { &error[.."HTTP 503".len()] } else { &error };
            tracing::warn!(subscription, error, "the endpoint is down; push is paused");
            self.outage = Some((now + FIRST_PAUSE, FIRST_PAUSE));
        }
        self.last_error = error;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_that_fails_on_everything_is_rationed_until_it_succeeds() {
        let mut health = EndpointHealth::default();
        let answer = |health: &mut EndpointHealth, kind, times| {
            for _ in 0..times {
                let answer = Answer { kind, error: String::new(), retry_after: Duration::ZERO };
                health.note("orders", Uuid::nil(), Holder::Unnamed, answer);
            }
            health.allowance()
        };

        assert_eq!(answer(&mut health, Kind::Failure, BROKEN_AFTER - 1), Ok(usize::MAX));
        assert_eq!(answer(&mut health, Kind::Failure, 1), Ok(RATION.0));
        health.next_ration = health.next_ration.map(|at| at + Duration::from_secs(3600));
        assert!(health.allowance().is_err());
        assert_eq!(answer(&mut health, Kind::Success, 1), Ok(usize::MAX));
    }
}
