//! Checks that a key has one handler at a time, using the times at which handlers really ran.

use std::collections::BTreeSet;

use super::{Case, require};

impl Case<'_> {
    pub(super) fn check_handlers(&self) -> Result<(), String> {
        let mut runs = self.of_key.runs.clone();
        runs.sort_by_key(|run| run.between);
        let mut seen = BTreeSet::new();
        for (position, run) in runs.iter().enumerate() {
            // Events without a key have a lane each.
            let mut earlier =
                runs[..position].iter().filter(|it| !self.lane.key.is_empty() || it.id == run.id);
            let overlap = earlier.find(|it| it.between.1 > run.between.0);
            require!(
                overlap.is_none() || self.guarantees.may_overlap,
                "overlap: {run:?} started during {overlap:?}"
            );
            // If leases may overlap, a delayed first delivery can start after a later one.
            let counts = !(self.guarantees.may_overlap && run.redelivered);
            require!(
                !counts || seen.insert(run.id) || run.redelivered,
                "repeat: {run:?} had been handled before, and did not say so"
            );
        }
        Ok(())
    }
}
