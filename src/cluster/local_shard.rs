//! A shard on this node. Each method checks a request, sends it to the shard's thread, and converts the reply.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use keylane_core::{
    balancer::{Balancer, StreamEnd},
    ledger::{EventId, Queue, Refusal, Time},
    shard::{
        Command, Delivery, Hold, IncomingTransfer, Mailbox, PeerMessage, PreparedPush, PullRequest,
        Request, SessionId, TargetLayout, TransferEnd, TransferId, View,
    },
};
use keylane_storage::Damage;
use tokio::sync::oneshot;

use super::shard_client::PendingPush;
use crate::{
    proto::{self as pb, WorkRequest},
    raft::{Group, ShardHandle},
    wire::{
        self, DedupScope, Error, PushBatch, Responses, Result, field,
        internal::{self, AttendRequest, AttendResponse, Leases, Nothing, PullPart, Target},
    },
};

/// One partition of a queue, on this node's replica of its shard. Calls fail unless that replica leads.
pub struct LocalShard {
    pub(super) handle: ShardHandle,
    pub(super) group: Weak<Group>,
    pub(super) target: Target,
}

/// Pushing.
impl LocalShard {
    pub async fn push(self, batch: PushBatch) -> Result<pb::PushResponse> {
        // The broker sends every partition its share of a numbered batch, even if that is nothing.
        let (events, may_be_empty) = (batch.count(), self.target.count > 1);
        let push = wire::push::prepare(&batch, None, may_be_empty)?;
        let queue = batch.into_queue();
        let pending = self.submit(push.for_partition(self.layout(), may_be_empty), 0).await;
        let response = pending.await?;
        // It repeats a batch from before the queue grew, so the results are for more than this share.
        if response.id_step < self.target.count {
            return Err(Refusal::misrouted(&queue).into());
        }
        Ok(pb::PushResponse { results: wire::push::each_result(response, events) })
    }

    pub async fn send(self, request: internal::SendPart) -> Result<pb::PushResponse> {
        let scope = if request.dedup_across_keys { DedupScope::Queue } else { DedupScope::Key };
        self.push(PushBatch::of_messages(request.push, scope)?).await
    }

    pub async fn cancel_timer(
        self,
        request: pb::CancelTimerRequest,
    ) -> Result<pb::CancelTimerResponse> {
        let pb::CancelTimerRequest { queue, key, name } = request;
        let cancelled = self.command(queue, Command::CancelTimer { key, name }).await? > 0;
        Ok(pb::CancelTimerResponse { cancelled })
    }

    /// Returns once the batch is queued. `follows` is whether its stream has had a batch before.
    pub(super) async fn push_on_stream(
        &self,
        batch: PushBatch,
        follows: bool,
    ) -> Result<PendingPush> {
        let sequence = batch.request.batch.as_ref().map_or(0, |number| number.sequence);
        let split = self.target.count > 1 && batch.request.shard.is_none();
        // A producer gives up on an unanswered batch by sending an empty one under its number. Like a split batch,
        // that must not be refused because the queue is full.
        let may_be_empty = split || batch.count() == 0;
        let push = wire::push::prepare(&batch, batch.request.shard, may_be_empty)?;
        drop(batch);
        let push = push.for_partition(self.layout(), may_be_empty).following(follows);
        Ok(self.submit(push, sequence).await)
    }

    async fn submit(&self, push: PreparedPush, sequence: u64) -> PendingPush {
        let (receipt, partitions) = (self.handle.push(push).await, self.target.count);
        receipt.map(move |receipt| Ok(wire::push::response(sequence, partitions, receipt?))).boxed()
    }
}

/// Passing events from an outbox to their queue.
impl LocalShard {
    pub async fn receive_transfer(
        self,
        request: internal::TransferPart,
    ) -> Result<internal::TransferOutcome> {
        let transfer = IncomingTransfer::decode((request.record, request.bodies), self.layout())?;
        let outcome = self.handle.call(|reply| Request::Transfer(transfer, reply)).await?;
        let outcome = postcard::to_stdvec(&outcome).expect("a vector has room").into();
        Ok(internal::TransferOutcome { outcome })
    }

    /// Tells the shard how one of its own transfers has ended.
    pub async fn end_transfer(self, id: TransferId, end: TransferEnd) {
        self.handle.send(Request::EndTransfer(id, end)).await;
    }

    pub async fn hold_transfers(self, request: internal::HoldTransfers) -> Result<Nothing> {
        let hold = match request.step() {
            internal::HoldStep::Start => Hold::Start,
            internal::HoldStep::Renew => Hold::Renew,
            internal::HoldStep::End | internal::HoldStep::Unspecified => Hold::End,
        };
        self.handle.call(|reply| Request::HoldTransfers(hold, reply)).await?;
        Ok(Nothing {})
    }
}

