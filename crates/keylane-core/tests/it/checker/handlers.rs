//! One handler at a time, judged by when handlers really ran, whatever their leases said.

use std::collections::BTreeSet;

use super::{Case, require};

impl Case<'_> {
    pub(super) fn check_handlers(&self) -> Result<(), String> {
        let mut runs = self.story.runs.clone();
        runs.sort_by_key(|run| run.between);
        let mut seen = BTreeSet::new();
        for (position, run) in runs.iter().enumerate() {
            // Events without a key have a lane each.
            let mut earlier =
                runs[..position].iter().filter(|it| !self.lane.key.is_empty() || it.id == run.id);
            let overlap = earlier.find(|it| it.between.1 > run.between.0);
            require!(
                overlap.is_none() || self.terms.may_overlap,
                "overlap: {run:?} started during {overlap:?}"
            );
            require!(
                seen.insert(run.id) || run.redelivered,
                "repeat: {run:?} had been handled before, and did not say so"
            );
        }
        Ok(())
    }
}
