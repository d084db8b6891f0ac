//! Postgres: its faults, its hosts and its upgrades.

mod database_faults;
mod hosted;
mod plans;
mod restoring;
mod state;
mod upgrade;
