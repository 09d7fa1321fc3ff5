//! What has been measured: a value for each round.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;
use std::time::Instant;

use crate::crowd::Crowd;
use crate::schedule::Workload;
use crate::systems::Kind;
use crate::workloads::ThroughputLoad;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Measure {
    /// Events a second.
    Rate(ThroughputLoad),
    CrowdRate(Crowd),
    PythonPush,
    PythonHandle,
    /// Microseconds of the server's processor time for each event.
    CrowdCpu(Crowd),
    /// Milliseconds.
    SteadyMedian,
    SteadyTail,
    FastMedian,
    FastTail,
    Killed,
    /// Percent of the ideal schedule.
    Skewed,
    /// MiB, and percent of a core.
    IdleMemory,
    IdleCpu,
    IdleShardsCpu,
    /// Of the machine, in milliseconds and in MB a second.
    SyncMedian,
    SyncTail,
    DiskRate,
    StreamRate,
    /// Of the machine, in round trips a second.
    TcpEcho,
    GrpcEcho,
}

impl Measure {
    pub fn title(self) -> &'static str {
        match self {
            Self::Rate(ThroughputLoad::ManyKeys) => "10,000 keys",
            Self::Rate(ThroughputLoad::OneKey) => "One key",
            Self::Rate(ThroughputLoad::NewKeys) => "A new key for each event",
            Self::Rate(ThroughputLoad::Large) => "16 KiB payloads",
            Self::Rate(ThroughputLoad::Headers) => "Three headers and a dedup id, events/s",
            Self::Rate(ThroughputLoad::ThreeNodes) => "Three nodes, events/s",
            Self::CrowdRate(Crowd::Plain) => "1,000 connections, events/s",
            Self::CrowdRate(Crowd::EightShards) => "1,000 connections on eight shards, events/s",
            Self::CrowdRate(Crowd::ManyWorkers) => "1,000 connections and 2,000 workers, events/s",
            Self::CrowdCpu(Crowd::Plain) => "Server CPU time for an event, µs",
            Self::CrowdCpu(Crowd::EightShards) => "Server CPU time on eight shards, µs",
            Self::CrowdCpu(Crowd::ManyWorkers) => "Server CPU time with 2,000 workers, µs",
            Self::PythonPush => "Python producer, events/s",
            Self::PythonHandle => "Python worker, events/s",
            Self::SteadyMedian => "5,000/s, p50 in ms",
            Self::SteadyTail => "5,000/s, p99 in ms",
            Self::FastMedian => "100,000/s, p50 in ms",
            Self::FastTail => "100,000/s, p99 in ms",
            Self::Killed => "Killed worker, ms",
            Self::Skewed => "Skewed load, % of ideal",
            Self::IdleMemory => "Idle memory, MiB",
            Self::IdleCpu => "Idle CPU, % of a core",
            Self::IdleShardsCpu => "A cluster node with 64 idle shards, % of a core",
            Self::SyncMedian => "`fdatasync` p50, ms",
            Self::SyncTail => "`fdatasync` p99, ms",
            Self::DiskRate => "Synced writes, MB/s",
            Self::StreamRate => "One gRPC stream, MB/s",
            Self::TcpEcho => "TCP echo on 1,000 connections, round trips/s",
            Self::GrpcEcho => "gRPC echo on 1,000 connections, round trips/s",
        }
    }
}

impl Workload {
    pub fn measures(self) -> &'static [Measure] {
        use Measure::*;
        match self {
            Self::Idle => &[IdleMemory, IdleCpu],
            Self::IdleShards => &[IdleShardsCpu],
            Self::Steady => &[SteadyMedian, SteadyTail],
            Self::SteadyFast => &[FastMedian, FastTail],
            Self::Skewed => &[Skewed],
            Self::Killed => &[Killed],
            Self::Connections => &[CrowdRate(Crowd::Plain), CrowdCpu(Crowd::Plain)],
            Self::EightShards => &[CrowdRate(Crowd::EightShards), CrowdCpu(Crowd::EightShards)],
            Self::ManyWorkers => &[CrowdRate(Crowd::ManyWorkers), CrowdCpu(Crowd::ManyWorkers)],
            Self::Python => &[PythonPush, PythonHandle],
            Self::ManyKeys => &[Rate(ThroughputLoad::ManyKeys)],
            Self::ThreeNodes => &[Rate(ThroughputLoad::ThreeNodes)],
            Self::Headers => &[Rate(ThroughputLoad::Headers)],
            Self::OneKey => &[Rate(ThroughputLoad::OneKey)],
            Self::NewKeys => &[Rate(ThroughputLoad::NewKeys)],
            Self::Large => &[Rate(ThroughputLoad::Large)],
        }
    }
}

#[derive(Clone, Copy)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

/// By system, or `None` for the machine.
#[derive(Default)]
pub struct Figures {
    values: HashMap<(Option<Kind>, Measure), Vec<f64>>,
    failed: HashSet<(Option<Kind>, Measure)>,
    /// A message for each workload that failed.
    failures: Vec<String>,
}

/// Shows a partial result, with the seconds since the first.
fn progress(name: &str, text: &str) {
    static BEGAN: LazyLock<Instant> = LazyLock::new(Instant::now);
    eprintln!("{:>5} s {name:<15} {text}", BEGAN.elapsed().as_secs());
}

impl Figures {
    pub fn add(&mut self, of: Option<Kind>, measure: Measure, value: f64) {
        let text = format!("{:<48} {:>10}", measure.title(), number(value));
        progress(of.map_or("machine", Kind::name), &text);
        self.values.entry((of, measure)).or_default().push(value);
    }

    /// `values` has one for each of the workload's measures.
    pub fn record(&mut self, kind: Kind, workload: Workload, values: &[f64]) {
        for (measure, value) in workload.measures().iter().zip(values) {
            self.add(Some(kind), *measure, *value);
        }
    }

    /// Also discards the workload's values from earlier rounds.
    pub fn fail(&mut self, kind: Kind, workload: Workload, error: &anyhow::Error) {
        progress(kind.name(), &format!("{} failed: {error:#}", workload.name()));
        self.failures.push(format!("- {}, {}: {error:#}", kind.name(), workload.name()));
        for measure in workload.measures() {
            self.values.remove(&(Some(kind), *measure));
            self.failed.insert((Some(kind), *measure));
        }
    }

    pub fn has_failed(&self, of: Option<Kind>, measure: Measure) -> bool {
        self.failed.contains(&(of, measure))
    }

    pub fn failures(&self) -> &[String] {
        &self.failures
    }

    pub fn count(&self, of: Option<Kind>, measure: Measure) -> usize {
        self.values.get(&(of, measure)).map_or(0, Vec::len)
    }

    pub fn get(&self, of: Option<Kind>, measure: Measure) -> Option<Spread> {
        let mut values = self.values.get(&(of, measure))?.clone();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Some(Spread { least: values[0], median, most: values[last] })
    }
}

/// To three digits, or two decimals.
pub fn number(value: f64) -> String {
    let digits = value.max(1.0).log10() as i32 + 1;
    if digits < 3 {
        return format!("{value:.*}", 3 - digits as usize);
    }
    let unit = 10f64.powi(digits - 3);
    let mut text = format!("{:.0}", (value / unit).round() * unit);
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

#[test]
fn numbers_have_three_digits() {
    let shown = [0.004, 1.234, 97.56, 999.7, 12_345.0, 1_234_567.0].map(number);
    assert_eq!(shown, ["0.00", "1.23", "97.6", "1,000", "12,300", "1,230,000"]);
}
