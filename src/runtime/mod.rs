//! How work is run, whatever the work is: supervised jobs, batching and memory budgets.

pub mod batch;
pub mod budget;
pub mod hand_over;
pub mod health;
pub mod job;
pub mod stage;
