//! The one check for every system: each key's events come in order, one at a time, and once each.
//!
//! All of them may repeat an event after a failure. No checked handler fails, so a repeat is a fault.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use anyhow::{Result, bail, ensure};

use crate::event::Stamp;

pub struct Checker {
    lanes: Vec<Lane>,
    violation: OnceLock<String>,
}

#[derive(Default)]
struct Lane {
    next: AtomicU32,
    running: AtomicBool,
}

impl Checker {
    pub fn new(keys: u32) -> Self {
        Self { lanes: (0..keys).map(|_| Lane::default()).collect(), violation: OnceLock::new() }
    }

    /// A handler starts.
    pub fn begin(&self, Stamp { key, sequence, .. }: Stamp) {
        let Some(lane) = self.lanes.get(key as usize) else {
            return self.fail(format!("key {key} was never sent"));
        };
        let expected = lane.next.fetch_add(1, Relaxed);
        if lane.running.swap(true, Relaxed) {
            self.fail(format!("key {key} ran in two handlers at once"));
        } else if sequence != expected {
            self.fail(format!("key {key} got its event {sequence} when {expected} was next"));
        }
    }

    pub fn end(&self, stamp: Stamp) {
        self.lanes.get(stamp.key as usize).inspect(|lane| lane.running.store(false, Relaxed));
    }

    pub fn fail(&self, violation: String) {
        let _ = self.violation.set(violation);
    }

    /// Fails if a delivery was wrong. It cannot tell whether events are missing.
    pub fn so_far(&self) -> Result<()> {
        match self.violation.get() {
            Some(violation) => bail!("{violation}"),
            None => Ok(()),
        }
    }

    /// Given how many events each key should have had.
    pub fn verdict(&self, sent: &[u32]) -> Result<()> {
        self.so_far()?;
        for (key, (lane, &sent)) in self.lanes.iter().zip(sent).enumerate() {
            let got = lane.next.load(Relaxed);
            ensure!(got == sent, "key {key} got {got} events of {sent}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(key: u32, sequence: u32) -> Stamp {
        Stamp { key, sequence, due: Default::default() }
    }

    /// Key 0 was sent two events and key 1 one.
    fn verdict(deliveries: &[(u32, u32)]) -> Result<(), String> {
        let checker = Checker::new(2);
        for &(key, sequence) in deliveries {
            checker.begin(stamp(key, sequence));
            checker.end(stamp(key, sequence));
        }
        checker.verdict(&[2, 1]).map_err(|error| error.to_string())
    }

    #[test]
    fn keys_may_interleave() {
        assert_eq!(verdict(&[(0, 0), (1, 0), (0, 1)]), Ok(()));
    }

    #[test]
    fn each_fault_is_named() {
        let fault = |deliveries| verdict(deliveries).unwrap_err();
        assert_eq!(fault(&[(0, 1), (0, 0), (1, 0)]), "key 0 got its event 1 when 0 was next");
        assert_eq!(fault(&[(0, 0), (0, 0), (1, 0)]), "key 0 got its event 0 when 1 was next");
        assert_eq!(fault(&[(0, 0), (1, 0)]), "key 0 got 1 events of 2");
        assert_eq!(fault(&[(0, 0), (0, 1), (1, 0), (2, 0)]), "key 2 was never sent");
    }

    #[test]
    fn a_key_runs_in_one_handler_at_a_time() {
        let checker = Checker::new(1);
        checker.begin(stamp(0, 0));
        checker.begin(stamp(0, 1));
        let error = checker.verdict(&[2]).unwrap_err();
        assert_eq!(error.to_string(), "key 0 ran in two handlers at once");
    }
}
