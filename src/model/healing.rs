//! The one rule that finds lost copies: a copy is lost if its queue has got past it, and still
//! nothing has been heard of it.
//!
//! A queue has got past a copy when it is empty, or when it hands out one that was sent later and
//! is no more urgent. A consumer that is slow or stopped shows neither sign, however far behind it is.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use chrono::{DateTime, Utc};

use super::limits;

const PRIORITIES: usize = limits::PRIORITY as usize + 1;
/// RabbitMQ 4.0 to 4.2 keep the messages from this priority up in a lane of their own, which gets
/// two turns in three. So a normal message can pass an older urgent one.
const URGENT: usize = 5;
/// So many normal messages in a row show that the urgent lane is empty. Three would do if this
/// instance saw all that the queue hands out.
const NORMAL_RUN: usize = 16;
/// The most sightings that are kept for one patience. A loss is noticed up to one gap between them later.
const SIGHTINGS_KEPT: u32 = 32;

/// A time for each priority.
pub type ByPriority = [Option<DateTime<Utc>>; PRIORITIES];

/// A copy has come out of its queue.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct HandOut {
    pub priority: i16,
    /// It was not in the queue before this time, if that is known.
    pub sent_after: Option<DateTime<Utc>>,
}

/// How far one queue has got.
#[derive(Default)]
pub struct Progress {
    /// What the hand-outs since the last look have shown.
    passed: ByPriority,
    normal_in_a_row: usize,
    sightings: [Sightings; PRIORITIES],
}

#[derive(Default)]
struct Sightings {
    /// When the queue was seen to have passed which time, oldest first.
    recent: VecDeque<(Instant, DateTime<Utc>)>,
    /// The latest time that it was seen to have passed at least one patience ago.
    long_passed: Option<DateTime<Utc>>,
    lost_before: Option<DateTime<Utc>>,
}

impl Progress {
    pub fn note(&mut self, HandOut { priority, sent_after }: HandOut) {
        let priority = usize::try_from(priority).unwrap_or(0).min(PRIORITIES - 1);
        self.normal_in_a_row = if priority < URGENT { self.normal_in_a_row + 1 } else { 0 };
        let end = if (1..NORMAL_RUN).contains(&self.normal_in_a_row) { URGENT } else { PRIORITIES };
        self.passed[priority..end].iter_mut().for_each(|passed| *passed = sent_after.max(*passed));
    }

    /// Takes stock, given the time at which the queue has just been found empty, if it has.
    ///
    /// A copy that the queue has passed may be in a consumer's prefetch, and goes back to the front
    /// if that consumer stops. So the queue must be seen past it twice, `patience` apart.
    pub fn look(&mut self, empty_at: Option<DateTime<Utc>>, patience: Duration, now: Instant) {
        for (passed, sightings) in self.passed.iter_mut().zip(&mut self.sightings) {
            let Some(passed) = passed.take().max(empty_at) else { continue };
            let Sightings { recent, long_passed, lost_before } = sightings;
            while let Some((_, time)) = recent.pop_front_if(|(at, _)| now - *at >= patience) {
                *long_passed = Some(time).max(*long_passed);
            }
            *lost_before = Some(passed).min(*long_passed).max(*lost_before);
            if recent.back().is_none_or(|(at, _)| now - *at >= patience / SIGHTINGS_KEPT) {
                recent.push_back((now, passed));
            }
        }
    }

    /// The copies that were expected in the queue before these times are lost.
    pub fn lost_before(&self) -> ByPriority {
        self.sightings.each_ref().map(|sightings| sightings.lost_before)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(15);

    fn time(second: usize) -> DateTime<Utc> {
        DateTime::UNIX_EPOCH + Duration::from_secs(second as u64)
    }

    /// The place of the copy that each kind of queue hands out next.
    fn next(kind: usize, queue: &[(usize, usize)], turn: usize) -> Option<usize> {
        let first_in_lane =
            |is_urgent| queue.iter().position(|(priority, _)| (*priority >= URGENT) == is_urgent);
        match kind {
            0 => (!queue.is_empty()).then_some(0),
            1 => first_in_lane(turn % 3 < 2).or(first_in_lane(turn % 3 == 2)),
            _ => (0..queue.len()).rev().max_by_key(|place| queue[*place].0),
        }
    }

    proptest! {
        #![proptest_config(crate::model::fuzz::config(300))]

        /// Each second some copies are sent and some are taken. The queue is first in first out,
        /// has two lanes, or is strict. A consumer that stops gives back what it had prefetched.
        #[test]
        fn no_copy_that_the_broker_still_has_is_ever_taken_for_lost(
            kind in 0..3usize,
            spells in prop::collection::vec(
                (1..40usize, prop::collection::vec(0..PRIORITIES, 0..6), 0..8usize), 1..12),
        ) {
            let (mut progress, start) = (Progress::default(), Instant::now());
            let (mut queue, mut second, mut turn) = (Vec::new(), 0, 0);
            for (seconds, sent, taken) in spells {
                for _ in 0..seconds {
                    second += 1;
                    queue.extend(sent.iter().map(|priority| (*priority, second)));
                    for _ in 0..taken {
                        let Some(place) = next(kind, &queue, turn) else { break };
                        let (priority, sent_at) = queue.remove(place);
                        progress.note(HandOut { priority: priority as i16, sent_after: Some(time(sent_at)) });
                        turn += 1;
                    }
                    let is_all_prefetched = queue.len() <= taken * 2 && kind == 0;
                    let empty_at = (queue.is_empty() || is_all_prefetched).then(|| time(second));
                    progress.look(empty_at, PATIENCE, start + Duration::from_secs(second as u64));
                    let is_held = |(priority, sent_at): &(usize, usize)| {
                        progress.lost_before()[*priority] <= Some(time(*sent_at))
                    };
                    // A consumer that sits on its prefetch for longer than the patience is not spared.
                    prop_assert!(is_all_prefetched || queue.iter().all(is_held));
                    if is_all_prefetched && !queue.iter().all(is_held) {
                        return Ok(());
                    }
                }
            }
        }
    }

    #[test]
    fn a_queue_that_is_never_empty_shows_a_loss_at_each_priority_that_it_has_passed() {
        let (mut progress, start) = (Progress::default(), Instant::now());

        for second in 1..=40 {
            progress.note(HandOut { priority: 4, sent_after: Some(time(second)) });
            progress.look(None, PATIENCE, start + Duration::from_secs(second as u64));
        }

        let [.., lower, same, _, _, _, _, urgent, _] = progress.lost_before();
        assert_eq!([lower, same, urgent], [None, Some(time(25)), Some(time(25))]);
    }
}
