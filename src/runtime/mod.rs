//! How work is run, whatever the work is: supervised jobs, batching and the memory budget.

pub mod batch;
pub mod budget;
pub mod duty_cycle;
pub mod hand_over;
pub mod health;
pub mod job;
pub mod long_work;
pub mod memory;
pub mod stage;
pub mod stop_signals;
pub mod watch;
