//! Answers another node's unary call to one partition, with the handler that the caller would have run locally.

use bytes::Bytes;
use prost::Message;

use super::{Broker, SHARD_ZERO};
use crate::wire::{Call, Error, Result, meter};

impl Broker {
    /// The broker must be [pinned](Self::pinned_to). `kind` is the request's [`Call::KIND`].
    pub async fn answer_node(&self, kind: &str, request: Bytes) -> Result<Bytes> {
        meter::check(kind, &request)?;
        let shard = self.shards().local(self.pinned.unwrap_or(SHARD_ZERO))?;
        // Partitions of the pool are created by an unpinned broker, which reaches all of them.
        let unpinned = self.on_behalf_of(self.caller.clone());
        match kind {
            "PushRequest" => answer(request, |it| shard.push(it)).await,
            "PullPart" => answer(request, |it| shard.pull(it)).await,
            "SendPart" => answer(request, |it| shard.send(it)).await,
            "ClaimPart" => answer(request, |it| shard.claim(it)).await,
            "ChangeClaims" => answer(request, |it| shard.change_claims(it)).await,
            "CancelTimerRequest" => answer(request, |it| shard.cancel_timer(it)).await,
            "PeerMessage" => answer(request, |it| shard.receive(it)).await,
            "TransferPart" => answer(request, |it| shard.receive_transfer(it)).await,
            "HoldTransfers" => answer(request, |it| shard.hold_transfers(it)).await,
            "AckRequest" => answer(request, |it| shard.ack(it)).await,
            "NackRequest" => answer(request, |it| shard.nack(it)).await,
            "RenewRequest" => answer(request, |it| shard.renew(it)).await,
            "ReleaseRequest" => answer(request, |it| shard.release(it)).await,
            "CreatePart" => answer(request, |it| shard.create_partition(it)).await,
            "RetirePart" => answer(request, |it| shard.retire_partition(it)).await,
            "DeletePart" => answer(request, |it| shard.delete_partition(it)).await,
            "GrowPart" => answer(request, |it| shard.grow_partition(it)).await,
            "FindKey" => answer(request, |it| shard.find_key(it)).await,
            "ShipmentPart" => answer(request, |it| shard.receive_shipment(it)).await,
            "FindQueue" => answer(request, |it| shard.find_queue(it)).await,
            "EnsureQueue" => answer(request, |it| unpinned.ensure_queue(it)).await,
            "ChangeMoveTask" => answer(request, |it| unpinned.change_move_task(it)).await,
            _ => self.answer_admin_call(kind, request).await,
        }
    }
}

pub(super) async fn answer<C: Call, F: Future<Output = Result<C::Response>>>(
    request: Bytes,
    handler: impl FnOnce(C) -> F,
) -> Result<Bytes> {
    let request = C::read(request).map_err(|cause| Error::invalid(cause.to_string()))?;
    // Boxed, or the future of every call would be as large as the largest.
    Ok(Box::pin(handler(request)).await?.encode_to_vec().into())
}
