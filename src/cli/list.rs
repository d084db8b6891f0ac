//! `ackgate list`, `tail` and `blocked`

use std::{collections::BTreeSet, time::Duration};

use clap::Args;
use serde_json::Value;

use super::{
    client::{Gateway, Pages},
    print_row,
    selector::Selector,
};
use crate::config::section_name;

const MESSAGE_FIELDS: [&str; 5] =
    ["message_id", "accepted_at", "status", "routing_key", "correlation_id"];
const TAIL_EVERY: Duration = Duration::from_millis(500);
/// How many of the newest messages `tail` begins with.
const TAIL_START: usize = 10;
/// How many ids it remembers, which is also the most that it prints at a time.
const TAIL_MEMORY: usize = 20_000;

#[derive(Args)]
pub struct Output {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: Gateway,
}

#[derive(Args)]
pub struct Listing {
    /// The most to print
    #[arg(long, default_value_t = 50)]
    limit: usize,
    #[command(flatten)]
    output: Output,
}

impl Listing {
    /// Prints these `fields` of the items in each page's `list`.
    pub async fn print(
        self,
        route: &str,
        query: &Selector,
        list: &str,
        fields: &[&str],
    ) -> anyhow::Result<()> {
        let client = self.output.gateway.client()?;
        let (mut pages, mut left) = (Pages::new(&client, route, query, list), self.limit);
        while left > 0
            && let Some(items) = pages.next(left).await?
        {
            items.iter().try_for_each(|item| print_row(item, fields, self.output.json))?;
            left = left.saturating_sub(items.len());
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    selector: Selector,
    #[command(flatten)]
    listing: Listing,
}

impl List {
    pub async fn run(self) -> anyhow::Result<()> {
        self.listing.print("messages", &self.selector, "messages", &MESSAGE_FIELDS).await
    }
}

#[derive(Args)]
pub struct Blocked {
    #[arg(value_parser = section_name)]
    subscription: String,
    #[command(flatten)]
    listing: Listing,
}

impl Blocked {
    pub async fn run(self) -> anyhow::Result<()> {
        let route = format!("subscriptions/{}/blocked", self.subscription);
        let fields = ["message_id", "since", "waiting", "ordering_key"];
        self.listing.print(&route, &Selector::default(), "keys", &fields).await
    }
}

#[derive(Args)]
pub struct Tail {
    #[command(flatten)]
    selector: Selector,
    #[command(flatten)]
    output: Output,
}

impl Tail {
    /// Reads the newest page again and again, since an older message may commit, or come to match,
    /// after a newer one.
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.output.gateway.client()?;
        let id = |message: &Value| message["message_id"].as_str().unwrap_or_default().to_owned();
        let (mut seen, mut is_first) = (BTreeSet::new(), true);
        loop {
            let mut pages = Pages::new(&client, "messages", &self.selector, "messages");
            pages.is_patient = !is_first;
            let mut new = Vec::new();
            while let Some(page) = pages.next(usize::MAX).await? {
                let is_caught_up = page.last().is_none_or(|oldest| {
                    seen.contains(&id(oldest))
                        || seen.first().is_some_and(|first| id(oldest) < *first)
                });
                new.extend(page.into_iter().filter(|message| !seen.contains(&id(message))));
                if is_caught_up || is_first || new.len() >= TAIL_MEMORY {
                    break;
                }
            }
            seen.extend(new.iter().map(id));
            while seen.len() > TAIL_MEMORY {
                seen.pop_first();
            }
            let shown = if std::mem::take(&mut is_first) { TAIL_START } else { usize::MAX };
            for message in new.iter().take(shown).rev() {
                print_row(message, &MESSAGE_FIELDS, self.output.json)?;
            }
            tokio::time::sleep(TAIL_EVERY).await;
        }
    }
}
