//! How many messages to lease. A quick endpoint would spend most of its time waiting for the next
//! lease, so it gets some ahead; a slow one gets none, and so strands none.

use std::time::{Duration, Instant};

/// About as many are leased ahead as the endpoint finishes in this time.
const AHEAD: Duration = Duration::from_millis(100);
const MOST_AHEAD: usize = 250;

#[derive(Default)]
pub struct Load {
    /// Leased, and not yet answered.
    pub in_hand: usize,
    /// When the current spell began, and how many finished in it and in the one before.
    spell: Option<Instant>,
    finished: usize,
    finished_before: usize,
}

impl Load {
    pub fn finish_one(&mut self) {
        self.in_hand -= 1;
        if !self.is_spell_within(AHEAD) {
            self.finished_before = if self.is_spell_within(2 * AHEAD) { self.finished } else { 0 };
            (self.spell, self.finished) = (Some(Instant::now()), 0);
        }
        self.finished += 1;
    }

    pub fn room(&self, concurrency: usize) -> usize {
        let ahead = if self.is_spell_within(2 * AHEAD) { self.finished_before } else { 0 };
        (concurrency + ahead.min(MOST_AHEAD)).saturating_sub(self.in_hand)
    }

    fn is_spell_within(&self, time: Duration) -> bool {
        self.spell.is_some_and(|began| began.elapsed() < time)
    }
}
