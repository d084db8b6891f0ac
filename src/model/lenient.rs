//! Readers for `deserialize_with` that also take a value as people and their languages tend to write
//! it, wherever that can mean only one thing.

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error, IntoDeserializer},
};
use serde_json::Value;

/// Reads a null as absent, and a string as the JSON that it spells.
fn optional<'a, D: Deserializer<'a>, T>(
    input: D,
    expected: &str,
    read: impl FnOnce(Value) -> Option<T>,
) -> Result<Option<T>, D::Error> {
    let value = match Value::deserialize(input)? {
        Value::Null => return Ok(None),
        Value::String(text) => serde_json::from_str(&text.to_ascii_lowercase()).ok(),
        value => Some(value),
    };
    value.and_then(read).map(Some).ok_or_else(|| D::Error::custom(format!("must be {expected}")))
}

/// `5`, `5.0` or `"5"`.
pub fn whole<'a, D: Deserializer<'a>, T: TryFrom<i64>>(input: D) -> Result<Option<T>, D::Error> {
    optional(input, "a whole number within its range", |value| {
        let of_float = value.as_f64().filter(|number| number.fract() == 0.0);
        value.as_i64().or(of_float.map(|number| number as i64))?.try_into().ok()
    })
}

/// `1.5` or `"1.5"`.
pub fn number<'a, D: Deserializer<'a>>(input: D) -> Result<Option<f64>, D::Error> {
    optional(input, "a number", |value| value.as_f64())
}

/// `true` or `"true"`.
pub fn flag<'a, D: Deserializer<'a>>(input: D) -> Result<Option<bool>, D::Error> {
    optional(input, "true or false", |value| value.as_bool())
}

/// `"42"` or `42`. A number with a fraction, or too long to be exact, would not keep its digits.
pub fn id<'a, D: Deserializer<'a>>(input: D) -> Result<Option<String>, D::Error> {
    match Value::deserialize(input)? {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text)),
        Value::Number(number) if !number.is_f64() => Ok(Some(number.to_string())),
        _ => Err(D::Error::custom("must be a string or a whole number")),
    }
}

/// An object, or the `[]` that PHP and Lua write for an empty one.
pub fn object<'a, D: Deserializer<'a>>(input: D) -> Result<Option<super::Headers>, D::Error> {
    match Value::deserialize(input)? {
        Value::Object(fields) => Ok(Some(fields)),
        Value::Null => Ok(None),
        Value::Array(items) if items.is_empty() => Ok(None),
        _ => Err(D::Error::custom("must be an object")),
    }
}

/// The name of a variant, in capitals or not.
pub fn word<'a, D: Deserializer<'a>, T: DeserializeOwned>(input: D) -> Result<T, D::Error> {
    T::deserialize(String::deserialize(input)?.trim().to_ascii_lowercase().into_deserializer())
}

pub fn optional_word<'a, D: Deserializer<'a>, T: DeserializeOwned>(
    input: D,
) -> Result<Option<T>, D::Error> {
    Option::<String>::deserialize(input)?.map(|text| word(text.into_deserializer())).transpose()
}
