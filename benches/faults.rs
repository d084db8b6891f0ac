//! The long fault run, on private servers. `docs/guarantees.md` gives the method.

#[path = "../tests/fault_run/mod.rs"]
mod fault_run;
#[allow(dead_code, unused_imports)]
#[path = "../tests/support/mod.rs"]
mod support;

use std::{collections::BTreeMap, process::ExitCode, time::Duration};

use clap::Parser;
use fault_run::{FAULTS, Fault, Plan, checker};

#[derive(Parser)]
struct Options {
    /// One run for each. A seed fixes the faults and their order, but not the timing
    #[arg(default_values_t = [1, 2, 3])]
    seeds: Vec<u64>,
    /// In each run
    #[arg(long, default_value_t = 34)]
    faults: usize,
    /// At least this many in each run
    #[arg(long, default_value_t = 340_000)]
    events: usize,
    #[arg(long, default_value_t = 1200)]
    per_second: u32,
    /// Three gateways, three brokers, and Postgres with a synchronous standby
    #[arg(long)]
    cluster: bool,
    /// Through PgBouncer in this mode, and with every table in a publication
    #[arg(long, value_parser = ["session", "transaction"])]
    pgbouncer: Option<String>,
    /// Only these kinds of fault
    #[arg(long, value_delimiter = ',')]
    only: Vec<Fault>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Options { seeds, faults, events, per_second, cluster, pgbouncer, only, .. } =
        Options::parse();
    let kinds = match cluster {
        _ if !only.is_empty() => only,
        true => vec![Fault::KillLeader, Fault::RollingRestart, Fault::FailOver, Fault::KillGateway],
        false => FAULTS.to_vec(),
    };
    let (mut recoveries, mut code) =
        (BTreeMap::<Fault, Vec<Option<Duration>>>::new(), ExitCode::SUCCESS);
    println!(
        "| Seed | Faults | Accepted | Refused | Dead letters | Duplicates | Lost, unexpected, altered, wrong status, out of order |"
    );
    println!("|---|---|---|---|---|---|---|");
    for seed in seeds {
        let (history, struck) = fault_run::run(&Plan {
            seed,
            kinds: kinds.clone(),
            faults,
            events,
            per_second,
            is_cluster: cluster,
            pool_mode: pgbouncer.clone(),
        })
        .await;
        let verdict = checker::judge(&history);
        let checker::Verdict { accepted, refused, dead_letters, duplicates, .. } = verdict;
        println!(
            "| {seed} | {faults} | {accepted} | {refused} | {dead_letters} | {duplicates} | {:?} |",
            verdict.failures()
        );
        for id in verdict.lists().iter().flat_map(|ids| ids.iter().take(5)) {
            eprintln!(
                "failed: {id}: {:?}",
                history.stored.get(id).map(|stored| (&stored.status, &stored.deliveries))
            );
            code = ExitCode::FAILURE;
        }
        struck
            .into_iter()
            .for_each(|each| recoveries.entry(each.fault).or_default().push(each.recovery));
    }
    println!("\n| Fault | Times | Slowest recovery |\n|---|---|---|");
    for (fault, times) in recoveries {
        let slowest =
            times.iter().flatten().max().map_or("-".to_owned(), |time| format!("{time:.1?}"));
        println!("| {fault:?} | {} | {slowest} |", times.len());
    }
    code
}
