//! Times in requests. Only RFC 3339 is taken, since any other spelling may be read two ways.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Deserializer, de::Error};

pub fn parse(text: &str) -> Result<DateTime<Utc>, &'static str> {
    DateTime::parse_from_rfc3339(text.trim()).map(|time| time.to_utc()).map_err(|_| {
        "must be an RFC 3339 time with seconds and an offset, such as 2030-01-31T09:00:00Z \
         (in a URL, write + as %2B)"
    })
}

pub fn optional<'a, D: Deserializer<'a>>(input: D) -> Result<Option<DateTime<Utc>>, D::Error> {
    Option::<String>::deserialize(input)?
        .as_deref()
        .map(parse)
        .transpose()
        .map_err(D::Error::custom)
}
