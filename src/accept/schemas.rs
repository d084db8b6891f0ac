//! Holds payloads to the JSON Schemas of their topics.

use jsonschema::json::JsonText;

use crate::{
    config::Schema,
    model::{Event, Fault, Invalid, topic},
    telemetry::metrics::METRICS,
};

/// Fails on the first event that breaks a schema which is enforced.
pub fn check(schemas: &[Schema], events: &[Event]) -> Result<(), Invalid> {
    for (index, event) in events.iter().enumerate() {
        let applies = |schema: &&Schema| {
            schema.topics.iter().any(|each| topic::matches(each, &event.routing_key))
        };
        for schema in schemas.iter().filter(applies) {
            let Some((pointer, reason)) = violation(schema, &event.payload) else { continue };
            METRICS.schema_violations.with_label_values(&[&schema.name]).inc();
            if schema.is_enforced {
                let reason = format!("the payload breaks the schema {}: {reason}", schema.name);
                return Err(Invalid::new(Fault::SchemaViolation, reason)
                    .in_field(&pointer)
                    .at_index(index));
            }
        }
    }
    Ok(())
}

/// A JSON pointer to the fault, and what is wrong there.
fn violation(schema: &Schema, payload: &[u8]) -> Option<(String, String)> {
    let document = match JsonText::parse(payload) {
        Ok(document) => document,
        // Such as a lone surrogate, or a number beyond any double.
        Err(error) => return Some((String::new(), format!("it cannot be checked: {error}"))),
    };
    if schema.validator.is_valid(document.root()) {
        return None;
    }
    let error = schema.validator.validate(document.root()).err()?;
    Some((error.instance_path().to_string(), error.masked().to_string()))
}
