//! CloudEvents 1.0 over HTTP. An event's data becomes the payload, and each attribute a `ce-` header.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use percent_encoding::{CONTROLS, percent_decode, utf8_percent_encode};
use serde_json::{Value, value::RawValue};

use super::{Event, EventRules, Fault, Headers, Invalid, as_key, batch, envelope::Envelope, json};
use crate::model::limits;

pub const PREFIX: &str = "ce-";
pub const VERSION_HEADER: &str = "ce-specversion";
/// Over HTTP this attribute is the `Content-Type`.
pub const CONTENT_TYPE_HEADER: &str = "ce-datacontenttype";

/// The attributes among a request's headers, whose names are in lowercase.
pub fn attributes<'a>(
    request: impl Iterator<Item = (&'a str, &'a [u8])>,
) -> Result<Headers, Invalid> {
    let attribute = |(name, value): (&str, &[u8])| {
        let text = json::text(value).map_err(|invalid| invalid.in_field(name))?;
        // A proxy may have put the value in quotes.
        let unquoted = serde_json::from_str(text).unwrap_or_else(|_| text.to_owned());
        let decoded = percent_decode(unquoted.as_bytes()).decode_utf8();
        let refusal =
            |_| Invalid::new(Fault::NotUtf8, "is not percent-encoded UTF-8").in_field(name);
        Ok((name.to_owned(), decoded.map_err(refusal)?.into()))
    };
    request.filter(|(name, _)| name.starts_with(PREFIX)).map(attribute).collect()
}

/// An attribute as an HTTP header's value. Some SDKs do not decode, so this escapes only what a reader
/// that does would otherwise get wrong.
pub fn header_value(text: &str) -> String {
    let escape = |(at, letter): (usize, char)| {
        let is_at_an_end = at == 0 || at + 1 == text.len();
        let looks_escaped = text.get(at + 1..at + 3).is_some_and(|next| hex::decode(next).is_ok());
        match letter {
            '%' if looks_escaped => "%25".to_owned(),
            ' ' if is_at_an_end => "%20".to_owned(),
            '"' if at == 0 => "%22".to_owned(),
            _ => utf8_percent_encode(letter.encode_utf8(&mut [0; 4]), CONTROLS).to_string(),
        }
    };
    text.char_indices().map(escape).collect()
}

/// Binary mode, in which the body is the data.
pub fn read_binary(
    mut attributes: Headers,
    content_type: Option<&str>,
    body: &Bytes,
    rules: &EventRules,
) -> Result<Event, Invalid> {
    // That is what curl and others put on a body when they are told nothing.
    if let Some(given) = content_type.filter(|given| !given.contains("x-www-form-urlencoded")) {
        attributes.insert(CONTENT_TYPE_HEADER.to_owned(), given.into());
    }
    let envelope = envelope(attributes)?;
    envelope.around(if body.is_empty() { &NO_DATA } else { body }, rules).map_err(in_own_words)
}

/// Structured mode, in which the body is the whole event.
pub fn read_structured(body: &Bytes, rules: &EventRules) -> Result<Event, Invalid> {
    read_part(json::text(body)?, body, rules)
}

pub fn read_batch(body: &Bytes, rules: &EventRules) -> Result<Vec<Event>, Invalid> {
    batch::read_each(body, |part| read_part(part, body, rules))
}

static NO_DATA: Bytes = Bytes::from_static(b"null");

