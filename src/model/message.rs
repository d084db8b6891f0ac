//! What callers are told about a message.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{AmqpProperties, Headers};

/// Where a message is. Later versions may add statuses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "lowercase")]
#[sqlx(type_name = "text", rename_all = "lowercase")]
pub enum Status {
    Scheduled,
    Pending,
    Unroutable,
    Failed,
    Cancelled,
    Published,
    Consumed,
    Dead,
    Discarded,
    Expired,
}

impl Status {
    /// The statuses of a first publish that is still in the outbox.
    pub const UNSENT: [Self; 4] = [Self::Scheduled, Self::Pending, Self::Unroutable, Self::Failed];
}

/// The event is committed to Postgres and will not be lost.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(examples(json!({
    "message_id": "019b5a3e-7c40-7d52-9f0e-6a1c2b3d4e5f", "status": "pending", "duplicate": false
})))]
pub struct Accepted {
    pub message_id: Uuid,
    pub status: Status,
    /// The idempotency key was used before, and this is the message stored then.
    pub duplicate: bool,
    /// After a `wait`, the message's deliveries as `GET /messages/{id}` has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub deliveries: Option<Vec<DeliveryState>>,
}

/// An accepted event and what became of it.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Message {
    pub message_id: Uuid,
    pub status: Status,
    /// Who sent it: `key:NAME`, `webhook:NAME`, `sql`, `adopted:SUBSCRIPTION` or `anonymous`.
    #[schema(examples("key:checkout"))]
    pub source: String,
    #[schema(examples("events"))]
    pub exchange: String,
    #[schema(examples("order.created"))]
    pub routing_key: String,
    pub priority: i16,
    pub correlation_id: Option<String>,
    /// The message whose handler emitted this one.
    pub caused_by: Option<Uuid>,
    pub idempotency_key: Option<String>,
    pub ordering_key: Option<String>,
    #[schema(value_type = HashMap<String, Value>)]
    pub headers: Headers,
    pub properties: AmqpProperties,
    pub accepted_at: DateTime<Utc>,
    pub deliver_at: Option<DateTime<Utc>>,
    pub expires_at: Option<DateTime<Utc>>,
    /// When the broker's confirm was recorded.
    pub published_at: Option<DateTime<Utc>>,
    /// When its payload, headers, keys and failure texts were removed.
    pub erased_at: Option<DateTime<Utc>>,
    /// How the publish to the exchange stands, whatever the deliveries have done. Never `consumed` or `dead`.
    pub publish_status: Status,
    pub publish_attempts: i32,
    /// Why the last try to publish did not succeed.
    pub last_error: Option<String>,
    /// One for each subscription that the message is for. A scheduled message has none yet.
    pub deliveries: Vec<DeliveryState>,
    /// The latest 50 replays, discards and cancels, oldest first.
    #[serde(default)]
    pub operations: Vec<Operation>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Operation {
    pub at: DateTime<Utc>,
    /// `replay`, `discard` or `cancel`. Later versions may add more.
    pub action: String,
    /// Null if it was for the message as a whole.
    pub subscription: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct DeliveryState {
    #[schema(examples("billing"))]
    pub subscription: String,
    pub status: DeliveryStatus,
    /// The message with the same ordering key that a `held` delivery waits for, if the key may read it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_by: Option<Uuid>,
    pub attempts: i32,
    pub consumed_at: Option<DateTime<Utc>>,
    /// Empty for a key that may read the message only through another subscription.
    pub failures: Vec<Failure>,
    /// What the consumer gave with its ack, if anything. It is hidden from the same keys as `failures`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Value>)]
    pub result: Option<Box<RawValue>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "lowercase")]
#[sqlx(type_name = "text", rename_all = "lowercase")]
pub enum DeliveryStatus {
    Queued,
    Processing,
    Retrying,
    Consumed,
    Dead,
    Discarded,
    Untracked,
    Held,
    Expired,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Failure {
    pub attempt: i32,
    pub at: DateTime<Utc>,
    pub error: String,
}
