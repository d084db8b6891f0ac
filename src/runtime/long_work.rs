//! Keeps long computations, such as parsing a large body, off the threads that serve requests.

use std::{sync::LazyLock, thread::available_parallelism};

use tokio::{sync::Semaphore, task::block_in_place};

use crate::model::limits::KIB;

/// Reading this much JSON takes about a millisecond at worst.
const LONG_FROM_BYTES: usize = 128 * KIB;
/// What such work allocates for a moment is in no budget, so only a few run at once.
const MOST_AT_ONCE: usize = 4;

/// Long work takes turns on half of the cores.
static TURNS: LazyLock<Semaphore> = LazyLock::new(|| {
    let cores = available_parallelism().map_or(1, usize::from);
    Semaphore::new((cores / 2).clamp(1, MOST_AT_ONCE))
});

/// Runs `work`, which costs about as much as reading so many bytes of JSON.
pub async fn run<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes < LONG_FROM_BYTES {
        return work();
    }
    let _turn = TURNS.acquire().await;
    block_in_place(work)
}