/// Reads `event`, which is a slice of `body`.
fn read_part(event: &str, body: &Bytes, rules: &EventRules) -> Result<Event, Invalid> {
    let mut members: BTreeMap<String, &RawValue> = json::object(event)?;
    members.retain(|_, value| value.get() != "null");
    let (data, encoded) = (members.remove("data"), members.remove("data_base64"));
    let attribute = |(name, value): (String, &RawValue)| {
        let is_plain_name =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let is_plain_value =
            !value.get().starts_with(['{', '[']) && value.get().len() <= limits::ENVELOPE_BYTES;
        match serde_json::from_str::<Value>(value.get()) {
            _ if name.is_empty() || !is_plain_name => {
                Err(Invalid::field(&name, "an attribute's name has only letters and digits"))
            }
            Ok(value) if is_plain_value => {
                Ok((format!("{PREFIX}{}", name.to_ascii_lowercase()), value))
            }
            _ => {
                Err(Invalid::field(&name, "an attribute is a short string, a number or a boolean"))
            }
        }
    };
    let envelope = envelope(members.into_iter().map(attribute).collect::<Result<_, _>>()?)?;
    match (data, encoded) {
        (Some(_), Some(_)) => Err(Invalid::field("data", "cannot go with `data_base64`")),
        (Some(data), None) => envelope.into_event(data.get(), body, rules),
        (None, None) => envelope.around(&NO_DATA, rules),
        (None, Some(encoded)) => {
            let text = serde_json::from_str::<String>(encoded.get()).ok();
            let bytes = text.and_then(|text| BASE64_STANDARD.decode(text).ok());
            envelope.around(
                &bytes.ok_or_else(|| Invalid::field("data_base64", "must be base64"))?.into(),
                rules,
            )
        }
    }
    .map_err(in_own_words)
}

fn envelope(attributes: Headers) -> Result<Envelope<'static>, Invalid> {
    let text = |name: &str| {
        let value = attributes.get(&format!("{PREFIX}{name}"))?;
        Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
            .filter(|text| !text.is_empty())
    };
    let required = |name| {
        text(name).ok_or_else(|| Invalid::field(name, "every CloudEvent has this attribute"))
    };
    if required("specversion")? != "1.0" {
        return Err(Invalid::field("specversion", "must be 1.0"));
    }
    let content_type = text("datacontenttype");
    if let Some(other) =
        content_type.as_ref().filter(|given| !given.to_ascii_lowercase().contains("json"))
    {
        let reason = format!("the data must be JSON, not {other}");
        return Err(Invalid::new(Fault::NotJsonData, reason).in_field("datacontenttype"));
    }
    // Once the source has no space, no other source and id can spell the same key.
    let source = required("source")?.replace('%', "%25").replace(' ', "%20");
    Ok(Envelope {
        idempotency_key: Some(as_key(format!("{source} {}", required("id")?))),
        ordering_key: text("partitionkey").map(as_key),
        properties: content_type
            .map(|given| Headers::from_iter([("content_type".to_owned(), given.into())])),
        ..Envelope { headers: Some(attributes.clone()), ..Envelope::bare(required("type")?) }
    })
}

/// Names the attribute at fault, rather than the envelope's field that it became.
fn in_own_words(invalid: Invalid) -> Invalid {
    let attribute = match invalid.field.as_deref() {
        Some("routing_key") => "type",
        Some("payload") => "data",
        Some("ordering_key") => "partitionkey",
        Some("properties.content_type") => "datacontenttype",
        Some(field) => field.trim_start_matches("headers.ce-"),
        None => return invalid,
    }
    .to_owned();
    invalid.in_field(&attribute)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_an_event_that_is_read_comes_through_binary_mode_unchanged() {
        let rules =
            EventRules { exchange: "events".into(), other_exchanges: Vec::new(), max_payload: 500 };
        let samples: [&[u8]; 2] = [
            br#"{"specversion": "1.0", "id": "1", "source": "/a b", "type": "a.b", "subject": "100% %41", "n": 5, "data": {"a": 1}}"#,
            br#"{"specversion": "1.0", "id": "\"1\"", "source": "s", "type": "t", "partitionkey": " k ", "data_base64": "WzFd"}"#,
        ];
        crate::model::fuzz::mutations_of(&samples, |input| {
            let Ok(event) = read_structured(&Bytes::copy_from_slice(input), &rules) else { return };
            let text =
                |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let sent = Vec::from_iter(
                event.headers.iter().map(|(name, value)| (name, header_value(&text(value)))),
            );

            let read = attributes(
                sent.iter().map(|(name, value)| (name.as_str(), value.trim().as_bytes())),
            )
            .unwrap();

            assert!(read.values().map(text).eq(event.headers.values().map(text)), "{sent:?}");
            let again = read_binary(read, None, &event.payload, &rules).unwrap();
            assert_eq!(
                (again.fingerprint(), &again.idempotency_key),
                (event.fingerprint(), &event.idempotency_key)
            );
        });
    }
}
