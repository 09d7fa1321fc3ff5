//! Carries what this node's shards send to other partitions: the events of outboxes, and the keys of queues that grow.

use std::time::Duration;

use keylane_core::shard::{
    Shipment, ShipmentAnswer, TargetLayout, Transfer, TransferEnd, TransferId,
};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{Broker, SHARD_ZERO, catalog::catalog_behind, growth::grown_targets};
use crate::{
    cluster::{LEADER_WAIT, LocalShard, leader_changed},
    raft::Freight,
    wire::{
        Call, Error, Result,
        internal::{ShipmentPart, Target, TransferPart},
    },
};

/// A transfer or shipment that has no answer after this time has failed.
const TIMEOUT: Duration = Duration::from_secs(30);

impl Broker {
    /// Sends each piece of freight, and tells its shard how that has ended. Returns when the shards have stopped.
    pub async fn carry_freight(self, mut freight: mpsc::UnboundedReceiver<(u32, Freight)>) {
        let mut tasks = JoinSet::new();
        while let Some((shard, freight)) = freight.recv().await {
            while tasks.try_join_next().is_some() {}
            match freight {
                Freight::Transfer(it) => tasks.spawn(self.clone().carry_transfer(shard, it)),
                Freight::Shipment(it) => tasks.spawn(self.clone().carry_shipment(shard, it)),
            };
        }
    }

    async fn carry_transfer(self, shard: u32, transfer: Transfer) {
        let id = transfer.id().clone();
        let sent = self.send_transfer(&id, transfer).await;
        let end = sent.unwrap_or_else(|error| TransferEnd::Failed(error.for_transfer()));
        // If the shard has moved to another node, its leader there starts over.
        if let Ok(shard) = self.shards().local(Target { shard, ..SHARD_ZERO }) {
            shard.end_transfer(id, end).await;
        }
    }

    async fn send_transfer(&self, id: &TransferId, transfer: Transfer) -> Result<TransferEnd> {
        let partitions = in_time(self.partitions_for_push(&id.target)).await?;
        let layout =
            TargetLayout { generation: partitions[0].generation, count: partitions[0].count };
        if layout != id.layout {
            return Ok(TransferEnd::Misrouted(layout));
        }
        let (target, (record, bodies)) = (partitions[id.index as usize], transfer.encode());
        let response = self
            .deliver(target, TransferPart { record, bodies }, LocalShard::receive_transfer)
            .await?;
        Ok(TransferEnd::Answered(
            postcard::from_bytes(&response.outcome).map_err(Error::unreadable_answer)?,
        ))
    }

    async fn carry_shipment(self, shard: u32, shipment: Shipment) {
        let id = shipment.id.clone();
        let end = self.send_shipment(shipment).await.map_err(|error| error.for_transfer());
        if let Ok(shard) = self.shards().local(Target { shard, ..SHARD_ZERO }) {
            shard.end_shipment(id, end).await;
        }
    }

    async fn send_shipment(&self, shipment: Shipment) -> Result<ShipmentAnswer> {
        let id = &shipment.id;
        if id.needs_layout {
            self.await_layout(&id.queue).await;
        }
        let catalog = self.shards().catalog();
        let found = catalog.queues.get(&*id.queue).zip(catalog.growths.get(&*id.queue));
        let found = found.filter(|(layout, growth)| {
            TargetLayout { generation: layout.generation, count: growth.count() } == id.layout
                && (layout.count() == growth.count() || !id.needs_layout)
        });
        let (layout, growth) = found.ok_or_else(catalog_behind)?;
        let (target, (message, bodies)) =
            (grown_targets(layout, growth)[id.child as usize], shipment.encode());
        let receipt = self
            .deliver(target, ShipmentPart { message, bodies }, LocalShard::receive_shipment)
            .await?;
        postcard::from_bytes(&receipt.answer).map_err(Error::unreadable_answer)
    }

    /// Like [`Self::call`], but it gives up on a leader that hangs or is cut off, which closes no connection.
    async fn deliver<C: Call>(
        &self,
        target: Target,
        request: C,
        handler: impl AsyncFnOnce(LocalShard, C) -> Result<C::Response>,
    ) -> Result<C::Response> {
        let leader_change = async {
            sleep(LEADER_WAIT / 4).await;
            self.shards().leader_change(target.shard).await;
        };
        tokio::select! {
            response = in_time(self.call(target, request, handler)) => response,
            () = leader_change => Err(leader_changed()),
        }
    }
}

async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Err(Error::unavailable("its shard does not answer"));
    timeout(TIMEOUT, call).await.unwrap_or_else(silent)
}
