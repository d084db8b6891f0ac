//! `ackgate audit`

use clap::Args;

use super::{list::Listing, selector::Selector};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    listing: Listing,
}

impl Options {
    pub async fn run(self) -> anyhow::Result<()> {
        let fields = ["at", "key", "action", "matched", "selector"];
        self.listing.print("audit", &Selector::default(), "entries", &fields).await
    }
}
