//! Creates and deletes partitions, changes the catalog, and converts between local and external ids and tokens.

use super::leader::ActiveLeader;
use super::{Delivery, Reply};
use crate::balancer::{Resume, Settlement, Token};
use crate::catalog::{CatalogChange, Floor};
use crate::ledger::{
    Code, EventId, NotStored, Partition, QueueChange, QueueId, Receipt, Record, Refusal,
};

/// A step in creating or deleting one partition of a queue.
#[derive(Clone, Debug)]
pub enum PartitionCommand {
    /// Creates the partition. It replaces any partition that an earlier generation left behind.
    Create {
        index: u32,
        count: u32,
        floor: Floor,
        settings: Vec<(String, String)>,
    },
    /// No push is admitted and no lease granted once this is applied.
    Retire,
    Delete,
}

impl ActiveLeader<'_> {
    pub fn partition(&self, queue: QueueId) -> Partition {
        self.ledger.queue(queue).map_or(Partition::UNPARTITIONED, |queue| *queue.partition())
    }

    /// Refuses a request that was routed by an outdated catalog, because it could put a key on a second shard.
    pub fn check_generation(&self, name: &str, generation: u64) -> Result<(), Refusal> {
        let partition =
            self.ledger.find(name).map_or(Partition::UNPARTITIONED, |id| self.partition(id));
        if partition.generation == generation && !partition.retired {
            return Ok(());
        }
        let message = format!("queue {name:?} has just been deleted or made again: try again");
        Err(Refusal::new(Code::Unavailable, message))
    }

    /// Returns whether it proposed anything.
    pub fn change_partition(
        &mut self,
        name: &str,
        generation: u64,
        command: &PartitionCommand,
    ) -> Result<bool, Refusal> {
        let found = self.ledger.find(name).ok().map(|id| (id, self.partition(id).generation));
        let change = |this: &mut Self, id, change| {
            this.with_balancer(id, |balancer| balancer.change_queue(change)).is_some()
        };
        match (command, found) {
            (PartitionCommand::Retire, Some((id, it))) if it == generation => {
                Ok(change(self, id, QueueChange::Retire))
            }
            (PartitionCommand::Delete, Some((id, it))) if it == generation => {
                Ok(change(self, id, QueueChange::Delete))
            }
            (PartitionCommand::Create { index, count, floor, settings }, _)
                if found.is_none_or(|(_, it)| it < generation) =>
            {
                let next =
                    Floor { id: self.ledger.next_id().0, token: self.leader.context.tokens.start };
                let partition = Partition::new(generation, *index, *count, next, *floor);
                let record = self.create_record(name, settings, partition)?;
                found.map(|(id, _)| change(self, id, QueueChange::Delete));
                self.leader.context.draft.add(&record);
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    pub fn change_catalog(&mut self, change: CatalogChange, reply: Reply<u64>) {
        if let CatalogChange::BeginCreate { name, .. } = &change
            && let Err(refusal) = self.check_room_for_queue(name)
        {
            return drop(reply.send(Err(refusal)));
        }
        let leader = &mut *self.leader;
        if let CatalogChange::RaiseFloor(floor) = change {
            // The ids within a batch are consecutive, so the jump needs a new batch.
            leader.proposals.propose(&mut leader.context.draft, self.now);
            leader.context.draft.skip_to(EventId(floor.id));
        }
        leader.context.draft.add(&Record::Catalog(change));
        leader
            .proposals
            .await_record(&leader.context.draft, super::proposals::RecordWaiter::Command(reply));
    }
}

pub(super) fn token_to_external(partition: &Partition, token: Token) -> Token {
    Token(partition.tokens.to_external(token.0))
}

pub(super) fn deliveries_to_external(partition: &Partition, deliveries: &mut [Delivery]) {
    for Delivery { run, .. } in deliveries.iter_mut().filter(|_| !partition.is_unpartitioned()) {
        run.token = token_to_external(partition, run.token);
        for id in run.events.iter_mut().chain(&mut run.follows) {
            id.0 = partition.external_id(*id);
        }
    }
}

/// Converts the ids in a receipt. The external ids of consecutive events are [`Partition::count`] apart.
pub(super) fn receipt_to_external(partition: &Partition, receipt: &mut Receipt) {
    let originals = receipt.not_stored.iter_mut().filter_map(|(_, reason)| match reason {
        NotStored::Duplicate(original) => original.as_mut(),
        _ => None,
    });
    originals.chain([&mut receipt.first_id]).for_each(|id| id.0 = partition.external_id(*id));
}

/// Converts a worker's leases, and drops those of other partitions.
pub(super) fn resume_to_local(partition: &Partition, resume: &mut Resume) {
    resume.leases.retain_mut(|lease| {
        lease.ids.iter_mut().for_each(|id| *id = partition.local_id(id.0));
        partition.tokens.to_local(lease.token).map(|token| lease.token = token).is_some()
    });
}

/// Converts a settlement. A token of another partition becomes 0, which no lease has.
pub(super) fn settlement_to_local(partition: &Partition, settlement: &mut Settlement) {
    if partition.is_unpartitioned() {
        return;
    }
    let to_local = |token: &mut Token| token.0 = partition.tokens.to_local(token.0).unwrap_or(0);
    for ack in &mut settlement.acks {
        to_local(&mut ack.token);
        ack.through = partition.local_id(ack.through.0);
    }
    for nack in &mut settlement.nacks {
        to_local(&mut nack.token);
        nack.id = partition.local_id(nack.id.0);
    }
    settlement.releases.iter_mut().for_each(|it| to_local(&mut it.token));
    settlement.renewals.iter_mut().for_each(|it| to_local(&mut it.token));
}
