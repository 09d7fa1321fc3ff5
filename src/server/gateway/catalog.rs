//! Making and removing queues, on shard 0's leader.
//!
//! A queue in the pool takes a step on each of its shards. The map says how far it is, and one that is found
//! half made or half removed is removed. So it is there whole, or not at all.

use std::time::Duration;

use futures_util::future::try_join_all;
use keylane_core::{
    catalog::{CatalogChange, Floor, Layout, Stage},
    ledger::{Partition, Settings},
};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};
use tonic::Status;

use super::{Gateway, MAKING, calls::Call, targets, trailing};
use crate::server::grpc::refused;
use crate::{
    cluster::{
        Leader,
        pb::{self as inner, Target},
    },
    proto as pb,
    server::grpc::{self, field},
};

pub(super) const HOME: Target = Target { shard: 0, generation: 0, count: 1 };
/// Between looks for queues that were left unfinished.
const TIDY: Duration = Duration::from_secs(1);

impl Gateway {
    fn lock(&self, name: &str) -> &Mutex<()> {
        &self.common.names[crc32fast::hash(name.as_bytes()) as usize % self.common.names.len()]
    }

    /// The queue's layout, once anything unfinished under its name is gone. The caller holds the name's lock.
    async fn clear(&self, name: &str) -> Result<Option<Layout>, Status> {
        let layout = self
            .shards
            .current_map()
            .await
            .map_err(refused)?
            .queues
            .get(name)
            .map(|it| Layout::clone(it));
        match layout {
            Some(layout) if layout.stage != Stage::Ready => {
                self.remove(name, &layout).await.map(|()| None)
            }
            layout => Ok(layout),
        }
    }

    pub(super) async fn create(&self, request: pb::CreateQueueRequest) -> Result<(), Status> {
        let name = request.queue.clone();
        field::queue(&name).map_err(refused)?;
        let settings = grpc::settings(request.settings.clone()).map_err(refused)?;
        let count = Settings::default().with(&settings).map_err(refused)?.shards;
        self.shards.check_version(&settings).map_err(refused)?;
        let _turn = self.lock(&name).lock().await;
        let exists = self.clear(&name).await?.is_some() || self.shards.is_at_home(&name).await;
        if exists || (count == 1 && self.common.pool == 0) {
            return request.run(self, HOME).await.map(drop);
        }

        let mut tenants: Vec<_> = self
            .shards
            .grow(count.max(self.common.pool))
            .await
            .map_err(refused)?
            .partitions_per_shard()
            .into_iter()
            .collect();
        tenants.sort_by_key(|(_, queues)| *queues);
        let shards: Vec<_> = tenants.iter().take(count as usize).map(|(shard, _)| *shard).collect();
        let begin = CatalogChange::BeginCreate { name: name.clone(), shards: shards.clone() };
        let generation = self.shards.change_map(begin).await.map_err(refused)?;
        let home = self.shards.handle(0).map_err(refused)?;
        let Floor { id, token } = home
            .inspect(|view| Ok(view.ledger.floor(&Partition::UNPARTITIONED)))
            .await
            .map_err(refused)?;
        let parts = targets(&Layout { generation, shards, stage: Stage::Creating });
        try_join_all((0..).zip(parts).map(|(index, part)| {
            let (queue, settings) = (name.clone(), request.settings.clone());
            let floor = Some(inner::Floor { id, token });
            self.insist(part, inner::CreatePart { queue, index, settings, floor })
        }))
        .await?;
        self.advance(&name, generation, Some(Stage::Ready)).await
    }

    pub(super) async fn delete(&self, request: pb::DeleteQueueRequest) -> Result<(), Status> {
        let _turn = self.lock(&request.queue).lock().await;
        match self.shards.current_map().await.map_err(refused)?.queues.get(&*request.queue) {
            Some(layout) => self.remove(&request.queue, layout).await,
            None => request.run(self, HOME).await.map(drop),
        }
    }

