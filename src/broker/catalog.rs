//! Creates and deletes queues. This runs on the controller: the node that leads shard 0, which holds the catalog.
//!
//! A queue in the pool needs a step on each of its shards. The catalog records how far that has come, and a queue
//! that is found half created or half deleted is deleted. So a queue exists completely or not at all.

use std::time::Duration;

use futures_util::future::try_join_all;
use keylane_core::{
    catalog::{CatalogChange, Floor, Layout, Stage},
    ledger::{Partition, Settings},
    shard::Command,
};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::{Broker, CATALOG_TIMEOUT, SHARD_ZERO, targets};
use crate::{
    cluster::LocalShard,
    proto as pb,
    raft::Leader,
    wire::{
        Call, Error, Result, field,
        internal::{self, CreatePart, DeletePart, EnsureQueue, FindQueue, RetirePart, Target},
    },
};

/// The least time between two searches for unfinished queues.
const CLEANUP_INTERVAL: Duration = Duration::from_secs(1);

impl Broker {
    pub(super) async fn create(&self, request: &pb::CreateQueueRequest) -> Result<()> {
        let (shards, name, least_pool) =
            (self.shards(), &request.queue, self.shared.options.shard_pool);
        field::queue(name)?;
        let settings = field::settings(&request.settings)?;
        let count = Settings::default().with(&settings)?.shards;
        shards.shard_zero()?.check_version(&settings)?;
        let _lock = self.name_lock(name).lock().await;
        let exists =
            self.remove_unfinished(name).await?.is_some() || shards.is_on_shard_zero(name).await;
        let shard_zero = shards.local(SHARD_ZERO)?;
        if exists || (count == 1 && least_pool == 0) {
            // Shard 0 creates the queue, or refuses because it exists.
            return shard_zero.command(name.clone(), Command::Create(settings)).await.map(drop);
        }

        let chosen = self.least_used_shards(count, count, &[]).await?;
        let begin = CatalogChange::BeginCreate { name: name.clone(), shards: chosen.clone() };
        let generation = shards.change_catalog(begin).await?;
        let Floor { id, token } =
            shard_zero.inspect(|view| Ok(view.ledger.floor(&Partition::UNPARTITIONED))).await?;
        let partitions = targets(&Layout { generation, shards: chosen, stage: Stage::Creating });
        try_join_all((0..).zip(partitions).map(|(index, target)| {
            let (queue, settings) = (name.clone(), request.settings.clone());
            let create =
                CreatePart { queue, index, settings, floor: Some(internal::Floor { id, token }) };
            self.call_until_available(target, create, LocalShard::create_partition)
        }))
        .await?;
        self.advance(name, generation, Some(Stage::Ready)).await
    }

    /// Chooses `count` shards that are not among `taken`, after growing the pool to `pool_size` if it is smaller.
    pub(super) async fn least_used_shards(
        &self,
        count: u32,
        pool_size: u32,
        taken: &[u32],
    ) -> Result<Vec<u32>> {
        let catalog = self.shards().grow(pool_size.max(self.shared.options.shard_pool)).await?;
        let mut loads = Vec::from_iter(catalog.partitions_per_shard());
        loads.sort_by_key(|(_, queues)| *queues);
        let free = loads.into_iter().map(|(shard, _)| shard).filter(|it| !taken.contains(it));
        Ok(free.take(count as usize).collect())
    }

    pub(super) async fn ensure_queue(&self, request: EnsureQueue) -> Result<internal::Nothing> {
        let request = pb::CreateQueueRequest { queue: request.queue, ..Default::default() };
        match self.create(&request).await {
            Err(error) if error.code() != tonic::Code::AlreadyExists => Err(error),
            _ => Ok(internal::Nothing {}),
        }
    }

    pub(super) async fn delete(&self, name: &str) -> Result<()> {
        let _lock = self.name_lock(name).lock().await;
        match self.shards().current_catalog().await?.queues.get(name) {
            Some(layout) => self.remove(name, layout).await,
            None => self
                .shards()
                .local(SHARD_ZERO)?
                .command(name.into(), Command::Delete)
                .await
                .map(drop),
        }
    }

    /// Before any partition is deleted, the catalog records the highest ids and tokens that the partitions gave out.
    /// A later queue of the same name starts above them.
    async fn remove(&self, name: &str, layout: &Layout) -> Result<()> {
        if layout.stage != Stage::Deleting {
            self.advance(name, layout.generation, Some(Stage::Deleting)).await?;
        }
        // If the queue was growing, its layout has the new partitions now.
        let catalog = self.shards().current_catalog().await?;
        let layout = catalog
            .queues
            .get(name)
            .filter(|it| it.generation == layout.generation)
            .map_or(layout, |it| it);
        let floors = try_join_all(targets(layout).into_iter().map(|target| {
            let retire = RetirePart { queue: name.into() };
            self.call_until_available(target, retire, LocalShard::retire_partition)
        }));
        let floors = floors.await?.into_iter().map(|it| Floor { id: it.id, token: it.token });
        let floor = floors.fold(Floor::default(), Floor::highest);
        self.shards().change_catalog(CatalogChange::RaiseFloor(floor)).await?;
        try_join_all(targets(layout).into_iter().map(|target| {
            let delete = DeletePart { queue: name.into() };
            self.call_until_available(target, delete, LocalShard::delete_partition)
        }))
        .await?;
        self.advance(name, layout.generation, None).await
    }

