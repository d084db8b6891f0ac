//! Judges a history. No I/O.

use std::collections::{BTreeMap, HashMap};

use super::{events, order};
use crate::support::{Attempt, Reply};

/// What a producer was told.
#[derive(Debug, Clone, PartialEq)]
pub enum Sent {
    Accepted(String),
    /// With a 4xx, or by a rollback.
    Refused,
    Unknown,
}

#[derive(Clone)]
pub struct Stored {
    pub status: String,
    /// The status and the number of failures of each tracked delivery.
    pub deliveries: BTreeMap<String, (String, usize)>,
}

#[derive(Clone)]
pub struct History {
    pub sent: HashMap<u64, Sent>,
    pub attempts: BTreeMap<String, Vec<Attempt>>,
    pub stored: HashMap<String, Stored>,
}

/// The five lists hold message ids, and must be empty.
#[derive(Debug, Default)]
pub struct Verdict {
    pub lost: Vec<String>,
    pub unexpected: Vec<String>,
    pub altered: Vec<String>,
    pub wrong_status: Vec<String>,
    pub out_of_order: Vec<String>,
    pub accepted: usize,
    pub refused: usize,
    /// Times that a handler succeeded with a message again.
    pub duplicates: usize,
    pub dead_letters: usize,
}

impl Verdict {
    pub fn lists(&self) -> [&Vec<String>; 5] {
        [&self.lost, &self.unexpected, &self.altered, &self.wrong_status, &self.out_of_order]
    }

    pub fn failures(&self) -> [usize; 5] {
        self.lists().map(Vec::len)
    }
}

#[derive(Default, Clone, Copy)]
struct Handled {
    successes: usize,
    gave_up: bool,
}

pub fn judge(history: &History) -> Verdict {
    let mut verdict = Verdict::default();
    let mut ids: HashMap<u64, &str> = HashMap::new();
    for (&serial, sent) in &history.sent {
        verdict.refused += usize::from(*sent == Sent::Refused);
        if let Sent::Accepted(id) = sent {
            ids.insert(serial, id);
        }
    }
    verdict.accepted = ids.len();

    let mut handled: HashMap<(u64, &str), Handled> = HashMap::new();
    for (subscription, attempt) in
        history.attempts.iter().flat_map(|(name, all)| all.iter().map(move |each| (&**name, each)))
    {
        let is_intact = |&serial: &u64| {
            attempt.payload == events::payload(serial).as_bytes()
                && attempt.routing_key == events::routing_key(serial)
                && attempt.ordering_key == events::ordering_key(serial)
        };
        let Some(serial) = events::serial_of(&attempt.payload).filter(is_intact) else {
            verdict.altered.push(attempt.id.clone());
            continue;
        };
        // One whose answer was lost may or may not have been stored, but only ever under one id.
        let was_sent = history.sent.get(&serial).is_some_and(|sent| *sent != Sent::Refused);
        if !was_sent
            || *ids.entry(serial).or_insert(&attempt.id) != attempt.id
            || !events::subscriptions(serial).contains(&subscription)
        {
            verdict.unexpected.push(attempt.id.clone());
            continue;
        }
        let so_far = handled.entry((serial, subscription)).or_default();
        let reply = events::reply(serial, attempt.number);
        so_far.successes += usize::from(reply == Reply::Succeed);
        so_far.gave_up |= reply == Reply::GiveUp;
    }

    for (&serial, &id) in &ids {
        judge_message(serial, id, history.stored.get(id), &handled, &mut verdict);
    }
    verdict.out_of_order = judge_order(history, &ids);
    let known: std::collections::HashSet<&str> = ids.into_values().collect();
    let unheard_of = history
        .stored
        .iter()
        .filter(|(id, stored)| !known.contains(id.as_str()) && stored.status != "dead");
    verdict.wrong_status.extend(unheard_of.map(|(id, _)| id.clone()));
    verdict
}

fn judge_order(history: &History, ids: &HashMap<u64, &str>) -> Vec<String> {
    let mut lines: HashMap<String, Vec<String>> = HashMap::new();
    for (serial, id) in BTreeMap::from_iter(ids) {
        if let Some(key) = events::ordering_key(*serial) {
            lines.entry(key).or_default().push(id.to_string());
        }
    }
    let is_an_end = |attempt: &Attempt| {
        let serial = events::serial_of(&attempt.payload).unwrap_or_default();
        events::reply(serial, attempt.number) != Reply::Fail
    };
    let violations = |name: &str| {
        let status = |id: &str| Some(history.stored.get(id)?.deliveries.get(name)?.0.as_str());
        let is_dead = |id: &str| status(id) == Some("dead");
        order::violations(lines.values(), &history.attempts[name], is_an_end, is_dead)
    };
    events::ORDERED.into_iter().flat_map(violations).collect()
}

fn judge_message(
    serial: u64,
    id: &str,
    stored: Option<&Stored>,
    handled: &HashMap<(u64, &str), Handled>,
    verdict: &mut Verdict,
) {
    let mut is_lost = false;
    let mut is_true = true;
    let mut expected = "consumed";
    for subscription in events::subscriptions(serial) {
        let Handled { successes, gave_up } =
            handled.get(&(serial, subscription)).copied().unwrap_or_default();
        verdict.duplicates += successes.saturating_sub(1);
        match stored.and_then(|stored| stored.deliveries.get(subscription)) {
            Some((status, failures))
                if status == "dead" && (gave_up || *failures == events::ATTEMPTS) =>
            {
                verdict.dead_letters += 1;
                expected = "dead";
            }
            delivery => {
                is_lost |= successes == 0;
                is_true &=
                    successes > 0 && delivery.is_some_and(|(status, _)| status == "consumed");
            }
        }
    }
    if is_lost {
        verdict.lost.push(id.to_owned());
    } else if !is_true || stored.is_none_or(|stored| stored.status != expected) {
        verdict.wrong_status.push(id.to_owned());
    }
}
