//! The short way from intake to the relay, and the pace between the two.
//!
//! While the relay keeps up, intake stores messages already claimed and hands them over in memory,
//! which spares Postgres the claim. If this process dies, those claims run out like any other.
//!
//! Accepting is cheaper than publishing, so senders that go as fast as they can would take the
//! relay's share of the machine and build a backlog without end. Hence the pace.

use std::time::{Duration, Instant};

use tokio::{sync::watch, time::timeout};

use super::{BATCH_BYTES, BATCH_ROWS};
use crate::model::Outgoing;

/// So a slow broker never brings intake much below 2,000 events a second, and light traffic is
/// not held up at all.
const LONGEST_WAIT_PER_EVENT: Duration = Duration::from_micros(500);
const LONGEST_WAIT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct HandOver(watch::Sender<State>);

#[derive(Default)]
struct State {
    copies: Vec<Outgoing>,
    bytes: usize,
    oldest: Option<Instant>,
    /// The last claim was full, so new messages must queue behind a backlog.
    is_behind: bool,
    /// Messages stored during that backlog, less those claimed since.
    lead: usize,
}

impl State {
    fn has_room(&self) -> bool {
        self.copies.len() + self.lead < BATCH_ROWS && self.bytes < BATCH_BYTES
    }
}

impl HandOver {
    pub fn is_open(&self) -> bool {
        let state = self.0.borrow();
        !state.is_behind && state.has_room()
    }

    pub fn is_empty(&self) -> bool {
        self.0.borrow().copies.is_empty()
    }

    pub fn put(&self, copies: Vec<Outgoing>) {
        self.0.send_modify(|state| {
            state.bytes += copies.iter().map(|copy| copy.payload.len()).sum::<usize>();
            state.copies.extend(copies);
            state.oldest.get_or_insert_with(Instant::now);
        });
    }

    /// All that is there, in id order, and for how long the first has been.
    pub fn take(&self) -> (Vec<Outgoing>, Duration) {
        let mut copies = Vec::new();
        let mut oldest = None;
        self.0.send_modify(|state| {
            (copies, oldest, state.bytes) =
                (std::mem::take(&mut state.copies), state.oldest.take(), 0)
        });
        copies.sort_unstable_by_key(|copy| copy.message_id);
        (copies, oldest.map(|since| since.elapsed()).unwrap_or_default())
    }

    pub fn note_claim(&self, messages: usize, is_full: bool) {
        self.0.send_modify(|state| {
            state.is_behind = is_full;
            state.lead = if is_full { state.lead.saturating_sub(messages) } else { 0 };
        });
    }

    /// Called after events are stored and answered, so the wait falls on those that come next.
    pub async fn keep_pace(&self, events: usize) {
        self.0.send_if_modified(|state| {
            state.lead =
                if state.is_behind { (state.lead + events).min(4 * BATCH_ROWS) } else { 0 };
            false
        });
        let patience = (LONGEST_WAIT_PER_EVENT * events as u32).min(LONGEST_WAIT);
        let _ = timeout(patience, self.0.subscribe().wait_for(State::has_room)).await;
    }
}
