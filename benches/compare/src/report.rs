//! The figures as Markdown tables, and Keylane's against its targets.

use crate::crowd::Crowd::*;
use crate::figures::{Figures, Measure, Measure::*, Spread, number};
use crate::systems::Kind;
use crate::workloads::{LARGE_PAYLOAD, ThroughputLoad::*};

const KEYLANE_ONLY: [Measure; 9] = [
    Rate(Headers),
    Rate(ThreeNodes),
    CrowdRate(EightShards),
    CrowdCpu(EightShards),
    CrowdRate(ManyWorkers),
    CrowdCpu(ManyWorkers),
    IdleShardsCpu,
    PythonPush,
    PythonHandle,
];

pub fn print(figures: &Figures, kinds: &[Kind]) {
    table(figures, "Events a second", kinds, &[ManyKeys, OneKey, NewKeys, Large].map(Rate));
    table(figures, "System", kinds, &[CrowdRate(Plain), CrowdCpu(Plain)]);
    table(figures, "System", kinds, &[SteadyMedian, SteadyTail, FastMedian, FastTail]);
    table(figures, "System", kinds, &[Skewed, Killed, IdleMemory, IdleCpu]);
    list(figures, "Keylane", Some(Kind::Keylane), &KEYLANE_ONLY);
    let machine = [SyncMedian, SyncTail, DiskRate, StreamRate, TcpEcho, GrpcEcho];
    list(figures, "The machine", None, &machine);
    markdown(&["Keylane", "Target", "Measured", "Result"], targets(figures, kinds));
}

/// Prints nothing if there are no rows.
fn markdown(titles: &[&str], rows: Vec<Vec<String>>) {
    if !rows.is_empty() {
        println!("\n| {} |\n|{}", titles.join(" | "), " --- |".repeat(titles.len()));
        rows.iter().for_each(|row| println!("| {} |", row.join(" | ")));
    }
}

fn cell(figures: &Figures, of: Option<Kind>, measure: Measure) -> Option<String> {
    if figures.has_failed(of, measure) {
        return Some("failed".into());
    }
    let Spread { least, median, most } = figures.get(of, measure)?;
    Some(match figures.count(of, measure) {
        1 => number(median),
        _ => format!("{} ({} to {})", number(median), number(least), number(most)),
    })
}

/// A row for each system. Rows and columns without figures are left out.
fn table(figures: &Figures, corner: &str, kinds: &[Kind], columns: &[Measure]) {
    let cell = |kind: &Kind, measure: &Measure| cell(figures, Some(*kind), *measure);
    let columns: Vec<_> =
        columns.iter().filter(|it| kinds.iter().any(|kind| cell(kind, it).is_some())).collect();
    let row = |kind: &Kind| {
        let cells = columns.iter().map(|it| cell(kind, it).unwrap_or("not run".into()));
        [kind.title().into()].into_iter().chain(cells).collect()
    };
    let kinds = kinds.iter().filter(|kind| columns.iter().any(|it| cell(kind, it).is_some()));
    let titles: Vec<_> = [corner].into_iter().chain(columns.iter().map(|it| it.title())).collect();
    markdown(&titles, kinds.map(row).collect());
}

/// A row for each measure.
fn list(figures: &Figures, title: &str, of: Option<Kind>, measures: &[Measure]) {
    let row = |it: &Measure| Some(vec![it.title().into(), cell(figures, of, *it)?]);
    markdown(&[title, "Measured"], measures.iter().filter_map(row).collect());
}

#[derive(Clone, Copy)]
enum Bound {
    AtLeast(f64),
    Over(f64),
    AtMost(f64),
    Under(f64),
}

