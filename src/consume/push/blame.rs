//! Tells an endpoint that turns everything away from one that turns away a particular message.
//!
//! Each time a message is turned away, the share of the other requests that were turned away since
//! its last try says how likely that was by chance. Once its bad luck is beyond belief, the message
//! is to blame.

use std::collections::HashMap;

use uuid::Uuid;

/// Forgetting the messages only gives each of them some more free tries.
const MOST_REMEMBERED: usize = 100_000;
/// Refusals come in bursts, so no single one is ever this surprising.
const LEAST_CHANCE: f64 = 0.1;

#[derive(Default)]
pub struct Blame {
    /// All answers so far, and those of them that turned a message away.
    answers: u64,
    turned_away: u64,
    messages: HashMap<Uuid, Record>,
}

#[derive(Clone, Copy)]
pub struct Record {
    /// How likely it is that a sound message would have been turned away so often.
    pub chance: f64,
    pub tries: u32,
    /// The counts just after its last try.
    answers: u64,
    turned_away: u64,
}

impl Blame {
    /// The endpoint has dealt with the message, whatever it made of it.
    pub fn note_handled(&mut self, message_id: Uuid) {
        self.answers += 1;
        self.messages.remove(&message_id);
    }

    /// Also says whether other messages have been handled since this one's last try.
    pub fn note_turned_away(&mut self, message_id: Uuid) -> (Record, bool) {
        if self.messages.len() >= MOST_REMEMBERED {
            self.messages.clear();
        }
        let (answers, turned_away) = (self.answers, self.turned_away);
        let record = self.messages.entry(message_id).or_insert(Record {
            chance: 1.0,
            tries: 0,
            answers,
            turned_away,
        });
        let (others, others_turned_away) =
            (answers - record.answers, turned_away - record.turned_away);
        let have_others_passed = others > others_turned_away;
        if have_others_passed {
            record.chance *=
                ((others_turned_away + 1) as f64 / (others + 2) as f64).max(LEAST_CHANCE);
        }
        (self.answers, self.turned_away) = (answers + 1, turned_away + 1);
        (record.answers, record.turned_away, record.tries) =
            (self.answers, self.turned_away, record.tries + 1);
        (*record, have_others_passed)
    }
}
