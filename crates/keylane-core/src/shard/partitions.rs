//! Creates and deletes partitions, and changes the catalog.

use super::Reply;
use super::leader::ActiveLeader;
use super::proposals::RecordWaiter;
use crate::catalog::{CatalogChange, Floor};
use crate::ledger::{Code, EventId, Partition, QueueChange, Record, Refusal};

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
        leader.proposals.await_record(&leader.context.draft, RecordWaiter::Command(reply));
    }
}
