//! Lets a job that polls an index by time begin where it left off.
//!
//! A deleted row stays in the index until a vacuum, and no vacuum can take it while an older snapshot is
//! open, as during a `pg_dump`. A scan from the start then walks past more such rows each time. So most
//! scans begin at the bookmark. A row can still turn up behind it, such as one whose claim has run out,
//! so some begin at the start: all of them while that is cheap, and fewer the longer it takes.

use std::time::{Duration, Instant};

use sqlx::{Row, postgres::PgRow};

use super::Result;

/// A row bears the time at which its transaction began, and is seen only once that has committed.
const OVERLAP: Duration = Duration::from_secs(1);
/// The rest after a scan from the start is this many times as long as the scan.
const REST: u32 = 200;
const LONGEST_REST: Duration = Duration::from_secs(30);

/// It counts in ages rather than times, so the database's clock need not agree with ours. A scan may go
/// through several lanes of an index one after another, and then has a place in each.
pub struct Bookmark<const LANES: usize = 1> {
    /// When each was placed, and how far back it lay then.
    places: [(Instant, Duration); LANES],
    next_from_start: Instant,
    last_cost: Duration,
}

/// How far a scan has got. By default it has reached the present in every lane.
#[derive(Default)]
pub(super) struct Reached {
    /// The lanes in which the next scan must begin earlier, each with that age in seconds.
    pub ages: Vec<(usize, f64)>,
    /// The scan ended in the last of those lanes, and has not seen the ones after it.
    pub is_cut_short: bool,
}

impl Reached {
    /// For a scan whose rows each have an `age`, and the `place` of their lane from 1.
    pub fn by_rows(rows: &[PgRow], is_full: bool) -> Self {
        let position = |row: &PgRow| (row.get::<i64, _>("place") as usize - 1, row.get("age"));
        Self::up_to(rows.last().filter(|_| is_full).map(position))
    }

    /// For a scan that is full if it has a `last` row, of this lane and age.
    fn up_to(last: Option<(usize, f64)>) -> Self {
        Self { ages: Vec::from_iter(last), is_cut_short: last.is_some() }
    }

    pub fn last_lane(&self) -> Option<usize> {
        self.ages.last().filter(|_| self.is_cut_short).map(|(lane, _)| *lane)
    }
}

impl<const LANES: usize> Default for Bookmark<LANES> {
    fn default() -> Self {
        let now = Instant::now();
        let places = [(now, Duration::MAX); LANES];
        Self { places, next_from_start: now, last_cost: Duration::ZERO }
    }
}

impl<const LANES: usize> Bookmark<LANES> {
    /// `scan` is told how many seconds to look back in each lane, or `None` for all the way.
    pub(super) async fn scan_lanes<T>(
        &mut self,
        scan: impl AsyncFnOnce([Option<f64>; LANES]) -> Result<(T, Reached)>,
    ) -> Result<T> {
        let started = Instant::now();
        let is_from_start = started >= self.next_from_start;
        let look_back = self.places.map(|(placed_at, age)| {
            let look_back = age.checked_add(started - placed_at + OVERLAP)?;
            (!is_from_start).then_some(look_back.as_secs_f64())
        });
        let result = scan(look_back).await;
        if is_from_start {
            // One slow scan may be Postgres's own trouble, and so may any that fails.
            let cost =
                std::mem::replace(&mut self.last_cost, started.elapsed()).min(self.last_cost);
            let rest = if result.is_ok() { cost * REST } else { cost };
            self.next_from_start = Instant::now() + rest.min(LONGEST_REST);
        }
        let (found, reached) = result?;
        self.places[..reached.last_lane().unwrap_or(LANES)].fill((started, Duration::ZERO));
        for (lane, age) in reached.ages {
            self.places[lane] = (started, Duration::try_from_secs_f64(age).unwrap_or_default());
        }
        Ok(found)
    }

    /// For a caller that will scan this lane last from now on.
    pub(super) fn move_to_back(&mut self, lane: usize) {
        self.places[lane..].rotate_left(1);
    }
}

impl Bookmark {
    /// If `scan` stops short of the present, it gives the age in seconds at which the next must begin.
    pub(super) async fn scan<T>(
        &mut self,
        scan: impl AsyncFnOnce(Option<f64>) -> Result<(T, Option<f64>)>,
    ) -> Result<T> {
        self.scan_lanes(async |[look_back]| {
            let (found, age) = scan(look_back).await?;
            Ok((found, Reached::up_to(age.map(|age| (0, age)))))
        })
        .await
    }
}
