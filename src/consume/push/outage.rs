//! Tells an endpoint that is down from one that chokes on a particular message.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;
use uuid::Uuid;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
/// Forgetting the suspects only gives each of them one more free try.
const MAX_SUSPECTS: usize = 10_000;

#[derive(Default)]
pub struct Outage {
    /// When the next message may be tried, and the pause after that.
    pause: Option<(Instant, Duration)>,
    cause: String,
    successes: u64,
    /// Messages that found the endpoint down, with the count of successes at the time.
    suspects: HashMap<Uuid, u64>,
}

impl Outage {
    pub fn paused_until(&self) -> Option<Instant> {
        self.pause.map(|(until, _)| until)
    }

    pub fn cause(&self) -> Option<String> {
        self.pause.map(|_| self.cause.clone())
    }

    /// Whether other messages have got through since this one last found the endpoint down.
    pub fn is_its_own_fault(&mut self, message_id: Uuid) -> bool {
        if self.suspects.len() >= MAX_SUSPECTS {
            self.suspects.clear();
        }
        self.suspects.insert(message_id, self.successes).is_some_and(|then| then < self.successes)
    }

    pub fn pause(&mut self, subscription: &str, error: &str, retry_after: Option<Duration>) {
        let now = Instant::now();
        self.cause = crate::model::limits::shortened(error, crate::model::limits::ERROR_BYTES);
        let (until, _) = self.pause.get_or_insert_with(|| {
            tracing::warn!(
                subscription,
                error = self.cause,
                "the endpoint is down; push is paused"
            );
            (now + FIRST_PAUSE, FIRST_PAUSE)
        });
        *until = (now + retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER)).max(*until);
    }

    /// A message is about to be tried; unless it gets through, the next waits twice as long.
    pub fn probe(&mut self) {
        if let Some((until, pause)) = &mut self.pause {
            *pause = (*pause * 2).min(LONGEST_PAUSE);
            *until = Instant::now() + *pause;
        }
    }

    pub fn note_success(&mut self, subscription: &str) {
        self.successes += 1;
        self.note_answer(subscription);
    }

    /// The endpoint is there, whatever it made of the message.
    pub fn note_answer(&mut self, subscription: &str) {
        if self.pause.take().is_some() {
            tracing::info!(subscription, "the endpoint is back; push goes on");
        }
    }
}
