//! Medians, as a Markdown table.

use std::{collections::BTreeMap, fmt, time::Duration};

use crate::Case;

#[derive(Default, Clone, Copy)]
pub struct Sample {
    pub events_per_second: f64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub longest_ms: Option<f64>,
    pub peak_mb: Option<f64>,
    /// Accepted but not yet confirmed when the load stopped.
    pub backlog: Option<f64>,
    pub wal_bytes_per_event: Option<f64>,
}

impl Sample {
    pub fn with_latencies(self, mut latencies: Vec<Duration>) -> Self {
        latencies.sort();
        let percentile = |percent: usize| {
            Some(latencies[(latencies.len() - 1) * percent / 100].as_secs_f64() * 1e3)
        };
        Self { p50_ms: percentile(50), p99_ms: percentile(99), longest_ms: percentile(100), ..self }
    }
}

fn cell(value: Option<f64>, decimals: usize) -> String {
    value.map_or_else(|| "-".to_owned(), |value| format!("{value:.decimals$}"))
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let p50 = cell(self.p50_ms, 1);
        let p99 = cell(self.p99_ms, 1);
        let memory = cell(self.peak_mb, 0);
        let backlog = cell(self.backlog, 0);
        write!(
            f,
            "{:.0}/s, p50 {p50} ms, p99 {p99} ms, {memory} MB, backlog {backlog}",
            self.events_per_second
        )
    }
}

#[derive(Default)]
pub struct Report(BTreeMap<Case, Vec<Sample>>);

impl Report {
    pub fn add(&mut self, case: Case, sample: Sample) {
        self.0.entry(case).or_default().push(sample);
    }

    fn sorted(&self, case: Case, figure: fn(&Sample) -> Option<f64>) -> Vec<f64> {
        let mut values: Vec<f64> = self.0[&case].iter().filter_map(figure).collect();
        values.sort_by(f64::total_cmp);
        values
    }
}

pub fn median(sorted: &[f64]) -> Option<f64> {
    Some((sorted.get(sorted.len() / 2)? + sorted[(sorted.len() - 1) / 2]) / 2.0)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "| Case | Events/s | Range | Against baseline | p50 ms | p99 ms | Longest ms | Peak MB | Backlog | WAL bytes |"
        )?;
        writeln!(f, "|---|---|---|---|---|---|---|---|---|---|")?;
        let rates = |case| self.sorted(case, |sample| Some(sample.events_per_second));
        for &case in self.0.keys() {
            let own = rates(case);
            let ratio = case.baseline().filter(|baseline| self.0.contains_key(baseline)).and_then(
                |baseline| {
                    Some(format!(
                        "{:.2} of {baseline:?}",
                        median(&own)? / median(&rates(baseline))?
                    ))
                },
            );
            let cells = [
                format!("{case:?}"),
                cell(median(&own), 0),
                format!("{} to {}", cell(own.first().copied(), 0), cell(own.last().copied(), 0)),
                ratio.unwrap_or_else(|| "-".to_owned()),
                cell(median(&self.sorted(case, |sample| sample.p50_ms)), 1),
                cell(median(&self.sorted(case, |sample| sample.p99_ms)), 1),
                cell(self.sorted(case, |sample| sample.longest_ms).last().copied(), 0),
                cell(self.sorted(case, |sample| sample.peak_mb).last().copied(), 0),
                cell(median(&self.sorted(case, |sample| sample.backlog)), 0),
                cell(median(&self.sorted(case, |sample| sample.wal_bytes_per_event)), 0),
            ];
            writeln!(f, "| {} |", cells.join(" | "))?;
        }
        Ok(())
    }
}
