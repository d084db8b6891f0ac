//! Inputs that are within the limits, and as costly as those allow.

use bytes::Bytes;
use serde_json::{Value, json};

/// A JSON string of the default `max_payload`.
pub fn mebibyte() -> Bytes {
    format!("\"{}\"", "x".repeat((1 << 20) - 2)).into()
}

/// A batch whose headers take a hundred times their size once they are parsed.
pub fn batch_of_wide_headers(events: usize) -> String {
    let event = json!({"routing_key": "order.a", "payload": 1, "headers": wide_headers()});
    format!("[{}]", vec![event.to_string(); events].join(","))
}

pub fn wide_headers() -> Value {
    json!({"h": vec![json!({"a": ""}); 880]})
}