    /// What the parts have given out is on record before any of them goes.
    async fn remove(&self, name: &str, layout: &Layout) -> Result<(), Status> {
        let (parts, queue) = (targets(layout), || name.to_owned());
        if layout.stage != Stage::Deleting {
            self.advance(name, layout.generation, Some(Stage::Deleting)).await?;
        }
        let retired =
            parts.iter().map(|part| self.insist(*part, inner::RetirePart { queue: queue() }));
        let floors = try_join_all(retired).await?.into_iter();
        let floor = floors
            .fold(Floor::default(), |all, it| all.highest(Floor { id: it.id, token: it.token }));
        self.shards.change_map(CatalogChange::RaiseFloor(floor)).await.map_err(refused)?;
        let deleted =
            parts.iter().map(|part| self.insist(*part, inner::DeletePart { queue: queue() }));
        try_join_all(deleted).await?;
        self.advance(name, layout.generation, None).await
    }

    async fn advance(&self, name: &str, generation: u64, to: Option<Stage>) -> Result<(), Status> {
        self.shards
            .change_map(CatalogChange::SetStage { name: name.into(), generation, to })
            .await
            .map_err(refused)?;
        Ok(())
    }

    /// Repeats a call through a handover.
    async fn insist<C: Call>(&self, part: Target, request: C) -> Result<C::Answer, Status> {
        let deadline = Instant::now() + MAKING;
        loop {
            match self.call(part, request.clone()).await {
                Err(it) if it.code() == tonic::Code::Unavailable && Instant::now() < deadline => {
                    sleep(MAKING / 100).await;
                }
                answer => return answer,
            }
        }
    }

    /// [`Self::parts`], for a push. Shard 0 makes its own queues, so a push goes there only if the queue is not in
    /// the pool, nor meant to be.
    pub(super) async fn parts_for_push(&self, queue: &str) -> Result<Vec<Target>, Status> {
        let made_in_pool = self.common.pool > 0 && self.common.create_on_push;
        let is_unknown =
            async |parts: &[Target]| parts == [HOME] && !self.shards.is_at_home(queue).await;
        let parts = self.parts(queue).await?;
        if !(made_in_pool || self.shards.has_pool()) || !is_unknown(&parts).await {
            return Ok(parts);
        }
        if made_in_pool {
            let (this, ensure) = (self.clone(), inner::EnsureQueue { queue: queue.into() });
            // A producer that hangs up must not leave it half made.
            let made = tokio::spawn(async move { this.call(HOME, ensure).await }).await;
            made.map_err(|cause| Status::internal(cause.to_string()))??;
        } else if self.is_current(queue, HOME).await? {
            return Ok(parts);
        }

        // Shard 0's leader has the queue, and this node is about to hear of it.
        let deadline = Instant::now() + MAKING;
        while Instant::now() < deadline {
            let parts = self.parts(queue).await?;
            if !is_unknown(&parts).await {
                return Ok(parts);
            }
            sleep(MAKING / 1000).await;
        }
        Err(trailing())
    }

    /// Whether this is a part of the queue as it is now. This node's copy of the map cannot tell.
    pub(super) async fn is_current(&self, queue: &str, part: Target) -> Result<bool, Status> {
        let found = self.call(HOME, inner::FindQueue { queue: queue.into() }).await?;
        Ok(found.number == part.generation)
    }

    /// Removes what an earlier leader, or a call that failed, left unfinished. Returns when the node stops.
    pub async fn tidy(self) {
        let (mut map, mut status) = (self.shards.map_changes(), self.shards.status());
        loop {
            let queues = map.borrow_and_update().queues.clone();
            self.common.totals.keep(|name| queues.contains_key(name));
            let leads = status.borrow_and_update().leader == Leader::Here;
            let unfinished = queues.iter().filter(|(_, it)| leads && it.stage != Stage::Ready);
            let unfinished: Vec<_> = unfinished.map(|(name, _)| name.clone()).collect();
            for name in &unfinished {
                if let Ok(_turn) = self.lock(name).try_lock() {
                    drop(self.clear(name).await);
                }
            }
            tokio::select! {
                () = std::future::ready(()), if !unfinished.is_empty() => {}
                Ok(()) = map.changed() => {}
                changed = status.changed() => if changed.is_err() { return },
            }
            sleep(TIDY).await;
        }
    }
}
