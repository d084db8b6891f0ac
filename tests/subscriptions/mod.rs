//! Keeping the settings, the catalog and the broker in step.

mod reloading;
mod topology;
mod vhosts;
