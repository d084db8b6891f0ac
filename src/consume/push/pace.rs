//! Finds the rate that an endpoint takes, from its 429s.
//!
//! At each 429 the pace falls to the rate at which requests have lately got through. It then rises
//! with each success, slowly at first, until the next 429. Instances need not share anything for
//! this, because their rates add up to the endpoint's.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

/// Long enough to even out an endpoint that counts by the second.
const MEMORY: Duration = Duration::from_secs(3);
const SHORTEST_MEASURE: Duration = Duration::from_millis(100);
/// In requests a second. A slower endpoint gets probes that it refuses, or names a `Retry-After`.
const SLOWEST: f64 = 1.0;
/// After this many seconds' worth of successes with no 429, there is no pace any more.
const FREE_AFTER: f64 = 30.0;

#[derive(Default)]
pub struct Pace {
    /// When each answer within `MEMORY` came, and whether it was anything but a 429.
    answers: VecDeque<(Instant, bool)>,
    limit: Option<Limit>,
}

struct Limit {
    /// In requests a second.
    measured: f64,
    passed_since: f64,
    /// The requests that may be made at `counted_at`.
    credit: f64,
    counted_at: Instant,
}

impl Limit {
    fn rate(&self) -> f64 {
        self.measured * (1.0 + (self.passed_since / self.measured).powi(2) / 10.0)
    }

    /// Up to a second's worth is saved, which makes up for the pause of a `Retry-After`.
    fn credit(&mut self, now: Instant) -> &mut f64 {
        let earned = self.rate() * (now - self.counted_at).as_secs_f64();
        (self.credit, self.counted_at) = ((self.credit + earned).min(self.rate()), now);
        &mut self.credit
    }
}

impl Pace {
    pub fn note_passed(&mut self, now: Instant) {
        self.remember(true, now);
        self.limit.take_if(|limit| {
            limit.passed_since += 1.0;
            limit.passed_since > limit.measured * FREE_AFTER
        });
    }

    pub fn note_refused(&mut self, now: Instant) {
        self.remember(false, now);
        let passed = self.answers.iter().filter(|(_, has_passed)| *has_passed).count();
        let time = (now - self.answers[0].0).max(SHORTEST_MEASURE);
        let measured = (passed as f64 / time.as_secs_f64()).max(SLOWEST);
        self.limit = Some(Limit { measured, passed_since: 0.0, credit: 0.0, counted_at: now });
    }

    fn remember(&mut self, has_passed: bool, now: Instant) {
        while self.answers.pop_front_if(|(at, _)| now - *at > MEMORY).is_some() {}
        self.answers.push_back((now, has_passed));
    }

    /// Whether the endpoint has lately refused everything.
    pub fn is_stalled(&self) -> bool {
        self.limit.is_some() && self.answers.iter().all(|(_, has_passed)| !has_passed)
    }

    /// How many requests may be made now, or how long it is until one may.
    pub fn allowance(&mut self, now: Instant) -> Result<usize, Duration> {
        let Some(limit) = &mut self.limit else { return Ok(usize::MAX) };
        match *limit.credit(now) {
            credit if credit >= 1.0 => Ok(credit as usize),
            credit => Err(Duration::from_secs_f64((1.0 - credit) / limit.rate())),
        }
    }

    /// False if this request would be too many.
    pub fn admit(&mut self, now: Instant) -> bool {
        let Some(credit) = self.limit.as_mut().map(|limit| limit.credit(now)) else { return true };
        let is_admitted = *credit >= 1.0;
        *credit -= f64::from(is_admitted);
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two instances with endless work, for 30 s by a pretend clock. Gives the passed and the refused.
    fn play(limit: f64, counts_by_the_second: bool, retry_after_ms: u64) -> (f64, f64) {
        let start = Instant::now();
        let mut instances = [(Pace::default(), 0), (Pace::default(), 0)];
        let (mut budget, mut passed, mut refused) = (1.0_f64, 0.0, 0.0);
        for ms in 0..30_000 {
            budget = match counts_by_the_second {
                true if ms % 1000 == 0 => limit,
                true => budget,
                false => (budget + limit / 1000.0).min(limit),
            };
            let now = start + Duration::from_millis(ms);
            for turn in 0..10 {
                let (pace, not_before) = &mut instances[turn % 2];
                if ms < *not_before || !pace.admit(now) {
                    continue;
                }
                if budget >= 1.0 {
                    (budget, passed) = (budget - 1.0, passed + 1.0);
                    pace.note_passed(now);
                } else {
                    (refused, *not_before) = (refused + 1.0, ms + retry_after_ms);
                    pace.note_refused(now);
                }
            }
        }
        (passed, refused)
    }

    #[test]
    fn two_instances_find_the_pace_of_each_kind_of_limit() {
        for limit in [5.0, 50.0, 500.0] {
            for case in [(true, 0), (false, 0), (true, 1000), (false, 1000)] {
                let (passed, refused) = play(limit, case.0, case.1);
                assert!(
                    passed > 0.8 * 30.0 * limit && refused < passed / 2.0,
                    "{limit} {case:?}: {passed} {refused}"
                );
            }
        }
    }
}