/// A target is left out if the run did not try all that it needs. A failed workload counts as NaN,
/// so that a target is never met because the best peer is missing.
fn targets(figures: &Figures, kinds: &[Kind]) -> Vec<Vec<String>> {
    use Bound::*;
    let median = |of, measure| match figures.has_failed(of, measure) {
        true => Some(f64::NAN),
        false => Some(figures.get(of, measure)?.median),
    };
    let (own, machine) = (|it| median(Some(Kind::Keylane), it), |it| median(None, it));
    let best = |measure, syncs: bool, better: fn(f64, f64) -> f64| {
        let peers = kinds.iter().filter(|it| **it != Kind::Keylane && it.syncs() == syncs);
        let medians = peers.filter_map(|peer| median(Some(*peer), measure));
        medians.reduce(|a, b| if a.is_nan() || b.is_nan() { f64::NAN } else { better(a, b) })
    };
    let ratio = |above: Measure, below: Option<f64>| Some(own(above)? / below?);
    let (flat, crowd) = (Rate(ManyKeys), CrowdRate(Plain));
    let ceiling =
        machine(DiskRate).zip(machine(StreamRate)).map(|(disk, grpc)| disk.min(grpc / 3.0));
    let large_ceiling = ceiling.map(|megabytes| megabytes * 1e6 / LARGE_PAYLOAD as f64);

    #[rustfmt::skip]
    let targets = [
        ("Full speed, relative to the fastest system that syncs", AtLeast(6.0), ratio(flat, best(flat, true, f64::max))),
        ("Full speed, relative to the fastest system that does not sync", Over(1.0), ratio(flat, best(flat, false, f64::max))),
        ("Three headers and a dedup id, relative to full speed", AtLeast(0.6), ratio(Rate(Headers), own(flat))),
        ("Three nodes, relative to one", AtLeast(0.6), ratio(Rate(ThreeNodes), own(flat))),
        ("One key, relative to 10,000", AtLeast(0.5), ratio(Rate(OneKey), own(flat))),
        ("A new key for each event, relative to 10,000 keys", AtLeast(0.5), ratio(Rate(NewKeys), own(flat))),
        ("16 KiB payloads, relative to the lower of the disk and a third of a gRPC stream", AtLeast(0.5), ratio(Rate(Large), large_ceiling)),
        ("1,000 connections, relative to the fastest system that syncs", AtLeast(3.0), ratio(crowd, best(crowd, true, f64::max))),
        ("1,000 connections on eight shards, relative to one", AtLeast(0.8), ratio(CrowdRate(EightShards), own(crowd))),
        ("CPU time for an event with 2,000 workers, relative to 100", AtMost(2.0), ratio(CrowdCpu(ManyWorkers), own(CrowdCpu(Plain)))),
        ("p99 at 5,000 a second, relative to the p99 of `fdatasync`", Under(5.0), ratio(SteadyTail, machine(SyncTail))),
        ("p99 at 5,000 a second, relative to the best system that syncs", Under(1.0), ratio(SteadyTail, best(SteadyTail, true, f64::min))),
        ("p99 at 100,000 a second, relative to 5,000", Under(3.0), ratio(FastTail, own(SteadyTail))),
        (Skewed.title(), AtLeast(95.0), own(Skewed)),
        // The default `handover_grace`, and 100 ms.
        (Killed.title(), Under(5100.0), own(Killed)),
        (IdleMemory.title(), Under(30.0), own(IdleMemory)),
        (IdleCpu.title(), Under(0.5), own(IdleCpu)),
        (IdleShardsCpu.title(), Under(2.0), own(IdleShardsCpu)),
        (PythonPush.title(), AtLeast(200_000.0), own(PythonPush)),
        (PythonHandle.title(), AtLeast(200_000.0), own(PythonHandle)),
    ];
    let row = |(what, bound, value): (&str, Bound, Option<f64>)| {
        let value = value?;
        let (words, limit, is_met) = match bound {
            AtLeast(limit) => ("at least", limit, value >= limit),
            Over(limit) => ("over", limit, value > limit),
            AtMost(limit) => ("at most", limit, value <= limit),
            Under(limit) => ("under", limit, value < limit),
        };
        let limit = if limit < 1000.0 { limit.to_string() } else { number(limit) };
        let (value, result) = match value.is_nan() {
            true => ("a workload failed".into(), "unknown"),
            false => (number(value), if is_met { "met" } else { "missed" }),
        };
        Some(vec![what.into(), format!("{words} {limit}"), value, result.into()])
    };
    targets.into_iter().filter_map(row).collect()
}

#[test]
fn a_target_compares_medians_and_is_unknown_once_a_peer_has_failed() {
    use crate::schedule::Workload;
    let (mut figures, kinds) =
        (Figures::default(), [Kind::Keylane, Kind::Redis, Kind::KafkaSync, Kind::Kafka]);
    for (kind, rates) in
        kinds.into_iter().zip([[1.0, 70.0, 900.0], [5.0; 3], [10.0; 3], [100.0; 3]])
    {
        rates.into_iter().for_each(|rate| figures.record(kind, Workload::ManyKeys, &[rate]));
    }
    let results = |figures: &Figures| {
        targets(figures, &kinds).iter().map(|row| row[1..].join(", ")).collect::<Vec<_>>()
    };
    assert_eq!(results(&figures), ["at least 6, 7.00, met", "over 1, 0.70, missed"]);
    figures.fail(Kind::KafkaSync, Workload::ManyKeys, &anyhow::anyhow!("it crashed"));
    assert_eq!(results(&figures)[0], "at least 6, a workload failed, unknown");
}