/// Leasing events, and settling leases.
impl LocalShard {
    pub async fn pull(self, request: PullPart) -> Result<Leases> {
        let deliveries = self.await_deliveries(wire::work::pull(request)?).await?;
        Ok(Leases {
            encoded: wire::encode_leases(&deliveries)?,
            count: deliveries.len() as u32,
            retried: deliveries.iter().any(|delivery| delivery.run.attempt > 1),
            receives: Vec::new(),
        })
    }

    pub async fn claim(self, request: internal::ClaimPart) -> Result<Leases> {
        let deliveries = self.await_deliveries(wire::claims::pull(request)?).await?;
        let claims = deliveries.iter().flat_map(|it| it.run.claims.iter().take(it.bodies.len()));
        let receives: Vec<_> = claims.map(Into::into).collect();
        let (encoded, count) = (wire::encode_leases(&deliveries)?, receives.len() as u32);
        Ok(Leases { encoded, count, retried: false, receives })
    }

    async fn await_deliveries(&self, pull: PullRequest) -> Result<Vec<Delivery>> {
        let session = self.handle.new_session();
        let mut open = OpenPull { handle: &self.handle, session: Some(session) };
        let deliveries = self.handle.call(|reply| Request::Pull(session, pull, reply)).await;
        open.session = None;
        Ok(deliveries?)
    }

    pub async fn change_claims(
        self,
        internal::ChangeClaims { queue, changes }: internal::ChangeClaims,
    ) -> Result<internal::ClaimOutcomes> {
        field::queue(&queue)?;
        field::batch(changes.len(), "entries")?;
        let changes = changes.into_iter().map(wire::claims::change).collect::<Result<_, _>>()?;
        let outcomes = self.handle.call(|reply| Request::ChangeClaims { queue, changes, reply });
        let outcomes = outcomes.await?.into_iter().map(internal::ClaimOutcome::from);
        Ok(internal::ClaimOutcomes { outcomes: outcomes.map(i32::from).collect() })
    }

    pub async fn ack(self, request: pb::AckRequest) -> Result<pb::AckResponse> {
        let entries = WorkRequest { acks: request.acks, ..Default::default() };
        Ok(pb::AckResponse { stale: self.settle(request.queue, entries).await? })
    }

    pub async fn nack(self, request: pb::NackRequest) -> Result<pb::NackResponse> {
        let entries = WorkRequest { nacks: request.nacks, ..Default::default() };
        Ok(pb::NackResponse { stale: self.settle(request.queue, entries).await? })
    }

    pub async fn renew(self, request: pb::RenewRequest) -> Result<pb::RenewResponse> {
        let entries = WorkRequest { renewals: request.leases, ..Default::default() };
        Ok(pb::RenewResponse { stale: self.settle(request.queue, entries).await? })
    }

    pub async fn release(self, request: pb::ReleaseRequest) -> Result<pb::ReleaseResponse> {
        let entries = WorkRequest { releases: request.leases, ..Default::default() };
        Ok(pb::ReleaseResponse { stale: self.settle(request.queue, entries).await? })
    }

    /// Takes a message from another partition of the queue.
    pub async fn receive(self, request: internal::PeerMessage) -> Result<Nothing> {
        let message = PeerMessage::decode(&request.message)
            .ok_or_else(|| Error::invalid("this node cannot read the message: upgrade it"))?;
        let (queue, generation) = (request.queue, self.target.generation);
        self.handle.call(|reply| Request::Peer { queue, generation, message, reply }).await?;
        Ok(Nothing {})
    }

    /// Returns the positions of the stale entries.
    async fn settle(&self, queue: String, entries: WorkRequest) -> Result<Vec<u32>> {
        field::queue(&queue)?;
        let settlement = wire::work::settlement(entries)?;
        let stale = self.handle.call(|reply| Request::Settle { queue, settlement, reply }).await?;
        Ok(stale.iter().map(|stale| stale.position).collect())
    }

