//! All that can happen to a message in one subscription. `delivery.rs` says what follows from each.

use std::time::Duration;

use chrono::{DateTime, Utc};

/// Says that something has happened to a message in one subscription.
#[derive(Debug, Clone, PartialEq)]
pub struct Report {
    pub subscription: String,
    pub change: DeliveryChange,
    /// The message gains a delivery in the subscription if it has none. That opens it to the subscription's keys.
    pub joins_subscription: bool,
}

/// Where `attempt` is absent, the current attempt is meant.
#[derive(Debug, Clone, PartialEq)]
pub enum DeliveryChange {
    /// The gateway has read a copy from the queue, and would hand it out.
    Arrived {
        attempt: i32,
        lease: Duration,
    },
    Extended {
        attempt: i32,
        lease: Duration,
    },
    Consumed {
        attempt: Option<i32>,
    },
    /// The holder of the lease failed.
    Nacked {
        attempt: i32,
        error: String,
        retry: Retry,
    },
    /// An AMQP consumer failed.
    Rejected {
        attempt: Option<i32>,
        error: String,
        retry: bool,
    },
    /// The gateway has taken a copy from the queue, but nobody is there to have it.
    HandedBack {
        attempt: i32,
    },
    /// The broker took a copy out of the queue, over a TTL or a length limit.
    Dropped {
        attempt: i32,
        error: String,
    },
    /// The lease ends through no fault of the consumer's, so the attempt is given back.
    Released {
        attempt: i32,
        after: Duration,
    },
    /// The lease was seen to have run out. If that is excused, it counts as a release.
    LeaseRanOut {
        is_excused: bool,
    },
    /// A dead delivery starts again, on a fresh ladder.
    Replayed {
        after: Duration,
    },
    /// A delivery that was consumed before this time starts again, on a fresh ladder.
    Reprocessed {
        consumed_before: DateTime<Utc>,
        after: Duration,
    },
    /// An operator wants the awaited copy sent again.
    SentAgain {
        after: Duration,
    },
    Discarded,
}

/// When a failed delivery is tried again, if its ladder has a delay left.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Retry {
    Never,
    /// After the ladder's delay, or after this time if that is longer.
    ByLadder {
        at_least: Duration,
    },
    /// After this time, in place of the ladder's delay.
    After(Duration),
}

impl Retry {
    pub fn by_ladder_if(is_wanted: bool) -> Self {
        if is_wanted { Self::ByLadder { at_least: Duration::ZERO } } else { Self::Never }
    }
}

impl DeliveryChange {
    /// Whether this can happen only to the head of a line. A stray copy must start nothing.
    pub(super) fn needs_the_turn(&self) -> bool {
        !matches!(self, Self::Consumed { .. } | Self::Discarded) && !self.reopens()
    }

    pub(super) fn reopens(&self) -> bool {
        matches!(self, Self::Replayed { .. } | Self::Reprocessed { .. })
    }

    /// Whether the copy that this change sends is for a new attempt, rather than the same one again.
    pub(super) fn begins_another_attempt(&self) -> bool {
        use DeliveryChange::{LeaseRanOut, Nacked, Rejected};
        matches!(self, Nacked { .. } | Rejected { .. } | LeaseRanOut { is_excused: false })
            || self.reopens()
    }
}

impl Report {
    pub fn new(subscription: &str, change: DeliveryChange) -> Self {
        Self { subscription: subscription.to_owned(), change, joins_subscription: false }
    }

    /// A report that comes from a copy in the subscription's own queue.
    pub fn from_queue(subscription: &str, change: DeliveryChange) -> Self {
        Self { joins_subscription: true, ..Self::new(subscription, change) }
    }
}
