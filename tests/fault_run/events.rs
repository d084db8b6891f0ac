//! Everything about an event follows from its serial number, so the ledger need hold nothing else.
//! The moduli share no factor, so every routing key meets every treatment and every reply.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Attempt, Reply};

/// A ladder of three delays.
pub const ATTEMPTS: usize = 4;

/// A producer of ordered events has this many serials to itself. All others are below it.
pub const ORDERED_RANGE: u64 = 1 << 32;
/// A key's events go one at a time, so a few keys would set the pace of the whole run.
const KEYS_PER_PRODUCER: u64 = 191;
/// This many events in a row have the same key, so that even a short run has long lines.
const RUN_OF_ONE_KEY: u64 = 13;
pub const ORDERED: [&str; 3] = ["ordered-amqp", "ordered-pull", "ordered-push"];

/// Its keys stop at a dead letter. Those of the other ordered subscriptions go on.
pub const HOLDS_AT_DEAD: &str = "ordered-pull";
/// What the operator does with whose dead letters. The others' stay.
pub const DEAD_ARE_REPLAYED: [&str; 2] = ["push", HOLDS_AT_DEAD];
pub const DEAD_ARE_DISCARDED: &str = "amqp";

/// Each change to the settings gives this subscription the topic of one more archive, whose past the
/// operator then backfills.
pub const BACKFILLED: &str = "latecomer";
pub const ARCHIVES: usize = 32;

/// Their handlers emit an event with some of their acks, all of which the follower gets.
pub const EMITTERS: [&str; 2] = ["pull", "ordered-pull"];
pub const FOLLOWER: &str = "follower";

/// The dropping policy's `dead-letter-routing-key`, which the broker puts on the retries that it
/// dead-letters. Only pull and push can give the original back.
pub const KEY_OF_THE_POLICY: &str = "other";

/// What an event asks for, or what the operator does to it soon after its 202.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Treatment {
    Plain,
    Scheduled,
    CancelledWhileScheduled,
    /// In a race with the relay.
    CancelledAtOnce,
    /// At about the time of its last retry.
    Expires,
    ExpiresWhileScheduled,
    Discarded,
    Erased,
    /// Replayed to its one subscription once it is consumed.
    Reprocessed,
}

pub fn treatment(serial: u64) -> Treatment {
    use Treatment::*;
    match (serial % 211, serial >= ORDERED_RANGE) {
        _ if archive(serial).is_some() => Plain,
        (10, false) => Scheduled,
        (11, false) => CancelledWhileScheduled,
        (12, _) => CancelledAtOnce,
        (13, _) => Expires,
        (14, false) => ExpiresWhileScheduled,
        (15, _) => Discarded,
        (16, _) => Erased,
        (17, false) if subscriptions(serial).len() == 1 => Reprocessed,
        _ => Plain,
    }
}

impl Treatment {
    pub fn delay(self) -> Option<Duration> {
        matches!(
            self,
            Self::Scheduled | Self::CancelledWhileScheduled | Self::ExpiresWhileScheduled
        )
        .then_some(Duration::from_secs(2))
    }

    pub fn time_to_live(self) -> Option<Duration> {
        matches!(self, Self::Expires | Self::ExpiresWhileScheduled)
            .then_some(Duration::from_millis(600))
    }
}

/// One producer sends all events of a key, in the order of their serials.
pub fn ordering_key(serial: u64) -> Option<String> {
    let producer = serial / ORDERED_RANGE;
    (producer > 0).then(|| format!("{producer}-{}", serial / RUN_OF_ONE_KEY % KEYS_PER_PRODUCER))
}

pub fn archive(serial: u64) -> Option<usize> {
    (serial < ORDERED_RANGE && serial % 20 == 19).then_some(serial as usize / 20 % ARCHIVES)
}

pub fn routing_key(serial: u64) -> String {
    if let Some(archive) = archive(serial) {
        return format!("archive.{archive}");
    }
    let key = match serial % 20 {
        // A pull subscription without order gets these too.
        0 | 7 | 13 if serial >= ORDERED_RANGE => "keyed.shared",
        _ if serial >= ORDERED_RANGE => "keyed.alone",
        0 => "order.all",
        1..=3 => "order.push",
        4..=10 => "order.amqp",
        _ => "order.pull",
    };
    key.to_owned()
}

/// Those that have the event's topic from the start.
pub fn subscriptions(serial: u64) -> Vec<&'static str> {
    match &*routing_key(serial) {
        "keyed.alone" => ORDERED.into(),
        "keyed.shared" => [&ORDERED[..], &["pull"]].concat(),
        "order.all" => vec!["amqp", "pull", "push"],
        "order.amqp" => vec!["amqp"],
        "order.push" => vec!["push"],
        _ => vec!["pull"],
    }
}

/// With parts that any parsing and printing would change.
pub fn payload(serial: u64) -> String {
    format!(
        r#"{{"n":{serial}, "a":"\u0000é","a":1.10,"pad":"{}"}}"#,
        "x".repeat(serial as usize % 200)
    )
}

pub fn serial_of(payload: &[u8]) -> Option<u64> {
    str::from_utf8(payload).ok()?.strip_prefix(r#"{"n":"#)?.split(',').next()?.parse().ok()
}

/// What a consumer makes of it. Every message succeeds once it has been replayed.
pub fn reply(serial: u64, attempt: i64) -> Reply {
    // These keep failing, so that there is something open to end.
    let lingers =
        matches!(treatment(serial), Treatment::Expires | Treatment::Discarded | Treatment::Erased);
    match serial % 499 {
        _ if attempt > ATTEMPTS as i64 => Reply::Succeed,
        _ if lingers => Reply::Fail,
        0 => Reply::Fail,
        1 if attempt == 1 => Reply::GiveUp,
        2..=9 if attempt == 1 => Reply::Fail,
        _ => Reply::Succeed,
    }
}

/// Whether its consumers succeed with it within their ladder.
pub fn is_good(serial: u64) -> bool {
    reply(serial, 1) != Reply::GiveUp && reply(serial, ATTEMPTS as i64) == Reply::Succeed
}

/// The routing key of the event that this subscription's handler emits, if it emits one.
pub fn emitted(serial: u64, subscription: &str) -> Option<String> {
    (serial.is_multiple_of(3) && EMITTERS.contains(&subscription))
        .then(|| format!("emitted.{subscription}"))
}

/// Its payload differs from one attempt to the next, so an idempotency key would be of no use.
pub fn emit(attempt: &Attempt, subscription: &str) -> Vec<Value> {
    let routing_key = serial_of(&attempt.payload).and_then(|serial| emitted(serial, subscription));
    let event = |key| json!({"routing_key": key, "payload": attempt.number, "ordering_key": attempt.ordering_key});
    routing_key.into_iter().map(event).collect()
}
