//! Keeps the settings file, the catalog in Postgres and the broker's topology in step.

mod keeper;
mod reconcile;
mod record;
mod topology;
pub mod unused;

pub use keeper::{CHECK_EVERY, Keeper};
pub use record::record;
pub use topology::{Bindings, Declared, QueueState, Topology};
