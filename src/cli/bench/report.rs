//! Prints a benchmark's results, as text or as JSON.

use std::time::Duration;

use anyhow::Result;
use hdrhistogram::Histogram;
use keylane::admin::QueueCounters;
use serde_json::json;

use crate::cli::{
    output::{self, Format},
    text::{count, number, rate, size},
};

const PERCENTILES: [(&str, f64); 5] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)];

pub struct Report {
    pub events: u64,
    pub keys: u64,
    pub size: u64,
    /// The time from the first push to the last confirmed ack, and to the last confirmed push.
    pub elapsed: Duration,
    pub pushing: Duration,
    pub repeats: u64,
    pub counters: QueueCounters,
    /// How many events each worker acked.
    pub acked: Vec<u64>,
    /// In nanoseconds, from an event's scheduled time to the start of its handler.
    pub latencies: Option<Histogram<u64>>,
}

impl Report {
    pub fn print(&self, format: Format) -> Result<()> {
        let Self { events, keys, elapsed, pushing, repeats, .. } = *self;
        let QueueCounters { leases, moves, .. } = self.counters;
        let per_second = |time: Duration| events as f64 / time.as_secs_f64();
        let latencies = self.latencies.as_ref().map(|latencies| {
            PERCENTILES.map(|(name, rank)| (name, latencies.value_at_quantile(rank) as f64 / 1e6))
        });
        if format.json {
            let object = |all: [(&str, f64); 5]| serde_json::Value::from_iter(all);
            return output::json(&json!({
                "events": events,
                "keys": keys,
                "size": self.size,
                "seconds": elapsed.as_secs_f64(),
                "events_per_second": per_second(elapsed),
                "pushes_per_second": per_second(pushing),
                "repeats": repeats,
                "leases": leases,
                "moves": moves,
                "acked_by_worker": self.acked,
                "latency_ms": latencies.map(object),
            }));
        }

        let speed = |time| format!("{} events/s ({time:.2?})", rate(per_second(time)));
        let (all, each, keys) = (count(events, "event"), size(self.size), count(keys, "key"));
        let mut fields = vec![
            ("load", format!("{all} of {each} over {keys}")),
            ("pushed", speed(pushing)),
            ("end to end", speed(elapsed)),
            ("leases", format!("{}, of which {} moved a key", number(leases), number(moves))),
        ];
        if let [_, _, ..] = self.acked[..] {
            let shares: Vec<_> = self.acked.iter().map(|&events| number(events)).collect();
            fields.push(("by worker", shares.join("  ")));
        }
        if let Some(latencies) = latencies {
            fields.push((
                "latency",
                latencies.map(|(name, ms)| format!("{name} {ms:.2}ms")).join("  "),
            ));
        }
        fields.push(("check", format!("in order, none missing, {}", count(repeats, "repeat"))));
        output::fields(fields)
    }
}
