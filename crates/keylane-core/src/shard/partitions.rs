//! Creates, splits and deletes partitions, and changes the catalog.

use super::Reply;
use super::leader::ActiveLeader;
use super::proposals::RecordWaiter;
use crate::balancer::SplitStage;
use crate::catalog::{CatalogChange, Floor};
use crate::ledger::{Code, EventId, GROWTH_VERSION, Partition, QueueChange, Record, Refusal};

/// A step in creating, growing or deleting one partition of a queue.
#[derive(Clone, Debug)]
pub enum PartitionCommand {
    /// Creates the partition. It replaces any partition that an earlier generation left behind.
    Create {
        index: u32,
        count: u32,
        floor: Floor,
        settings: Vec<(String, String)>,
    },
    /// The same for a new partition of a queue that grows. Its parent sends it the rest.
    CreateChild {
        index: u32,
        count: u32,
    },
    /// The first two steps of growing to this many partitions. See `ledger/split.rs`.
    PrepareSplit(u32),
    Seal(u32),
    /// No push is admitted and no lease granted once this is applied.
    Retire,
    Delete,
}

impl ActiveLeader<'_> {
    /// Refuses a request that was routed by an outdated catalog, because it could put a key on a second shard.
    pub fn check_generation(&self, name: &str, generation: u64) -> Result<(), Refusal> {
        let partition =
            self.ledger.find(name).map_or(Partition::UNPARTITIONED, |id| self.partition(id));
        // A queue on shard 0 gets a generation when it begins to grow.
        let has_stayed = || generation == 0 && self.ledger.catalog().shards_of(name).contains(&0);
        if (partition.generation == generation || has_stayed()) && !partition.retired {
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
            (PartitionCommand::CreateChild { index, count }, _)
                if found.is_none_or(|(_, it)| it < generation) =>
            {
                self.check_version(GROWTH_VERSION, "growing a queue")?;
                let partition =
                    Partition::new(generation, *index, *count, Floor::default(), Floor::default());
                found.map(|(id, _)| change(self, id, QueueChange::Delete));
                self.leader.context.draft.add(&Record::CreateChild { name, partition });
                Ok(true)
            }
            (PartitionCommand::PrepareSplit(count), Some((id, it))) if it == generation => {
                let is_due = self.split_stage(name, *count)? == SplitStage::NotStarted;
                Ok(is_due && change(self, id, QueueChange::PrepareSplit(*count)))
            }
            (PartitionCommand::Seal(count), Some((id, it))) if it == generation => {
                let stage = self.split_stage(name, *count)?;
                let is_due = matches!(stage, SplitStage::Preparing | SplitStage::ReadyToSeal);
                Ok(is_due && self.with_balancer(id, |balancer| balancer.seal()).is_some())
            }
            _ => Ok(false),
        }
    }

    /// Fails if the partition may not take the next step now.
    fn split_stage(&self, name: &str, count: u32) -> Result<SplitStage, Refusal> {
        self.check_version(GROWTH_VERSION, "growing a queue")?;
        // The backup's catalog might lack the growth, and its copy of this partition would then wait for ever.
        if self.now < self.leader.context.transfers_held_until {
            return Err(Refusal::new(Code::Unavailable, "a backup is taking its snapshots"));
        }
        let queue = self.ledger.queue_named(name)?;
        Ok(self.leader.queues[&queue.id()].balancer.split_report(queue, count, self.now).stage)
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
