//! The rule for handlers that emit: one event for each time that a delivery became `consumed`, and no other.

use std::collections::{HashMap, HashSet};

use super::{Verdict, Violation, message::Message};
use crate::fault_run::{events, history::History};

pub fn judge(history: &History, messages: &HashMap<u64, Message>, verdict: &mut Verdict) {
    let followed = history.attempts.get(events::FOLLOWER).into_iter().flatten();
    let followed: HashSet<&str> = followed.map(|attempt| &*attempt.id).collect();
    let mut counts = HashMap::<(&str, &str), usize>::new();
    for (id, stored) in &history.stored {
        if let Some((cause, routing_key)) = &stored.emitted {
            *counts.entry((cause, routing_key)).or_default() += 1;
            verdict.require(followed.contains(&**id), Violation::EmittedTooFew, id);
            verdict.count("emitted", 1);
        }
    }
    for (&serial, message) in messages {
        let deliveries = history.stored.get(message.id).into_iter().flat_map(|it| &it.deliveries);
        for (name, delivery) in deliveries {
            let Some(routing_key) = events::emitted(serial, name) else { continue };
            let count = counts.get(&(message.id, &routing_key)).copied().unwrap_or(0);
            let was_reprocessed = delivery.was_replayed && message.was_asked_for_again();
            let expected =
                usize::from(delivery.status == "consumed") + usize::from(was_reprocessed);
            verdict.require(count >= expected, Violation::EmittedTooFew, message.id);
            verdict.require(count <= expected, Violation::EmittedTooMany, message.id);
        }
    }
}
