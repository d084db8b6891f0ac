//! What only reads.

mod lag;
mod listing;
mod observing;
mod traces;
mod waiting;
