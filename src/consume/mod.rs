//! The last step of a message's way. Pulls, pushes, rejections and receipts all end as reports to
//! the state machine.

mod adopt;
pub mod emit;
pub mod leased;
pub mod pull;
pub mod push;
pub mod readers;
pub mod receipt;
pub mod reports;
