//! Creates, splits and removes a partition on this node. `broker/catalog.rs` and `broker/growth.rs` put these steps in
//! order.

use keylane_core::{
    catalog::Floor,
    ledger::Refusal,
    shard::{Command, IncomingShipment, PartitionCommand, Request, ShipmentAnswer, ShipmentId},
};

use super::LocalShard;
use crate::wire::{
    Result,
    internal::{self, GrowStep, Nothing},
};

impl LocalShard {
    /// On shard 0: the queue's generation and number of partitions in the catalog.
    pub async fn find_queue(self, request: internal::FindQueue) -> Result<internal::Generation> {
        let catalog = self.inspect(|view| Ok(view.ledger.catalog().clone())).await?;
        let layout = catalog.queues.get(&*request.queue);
        let (number, count) = layout.map_or((0, 0), |layout| (layout.generation, layout.count()));
        Ok(internal::Generation { number, count })
    }

    pub async fn create_partition(self, request: internal::CreatePart) -> Result<Nothing> {
        let internal::CreatePart { queue, index, settings, floor } = request;
        let internal::Floor { id, token } = floor.unwrap_or_default();
        let (floor, settings) = (Floor { id, token }, settings.into_iter().collect());
        let create = PartitionCommand::Create { index, count: self.target.count, floor, settings };
        self.change_partition(&queue, create).await
    }

    /// Stops the partition from giving out ids and tokens, and returns a floor above all that it gave out.
    pub async fn retire_partition(self, request: internal::RetirePart) -> Result<internal::Floor> {
        // Pushes may be admitted until the first record is applied. The second record follows all of them.
        self.change_partition(&request.queue, PartitionCommand::Retire).await?;
        self.change_partition(&request.queue, PartitionCommand::Retire).await?;
        let generation = self.target.generation;
        let floor = self.inspect(move |view| {
            let found = view.queue(&request.queue).ok().map(|(queue, _)| *queue.partition());
            let found = found.filter(|partition| partition.generation == generation);
            Ok(found.map(|partition| view.ledger.floor(&partition)).unwrap_or_default())
        });
        let Floor { id, token } = floor.await?;
        Ok(internal::Floor { id, token })
    }

    pub async fn delete_partition(self, request: internal::DeletePart) -> Result<Nothing> {
        self.change_partition(&request.queue, PartitionCommand::Delete).await
    }

    /// Takes a step of a growth, and returns how far the partition has come.
    pub async fn grow_partition(self, request: internal::GrowPart) -> Result<internal::SplitState> {
        let (index, count) = (request.index, self.target.count);
        let step = match request.step() {
            GrowStep::Unspecified => None,
            GrowStep::CreateChild => Some(PartitionCommand::CreateChild { index, count }),
            GrowStep::Prepare => Some(PartitionCommand::PrepareSplit(count)),
            GrowStep::Seal => Some(PartitionCommand::Seal(count)),
        };
        if let Some(step) = step {
            self.change_partition(&request.queue, step).await?;
        }
        let report = self.inspect_queue(request.queue, move |queue, balancer, now| {
            balancer.split_report(queue, count, now)
        });
        let report = postcard::to_stdvec(&report.await?).expect("a vector has room").into();
        Ok(internal::SplitState { report })
    }

    pub async fn find_key(self, request: internal::FindKey) -> Result<internal::KeyPlace> {
        let whereabouts = self.command(request.queue, Command::FindKey(request.key)).await?;
        Ok(internal::KeyPlace { whereabouts })
    }

    pub async fn receive_shipment(
        self,
        request: internal::ShipmentPart,
    ) -> Result<internal::ShipmentReceipt> {
        let shipment =
            IncomingShipment::decode((request.message, request.bodies), self.target.generation)?;
        let answer = self.handle.call(|reply| Request::Shipment(shipment, reply)).await?;
        let answer = postcard::to_stdvec(&answer).expect("a vector has room").into();
        Ok(internal::ShipmentReceipt { answer })
    }

    /// Tells the shard how one of its own shipments has ended.
    pub async fn end_shipment(self, id: ShipmentId, end: Result<ShipmentAnswer, Refusal>) {
        self.handle.send(Request::EndShipment(id, end)).await;
    }

    async fn change_partition(&self, queue: &str, change: PartitionCommand) -> Result<Nothing> {
        self.command(queue.to_owned(), Command::Partition(self.target.generation, change)).await?;
        Ok(Nothing {})
    }
}
