//! The memory that requests in progress may hold between them.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::model::limits::{KIB, MIB};

const FOR_ANY_REQUEST: usize = 24 * MIB;
/// Kept back, so that a flood of large bodies does not shut out ordinary events.
const FOR_SMALL_REQUESTS: usize = 8 * MIB;
const SMALL: usize = 16 * KIB;

#[derive(Clone, Default)]
pub struct Budget {
    used: Arc<AtomicUsize>,
}

/// One request's part of the budget, given back on drop.
pub struct Share {
    budget: Budget,
    bytes: usize,
}

#[derive(Debug)]
pub struct Exhausted;

impl Budget {
    pub fn share(&self) -> Share {
        Share { budget: self.clone(), bytes: 0 }
    }
}

impl Share {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Called as bytes arrive, so that announcing a large body reserves nothing.
    pub fn grow(&mut self, more: usize) -> Result<(), Exhausted> {
        let by_others = self.budget.used.fetch_add(more, Relaxed) - self.bytes;
        self.bytes += more;
        let ceiling = FOR_ANY_REQUEST + if self.bytes <= SMALL { FOR_SMALL_REQUESTS } else { 0 };
        // Judged by what the others hold, so that a body larger than the budget can still pass.
        if by_others + self.bytes.min(FOR_ANY_REQUEST / 2) > ceiling {
            Err(Exhausted)
        } else {
            Ok(())
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}
