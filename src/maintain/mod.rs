//! What happens to messages off their usual way: leases run out, lost copies are sent again,
//! operators replay and discard, and retention deletes.

pub mod healing;
pub mod indexing;
pub mod leases;
pub mod prune;
pub mod replay;
pub mod retention;
