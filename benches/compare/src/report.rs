//! The figures as Markdown tables, and Keylane's against its targets.

use crate::figures::{Figures, Measure, Measure::*, Spread, number};
use crate::systems::Kind;
use crate::workloads::{LARGE_PAYLOAD, ThroughputLoad};

pub fn print(figures: &Figures, kinds: &[Kind]) {
    let rates = [
        ThroughputLoad::ManyKeys,
        ThroughputLoad::OneKey,
        ThroughputLoad::NewKeys,
        ThroughputLoad::Large,
    ]
    .map(Rate);
    let systems: Vec<_> = kinds.iter().copied().map(Some).collect();
    table(figures, "events/s", &systems, &rates);
    table(figures, "", &systems, &[SteadyMedian, SteadyTail, Skewed, Killed]);
    table(figures, "", &systems, &[IdleMemory, IdleCpu]);
    table(figures, "", &[None], &[SyncMedian, SyncTail, DiskRate, StreamRate]);
    targets(figures, kinds);
}

fn head(titles: &[&str]) {
    println!("\n| {} |\n|{}", titles.join(" | "), " --- |".repeat(titles.len()));
}

fn table(figures: &Figures, corner: &str, rows: &[Option<Kind>], columns: &[Measure]) {
    let columns = columns.iter().filter(|it| figures.get(rows[0], **it).is_some());
    let columns: Vec<_> = columns.copied().collect();
    if columns.is_empty() {
        return;
    }
    head(&[corner].into_iter().chain(columns.iter().map(|it| it.title())).collect::<Vec<_>>());
    for &row in rows {
        let cell = |Spread { least, median, most }| {
            format!("{} ({} to {})", number(median), number(least), number(most))
        };
        let cells: Vec<_> =
            columns.iter().filter_map(|it| figures.get(row, *it)).map(cell).collect();
        println!("| {} | {} |", row.map_or("this machine", Kind::title), cells.join(" | "));
    }
}

/// A target is left out if the run did not measure all that it needs.
fn targets(figures: &Figures, kinds: &[Kind]) {
    let median = |of, measure| Some(figures.get(of, measure)?.median);
    let (own, machine) = (|it| median(Some(Kind::Keylane), it), |it| median(None, it));
    let peers = |measure, unsynced_too: bool| {
        let peers =
            kinds.iter().filter(move |it| **it != Kind::Keylane && (it.syncs() || unsynced_too));
        peers.filter_map(move |peer| median(Some(*peer), measure))
    };
    let ratio = |above: Option<f64>, below: Option<f64>| Some(above? / below?);
    let flat = own(Rate(ThroughputLoad::ManyKeys));
    let fastest =
        |unsynced_too| peers(Rate(ThroughputLoad::ManyKeys), unsynced_too).reduce(f64::max);
    let large = own(Rate(ThroughputLoad::Large)).map(|rate| rate * LARGE_PAYLOAD as f64 / 1e6);
    let ceiling =
        machine(DiskRate).zip(machine(StreamRate)).map(|(disk, grpc)| disk.min(grpc / 3.0));
    let (tail, best_tail) = (own(SteadyTail), peers(SteadyTail, false).reduce(f64::min));

    let (at_least, under) = (true, false);
    let targets = [
        ("flat out, over the fastest peer that syncs", ratio(flat, fastest(false)), at_least, 5.0),
        ("flat out, over the fastest of all peers", ratio(flat, fastest(true)), at_least, 5.0),
        ("one key, over flat out", ratio(own(Rate(ThroughputLoad::OneKey)), flat), at_least, 0.5),
        (
            "a new key each, over flat out",
            ratio(own(Rate(ThroughputLoad::NewKeys)), flat),
            at_least,
            0.5,
        ),
        (
            "16 KiB, over the lower of the disk and a third of a stream",
            ratio(large, ceiling),
            at_least,
            0.5,
        ),
        ("steady p99, over the best peer that syncs", ratio(tail, best_tail), under, 1.0),
        ("steady p99, over the p99 of `fdatasync`", ratio(tail, machine(SyncTail)), under, 5.0),
        (Skewed.title(), own(Skewed), at_least, 95.0),
        // The default `handover_grace`, and 100 ms.
        (Killed.title(), own(Killed), under, 5100.0),
        (IdleMemory.title(), own(IdleMemory), under, 30.0),
        (IdleCpu.title(), own(IdleCpu), under, 0.5),
    ];
    if kinds.contains(&Kind::Keylane) {
        head(&["Keylane", "measured", "target", "met"]);
    }
    for (what, value, at_least, bound) in targets {
        let Some(value) = value else { continue };
        let word = if at_least { "at least" } else { "under" };
        let met = if (value >= bound) == at_least { "yes" } else { "no" };
        println!("| {what} | {} | {word} {bound} | {met} |", number(value));
    }
}
