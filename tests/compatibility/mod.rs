//! Versions of Ackgate work with each other's data, and beside each other.
//!
//! `release-1/` holds what the first release left behind: its spec, and a database and queues with
//! every status in them. `docs/internals.md` says how to record that again.

mod fixture;
mod newer;
mod side_by_side;
mod spec;

pub use crate::support::launch_first_release;
