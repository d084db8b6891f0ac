//! A program in another language, run from the root of the checkout.

use std::process::Stdio;

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
    time::timeout,
};

use super::PATIENCE;

pub struct Program(Command);

pub struct Running {
    pub process: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Program {
    pub fn new(name: &str, arguments: &[&str]) -> Self {
        let mut command = Command::new(name);
        command.args(arguments).current_dir(env!("CARGO_MANIFEST_DIR")).kill_on_drop(true);
        command.env("PYTHONDONTWRITEBYTECODE", "1").env("no_proxy", "127.0.0.1");
        Self(command)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<str>) -> Self {
        self.0.env(name, value.as_ref());
        self
    }

    pub fn in_folder(mut self, folder: &std::path::Path) -> Self {
        self.0.current_dir(folder);
        self
    }

    /// What it prints as it succeeds.
    pub async fn output(mut self) -> String {
        let output = timeout(3 * PATIENCE, self.0.output()).await.unwrap().unwrap();
        let [printed, errors] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success(), "{printed}{errors}");
        printed.trim_end().to_owned()
    }

    pub fn start(mut self) -> Running {
        let mut process = self.0.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Running { lines: BufReader::new(process.stdout.take().unwrap()).lines(), process }
    }
}

impl Running {
    pub fn terminate(&self) {
        kill(Pid::from_raw(self.process.id().unwrap() as i32), Signal::SIGTERM).unwrap();
    }

    /// Waits until it has ended well, and gives the lines that were not yet read.
    pub async fn rest(mut self) -> Vec<String> {
        let mut rest = Vec::new();
        while let Some(line) = timeout(PATIENCE, self.lines.next_line()).await.unwrap().unwrap() {
            rest.push(line);
        }
        assert!(self.process.wait().await.unwrap().success());
        rest
    }

    pub async fn tell(&mut self, line: &str) {
        self.process
            .stdin
            .as_mut()
            .unwrap()
            .write_all(format!("{line}\n").as_bytes())
            .await
            .unwrap();
    }

    pub async fn line(&mut self) -> String {
        timeout(PATIENCE, self.lines.next_line()).await.unwrap().unwrap().expect("it has ended")
    }
}
