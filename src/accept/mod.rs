//! The first step of a message's way: events are checked, stored together, and answered with 202.

pub mod idempotency;
mod intake;
pub mod schemas;
pub mod webhook;

pub use idempotency::Sameness;
pub use intake::{Answer, Intake, RACES, Submission, WEIGHTS};
