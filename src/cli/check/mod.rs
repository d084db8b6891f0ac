//! `ackgate check`: looks for the ways in which a set-up could lose messages. It changes nothing.

mod broker;
mod database;

use anstream::println;
use anyhow::ensure;
use clap::Args;

use super::{Setup, printable};
use crate::config::Secrets;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    setup: Setup,
    /// A Postgres setting that may be off, because the storage is durable without it; can be repeated
    #[arg(long, value_name = "SETTING", value_delimiter = ',', ignore_case = true,
        value_parser = ["fsync", "full_page_writes", "synchronous_commit", "autovacuum"])]
    waive: Vec<String>,
}

/// Prints each finding as it is made, since a server that is down takes a while to say so.
struct Findings {
    serious: usize,
    waived: Vec<String>,
}

impl Findings {
    fn fine(&self, what: &str) {
        println!("ok       {}", printable(what));
    }

    fn warning(&self, what: &str, remedy: &str) {
        println!("warning  {}\n         {remedy}", printable(what));
    }

    fn serious(&mut self, what: &str, remedy: &str) {
        self.serious += 1;
        println!("SERIOUS  {}\n         {remedy}", printable(what));
    }
}

impl Options {
    pub async fn run(self) -> anyhow::Result<()> {
        let (config, store, brokers) = self.setup.load(Secrets::Skip)?;
        let mut findings = Findings { serious: 0, waived: self.waive };
        let catalog = database::check(&store, &mut findings).await;
        if let Some(catalog) = &catalog {
            database::compare(catalog, &config.subscriptions, &mut findings);
        }
        broker::check(&brokers, &config, &catalog.unwrap_or_default(), &mut findings).await;
        ensure!(findings.serious == 0, "serious findings: {}", findings.serious);
        Ok(())
    }
}
