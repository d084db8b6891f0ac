//! Black-box tests: the real binary, a real Postgres and a real RabbitMQ. One file per behaviour.

mod fault_run;
mod support;

mod access;
mod adoption;
mod architecture;
mod audit;
mod backfill;
mod bad_input;
mod binary;
mod broker_faults;
mod check;
mod client_packages;
mod clients;
mod cloudevents;
mod commands;
mod compatibility;
mod console;
mod consumer_faults;
mod database_faults;
mod deployment;
mod draining;
mod enqueue;
mod erasure;
mod examples;
mod expiry;
mod fault_checker;
mod faults;
mod healing;
mod hosted;
mod idempotency;
mod instances;
mod jobs;
mod lag;
mod leaks;
mod lenient;
mod limits;
mod list_commands;
mod listing;
mod neighbours;
mod observing;
mod order;
mod order_blocked;
mod other_clients;
mod pausing;
mod plans;
mod properties;
mod providers;
mod pulling;
mod push_headers;
mod push_pace;
mod pushing;
mod receipts;
mod recipes;
mod reloading;
mod replays;
mod restoring;
mod retention;
mod retries;
mod routing;
mod running;
mod scheduling;
mod schemas;
mod sending;
mod settings;
mod state;
mod tls;
mod topics;
mod topology;
mod traces;
mod urls;
mod vhosts;
mod waiting;
mod webhooks;

/// One plain queue, `orders`, which gets every `order.*`.
const ORDERS: &str = "[subscriptions.orders]\ntopics = ['order.*']\n";

/// The same, for pulling.
const PULLED: &str = "[subscriptions.orders]\ntopics = ['order.*']\nmode = 'pull'\n";

/// The same, in order.
const ORDERED: &str =
    "[subscriptions.orders]\ntopics = ['order.*']\nmode = 'pull'\nordered = true\n";

/// Payloads that a parser would change or refuse.
const AWKWARD_PAYLOADS: [&str; 8] = [
    r#"{"nul": "a\u0000b"}"#,
    r#""lone \ud800 surrogate""#,
    "9007199254740993",
    "[1e400, 1.10, 123456789012345678901234567890]",
    r#"{"b": 1, "a": 2, "b": 3}"#,
    "{ \"spaced\" :\t[ 1 ,\r\n 2 ] }",
    r#""Zoë 日本語 🎁 \/""#,
    "null",
];
