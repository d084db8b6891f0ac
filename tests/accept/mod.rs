//! The ways in, and what they refuse.

pub mod bad_input;
mod binary;
pub mod cloudevents;
pub mod enqueue;
mod idempotency;
mod lenient;
mod limits;
mod properties;
mod providers;
mod schemas;
pub mod sending;
mod webhooks;
