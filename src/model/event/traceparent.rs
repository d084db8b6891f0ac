//! The W3C `traceparent` header, which is handed on but never made up. A made-up one would decide
//! for every consumer whether to sample.

pub const HEADER: &str = "traceparent";
/// Goes with it, as one of the event's own headers.
pub const STATE_HEADER: &str = "tracestate";
/// The most that the standard asks anyone to hand on.
pub const STATE_BYTES: usize = 512;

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