    /// Removes the queue if it is unfinished, and otherwise returns its layout. The caller holds the name's lock.
    async fn remove_unfinished(&self, name: &str) -> Result<Option<Layout>> {
        match self.shards().current_catalog().await?.queues.get(name) {
            Some(layout) if layout.stage != Stage::Ready => {
                self.remove(name, layout).await.map(|()| None)
            }
            layout => Ok(layout.map(|layout| Layout::clone(layout))),
        }
    }

    /// Removes the queues that an earlier controller, or a failed call, left unfinished. Returns when the node stops.
    pub async fn clean_up(self) {
        let (mut catalog, mut status) = (self.shards().catalog_changes(), self.shards().status());
        loop {
            let queues = catalog.borrow_and_update().queues.clone();
            self.shared.totals.retain(|name| queues.contains_key(name));
            let leads = status.borrow_and_update().leader == Leader::Here;
            let unfinished = queues.iter().filter(|(_, it)| leads && it.stage != Stage::Ready);
            let unfinished: Vec<_> = unfinished.map(|(name, _)| name.clone()).collect();
            for name in &unfinished {
                if let Ok(_lock) = self.name_lock(name).try_lock() {
                    drop(self.remove_unfinished(name).await);
                }
            }
            tokio::select! {
                () = std::future::ready(()), if !unfinished.is_empty() => {}
                Ok(()) = catalog.changed() => {}
                changed = status.changed() => if changed.is_err() { return },
            }
            sleep(CLEANUP_INTERVAL).await;
        }
    }

    /// As [`Self::partitions`], for a push. Shard 0 creates any queue that is pushed to it, so a push may go there
    /// only if the queue is not in the pool and is not meant to be.
    pub(super) async fn partitions_for_push(&self, queue: &str) -> Result<Vec<Target>> {
        let options = &self.shared.options;
        let creates_in_pool = options.shard_pool > 0 && options.create_on_push;
        let may_be_pooled = self.pinned.is_none() && (creates_in_pool || self.shards().has_pool());
        let is_unknown = async |partitions: &[Target]| {
            partitions == [SHARD_ZERO] && !self.shards().is_on_shard_zero(queue).await
        };
        let partitions = self.partitions(queue).await?;
        if !may_be_pooled || !is_unknown(&partitions).await {
            return Ok(partitions);
        }
        if creates_in_pool {
            let (broker, ensure) = (self.clone(), EnsureQueue { queue: queue.into() });
            // In a task of its own, so that a producer that hangs up does not leave the queue half created.
            let created = tokio::spawn(async move {
                broker.call(SHARD_ZERO, ensure, async |_, it| broker.ensure_queue(it).await).await
            });
            created.await??;
        } else if self.is_current(queue, SHARD_ZERO).await? {
            return Ok(partitions);
        }

        // The controller has the queue, and this node's copy of the catalog is about to.
        let deadline = Instant::now() + CATALOG_TIMEOUT;
        while Instant::now() < deadline {
            let partitions = self.partitions(queue).await?;
            if !is_unknown(&partitions).await {
                return Ok(partitions);
            }
            sleep(CATALOG_TIMEOUT / 1000).await;
        }
        Err(catalog_behind())
    }

    /// Asks the controller whether `target` belongs to the queue as it is now. This node's catalog may be behind.
    pub(super) async fn is_current(&self, queue: &str, target: Target) -> Result<bool> {
        let found =
            self.call(SHARD_ZERO, FindQueue { queue: queue.into() }, LocalShard::find_queue);
        let internal::Generation { number, count } = found.await?;
        Ok(number == target.generation && count <= target.count)
    }

    pub(super) fn name_lock(&self, name: &str) -> &Mutex<()> {
        let locks = &self.shared.name_locks;
        &locks[crc32fast::hash(name.as_bytes()) as usize % locks.len()]
    }

    async fn advance(&self, name: &str, generation: u64, to: Option<Stage>) -> Result<()> {
        self.shards()
            .change_catalog(CatalogChange::SetStage { name: name.into(), generation, to })
            .await?;
        Ok(())
    }

    /// Repeats a call while the partition's shard changes its leader.
    pub(super) async fn call_until_available<C: Call>(
        &self,
        target: Target,
        request: C,
        handler: impl AsyncFnOnce(LocalShard, C) -> Result<C::Response> + Copy,
    ) -> Result<C::Response> {
        let deadline = Instant::now() + CATALOG_TIMEOUT;
        loop {
            match self.call(target, request.clone(), handler).await {
                Err(error) if error.is_unavailable() && Instant::now() < deadline => {}
                response => return response,
            }
            sleep(CATALOG_TIMEOUT / 100).await;
        }
    }
}

pub(super) fn catalog_behind() -> Error {
    Error::unavailable("this node trails the cluster: try another")
}
