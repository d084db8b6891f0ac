//! What only reads.

mod lag;
mod listing;
mod observing;
mod polling;
mod traces;
mod waiting;
