//! The last step of a message's way. Pulls, pushes, rejections and receipts all end as reports to
//! the state machine.

mod adopt;
pub mod amqp;
mod prefetch;
pub mod pull;
pub mod push;
pub mod receipt;
pub mod reports;

use crate::{broker, store};

/// An error of work that needs both servers.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Broker(#[from] broker::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
}