    /// Opens a worker's stream. `first` holds its hello.
    pub(super) fn work(
        self,
        mut first: AttendRequest,
        rest: impl Stream<Item = AttendRequest> + Send + Unpin + 'static,
    ) -> Result<Responses<AttendResponse>> {
        let hello = first.report.as_mut().and_then(|report| report.hello.take());
        let (queue, mut hello) = wire::work::hello(hello)?;
        hello.resume.iter_mut().for_each(|resume| resume.stream.attempt = first.attempt);
        let (partitioned, resumes) = (self.target.count > 1, hello.resume.is_some());
        let ((mailbox, mut receiver), (failure, mut failed)) = (Mailbox::new(), oneshot::channel());
        // The caller may drop the responses at any time, and the shard must still hear that the stream has ended.
        tokio::spawn(async move {
            let (session, layout) = (self.handle.new_session(), self.layout());
            self.handle.send(Request::Join { session, queue, layout, hello, mailbox }).await;
            let parting = self.pass_on(session, stream::iter([first]).chain(rest), failure).await;
            self.handle.send(Request::Leave(session, parting)).await;
        });
        let encode = move |outgoing| wire::work::response(outgoing, partitioned, resumes);
        let responses = stream::poll_fn(move |context| {
            receiver.poll_next(context).map(|message| match message {
                Some(message) => Some(message.and_then(encode).map_err(Error::from)),
                None => failed.try_recv().ok().map(Err),
            })
        });
        Ok(responses.boxed())
    }

    /// Passes a worker's requests to the shard, and returns how its stream ended. The error for an invalid request
    /// goes to `failure`, which is closed once nobody reads the responses.
    async fn pass_on(
        &self,
        session: SessionId,
        mut requests: impl Stream<Item = AttendRequest> + Unpin,
        mut failure: oneshot::Sender<Error>,
    ) -> StreamEnd {
        loop {
            let request = tokio::select! {
                biased;
                request = requests.next() => request,
                () = failure.closed() => return StreamEnd::Broken,
            };
            let Some(request) = request else { return StreamEnd::Closed };
            match request.parting() {
                internal::Parting::Unspecified => {}
                internal::Parting::Broken => return StreamEnd::Broken,
                internal::Parting::Cut => return StreamEnd::ByServer,
            }
            let AttendRequest { allowance, report, sequence, .. } = request;
            if let Some(allowance) = allowance {
                let sequence = if report.is_some() { 0 } else { sequence };
                self.handle.send(Request::Allow(session, allowance.into(), sequence)).await;
            }
            let Some(report) = report else { continue };
            let (sequence, drain) = (sequence.max(report.sequence), report.drain);
            match wire::work::settlement(report) {
                Ok(settlement) => {
                    self.handle.send(Request::Report { session, sequence, settlement, drain }).await
                }
                Err(refusal) => {
                    _ = failure.send(refusal.into());
                    return StreamEnd::Broken;
                }
            }
        }
    }
}

/// Tells the shard when a pull's caller has gone, so that nothing is granted to it.
struct OpenPull<'a> {
    handle: &'a ShardHandle,
    session: Option<SessionId>,
}

impl Drop for OpenPull<'_> {
    fn drop(&mut self) {
        if let Some(session) = self.session {
            // If the shard is too busy to take this, it finds out when it has something to send.
            self.handle.try_send(Request::Leave(session, StreamEnd::Broken));
        }
    }
}

/// What the admin calls are built from.
impl LocalShard {
    /// The queue's partitions, as far as the caller knows.
    pub fn layout(&self) -> TargetLayout {
        TargetLayout { generation: self.target.generation, count: self.target.count }
    }

    /// Returns once the command has been applied, with the number that its `Command` variant documents.
    pub async fn command(&self, queue: String, command: Command) -> Result<u64> {
        field::queue(&queue)?;
        let partitions = self.target.count;
        Ok(self.handle.call(|reply| Request::Command { queue, partitions, command, reply }).await?)
    }

    /// Runs `inspect` on the shard's thread, so it must be brief.
    pub async fn inspect<T: Send + 'static>(
        &self,
        inspect: impl FnOnce(View<'_>) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T> {
        Ok(self.handle.inspect(inspect).await?)
    }

    /// As [`Self::inspect`], for one queue.
    pub async fn inspect_queue<T: Send + 'static>(
        &self,
        queue: String,
        inspect: impl FnOnce(&Queue, &Balancer, Time) -> T + Send + 'static,
    ) -> Result<T> {
        field::queue(&queue)?;
        let found = self.inspect(move |view| {
            view.queue(&queue).map(|(queue, balancer)| inspect(queue, balancer, view.now))
        });
        found.await
    }

    pub async fn read_bodies(&self, ids: Vec<EventId>) -> Result<Vec<Result<Bytes, Damage>>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.handle.call(|reply| Request::Read(ids, reply)).await?)
    }

    pub(super) async fn backup(self) -> Result<Responses<pb::BackupResponse>> {
        let group: Arc<Group> = self.group.upgrade().ok_or_else(ShardHandle::stopped)?;
        group.backup().await
    }
}
