//! Everything about an event follows from its serial number, so the ledger need hold nothing else.

use crate::support::Reply;

/// A ladder of three delays.
pub const ATTEMPTS: usize = 4;

/// A producer of ordered events has this many serials to itself. All others are below it.
pub const ORDERED_RANGE: u64 = 1 << 32;
const KEYS_PER_PRODUCER: u64 = 23;
pub const ORDERED: [&str; 3] = ["ordered-amqp", "ordered-pull", "ordered-push"];

/// One producer sends all events of a key, in the order of their serials.
pub fn ordering_key(serial: u64) -> Option<String> {
    let producer = serial / ORDERED_RANGE;
    (producer > 0).then(|| format!("{producer}-{}", serial % KEYS_PER_PRODUCER))
}

pub fn routing_key(serial: u64) -> &'static str {
    match serial % 20 {
        // A pull subscription without order gets these too.
        0 | 7 | 13 if serial >= ORDERED_RANGE => "keyed.shared",
        _ if serial >= ORDERED_RANGE => "keyed.alone",
        0 => "order.all",
        1..=3 => "order.push",
        4..=10 => "order.amqp",
        _ => "order.pull",
    }
}

pub fn subscriptions(serial: u64) -> Vec<&'static str> {
    match routing_key(serial).split_once('.').unwrap().1 {
        "alone" => ORDERED.into(),
        "shared" => [&ORDERED[..], &["pull"]].concat(),
        "all" => vec!["amqp", "pull", "push"],
        one => vec![one],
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

/// What a consumer makes of it. The modulus is prime, so every routing key gets every fate.
pub fn reply(serial: u64, attempt: i64) -> Reply {
    match serial % 499 {
        0 => Reply::Fail,
        1 => Reply::GiveUp,
        2..=9 if attempt == 1 => Reply::Fail,
        _ => Reply::Succeed,
    }
}
