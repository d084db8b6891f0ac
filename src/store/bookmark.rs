//! Lets a job that polls an index by time begin where it left off.
//!
//! A deleted row stays in the index until a vacuum, and no vacuum can take it while an older snapshot is
//! open, as during a `pg_dump`. A scan from the start then walks past more such rows each time. So most
//! scans begin at the bookmark. A row can still turn up behind it, such as one whose claim has run out,
//! so some begin at the start: all of them while that is cheap, and fewer the longer it takes.

use std::time::{Duration, Instant};

use super::Result;

/// A row bears the time at which its transaction began, and is seen only once that has committed.
const OVERLAP: Duration = Duration::from_secs(1);
/// The rest after a scan from the start is this many times as long as the scan.
const REST: u32 = 50;
const LONGEST_REST: Duration = Duration::from_secs(30);

/// It counts in ages rather than times, so the database's clock need not agree with ours.
pub struct Bookmark {
    placed_at: Instant,
    /// How far back it lay then.
    age: Duration,
    next_from_start: Instant,
    last_cost: Duration,
}

impl Default for Bookmark {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            placed_at: now,
            age: Duration::ZERO,
            next_from_start: now,
            last_cost: Duration::ZERO,
        }
    }
}

impl Bookmark {
    /// `scan` is told how many seconds to look back, or `None` for all the way. If it stops short of
    /// the present, it gives the age in seconds of its last row.
    pub(super) async fn scan<T>(
        &mut self,
        scan: impl AsyncFnOnce(Option<f64>) -> Result<(T, Option<f64>)>,
    ) -> Result<T> {
        let started = Instant::now();
        let is_from_start = started >= self.next_from_start;
        let look_back = self.age + (started - self.placed_at) + OVERLAP;
        let result = scan((!is_from_start).then_some(look_back.as_secs_f64())).await;
        if is_from_start {
            // One slow scan may be Postgres's own trouble, and so may any that fails.
            let cost =
                std::mem::replace(&mut self.last_cost, started.elapsed()).min(self.last_cost);
            let rest = if result.is_ok() { cost * REST } else { cost };
            self.next_from_start = Instant::now() + rest.min(LONGEST_REST);
        }
        let (found, age) = result?;
        let age = Duration::try_from_secs_f64(age.unwrap_or_default()).unwrap_or_default();
        (self.placed_at, self.age) = (started, age);
        Ok(found)
    }
}
