//! A queue's schedules: timers that set themselves again.
//!
//! The leader computes each next occurrence and logs it, because nodes may know different rules for a time zone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Time;

/// Described in `admin.proto`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    pub name: String,
    pub cron: String,
    pub zone: String,
    pub key: String,
    pub kind: String,
    pub payload: Bytes,
}

impl Schedule {
    pub(super) fn memory(&self) -> u64 {
        let texts = [&self.name, &self.name, &self.name, &self.cron, &self.key, &self.kind];
        (512 + texts.map(String::len).iter().sum::<usize>() + self.payload.len()) as u64
    }
}

#[derive(Default)]
pub struct Schedules {
    /// Each with its next occurrence.
    by_name: BTreeMap<String, (Arc<Schedule>, Time)>,
    by_due: BTreeSet<(Time, String)>,
    memory: u64,
}

impl Schedules {
    pub fn count(&self) -> usize {
        self.by_name.len()
    }

    /// Each schedule with its next occurrence, by name.
    pub fn by_name(&self) -> &BTreeMap<String, (Arc<Schedule>, Time)> {
        &self.by_name
    }

    /// Each schedule with its next occurrence, soonest first.
    pub fn by_due(&self) -> impl Iterator<Item = (&Arc<Schedule>, Time)> {
        self.by_due.iter().map(|(due, name)| (&self.by_name[name].0, *due))
    }

    pub(super) fn memory(&self) -> u64 {
        self.memory
    }

    /// Adds a schedule, in place of any with the same name.
    pub(super) fn insert(&mut self, schedule: Arc<Schedule>, next: Time) {
        self.remove(&schedule.name);
        self.memory += schedule.memory();
        self.by_due.insert((next, schedule.name.clone()));
        self.by_name.insert(schedule.name.clone(), (schedule, next));
    }

    /// Returns whether there was such a schedule.
    pub(super) fn remove(&mut self, name: &str) -> bool {
        let Some((name, (schedule, next))) = self.by_name.remove_entry(name) else { return false };
        self.memory -= schedule.memory();
        self.by_due.remove(&(next, name))
    }
}
