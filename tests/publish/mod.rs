//! From the outbox to the broker.

pub mod broker_faults;
mod floods;
mod instances;
mod neighbours;
mod routing;
mod scheduling;
mod topics;
