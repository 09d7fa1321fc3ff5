//! Acks, nacks, renewals and releases outside a stream. Each goes to the partition that its token came from.

use futures_util::future::join_all;
use keylane_core::ledger::PIPELINE_VERSION;

use super::{Broker, partition_of};
use crate::{
    cluster::LocalShard,
    proto as pb,
    wire::{self, Call, Result, field},
};

impl Broker {
    pub async fn ack(&self, request: pb::AckRequest) -> Result<pb::AckResponse> {
        self.check_emits(&request.acks)?;
        wire::emit::check(&request.acks)?;
        self.settle(request, LocalShard::ack).await
    }

    /// Checks the right to push to each queue that these acks emit to. During an upgrade it refuses to emit at all,
    /// because a leader of the previous release would ack and drop the events.
    pub(super) fn check_emits(&self, acks: &[pb::Ack]) -> Result<()> {
        let mut emits = acks.iter().flat_map(|ack| &ack.emit).peekable();
        if emits.peek().is_some() {
            self.shards().shard_zero()?.require_version(PIPELINE_VERSION, "emitting an event")?;
        }
        emits.try_for_each(|emit| self.caller.check_target(&emit.queue))
    }

    pub async fn nack(&self, request: pb::NackRequest) -> Result<pb::NackResponse> {
        self.settle(request, LocalShard::nack).await
    }

    pub async fn renew(&self, request: pb::RenewRequest) -> Result<pb::RenewResponse> {
        self.settle(request, LocalShard::renew).await
    }

    pub async fn release(&self, request: pb::ReleaseRequest) -> Result<pb::ReleaseResponse> {
        self.settle(request, LocalShard::release).await
    }

    async fn settle<C: Settle>(
        &self,
        request: C,
        handler: impl AsyncFnOnce(LocalShard, C) -> Result<C::Response> + Copy,
    ) -> Result<C::Response> {
        self.caller.check(request.queue())?;
        let partitions = self.partitions(request.queue()).await?;
        let mut calls = Vec::new();
        for (index, request, positions) in request.split(partitions.len())? {
            let call = self.call(partitions[index], request, handler);
            calls.push(async move {
                let stale = std::mem::take(C::stale(&mut call.await?)).into_iter();
                Ok(stale.filter_map(|at| positions.get(at as usize).copied()).collect())
            });
        }
        // Every partition finishes its share, even if another fails.
        let stale: Result<Vec<Vec<u32>>> = join_all(calls).await.into_iter().collect();
        let mut response = C::Response::default();
        *C::stale(&mut response) = stale?.concat();
        C::stale(&mut response).sort_unstable();
        Ok(response)
    }
}

/// A request whose entries each name a lease.
trait Settle: Call {
    fn queue(&self) -> &str;

    /// For each partition that has entries: its index, its request, and the entries' positions in this request.
    fn split(self, partitions: usize) -> Result<Vec<(usize, Self, Vec<u32>)>>;

    fn stale(response: &mut Self::Response) -> &mut Vec<u32>;
}

macro_rules! settle {
    ($($Request:ident.$entries:ident),*) => {$(
        impl Settle for pb::$Request {
            fn queue(&self) -> &str {
                &self.queue
            }

            fn split(self, partitions: usize) -> Result<Vec<(usize, Self, Vec<u32>)>> {
                field::batch(self.$entries.len(), "entries")?;
                // An empty request still goes to a partition, which checks that the queue exists.
                if self.$entries.is_empty() {
                    return Ok(vec![(0, self, Vec::new())]);
                }
                let empty = Self { queue: self.queue, $entries: Vec::new() };
                let mut shares: Vec<_> = (0..partitions).map(|at| (at, empty.clone(), Vec::new())).collect();
                for (position, entry) in (0..).zip(self.$entries) {
                    let (_, request, positions) = &mut shares[partition_of(entry.token, partitions)];
                    request.$entries.push(entry);
                    positions.push(position);
                }
                shares.retain(|(_, _, positions)| !positions.is_empty());
                Ok(shares)
            }

            fn stale(response: &mut Self::Response) -> &mut Vec<u32> {
                &mut response.stale
            }
        }
    )*};
}

settle!(AckRequest.acks, NackRequest.nacks, RenewRequest.leases, ReleaseRequest.leases);
