//! Settings and server addresses.

pub mod settings;
mod tls;
mod urls;
