//! Prints a benchmark's results, as text or as JSON.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::Result;
use keylane::admin::QueueCounters;
use serde_json::json;

use super::{Args, Observer, load::Sent};
use crate::{
    cli::output,
    text::{count, number, rate, size},
};

const PERCENTILES: [(&str, f64); 5] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)];

pub fn print(
    args: &Args,
    observer: &Observer,
    sent: &Sent,
    counters: QueueCounters,
    repeats: u64,
) -> Result<()> {
    let (events, keys) = (u64::from(args.events()), u64::from(args.keys()));
    let QueueCounters { leases, moves, .. } = counters;
    let acked: Vec<_> = observer.acked.iter().map(|events| events.load(Relaxed)).collect();
    // The time from the first push to the last confirmed ack, and to the last confirmed push.
    let elapsed =
        Duration::from_nanos(observer.last_ack.load(Relaxed)).saturating_sub(sent.started);
    let pushing = sent.confirmed - sent.started;
    let per_second = |time: Duration| events as f64 / time.as_secs_f64();
    let latencies = observer.latencies.as_ref().and_then(|it| it.lock().ok()).map(|latencies| {
        PERCENTILES.map(|(name, rank)| (name, latencies.value_at_quantile(rank) as f64 / 1e6))
    });
    if args.format.json {
        let object = |all: [(&str, f64); 5]| serde_json::Value::from_iter(all);
        return output::json(&json!({
            "events": events,
            "keys": keys,
            "size": args.size,
            "seconds": elapsed.as_secs_f64(),
            "events_per_second": per_second(elapsed),
            "pushes_per_second": per_second(pushing),
            "repeats": repeats,
            "leases": leases,
            "moves": moves,
            "acked_by_worker": acked,
            "latency_ms": latencies.map(object),
        }));
    }

    let speed = |time| format!("{} events/s ({time:.2?})", rate(per_second(time)));
    let (all, each, keys) = (count(events, "event"), size(args.size.into()), count(keys, "key"));
    let mut fields = vec![
        ("load", format!("{all} of {each} over {keys}")),
        ("pushed", speed(pushing)),
        ("end to end", speed(elapsed)),
        ("leases", format!("{}, of which {} moved a key", number(leases), number(moves))),
    ];
    if let [_, _, ..] = acked[..] {
        let shares: Vec<_> = acked.iter().map(|&events| number(events)).collect();
        fields.push(("by worker", shares.join("  ")));
    }
    if let Some(latencies) = latencies {
        fields
            .push(("latency", latencies.map(|(name, ms)| format!("{name} {ms:.2}ms")).join("  ")));
    }
    fields.push(("check", format!("in order, none missing, {}", count(repeats, "repeat"))));
    output::fields(fields)
}
