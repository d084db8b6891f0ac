//! What processes use of the cores, and which cores they may use.

use std::{process::Command, time::Duration};

use nix::{time::clock_getcpuclockid, unistd::Pid};

/// Zero for a process that has ended.
pub fn processor_time(process: Pid) -> Duration {
    clock_getcpuclockid(process).and_then(|clock| clock.now()).map(Into::into).unwrap_or_default()
}

/// The processes that it starts from now on stay on that core too.
pub fn pin(process: Pid, core: u8) {
    let arguments = ["--all-tasks", "--cpu-list", "--pid", &core.to_string(), &process.to_string()];
    assert!(Command::new("taskset").args(arguments).output().unwrap().status.success());
}
