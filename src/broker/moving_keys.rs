//! Finds keys while their queue grows. A key's new events are in its new partition then, and its older ones may still be
//! in that partition's parent.

use std::future::pending;

use keylane_core::{balancer::Whereabouts, catalog::Catalog};
use tokio::time::{Instant, sleep, timeout};

use super::{Broker, CATALOG_TIMEOUT, growth::SHORT_POLL_INTERVAL, partition_of_key};
use crate::{
    cluster::LocalShard,
    wire::{
        Error, Result,
        internal::{FindKey, GrowStep, Target},
    },
};

impl Broker {
    pub(super) fn is_growing(&self, queue: &str) -> bool {
        self.pinned.is_none()
            && self.shards().catalog_changes().borrow().growths.contains_key(queue)
    }

    /// How many of the first of a queue's partitions may have keys of the others. It is 0 unless keys are moving.
    pub(super) fn parent_count(&self, queue: &str, partitions: &[Target]) -> usize {
        let catalog = self.shards().catalog();
        let growth = catalog.growths.get(queue).filter(|it| it.shards.len() == partitions.len());
        growth.map_or(0, |growth| growth.from as usize)
    }

    /// The partition that a key is moving away from, if it is.
    pub(super) fn parent_of(
        &self,
        queue: &str,
        partitions: &[Target],
        key: &str,
    ) -> Option<Target> {
        let index = partition_of_key(key, partitions.len())?;
        let parent = index.checked_rem(self.parent_count(queue, partitions))?;
        (parent != index).then(|| partitions[parent])
    }

    /// The partitions that have a key's events and timers, with the oldest first. If the key can move, this waits
    /// until it has. For the empty key it returns all of them.
    pub(super) async fn holders_of(&self, queue: &str, key: &str) -> Result<Vec<Target>> {
        let partitions = self.partitions(queue).await?;
        let Some(index) = partition_of_key(key, partitions.len()) else { return Ok(partitions) };
        let (home, deadline) = (partitions[index], Instant::now() + CATALOG_TIMEOUT);
        let Some(parent) = self.parent_of(queue, &partitions, key) else { return Ok(vec![home]) };
        while Instant::now() < deadline {
            let find = FindKey { queue: queue.into(), key: key.into() };
            match self.call(parent, find, LocalShard::find_key).await?.whereabouts {
                found if found == Whereabouts::Gone as u64 => return Ok(vec![home]),
                found if found == Whereabouts::Here as u64 => return Ok(vec![parent, home]),
                _ => sleep(SHORT_POLL_INTERVAL).await,
            }
        }
        Err(Error::unavailable(format!("key {key:?} is moving to another shard: try again")))
    }

    /// Returns once the children have stored everything that has left these parents so far.
    pub(super) async fn await_parcels(&self, queue: &str, parents: &[Target]) -> Result<()> {
        let on_their_way = async || {
            let reports = self.split_reports(queue, parents, 0, GrowStep::Unspecified).await?;
            Ok::<Vec<_>, Error>(reports.into_iter().flat_map(|report| report.parcels).collect())
        };
        let (awaited, deadline) = (on_their_way().await?, Instant::now() + CATALOG_TIMEOUT);
        while on_their_way().await?.iter().any(|parcel| awaited.contains(parcel)) {
            if deadline < Instant::now() {
                return Err(Error::unavailable(
                    "some keys are on their way to a shard that does not answer: try again",
                ));
            }
            sleep(SHORT_POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Waits for a short time until a growing queue's layout has its new partitions.
    pub(super) async fn await_layout(&self, queue: &str) {
        let is_switched = |catalog: &Catalog| {
            catalog.queues.get(queue).is_none_or(|it| it.shards == catalog.shards_of(queue))
        };
        _ = timeout(CATALOG_TIMEOUT, self.shards().catalog_changes().wait_for(is_switched)).await;
    }

    /// Returns once a queue has more than `count` partitions, with the error that tells a worker to connect again.
    pub(super) fn growth_beyond(
        &self,
        queue: &str,
        count: usize,
    ) -> impl Future<Output = Error> + use<> {
        let (queue, is_pinned) = (queue.to_owned(), self.pinned.is_some());
        let mut catalog = self.shards().catalog_changes();
        async move {
            let has_more =
                |it: &Catalog| it.queues.get(&*queue).is_some_and(|it| it.shards.len() > count);
            if is_pinned || catalog.wait_for(has_more).await.is_err() {
                pending::<()>().await;
            }
            Error::unavailable("the queue has more shards now: resume on a new stream")
        }
    }
}

/// Makes a call. While its queue is growing, it is repeated for a short time as long as it is misrouted.
pub(super) async fn until_routed<C: Clone, T, F: Future<Output = Result<T>>>(
    is_growing: bool,
    request: C,
    call: impl Fn(C) -> F,
) -> Result<T> {
    let deadline = Instant::now() + CATALOG_TIMEOUT;
    while is_growing && Instant::now() < deadline {
        match call(request.clone()).await {
            Err(error) if error.is_misrouted() => sleep(SHORT_POLL_INTERVAL).await,
            response => return response,
        }
    }
    call(request).await
}
