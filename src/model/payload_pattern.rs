//! The filter `payload`: `customer.id=42` is a value at a dotted path, and `42` a value anywhere.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::json;

pub struct PayloadPattern<'a> {
    /// A value may itself hold a `=`, so the whole text is always looked for too.
    anywhere: &'a str,
    at_path: Option<(&'a str, &'a str)>,
}

fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let within = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    within('"').or(within('\'')).unwrap_or(text)
}

/// `42.50` is `42.5`, and `42.0` is `42`. Digits are compared as text, so no long id is rounded.
fn without_idle_zeros(number: &str) -> &str {
    let is_decimal =
        number.contains('.') && !number.contains(['e', 'E']) && number.parse::<f64>().is_ok();
    if is_decimal { number.trim_end_matches('0').trim_end_matches('.') } else { number }
}

impl<'a> PayloadPattern<'a> {
    /// How JSON begins the escape of an ASCII character.
    pub const ESCAPE: &'static str = "\\u00";

    pub fn new(text: &'a str) -> Self {
        let at_path = text.split_once('=').map(|(path, value)| {
            (path.trim().trim_start_matches("$.").trim_start_matches('.'), unquoted(value))
        });
        Self { anywhere: unquoted(text), at_path }
    }

    /// Letters and digits that every matching payload holds, unless it holds an `ESCAPE`.
    pub fn clue(&self) -> &'a str {
        let value = without_idle_zeros(self.at_path.map_or(self.anywhere, |(_, value)| value));
        let runs = value.split(|letter: char| !letter.is_ascii_alphanumeric());
        runs.max_by_key(|run| run.len()).unwrap_or_default()
    }

    pub fn matches(&self, payload: &[u8]) -> bool {
        let Ok(text) = json::text(payload).map(str::trim) else { return false };
        !json::nests_too_deep(text)
            && (holds(text, None, self.anywhere)
                || self.at_path.is_some_and(|(path, value)| holds(text, Some(path), value)))
    }
}

/// Whether `wanted` is at what is left of the path or, with none, anywhere in `json`.
fn holds(json: &str, path: Option<&str>, wanted: &str) -> bool {
    let after = |step: &str| match path?.strip_prefix(step)? {
        "" => Some(""),
        rest => rest.strip_prefix('.'),
    };
    if json.starts_with('{') {
        let fields: HashMap<String, &RawValue> = serde_json::from_str(json).unwrap_or_default();
        fields.iter().any(|(name, child)| {
            let rest = after(name);
            (path.is_none() || rest.is_some()) && holds(child.get(), rest, wanted)
        })
    } else if json.starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(json).unwrap_or_default();
        let rest = |index: usize| after(&index.to_string()).or(path);
        items.iter().enumerate().any(|(index, item)| holds(item.get(), rest(index), wanted))
    } else if path.is_some_and(|rest| !rest.is_empty()) {
        false
    } else if json.starts_with('"') {
        serde_json::from_str::<String>(json).is_ok_and(|text| text == wanted)
    } else {
        without_idle_zeros(json) == without_idle_zeros(wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAYLOAD: &str = r#"{"customer": {"id": 42, "name": "Zo\u00eb \/ Co"}, "a.b": "x==", "paid": true,
        "items": [{"sku": "7", "price": 4.50}, {"sku": 9007199254740993, "tags": ["new"]}], "nul": "\u0000"}"#;

    #[test]
    fn a_value_is_found_as_a_number_or_a_string_and_only_whole() {
        let found = [
            "42",
            "customer.id=42",
            "$.customer.id = \"42\"",
            "customer.id=42.0",
            "Zoë / Co",
            "x==",
            "a.b=x==",
            "paid=true",
            "items.sku=7",
            "items.0.sku=7",
            "items.price=4.5",
            "items.tags=new",
            "9007199254740993",
        ];
        let missed =
            ["4", "id=42", "customer=42", "customer", "Zoë", "items.1.sku=7", "9007199254740992"];
        for text in found.into_iter().chain(missed) {
            let is_found = PayloadPattern::new(text).matches(PAYLOAD.as_bytes());
            assert_eq!(is_found, found.contains(&text), "{text}");
        }
    }

    #[test]
    fn fuzz_a_payload_that_matches_holds_the_clue() {
        let patterns = ["42", "customer.id=42.0", "items.price=4.5", "a.b=x==", "new"]
            .map(PayloadPattern::new);
        crate::model::fuzz::mutations_of(&[PAYLOAD.replace("\\u00", "").as_bytes()], |input| {
            let text = String::from_utf8_lossy(input);
            for pattern in patterns.iter().filter(|pattern| pattern.matches(input)) {
                assert!(text.contains(pattern.clue()) || text.contains(PayloadPattern::ESCAPE));
            }
        });
    }
}
