//! Private servers, run by `scripts/server`. Each stops when this process lets go of it, or dies.

use std::{
    io::{BufRead, BufReader, Write},
    process::{ChildStdin, ChildStdout, Command, Stdio},
    sync::{Arc, LazyLock, Mutex},
};

use url::Url;

#[derive(Clone)]
pub struct Server {
    pub url: Url,
    /// RabbitMQ's HTTP API.
    pub management: Option<Url>,
    script: Arc<Mutex<(ChildStdin, BufReader<ChildStdout>)>>,
}

impl Server {
    pub fn shared_postgres() -> Self {
        static SHARED: LazyLock<Server> = LazyLock::new(|| Server::start("postgres"));
        SHARED.clone()
    }

    pub fn shared_rabbitmq() -> Self {
        static SHARED: LazyLock<Server> = LazyLock::new(|| Server::start("rabbitmq"));
        SHARED.clone()
    }

    pub fn start(kind: &str) -> Self {
        Self::start_with(kind, &[])
    }

    /// A PgBouncer in front of this server. Gives it with the URL that leads through it.
    pub fn pgbouncer(database_url: &Url, mode: &str) -> (Self, Url) {
        let pooler = Self::start_with(
            "pgbouncer",
            &[("PRIMARY", database_url.as_str()), ("POOL_MODE", mode)],
        );
        let url = pooler.url.join(database_url.path()).unwrap();
        (pooler, url)
    }

    /// `scripts/server` lists the variables that it takes.
    pub fn start_with(kind: &str, variables: &[(&str, &str)]) -> Self {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/server"))
            .arg(kind)
            .envs(variables.iter().map(|(name, value)| (format!("SERVER_{name}"), value)))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let input = script.stdin.take().unwrap();
        let mut output = BufReader::new(script.stdout.take().unwrap());
        std::thread::spawn(move || script.wait());
        let mut line = String::new();
        output.read_line(&mut line).unwrap();
        let mut urls = line.split_whitespace().map(|url| url.parse().unwrap());
        let url = urls.next().unwrap_or_else(|| panic!("{kind} did not start"));
        Self { url, management: urls.next(), script: Arc::new(Mutex::new((input, output))) }
    }

    /// `scripts/server` lists the commands. Only for a server of the test's own.
    pub async fn command(&self, command: &str) {
        let script = self.script.clone();
        let command = command.to_owned();
        let run = move || {
            let (input, output) = &mut *script.lock().unwrap();
            writeln!(input, "{command}").unwrap();
            let mut answer = String::new();
            output.read_line(&mut answer).unwrap();
            assert_eq!(answer, "ok\n", "{command}");
        };
        tokio::task::spawn_blocking(run).await.unwrap();
    }
}
