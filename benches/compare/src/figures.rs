//! What has been measured: a value for each round.

use std::collections::HashMap;

use crate::systems::Kind;
use crate::workloads::ThroughputLoad;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Measure {
    /// Events a second.
    Rate(ThroughputLoad),
    /// Milliseconds.
    SteadyMedian,
    SteadyTail,
    Killed,
    /// Percent of the ideal schedule.
    Skewed,
    /// MiB, and percent of a core.
    IdleMemory,
    IdleCpu,
    /// Of the machine, in milliseconds and in MB a second.
    SyncMedian,
    SyncTail,
    DiskRate,
    StreamRate,
}

impl Measure {
    pub fn title(self) -> &'static str {
        match self {
            Self::Rate(ThroughputLoad::ManyKeys) => "10,000 keys",
            Self::Rate(ThroughputLoad::OneKey) => "one key",
            Self::Rate(ThroughputLoad::NewKeys) => "a new key each",
            Self::Rate(ThroughputLoad::Large) => "16 KiB payloads",
            Self::SteadyMedian => "steady p50, ms",
            Self::SteadyTail => "steady p99, ms",
            Self::Killed => "killed worker, ms",
            Self::Skewed => "skewed, % of ideal",
            Self::IdleMemory => "idle, MiB",
            Self::IdleCpu => "idle, % of a core",
            Self::SyncMedian => "`fdatasync` p50, ms",
            Self::SyncTail => "`fdatasync` p99, ms",
            Self::DiskRate => "synced writes, MB/s",
            Self::StreamRate => "one gRPC stream, MB/s",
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
pub struct Figures(HashMap<(Option<Kind>, Measure), Vec<f64>>);

impl Figures {
    pub fn add(&mut self, of: Option<Kind>, measure: Measure, value: f64) {
        let name = of.map_or("machine", Kind::name);
        eprintln!("  {name:<15} {:<22} {:>10}", measure.title(), number(value));
        self.0.entry((of, measure)).or_default().push(value);
    }

    pub fn get(&self, of: Option<Kind>, measure: Measure) -> Option<Spread> {
        let mut values = self.0.get(&(of, measure))?.clone();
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
