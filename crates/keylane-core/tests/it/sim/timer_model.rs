//! What the manual promises about timers, schedules, `keep` and limits, checked on what one client has seen.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use keylane_core::ledger::Time;
use keylane_core::routing;

use crate::checker::At;

/// The client has one request under way for each key, so these are in the order of the log.
#[derive(Debug)]
pub enum Operation {
    /// Sets the key's timer, with this payload and for no earlier than this time.
    Set(u64, At),
    Cancel,
    /// Pushes an event of a type with `keep = latest`.
    Edit(u64),
}

/// An operation, and when it was answered. For a cancel, the answer says whether it cancelled anything.
#[derive(Debug)]
pub struct Entry {
    pub operation: Operation,
    pub answer: Option<(At, bool)>,
}

#[derive(Debug)]
pub struct Delivery {
    pub key: String,
    pub payload: u64,
    /// It was granted after the first time, and sent at the second.
    pub between: (At, At),
    /// Until then its key was certainly leased.
    pub held_until: At,
}

#[derive(Default)]
pub struct Model {
    pub entries: BTreeMap<String, Vec<Entry>>,
    pub deliveries: Vec<Delivery>,
    /// The ids under which each occurrence of the schedule was delivered.
    pub occurrences: BTreeMap<Time, BTreeSet<u64>>,
    /// The queue's rate, each tenant's rate, and each tenant's concurrency.
    pub limits: (Option<f64>, Option<f64>, Option<usize>),
    /// The wall clock was set, so timers may be early.
    pub loose_times: bool,
    /// A damaged body has become a dead letter.
    pub has_lost_bodies: bool,
}

impl Model {
    pub fn check(&self) -> Result<(), String> {
        for (key, entries) in &self.entries {
            self.check_timers(entries)
                .and_then(|()| self.check_edits(entries))
                .map_err(|it| format!("{it}, of {key}: {entries:?}"))?;
        }
        if let Some((time, ids)) = self.occurrences.iter().find(|(_, ids)| ids.len() > 1) {
            return Err(format!("schedule: the occurrence at {time:?} fired as {ids:?}"));
        }
        let mut tenants = BTreeMap::<_, Vec<_>>::new();
        for delivery in &self.deliveries {
            tenants.entry(routing::tenant(&delivery.key)).or_default().push(delivery);
        }
        check_rate(self.limits.0, &self.deliveries.iter().collect::<Vec<_>>())?;
        tenants.values().try_for_each(|deliveries| {
            check_rate(self.limits.1, deliveries)?;
            check_concurrency(self.limits.2, deliveries)
        })
    }

    fn first_delivery(&self, payload: u64) -> Option<(At, At)> {
        self.deliveries.iter().find(|it| it.payload == payload).map(|it| it.between)
    }

    /// A timer is delivered or it is cancelled: never both, never neither, and never early.
    fn check_timers(&self, entries: &[Entry]) -> Result<(), String> {
        let entries: Vec<_> =
            entries.iter().filter(|it| !matches!(it.operation, Operation::Edit(_))).collect();
        for (at, entry) in entries.iter().enumerate() {
            let Operation::Set(payload, due) = entry.operation else { continue };
            let delivered = self.first_delivery(payload).map(|(_, sent)| sent);
            let next = entries.get(at + 1).map(|next| (&next.operation, next.answer));
            let fault = match (next, delivered) {
                (_, Some(sent)) if sent < due && !self.loose_times => "came early",
                (Some((Operation::Cancel, Some((_, true)))), Some(_)) => {
                    "was cancelled and delivered"
                }
                (None | Some((Operation::Cancel, Some((_, false)))), None)
                    if entry.answer.is_some() && !self.has_lost_bodies =>
                {
                    "was neither cancelled nor delivered"
                }
                (Some((Operation::Set(..), Some((replaced, _)))), Some(_))
                    if replaced < due && !self.loose_times =>
                {
                    "was replaced and delivered"
                }
                _ => continue,
            };
            return Err(format!("timer: {payload} {fault}"));
        }
        Ok(())
    }

    /// The last edit is delivered, and none is granted after a later one was confirmed.
    fn check_edits(&self, entries: &[Entry]) -> Result<(), String> {
        let edits = entries.iter().filter_map(|entry| match entry.operation {
            Operation::Edit(payload) => Some((payload, entry.answer.map(|(at, _)| at))),
            _ => None,
        });
        let edits: Vec<_> = edits.collect();
        for (at, (payload, confirmed)) in edits.iter().enumerate() {
            let superseded = edits[at + 1..].iter().find_map(|(_, confirmed)| *confirmed);
            let mut deliveries = self.deliveries.iter().filter(|it| it.payload == *payload);
            if deliveries.any(|it| superseded.is_some_and(|at| at < it.between.0)) {
                return Err(format!("keep: {payload} was delivered although it was superseded"));
            }
            if at + 1 == edits.len()
                && confirmed.is_some()
                && self.first_delivery(*payload).is_none()
            {
                return Err(format!("keep: the newest event, {payload}, was not delivered"));
            }
        }
        Ok(())
    }
}

fn check_rate(rate: Option<f64>, deliveries: &[&Delivery]) -> Result<(), String> {
    let times: Vec<_> = deliveries.iter().map(|it| it.between.1).collect();
    rate.map_or(Ok(()), |rate| check_windows(rate, &times))
}

/// In any `T` seconds, at most `rate × T + max(1, rate / 10)` events are sent. `times` is sorted.
pub fn check_windows(rate: f64, times: &[Duration]) -> Result<(), String> {
    let mut lowest = f64::MAX;
    for (earlier, time) in times.iter().enumerate() {
        let ahead = earlier as f64 - rate * time.as_secs_f64();
        lowest = lowest.min(ahead);
        if ahead - lowest + 1.0 > (rate / 10.0).max(1.0) + 1e-6 {
            return Err(format!("rate: {rate} a second is exceeded at {time:?}"));
        }
    }
    Ok(())
}

fn check_concurrency(limit: Option<usize>, deliveries: &[&Delivery]) -> Result<(), String> {
    for now in deliveries.iter().map(|it| it.between.1) {
        let held = deliveries.iter().filter(|it| (it.between.1..it.held_until).contains(&now));
        let keys: BTreeSet<_> = held.map(|it| &it.key).collect();
        if limit.is_some_and(|limit| keys.len() > limit) {
            return Err(format!("concurrency: {keys:?} are leased at {now:?}"));
        }
    }
    Ok(())
}
