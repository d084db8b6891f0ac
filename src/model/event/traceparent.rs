//! The W3C `traceparent` header, which every published message carries.

use uuid::Uuid;

pub const HEADER: &str = "traceparent";

pub fn is_valid(value: &str) -> bool {
    let is_hex = |part: &str, length: usize| {
        part.len() == length && part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    let is_id = |part: &str, length| is_hex(part, length) && part.bytes().any(|byte| byte != b'0');
    let mut parts = value.split('-');
    parts.next() == Some("00")
        && parts.next().is_some_and(|trace| is_id(trace, 32))
        && parts.next().is_some_and(|parent| is_id(parent, 16))
        && parts.next().is_some_and(|flags| is_hex(flags, 2))
        && parts.next().is_none()
}

/// For a message whose sender had no trace. Derived from the id, so that every copy is in the
/// same trace with nothing stored.
pub fn derive(message_id: Uuid) -> String {
    format!("00-{}-{:016x}-00", message_id.simple(), message_id.as_u64_pair().1)
}
