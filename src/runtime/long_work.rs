//! Keeps long computations, such as parsing a large body, off the threads that serve requests.

use std::{sync::LazyLock, thread::available_parallelism};

use tokio::{sync::Semaphore, task::block_in_place};

use crate::model::limits::KIB;

/// Reading this much JSON takes about a millisecond at worst.
const LONG_FROM_BYTES: usize = 128 * KIB;
/// What such work allocates for a moment is in no budget, so only a few run at once.
const MOST_AT_ONCE: usize = 2;

/// Each kind of long work takes turns on half of the cores, so that none queues behind another.
pub struct LongWork(LazyLock<Semaphore>);

pub static REQUESTS: LongWork = LongWork::new();
/// Anyone can send these.
pub static WEBHOOKS: LongWork = LongWork::new();
/// The leases in a pull's answer are already running.
pub static ANSWERS: LongWork = LongWork::new();

impl LongWork {
    const fn new() -> Self {
        Self(LazyLock::new(|| {
            let cores = available_parallelism().map_or(1, usize::from);
            Semaphore::new((cores / 2).clamp(1, MOST_AT_ONCE))
        }))
    }

    /// Runs `work`, which costs about as much as reading so many bytes of JSON.
    pub async fn run<T>(&self, bytes: usize, work: impl FnOnce() -> T) -> T {
        if bytes < LONG_FROM_BYTES {
            return work();
        }
        let _turn = self.0.acquire().await;
        block_in_place(work)
    }
}
