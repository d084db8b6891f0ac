//! `ackgate serve`

use anyhow::{Context, ensure};
use clap::Args;
use tokio::net::{TcpListener, TcpSocket, lookup_host};

use super::Setup;
use crate::{
    app,
    config::Secrets,
    model::access::Access,
    telemetry::{
        logs::{self, LogFormat},
        traces,
    },
};

pub const DEFAULT_LISTEN: &str = "127.0.0.1:8080";
/// With the usual 128, a burst of new clients waits a second for its dropped SYNs to be resent.
const ACCEPT_BACKLOG: u32 = 4096;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    setup: Setup,
    /// The address to serve HTTP on
    #[arg(long, env = "ACKGATE_LISTEN", default_value = DEFAULT_LISTEN)]
    listen: String,
    /// Listen beyond loopback even though the settings have no API keys
    #[arg(long, env = "ACKGATE_ALLOW_ANONYMOUS", value_parser = clap::builder::BoolishValueParser::new())]
    allow_anonymous: bool,
    /// Leave migrations to `ackgate migrate`
    #[arg(long)]
    no_migrate: bool,
    /// [default: text on a terminal, otherwise json]
    #[arg(long, env = "ACKGATE_LOG_FORMAT")]
    log_format: Option<LogFormat>,
}

impl Options {
    pub async fn run(self) -> anyhow::Result<()> {
        logs::start(self.log_format);
        let (mut config, store, brokers) = self.setup.load(Secrets::Read)?;
        // The usual soft limit of 1,024 is a tenth of the connections that are allowed.
        rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")?;
        let listener = listen(&self.listen)
            .await
            .with_context(|| format!("cannot listen on {}", self.listen))?;
        ensure!(
            !config.keys.is_empty()
                || self.allow_anonymous
                || listener.local_addr()?.ip().is_loopback(),
            "with no API keys, anyone who reaches {} could send and read everything; add a key (`ackgate key`), or pass --allow-anonymous",
            self.listen
        );
        let access = Access::new(std::mem::take(&mut config.keys), self.allow_anonymous);
        if !self.no_migrate {
            store.migrate().await?;
        }
        let traces = traces::start()?;
        let result = app::serve(config, access, store, brokers, listener).await;
        if let Some(traces) = traces {
            let _ = traces.shutdown_with_timeout(std::time::Duration::from_millis(500));
        }
        result
    }
}

async fn listen(address: &str) -> anyhow::Result<TcpListener> {
    let address = lookup_host(address.trim()).await?.next().context("the name has no address")?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket.listen(ACCEPT_BACKLOG)?)
}
