//! Pull, push and AMQP consumers.

mod adoption;
mod consumer_faults;
mod emitting;
mod inlet;
mod isolation;
mod leases;
mod order;
mod order_blocked;
mod other_clients;
mod outages;
mod pausing;
mod pulling;
mod push_headers;
mod push_pace;
pub mod pushing;
mod receipts;
mod recipes;
mod results;
mod retries;
