//! The short way into one lane of the relay, and the pace of those who feed it.
//!
//! While the relay keeps up, whoever writes an outbox row writes it already claimed and hands it over
//! in memory, which spares Postgres the claim. If this process dies, those claims run out like any other.
//!
//! Storing is cheaper than publishing, so a writer that goes as fast as it can would take the relay's
//! share of the machine and build a backlog without end. Hence the pace.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

use crate::model::{Outgoing, limits::MIB};

/// The most that a worker of the relay takes at a time, which bounds how long the next message waits for one.
pub const BATCH_ROWS: usize = 1000;
pub const BATCH_BYTES: usize = MIB;
/// So a slow broker never brings a writer much below 2,000 messages a second, and light traffic is
/// not held up at all.
const LONGEST_WAIT_PER_MESSAGE: Duration = Duration::from_micros(500);
const LONGEST_WAIT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct HandOver {
    state: watch::Sender<State>,
    /// Postgres's NOTIFY would serialise commits.
    news: Notify,
}

#[derive(Default)]
struct State {
    /// Each with the time at which it was handed over.
    copies: VecDeque<(Outgoing, Instant)>,
    bytes: usize,
    /// The relay is running, and can publish.
    is_attended: bool,
    /// Rows that are due have been stored without a claim.
    has_unclaimed: bool,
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
        let state = self.state.borrow();
        state.is_attended && !state.is_behind && state.has_room()
    }

    pub fn is_empty(&self) -> bool {
        self.state.borrow().copies.is_empty()
    }

    /// Tells the relay of committed rows: these claimed ones, and perhaps others that it must claim.
    pub fn put(&self, copies: Vec<Outgoing>, has_unclaimed: bool) {
        if copies.is_empty() && !has_unclaimed {
            return;
        }
        self.edit(|state| {
            let now = Instant::now();
            state.bytes += copies.iter().map(|copy| copy.event.bytes()).sum::<usize>();
            state.copies.extend(copies.into_iter().map(|copy| (copy, now)));
            state.has_unclaimed |= has_unclaimed;
        });
        // Light traffic then stays with few workers, which record their answers together.
        self.news.notify_last();
    }

    /// Returns when there may be something to take or to claim.
    pub async fn wait(&self) {
        if self.is_empty() && !self.state.borrow().has_unclaimed {
            self.news.notified().await;
        }
    }

    /// Records whether the relay can publish. Returns and clears the request to claim.
    pub fn attend(&self, is_attended: bool) -> bool {
        let mut has_unclaimed = false;
        self.state.send_if_modified(|state| {
            has_unclaimed = std::mem::take(&mut state.has_unclaimed);
            std::mem::replace(&mut state.is_attended, is_attended) != is_attended
        });
        has_unclaimed
    }

    /// The oldest batch of what is there, and for how long its first has been.
    pub fn take(&self) -> (Vec<Outgoing>, Duration) {
        let (mut copies, mut waited, mut bytes) = (Vec::new(), Duration::ZERO, 0);
        self.state.send_modify(|state| {
            waited = state.copies.front().map(|(_, since)| since.elapsed()).unwrap_or_default();
            while copies.len() < BATCH_ROWS
                && bytes < BATCH_BYTES
                && let Some((copy, _)) = state.copies.pop_front()
            {
                bytes += copy.event.bytes();
                copies.push(copy);
            }
            state.bytes -= bytes;
        });
        if !self.is_empty() {
            self.news.notify_last();
        }
        (copies, waited)
    }

    pub fn note_claim(&self, messages: usize, is_full: bool) {
        self.state.send_modify(|state| {
            state.is_behind = is_full;
            state.lead = if is_full { state.lead.saturating_sub(messages) } else { 0 };
        });
        self.put(Vec::new(), is_full);
    }

    /// Waits a little if the relay is working, but falling behind. Called between two writes.
    pub async fn keep_pace(&self, messages: usize) {
        self.edit(|state| {
            state.lead =
                if state.is_behind { (state.lead + messages).min(4 * BATCH_ROWS) } else { 0 };
        });
        let patience = (LONGEST_WAIT_PER_MESSAGE * messages as u32).min(LONGEST_WAIT);
        let may_go_on = |state: &State| state.has_room() || !state.is_attended;
        let _ = timeout(patience, self.state.subscribe().wait_for(may_go_on)).await;
    }

    /// For a change that makes no room, so that no writer need be woken.
    fn edit(&self, change: impl FnOnce(&mut State)) {
        self.state.send_if_modified(|state| {
            change(state);
            false
        });
    }
}
