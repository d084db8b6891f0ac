//! How long a job has watched something without a gap.
//!
//! A job that has just started, or has been cut off from a server, may have missed what it watches for. So it
//! concludes nothing from silence until it has watched for long enough.

use std::time::{Duration, Instant};

pub struct Watch {
    longest_gap: Duration,
    since: Instant,
    last_look: Instant,
}

impl Watch {
    pub fn new(longest_gap: Duration) -> Self {
        let now = Instant::now();
        Self { longest_gap, since: now, last_look: now }
    }

    /// Records a look, and returns how long the watch has lasted without a gap.
    pub fn look(&mut self) -> Duration {
        let now = Instant::now();
        if now - std::mem::replace(&mut self.last_look, now) > self.longest_gap {
            self.since = now;
        }
        now - self.since
    }

    pub fn restart(&mut self) {
        *self = Self::new(self.longest_gap);
    }
}
