//! A copy of a message on its way to the broker.

use std::time::Duration;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::{Event, Headers, Properties, lifecycle::CLAIM_FOR, traceparent};

#[derive(Debug, sqlx::FromRow)]
pub struct Outgoing {
    pub message_id: Uuid,
    /// Empty for a first publish. Any other copy is for one subscription, and has an attempt.
    pub subscription: String,
    pub attempt: Option<i32>,
    pub exchange: String,
    pub routing_key: String,
    pub payload: Vec<u8>,
    pub priority: i16,
    pub correlation_id: Option<String>,
    #[sqlx(json(nullable))]
    pub headers: Option<Headers>,
    #[sqlx(json(nullable))]
    pub properties: Option<Properties>,
    traceparent: Option<String>,
    pub ordering_key: Option<String>,
    /// Only a copy for the head of a line has one.
    pub sequence: Option<i64>,
    pub accepted_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
    /// How often sending it has gone wrong.
    pub setbacks: i32,
    /// Only for a first publish: a queue has refused it, so the others have it.
    pub was_nacked: bool,
    /// The end of the relay's claim, which is also the token that its result must bear.
    pub claimed_until: DateTime<Utc>,
    /// The version of the catalog when the copy was claimed.
    pub catalog_version: Uuid,
    /// A subscription gets this event from Postgres, so the first publish need reach no queue.
    pub needs_no_queue: bool,
}

impl Outgoing {
    /// The first publish of a new message that is due and never expires, just as claiming its outbox row would read it.
    pub fn first(
        message_id: Uuid,
        event: &Event,
        accepted_at: DateTime<Utc>,
        claimed_until: DateTime<Utc>,
        catalog_version: Uuid,
        needs_no_queue: bool,
    ) -> Self {
        Self {
            message_id,
            subscription: String::new(),
            attempt: None,
            exchange: event.exchange.to_string(),
            routing_key: event.routing_key.clone(),
            payload: event.payload.to_vec(),
            priority: event.priority.into(),
            correlation_id: event.correlation_id.clone(),
            headers: Some(event.headers.clone()),
            properties: event.properties.as_deref().cloned(),
            expires_at: None,
            traceparent: event.traceparent.clone(),
            ordering_key: event.ordering_key.clone(),
            sequence: None,
            needs_no_queue,
            accepted_at,
            setbacks: 0,
            was_nacked: false,
            claimed_until,
            catalog_version,
        }
    }

    /// How long the copy may still be handed out, counted from its claim.
    pub fn time_to_live(&self) -> Option<Duration> {
        Some((self.expires_at? - (self.claimed_until - CLAIM_FOR)).to_std().unwrap_or_default())
    }

    pub fn is_first_publish(&self) -> bool {
        self.subscription.is_empty()
    }

    pub fn traceparent(&self) -> Option<&str> {
        traceparent::of_event(self.headers.as_ref(), self.traceparent.as_deref())
    }
}
