//! `ackgate replay` and `ackgate discard`

use anstream::println;
use anyhow::ensure;
use clap::Args;
use reqwest::Method;
use serde::Serialize;
use serde_json::Value;
use uuid::Uuid;

use super::client::{self, Gateway};

/// The gateway checks the values, and names the one that is wrong.
#[derive(Args, Serialize, Default, PartialEq)]
struct Selector {
    #[arg(value_name = "MESSAGE_ID")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    message_ids: Vec<Uuid>,
    /// Without it, what is dead, failed or unroutable
    #[arg(long)]
    status: Option<String>,
    /// Only this subscription's deliveries
    #[arg(long)]
    subscription: Option<String>,
    /// Part of the latest error
    #[arg(long)]
    error: Option<String>,
    /// The exact key, not a pattern
    #[arg(long)]
    routing_key: Option<String>,
    #[arg(long)]
    correlation_id: Option<String>,
    #[arg(long)]
    idempotency_key: Option<String>,
    #[arg(long)]
    ordering_key: Option<String>,
    /// Accepted at or after this RFC 3339 time
    #[arg(long)]
    since: Option<String>,
    /// Accepted before this RFC 3339 time
    #[arg(long)]
    until: Option<String>,
}

#[derive(Args)]
pub struct Change {
    #[command(flatten)]
    selector: Selector,
    /// Count, but change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    gateway: Gateway,
}

#[derive(Args)]
pub struct Replay {
    #[command(flatten)]
    change: Change,
    /// Spread the messages out at this rate
    #[arg(long)]
    per_second: Option<f64>,
}

impl Replay {
    pub async fn run(self) -> anyhow::Result<()> {
        ensure!(self.per_second.is_none_or(f64::is_finite), "--per-second must be a number");
        self.change.send("replays", "replayed", self.per_second).await
    }
}

impl Change {
    pub async fn discard(self) -> anyhow::Result<()> {
        self.send("discards", "discarded", None).await
    }

    async fn send(self, route: &str, done: &str, per_second: Option<f64>) -> anyhow::Result<()> {
        ensure!(
            self.selector != Selector::default(),
            "name some messages, or give a filter such as --status dead"
        );
        let mut body = serde_json::to_value(&self.selector)?;
        body["dry_run"] = self.dry_run.into();
        if let Some(rate) = per_second {
            body["per_second"] = rate.into();
        }
        let answer: Value =
            client::call(self.gateway.client()?.request(Method::POST, route).json(&body)).await?;
        println!("{} {}{done}", answer["matched"], if self.dry_run { "would be " } else { "" });
        Ok(())
    }
}
