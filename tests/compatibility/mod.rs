//! Versions of Ackgate work with each other's data, and beside each other.
//!
//! `release-1/` holds what the first release left behind: its spec, and a database and queues with
//! every status in them. `docs/internals.md` says how to record that again.

mod fixture;
mod newer;
mod side_by_side;
mod spec;

use crate::support::{Launch, World};

/// Needs the binary that `scripts/test` builds from the first release's commit.
pub fn launch_first_release(world: &World, settings: &str) -> Launch {
    let program = std::env::var("ACKGATE_FIRST_RELEASE").expect("scripts/test sets this");
    world.connect(Launch::of(&program, settings))
}
