//! Jobs, starting and stopping.

mod draining;
mod jobs;
mod running;
