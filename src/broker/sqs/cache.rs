//! Looks up a queue's SQS settings. Each send and receive needs them, so a node keeps them for a moment.

use std::{collections::HashMap, sync::Arc, time::Duration};

use keylane_core::limits::SQS_CACHED_QUEUES;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::SqsQueue;
use crate::{
    broker::{Broker, SHARD_ZERO, catalog::catalog_behind},
    proto as pb,
    wire::{Error, Result},
};

/// After this long, the next call reads the settings again.
const REFRESH_AGE: Duration = Duration::from_secs(1);
/// Up to this age, other calls use the old settings while that call reads.
const MAX_AGE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Cache(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    queues: HashMap<String, Entry>,
    /// Counts the changes of queues, so that settings that were read during one are not kept.
    changes: u64,
}

struct Entry {
    queue: Arc<SqsQueue>,
    read_at: Instant,
    refreshing: bool,
}

/// Removes a queue from the cache when it is dropped.
pub struct Change<'a> {
    cache: &'a Cache,
    queue: String,
}

impl Cache {
    /// Keep the result until the change of `queue` has ended.
    pub fn begin_change(&self, queue: &str) -> Change<'_> {
        Change { cache: self, queue: queue.to_owned() }
    }

    /// On a miss, returns the count of changes to pass to [`Self::insert`]. Settings with fewer than `shards` are from
    /// before the queue grew.
    fn get(&self, name: &str, shards: usize) -> Result<Arc<SqsQueue>, u64> {
        let mut entries = self.0.lock();
        if let Some(entry) =
            entries.queues.get_mut(name).filter(|it| it.queue.shards as usize >= shards)
        {
            if entry.read_at.elapsed() < if entry.refreshing { MAX_AGE } else { REFRESH_AGE } {
                return Ok(entry.queue.clone());
            }
            entry.refreshing = true;
        }
        Err(entries.changes)
    }

    fn insert(&self, queue: Arc<SqsQueue>, changes: u64) {
        let mut entries = self.0.lock();
        if entries.queues.len() >= SQS_CACHED_QUEUES {
            entries.queues.clear();
        }
        if entries.changes == changes {
            let name = queue.name.clone();
            entries
                .queues
                .insert(name, Entry { queue, read_at: Instant::now(), refreshing: false });
        }
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        let mut entries = self.cache.0.lock();
        entries.changes += 1;
        entries.queues.remove(&self.queue);
    }
}

impl Broker {
    /// A change through this node shows at once, and one through another node within seconds.
    pub async fn sqs_queue(&self, name: &str) -> Result<Arc<SqsQueue>> {
        self.caller.check(name)?;
        let cache = &self.shared.sqs.cache;
        let shards = self.shards().catalog_changes().borrow().shards_of(name).len();
        let changes = match cache.get(name, shards) {
            Ok(queue) => return Ok(queue),
            Err(changes) => changes,
        };
        // Boxed, because it is rare and its future is large.
        let found = Box::pin(self.describe_sqs_queue(name)).await;
        let found = found.inspect_err(|_| drop(cache.0.lock().queues.remove(name)))?;
        let queue = Arc::new(SqsQueue::new(name, &found.settings));
        cache.insert(queue.clone(), changes);
        Ok(queue)
    }

    /// Reads the queue's current settings and counts, from those of its shards that answer.
    pub async fn describe_sqs_queue(&self, name: &str) -> Result<pb::Queue> {
        let is_listed = self.shards().catalog().queues.contains_key(name);
        let may_be_pooled = self.shards().has_pool() || self.shared.options.shard_pool > 0;
        match self.read_here(pb::GetQueueRequest { queue: name.into(), partial: true }).await {
            Ok(response) => response.queue.ok_or_else(|| Error::unavailable("no shard answers")),
            Err(error) if error.code() == tonic::Code::NotFound && may_be_pooled && !is_listed => {
                // A client retries if this node's catalog is behind, but not if the queue is missing.
                Err(if self.is_current(name, SHARD_ZERO).await? { error } else { catalog_behind() })
            }
            Err(error) => Err(error),
        }
    }
}
