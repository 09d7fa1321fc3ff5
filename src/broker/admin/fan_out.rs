//! Checks a change of a queue's `fan_out` against the other queues and the caller's rights.

use std::collections::{BTreeMap, VecDeque};

use keylane_core::ledger::{Refusal, Settings};
use tokio::sync::MutexGuard;

use crate::{
    broker::Broker,
    proto::{GetQueueRequest, Queue},
    wire::{Error, Result},
};

impl Broker {
    /// Checks the `fan_out` settings among `changes`. Hold the result until they are set, so that two changes cannot
    /// form a cycle together.
    pub(super) async fn check_fan_out(
        &self,
        queue: &str,
        changes: &BTreeMap<String, String>,
    ) -> Result<Option<MutexGuard<'_, ()>>> {
        let changed = fan_out_settings(changes)?;
        if !changed.has_fan_out() {
            return Ok(None);
        }
        changed.fan_out_targets().try_for_each(|target| self.caller.check_target(target))?;
        let lock = self.shared.fan_out_lock.lock().await;
        // Each partition checks this too, but then only some of them might refuse.
        if changed.fans_out() && self.find_queue(queue).await?.is_some_and(|it| it.pending > 0) {
            return Err(Refusal::has_backlog(queue).into());
        }
        match self.find_cycle(queue, changed).await? {
            None => Ok(Some(lock)),
            Some(cycle) => Err(Error::invalid(format!(
                "events would go round for ever ({}): take one of these queues out of its fan_out",
                cycle.join(" -> ")
            ))),
        }
    }

    /// The queues on a way from `start` back to itself, if it had these settings.
    async fn find_cycle(&self, start: &str, mut settings: Settings) -> Result<Option<Vec<String>>> {
        let (mut reached_from, mut unvisited) =
            (BTreeMap::<String, String>::new(), VecDeque::new());
        let mut queue = start.to_owned();
        loop {
            for target in settings.fan_out_targets() {
                if target == start {
                    let back = std::iter::successors(Some(&queue), |it| reached_from.get(*it));
                    let mut cycle: Vec<_> = [target].into_iter().chain(back).cloned().collect();
                    cycle.reverse();
                    return Ok(Some(cycle));
                } else if !reached_from.contains_key(target) {
                    reached_from.insert(target.clone(), queue.clone());
                    unvisited.push_back(target.clone());
                }
            }
            let Some(next) = unvisited.pop_front() else { return Ok(None) };
            settings =
                fan_out_settings(&self.find_queue(&next).await?.unwrap_or_default().settings)?;
            queue = next;
        }
    }

    async fn find_queue(&self, name: &str) -> Result<Option<Queue>> {
        match self.get_queue(GetQueueRequest { queue: name.into(), partial: true }).await {
            Err(error) if error.code() == tonic::Code::NotFound => Ok(None),
            found => Ok(found?.queue),
        }
    }
}

fn fan_out_settings(all: &BTreeMap<String, String>) -> Result<Settings> {
    let chosen = all.iter().filter(|(name, _)| name.split('.').next() == Some("fan_out"));
    let settings: Vec<_> = chosen.map(|(name, value)| (name.clone(), value.clone())).collect();
    Ok(Settings::default().with(&settings)?)
}
