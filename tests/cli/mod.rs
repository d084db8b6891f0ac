//! The subcommands.

pub mod check;
mod commands;
mod list_commands;
