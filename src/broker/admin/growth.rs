//! The admin side of growing a queue: checking a new number of shards, and showing the progress.

use std::collections::BTreeMap;

use keylane_core::{
    catalog::Catalog,
    ledger::{GROWTH_VERSION, Refusal, Settings},
};

use crate::{
    broker::{Broker, DedupScope, sqs::SqsQueue},
    proto::{self as pb, GetQueueRequest, Queue},
    wire::{Error, Result},
};

const SHARDS: &str = "shards";

impl Broker {
    /// Takes `shards` out of the changes to a queue's settings. Returns it if the queue must grow.
    pub(super) async fn take_shards(
        &self,
        queue: &str,
        changes: &mut BTreeMap<String, String>,
    ) -> Result<Option<u32>> {
        if self.is_growing(queue)
            && changes.keys().any(|it| it.split('.').next() == Some("fan_out"))
        {
            return Err(Error::invalid(format!(
                "queue {queue:?} is getting more shards: change its fan_out when `keylane queue show` says that it has them"
            )));
        }
        let Some(change) = changes.remove_entry(SHARDS) else { return Ok(None) };
        let wanted = Settings::default().with(&[change])?.shards;
        let found = self.get_queue(GetQueueRequest { queue: queue.into(), partial: false }).await?;
        let mut settings = found.queue.unwrap_or_default().settings;
        settings.extend(changes.clone());
        settings.retain(|_, value| value.trim() != "default");
        let SqsQueue { shards, dedup_scope, .. } = SqsQueue::new(queue, &settings);
        Refusal::check_shards(queue, shards, wanted)?;
        if wanted > shards {
            self.shards().shard_zero()?.require_version(GROWTH_VERSION, "growing a queue")?;
        }
        if wanted > shards && dedup_scope == DedupScope::Queue {
            return Err(Error::invalid(format!(
                "queue {queue:?} finds duplicate SQS messages across its keys, which several shards cannot do: \
                 also set sqs.dedup_scope=key"
            )));
        }
        Ok((wanted > shards).then_some(wanted))
    }
}

/// Merges a queue's partitions with `merge`, and adds how far its growth has come.
pub(super) fn with_progress(
    catalog: &Catalog,
    partitions: Vec<(u32, Queue)>,
    merge: impl FnOnce(Vec<(u32, Queue)>) -> Option<Queue>,
) -> Option<Queue> {
    let splits: Vec<_> = partitions.iter().filter_map(|(_, it)| it.growth.clone()).collect();
    let mut queue = Queue { growth: None, ..merge(partitions)? };
    let (Some(layout), Some(growth)) =
        (catalog.queues.get(&*queue.name), catalog.growths.get(&*queue.name))
    else {
        return Some(queue);
    };
    let moving = layout.count() == growth.count();
    let left = splits.iter().map(|it| 100 - it.percent.min(100)).sum::<u32>().div_ceil(growth.from);
    let waits_for = match queue.unavailable_shards {
        0 => {
            splits.into_iter().map(|it| it.waits_for).find(|it| !it.is_empty()).unwrap_or_default()
        }
        _ => "a shard does not answer".into(),
    };
    let percent = if moving { 100u32.saturating_sub(left) } else { 0 };
    queue.settings.insert(SHARDS.into(), growth.goal.to_string());
    queue.growth = Some(pb::Growth {
        from_shards: growth.from,
        to_shards: growth.count(),
        moving,
        percent,
        waits_for,
    });
    Some(queue)
}
