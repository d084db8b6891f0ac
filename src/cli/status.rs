//! `ackgate status`

use anstream::println;
use clap::Args;
use reqwest::Method;
use serde_json::Value;
use uuid::Uuid;

use super::{
    client::{self, Gateway},
    printable,
};
use crate::observe::waiting::Goal;

#[derive(Args)]
pub struct Options {
    #[arg(value_parser = |id: &str| id.trim().parse::<Uuid>().map_err(|_| "a message id is a UUID"))]
    message_id: Uuid,
    /// Wait until the message gets there or ends, and fail unless it got there
    #[arg(long)]
    wait: Option<Goal>,
    /// With --wait consumed, wait for this subscription's delivery alone
    #[arg(long, requires = "wait")]
    subscription: Option<String>,
    /// How many seconds to wait [default: 30]
    #[arg(long, requires = "wait")]
    timeout: Option<f64>,
    /// Print the gateway's answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: Gateway,
}

impl Options {
    pub async fn run(self) -> anyhow::Result<()> {
        let request =
            self.gateway.client()?.request(Method::GET, &format!("messages/{}", self.message_id));
        let request = request.query(&[("wait", self.wait)]).query(&[("timeout", self.timeout)]);
        // Not a `Message`, because a newer gateway may know statuses that this program does not.
        let message: Value =
            client::call(request.query(&[("subscription", &self.subscription)])).await?;
        if self.json {
            println!("{message:#}");
        } else {
            describe(&message);
        }
        match self.wait {
            Some(Goal::Published) => anyhow::ensure!(
                message["published_at"].is_string() || message["status"] == "consumed",
                "it is not published"
            ),
            Some(Goal::Consumed) => {
                let mut deliveries = message["deliveries"].as_array().into_iter().flatten();
                let awaited = match &self.subscription {
                    Some(name) => deliveries.find(|each| each["subscription"] == name.trim()),
                    None => Some(&message),
                };
                let is_consumed = awaited.is_some_and(|it| it["status"] == "consumed");
                anyhow::ensure!(is_consumed, "it is not consumed")
            }
            None => {}
        }
        Ok(())
    }
}

fn describe(message: &Value) {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), printable);
    let items = |value: &Value| value.as_array().cloned().unwrap_or_default();
    for field in [
        "status",
        "publish_status",
        "routing_key",
        "correlation_id",
        "caused_by",
        "ordering_key",
        "accepted_at",
        "deliver_at",
        "expires_at",
        "published_at",
        "erased_at",
        "last_error",
    ] {
        if !message[field].is_null() {
            println!("{:15} {}", field.replace('_', " "), text(&message[field]));
        }
    }
    for delivery in items(&message["deliveries"]) {
        println!(
            "{:15} {}, attempts: {}",
            text(&delivery["subscription"]),
            text(&delivery["status"]),
            delivery["attempts"]
        );
        if let Some(ahead) = delivery["held_by"].as_str() {
            println!("  waits for {}", printable(ahead));
        }
        if let Some(result) = delivery.get("result") {
            println!("  result: {}", printable(&result.to_string()));
        }
        for failure in items(&delivery["failures"]) {
            println!(
                "  attempt {} at {}: {}",
                failure["attempt"],
                text(&failure["at"]),
                text(&failure["error"])
            );
        }
    }
}
