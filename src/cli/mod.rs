//! The command line.

mod check;
mod client;
mod healthcheck;
mod key;
mod prune;
mod replay;
mod send;
mod serve;
mod status;

use std::{io::Write, path::PathBuf, process::ExitCode};

use anstream::println;
use clap::{Args, Parser, Subcommand};

use crate::{
    broker::{Address, topology::Editor},
    config::{Config, Secrets},
    http,
    store::Store,
};

/// An HTTP-to-AMQP gateway that loses no message and says what became of each.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve(serve::Options),
    /// Send the events in a file; safe to run again after an interruption
    Send(send::Options),
    /// Show what became of a message
    Status(status::Options),
    /// Send dead, failed or unroutable messages again
    Replay(replay::Replay),
    /// Give messages up
    Discard(replay::Change),
    /// Look for ways in which this set-up could lose messages
    Check(check::Options),
    /// Make an API key and print its settings
    Key(key::Options),
    /// Bring the database's schema up to date
    Migrate(Database),
    /// Show or remove the subscriptions, topics and delays that the settings no longer have
    Prune(prune::Options),
    /// Print the OpenAPI document
    Openapi,
    /// Exit with 0 if the gateway on this machine is ready
    Healthcheck(healthcheck::Options),
}

#[derive(Args)]
struct Database {
    /// Postgres, as postgres://user:password@host/database
    #[arg(long, env = "DATABASE_URL", hide_env_values = true)]
    database_url: String,
}

impl Database {
    fn store(&self) -> anyhow::Result<Store> {
        Store::new(&self.database_url)
    }
}

/// The two servers and the settings, for the commands that work on them directly.
#[derive(Args)]
struct Setup {
    #[command(flatten)]
    database: Database,
    /// RabbitMQ, as amqp://user:password@host/vhost; several, comma-separated, for a cluster
    #[arg(long, env = "AMQP_URL", hide_env_values = true)]
    amqp_url: String,
    /// A TOML file with subscriptions and other settings
    #[arg(long, env = "ACKGATE_CONFIG")]
    config: Option<PathBuf>,
}

impl Setup {
    fn load(&self, secrets: Secrets) -> anyhow::Result<(Config, Store, Vec<Address>)> {
        Ok((
            Config::load(self.config.as_deref(), secrets)?,
            self.database.store()?,
            Address::parse_list(&self.amqp_url)?,
        ))
    }
}

/// A connection to the first node that takes one.
async fn connect(brokers: &[Address]) -> anyhow::Result<Editor> {
    let mut errors = Vec::new();
    for address in brokers {
        match Editor::open(address).await {
            Ok(editor) => return Ok(editor),
            Err(error) => errors.push(format!("{address}: {error}")),
        }
    }
    anyhow::bail!("cannot connect to the broker at {}", errors.join("; "))
}

/// Text from elsewhere, with nothing left in it that a terminal would obey.
fn printable(text: &str) -> String {
    text.chars()
        .map(|each| if each.is_control() { each.escape_default().to_string() } else { each.into() })
        .collect()
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let command = Cli::parse().command;
    let result = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(command.run());
        // Dropping it would wait for name look-ups, which have no deadline.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(options) => options.run().await,
            Self::Send(options) => options.run().await,
            Self::Status(options) => options.run().await,
            Self::Replay(options) => options.run().await,
            Self::Discard(options) => options.discard().await,
            Self::Check(options) => options.run().await,
            Self::Key(options) => options.run(),
            Self::Migrate(database) => {
                database.store()?.migrate().await.map(|()| println!("The schema is up to date."))
            }
            Self::Prune(options) => options.run().await,
            Self::Openapi => Ok(writeln!(std::io::stdout(), "{}", http::openapi()?)?),
            Self::Healthcheck(options) => options.run().await,
        }
    }
}
