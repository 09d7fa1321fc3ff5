//! Carries the events of this node's outboxes to the partitions that they are for.

use std::time::Duration;

use keylane_core::shard::{TargetLayout, Transfer, TransferEnd, TransferId};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{Broker, SHARD_ZERO};
use crate::{
    cluster::{LEADER_WAIT, LocalShard, leader_changed},
    wire::{
        Error, Result,
        internal::{Target, TransferPart},
    },
};

/// A transfer that has no answer after this time has failed.
const TIMEOUT: Duration = Duration::from_secs(30);

impl Broker {
    /// Sends each transfer, and tells its shard how that has ended. Returns when the shards have stopped.
    pub async fn carry_transfers(self, mut transfers: mpsc::UnboundedReceiver<(u32, Transfer)>) {
        let mut tasks = JoinSet::new();
        while let Some((shard, transfer)) = transfers.recv().await {
            while tasks.try_join_next().is_some() {}
            tasks.spawn(self.clone().carry_transfer(shard, transfer));
        }
    }

    async fn carry_transfer(self, shard: u32, transfer: Transfer) {
        let id = transfer.id().clone();
        let sent = timeout(TIMEOUT, self.send_transfer(&id, transfer)).await;
        let sent = sent.unwrap_or_else(|_| Err(Error::unavailable("its shard does not answer")));
        let end = sent.unwrap_or_else(|error| TransferEnd::Failed(error.for_transfer()));
        // If the shard has moved to another node, its leader there starts over.
        if let Ok(shard) = self.shards().local(Target { shard, ..SHARD_ZERO }) {
            shard.end_transfer(id, end).await;
        }
    }

    async fn send_transfer(&self, id: &TransferId, transfer: Transfer) -> Result<TransferEnd> {
        let partitions = self.partitions_for_push(&id.target).await?;
        let layout =
            TargetLayout { generation: partitions[0].generation, count: partitions[0].count };
        if layout != id.layout {
            return Ok(TransferEnd::Misrouted(layout));
        }
        let (target, (record, bodies)) = (partitions[id.index as usize], transfer.encode());
        // A leader that hangs or is cut off closes no connection.
        let leader_change = async {
            sleep(LEADER_WAIT / 4).await;
            self.shards().leader_change(target.shard).await;
        };
        let response = tokio::select! {
            response = self.call(target, TransferPart { record, bodies }, LocalShard::receive_transfer) => response?,
            () = leader_change => return Err(leader_changed()),
        };
        let unreadable = |_| Error::invalid("this node cannot read the answer: upgrade it");
        Ok(TransferEnd::Answered(postcard::from_bytes(&response.outcome).map_err(unreadable)?))
    }
}
