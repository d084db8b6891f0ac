//! The OpenAPI document only grows, so a client that was made from the released one still works.

use serde_json::{Value, json};

/// Words for people, which may be improved.
const PROSE: [&str; 5] = ["description", "summary", "example", "examples", "version"];

/// The places where `now` lacks or has changed something of `then`, or asks for more.
fn breaks(then: &Value, now: &Value, place: &str, is_request: bool) -> Vec<String> {
    match (then, now) {
        // The released spec said in words that statuses get added.
        _ if now["anyOf"] == json!([then, {"type": "string"}]) => Vec::new(),
        (Value::Object(then), Value::Object(now)) => {
            let is_names = place.ends_with("/properties");
            // A request may need fewer fields than it did.
            let may_go = |key: &str| PROSE.contains(&key) || is_request && key == "required";
            let kept = then.iter().filter(|(key, _)| is_names || !may_go(key));
            let mut found: Vec<_> = kept
                .flat_map(|(key, value)| {
                    breaks(
                        value,
                        now.get(key).unwrap_or(&Value::Null),
                        &format!("{place}/{key}"),
                        is_request,
                    )
                })
                .collect();
            let required = |of: &serde_json::Map<_, _>| {
                of.get("required").and_then(Value::as_array).cloned().unwrap_or_default()
            };
            let asks_for_more = required(now).iter().any(|name| !required(then).contains(name));
            found.extend((is_request && asks_for_more).then(|| format!("{place}/required")));
            found
        }
        (Value::Array(then), Value::Array(now)) => {
            let is_kept =
                |old: &&Value| now.iter().any(|new| breaks(old, new, "", is_request).is_empty());
            let gone = then.iter().filter(|old| !is_kept(old)).map(|old| format!("{place}/{old}"));
            let demanded = now.iter().filter(|new| new["required"] == true).count()
                > then.iter().filter(|old| old["required"] == true).count();
            gone.chain(demanded.then(|| format!("{place}/required"))).collect()
        }
        _ if then == now => Vec::new(),
        _ => vec![place.to_owned()],
    }
}

fn breaks_in_spec(now: &Value) -> Vec<String> {
    let released =
        [include_str!("../releases/1/openapi.json"), include_str!("../releases/2/openapi.json")];
    released
        .into_iter()
        .flat_map(|then| breaks_since(serde_json::from_str(then).unwrap(), now))
        .collect()
}

fn breaks_since(then: Value, now: &Value) -> Vec<String> {
    let operations = then["paths"]
        .as_object()
        .unwrap()
        .values()
        .flat_map(|path| path.as_object().unwrap().values());
    let requests =
        String::from_iter(operations.map(|operation| operation["requestBody"].to_string()))
            + "/Filter\" /Lease\"";
    let mut found = breaks(&then["paths"], &now["paths"], "paths", false);
    for (name, schema) in then["components"]["schemas"].as_object().unwrap() {
        let is_request = requests.contains(&format!("/{name}\""));
        found.extend(breaks(schema, &now["components"]["schemas"][name], name, is_request));
    }
    found
}

fn current() -> Value {
    serde_json::from_str(include_str!("../../openapi/openapi.json")).unwrap()
}

#[test]
fn the_spec_has_only_grown() {
    assert_eq!(breaks_in_spec(&current()), [""; 0]);
}

#[test]
fn a_planted_break_is_found() {
    for (pointer, value) in [
        ("/paths/~1events", json!(null)),
        ("/components/schemas/Status/enum/0", json!("renamed")),
        ("/components/schemas/Message/properties/priority/type", json!("string")),
        ("/components/schemas/Envelope/required", json!(["routing_key", "payload", "priority"])),
        ("/paths/~1messages/get/parameters/0/required", json!(true)),
    ] {
        let mut spec = current();
        *spec.pointer_mut(pointer).unwrap() = value;
        assert!(!breaks_in_spec(&spec).is_empty(), "{pointer}");
    }
}
