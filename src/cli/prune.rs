//! `ackgate prune`: the only thing that ever removes a subscription, a topic or a delay.

use anstream::println;
use anyhow::ensure;
use clap::Args;

use super::{Setup, connect};
use crate::{
    config::{Config, Inputs, Secrets},
    maintain::prune::{messages_in, parts_to_remove, remove, without},
    subscriptions::unused::{self, UnusedPart},
};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    setup: Setup,
    /// Remove them, rather than only listing them
    #[arg(long)]
    yes: bool,
}

impl Options {
    pub async fn run(self) -> anyhow::Result<()> {
        let config = Config::load(&Inputs::new(self.setup.config.as_deref(), Secrets::Skip))?;
        // A file that a failed template has left blank is as good as none.
        ensure!(
            !config.is_blank,
            "the settings are empty or missing, so every subscription would go; name a file that is not empty with --config"
        );
        let (store, brokers) = self.setup.servers()?;
        let all_unused =
            unused::find(&store.catalog_with_half_pruned().await?, &config.subscriptions);
        if all_unused.is_empty() {
            println!("Nothing to prune.");
            return Ok(());
        }
        let mut editor = connect(&brokers).await?;
        editor.check_claim(&store.deployment().await?.name).await?;
        for unused in &all_unused {
            // Read again, because the one before may have changed it.
            let Some(before) =
                store.catalog_with_half_pruned().await?.get(&unused.of.name).cloned()
            else {
                continue;
            };
            let after = without(&before, &unused.part);
            let parts = parts_to_remove(&before, after.as_ref());
            let messages = messages_in(&mut editor, &parts).await?;
            let what = match unused.part {
                UnusedPart::Whole => {
                    let deliveries = store.change_open_deliveries(&before.name, None, None).await?;
                    format!(
                        "{unused} (messages in its queues: {messages}; open and dead deliveries to discard: {deliveries})"
                    )
                }
                _ => unused.to_string(),
            };
            if let UnusedPart::Delay(delay) = unused.part
                && before.retry.contains(&delay)
                && !before.is_leased()
            {
                println!("Keeping {unused}: start a gateway with these settings first.");
            } else if let UnusedPart::Delay(delay) = unused.part
                && (messages > 0 || store.has_copies_for(&before.wait_queue(delay)).await?)
            {
                println!("Keeping {unused}: retries are waiting in it.");
            } else if self.yes {
                remove(&store, &mut editor, unused, after, &parts).await?;
                println!("Removed {what}.");
            } else {
                println!("Would remove {what}.");
            }
        }
        if !self.yes {
            println!("Nothing was changed. Run again with --yes to remove.");
        }
        editor.close().await;
        Ok(())
    }
}
