//! Which messages a listing, a replay or a discard is about.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;

use super::{Invalid, Source, Status, lenient};

/// A message must meet every condition that is given.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    #[param(ignore)]
    pub message_ids: Option<Vec<Uuid>>,
    /// With `subscription`, the status as far as that delivery goes.
    #[serde(default, deserialize_with = "lenient::optional_word")]
    pub status: Option<Status>,
    pub subscription: Option<String>,
    /// The exact key, not a pattern.
    pub routing_key: Option<String>,
    #[serde(default, deserialize_with = "lenient::id")]
    pub correlation_id: Option<String>,
    #[serde(default, deserialize_with = "lenient::id")]
    pub idempotency_key: Option<String>,
    #[serde(default, deserialize_with = "lenient::id")]
    pub ordering_key: Option<String>,
    /// Accepted at or after this time.
    #[serde(default, deserialize_with = "super::time::optional")]
    pub since: Option<DateTime<Utc>>,
    /// Accepted before this time.
    #[serde(default, deserialize_with = "super::time::optional")]
    pub until: Option<DateTime<Utc>>,
    /// Part of the latest error, in the same case.
    pub error: Option<String>,
    #[serde(skip)]
    pub reader: Option<Reader>,
}

/// Someone who sees only what they sent, and what is for their subscriptions.
#[derive(Debug, Clone, PartialEq)]
pub struct Reader {
    pub source: Source,
    pub subscriptions: Vec<String>,
}

impl Filter {
    /// An empty text is usually an unset variable, and as `error` it would match everything.
    pub fn check(&self) -> Result<(), Invalid> {
        let texts = [
            ("subscription", &self.subscription),
            ("routing_key", &self.routing_key),
            ("correlation_id", &self.correlation_id),
            ("idempotency_key", &self.idempotency_key),
            ("ordering_key", &self.ordering_key),
            ("error", &self.error),
        ];
        let is_unusable = |text: &String| text.is_empty() || text.contains('\0');
        match texts.iter().find(|(_, text)| text.as_ref().is_some_and(is_unusable)) {
            Some((field, _)) => Err(Invalid::field(field, "must not be empty or contain a NUL")),
            None => Ok(()),
        }
    }
}
