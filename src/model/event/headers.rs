//! The headers that a sender may put on an event.

use serde_json::Value;

use super::{Invalid, check_name};
use crate::model::limits;

pub type Headers = serde_json::Map<String, Value>;

/// Which attempt a copy is for, from 1. Absent on a first publish.
pub const ATTEMPT: &str = "ackgate-attempt";

pub const ORDERING_KEY: &str = "ackgate-ordering-key";
/// Only an ordered subscription gets this one.
pub const SEQUENCE: &str = "ackgate-sequence";

/// On later attempts of an adopted message, the id that its publisher gave it.
pub const ORIGINAL_ID: &str = "ackgate-original-message-id";

const RESERVED_PREFIXES: [&str; 4] = ["ackgate-", "x-first-death-", "x-last-death-", "x-stream-"];
const RESERVED_NAMES: [&str; 7] = [
    "x-acquired-count",
    "x-cc",
    "x-death",
    "x-delay",
    "x-delivery-count",
    "x-deduplication-header",
    "x-received-from",
];

/// Whether the gateway, the broker or one of its plugins acts on this header.
pub fn is_reserved(name: &str) -> bool {
    let lowercase = name.to_ascii_lowercase();
    // These two route copies to more queues, but only when spelled in capitals.
    matches!(name, "CC" | "BCC")
        || RESERVED_NAMES.contains(&lowercase.as_str())
        || RESERVED_PREFIXES.iter().any(|prefix| lowercase.starts_with(prefix))
}

pub fn check(headers: &Headers) -> Result<(), Invalid> {
    let mut bytes = 0;
    for (name, value) in headers {
        check_name("headers", name)
            .map_err(|invalid| Invalid::field("headers", format!("a name {}", invalid.reason)))?;
        let value_bytes = if is_reserved(name) {
            Err("this name is reserved for the broker or the gateway")
        } else {
            measure(value, limits::HEADER_NESTING)
        };
        bytes += name.len()
            + value_bytes.map_err(|reason| Invalid::field(&format!("headers.{name}"), reason))?;
    }
    if bytes > limits::HEADERS_BYTES {
        let limit = limits::HEADERS_BYTES;
        return Err(Invalid::field(
            "headers",
            format!("{bytes} bytes in all; the limit is {limit}"),
        ));
    }
    Ok(())
}

/// The bytes that a value counts for. `ackgate.measure_header` does the same in SQL.
fn measure(value: &Value, levels_left: usize) -> Result<usize, &'static str> {
    const EXACT_IN_A_DOUBLE: f64 = (1u64 << 53) as f64;
    match value {
        Value::String(text) if text.contains('\0') => Err("must not contain a NUL"),
        Value::String(text) => Ok(text.len()),
        Value::Bool(_) | Value::Null => Ok(1),
        Value::Number(number)
            if number.is_i64() || number.as_f64().is_some_and(|n| n.abs() < EXACT_IN_A_DOUBLE) =>
        {
            Ok(8)
        }
        Value::Number(_) => Err("too large for an AMQP number; send it as a string"),
        _ if levels_left == 0 => Err("is nested more than 16 levels deep"),
        Value::Array(items) => {
            items.iter().try_fold(1, |bytes, item| Ok(bytes + 1 + measure(item, levels_left - 1)?))
        }
        Value::Object(fields) => fields.iter().try_fold(1, |bytes, (name, child)| {
            // serde_json takes keys with this prefix for its own markers.
            if check_name("", name).is_err() || name.starts_with("$serde_json::") {
                return Err(
                    "has a name that is empty, too long or reserved, or has a control character",
                );
            }
            Ok(bytes + name.len() + measure(child, levels_left - 1)?)
        }),
    }
}
