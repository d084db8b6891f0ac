//! A webhook's settings. `accept::webhook` checks the requests that come to it.

use serde::Deserialize;

use super::{EventRules, signature::Secret};

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    Github,
    Stripe,
    Standard,
}

pub struct Webhook {
    pub name: String,
    pub provider: Provider,
    pub secrets: Vec<Secret>,
    /// Patterns for the event types that are stored.
    pub events: Vec<String>,
    /// The dotted path to the ordering key in a payload.
    pub ordering_key: Option<String>,
    pub rules: EventRules,
}
