//! Connects one worker's stream to every partition of its queue.
//!
//! `requests` splits the worker's requests among the partitions, and `responses` merges what the
//! partitions send back. The `credit_allocator` divides the worker's capacity among them.
//!
//! When a partition's leader changes, the worker's stream stays open, and its leases of that partition
//! are reported as lost. The exception is a resuming worker that holds such leases. Its stream is ended,
//! so that it presents those leases to the new leader.

mod credit_allocator;
mod inbox;
mod partition;
mod requests;
mod responses;

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream, SelectAll},
};
use keylane_core::{
    balancer::Hello,
    ledger::Time,
    limits::{INBOX_EVENTS, UNCONFIRMED_BYTES},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::Status;

use self::{credit_allocator::CreditAllocator, partition::Partition};
use super::{Broker, partition_of};
use crate::{
    cluster::LEADER_WAIT,
    proto::{self as pb, WorkRequest, WorkResponse},
    raft::ShardHandle,
    wire::{
        Error, Responses, Result, WithLeases,
        internal::{AttendRequest, AttendResponse, Parting, Target},
    },
};

/// How many responses may wait for the worker to read them. Beyond that, the partitions' mailboxes fill.
const RESPONSE_BUFFER: usize = 8;

/// A partition's index and its next response. `None` is the end of its stream.
type PartitionEvent = (usize, Option<Result<AttendResponse>>);
/// The error for the worker, and what the partitions are told about the end of its stream.
type Ended = (Error, Parting);

struct WorkerSession {
    broker: Broker,
    /// The worker's hello, without `resume.leases`. Those are divided among the partitions.
    hello: pb::Hello,
    concurrency: u32,
    partitions: Vec<Partition>,
    /// The response streams of all partitions.
    events: SelectAll<BoxStream<'static, PartitionEvent>>,
    allocator: CreditAllocator,
    /// Numbers each round of requests to the partitions. They confirm rounds, not the worker's sequences.
    round: u64,
    /// The round and the worker's sequence of each request that is not confirmed yet.
    unconfirmed: VecDeque<(u64, u64)>,
    unconfirmed_bytes: usize,
    /// The responses that wait to be sent to the worker.
    outgoing: VecDeque<WithLeases<WorkResponse>>,
    /// The grace that the worker was last told, which is the shortest among its partitions.
    grace: Option<Duration>,
    /// The leases that a resuming worker has lost and not released yet. Each may still occupy a handler.
    unreleased: HashSet<u64>,
    /// The leases that were lost before the first response could be sent.
    lost_early: Vec<u64>,
    /// The worker has lost a lease and sent nothing since, so it gets no more work.
    silent: bool,
    draining: bool,
    started: Instant,
    last_reclaim: Instant,
}

/// Starts the session on its own task. `checked` is the validated form of the hello in `first`. The session ends
/// with the error that `grown` returns once the queue has more partitions.
pub(super) fn start(
    broker: Broker,
    targets: Vec<Target>,
    checked: &Hello,
    mut first: WorkRequest,
    requests: Responses<WorkRequest>,
    grown: BoxFuture<'static, Error>,
) -> Responses<WithLeases<WorkResponse>> {
    let mut hello = first.hello.take().unwrap_or_default();
    let resumed = hello.resume.as_mut().map(|resume| std::mem::take(&mut resume.leases));
    let (concurrency, credit) = (checked.concurrency, checked.credit());
    let mut session = WorkerSession {
        allocator: CreditAllocator::new(targets.len(), concurrency, credit, fastrand::usize(..)),
        partitions: targets.into_iter().map(Partition::new).collect(),
        broker,
        hello,
        concurrency,
        events: SelectAll::new(),
        round: 1,
        unconfirmed: VecDeque::new(),
        unconfirmed_bytes: 0,
        outgoing: VecDeque::new(),
        grace: None,
        unreleased: HashSet::new(),
        lost_early: Vec::new(),
        silent: false,
        draining: false,
        started: Instant::now(),
        last_reclaim: Instant::now(),
    };
    resumed.into_iter().flatten().for_each(|lease| session.add_resumed_lease(lease));
    let (out, responses) = mpsc::channel(RESPONSE_BUFFER);
    tokio::spawn(async move {
        (0..session.partitions.len()).for_each(|index| session.join(index, Duration::ZERO));
        let requests = stream::iter([Ok(first)]).chain(requests);
        if let Err((error, parting)) = session.run(requests.boxed(), grown, &out).await {
            session.leave(parting).await;
            drop(out.send(Err(error)).await);
        }
    });
    ReceiverStream::new(responses).boxed()
}

impl WorkerSession {
    async fn run(
        &mut self,
        mut requests: BoxStream<'_, Result<WorkRequest>>,
        mut grown: BoxFuture<'_, Error>,
        out: &mpsc::Sender<Result<WithLeases<WorkResponse>>>,
    ) -> Result<(), Ended> {
        let broken = || (Status::cancelled("the stream has ended").into(), Parting::Broken);
        let (stopping, mut open) = (self.broker.shared.options.stopping.clone(), true);
        let mut stopping = std::pin::pin!(stopping.cancelled());
        while open || !self.events.is_empty() || !self.outgoing.is_empty() {
            let backlogged = self.unconfirmed_bytes > UNCONFIRMED_BYTES
                || self.outgoing.len() > INBOX_EVENTS as usize;
            let reclaim_at = self.next_reclaim();
            tokio::select! {
                biased;
                () = &mut stopping => return Err((ShardHandle::stopped().into(), Parting::Cut)),
                error = &mut grown => return Err((error, Parting::Cut)),
                permit = out.reserve(), if !self.outgoing.is_empty() => {
                    let response = self.outgoing.pop_front().expect("it is not empty");
                    permit.map_err(|_| broken())?.send(Ok(response));
                }
                request = requests.next(), if open && !backlogged => match request {
                    Some(request) => {
                        let handled = request.and_then(|request| self.on_request(request));
                        handled.map_err(|error| (error, Parting::Broken))?;
                    }
                    None if self.partitions.iter().any(|it| it.resume.is_pending) => {
                        return Err(broken());
                    }
                    None => {
                        open = false;
                        self.partitions.iter_mut().for_each(|partition| partition.requests = None);
                    }
                },
                Some(event) = self.events.next(), if self.outgoing.is_empty() => {
                    let mut reallocate = self.on_event(event)?;
                    while self.outgoing.len() < RESPONSE_BUFFER
                        && let Some(Some(event)) = self.events.next().now_or_never()
                    {
                        reallocate |= self.on_event(event)?;
                    }
                    if reallocate {
                        self.send_round(Vec::new(), 0);
                    }
                }
                () = sleep_until(reclaim_at), if self.allocator.can_reclaim() && !backlogged => {
                    self.send_round(Vec::new(), 0);
                }
                () = out.closed() => return Err(broken()),
            }
        }
        Ok(())
    }

    fn next_reclaim(&self) -> Instant {
        self.last_reclaim + self.allocator.reclaim_interval()
    }

    fn resumes(&self) -> bool {
        self.hello.resume.is_some()
    }

    /// Counts a lease from the worker's earlier stream as part of its inbox.
    fn add_resumed_lease(&mut self, lease: pb::HeldLease) {
        let index = partition_of(lease.token, self.partitions.len());
        let partition = &mut self.partitions[index];
        let added = partition.inbox.add_run(lease.token, &lease.ids);
        self.allocator.on_sent(index, added.leases, added.events);
        // The partition's confirmation of the hello tells the worker that the lease is renewed.
        (partition.wants_next_request, partition.resume.is_pending) = (true, true);
        self.unreleased.extend(lease.ids.is_empty().then_some(lease.token));
        partition.resume.leases.push(lease);
    }

    /// Opens a stream to a partition, after `delay`.
    fn join(&mut self, index: usize, delay: Duration) {
        let (requests, unsent) = mpsc::unbounded_channel();
        let (partition, mut hello) = (&mut self.partitions[index], self.hello.clone());
        let (broker, target, resume) = (self.broker.clone(), partition.target, &partition.resume);
        hello.resume.iter_mut().for_each(|it| it.leases.clone_from(&resume.leases));
        resume.replay.iter().for_each(|request| _ = requests.send(request.clone()));
        let is_urgent = resume.is_pending;
        (partition.requests, partition.attempts) = (Some(requests), partition.attempts + 1);
        let first = WorkRequest { hello: Some(hello), drain: self.draining, ..Default::default() };
        let first = AttendRequest { attempt: partition.attempts, ..first.into() };
        let joined = async move {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            let rest = UnboundedReceiverStream::new(unsent);
            // A hung leader closes no stream, and the grace is too short to wait for a keepalive to fail.
            tokio::select! {
                responses = broker.clone().join(target, LEADER_WAIT / 4, first, rest) => responses,
                () = broker.shards().leader_change(target.shard), if is_urgent => {
                    Err(Error::unavailable("the shard's leader has changed"))
                }
            }
        };
        // The last event is the stream's first error, or `None` if it ends cleanly.
        let events =
            stream::unfold(Some(stream::once(joined).try_flatten().boxed()), async |rest| {
                let mut rest = rest?;
                let next = rest.next().await;
                let rest = matches!(next, Some(Ok(_))).then_some(rest);
                Some((next, rest))
            });
        self.events.push(events.map(move |event| (index, event)).boxed());
    }

    /// Tells the partitions how the worker's stream ended, and waits briefly for them to receive that.
    async fn leave(&mut self, parting: Parting) {
        for requests in self.partitions.iter_mut().filter_map(|it| it.requests.take()) {
            _ = requests.send(parting.into());
        }
        _ = timeout(LEADER_WAIT / 4, self.events.by_ref().count()).await;
    }

    fn advance_clock(&mut self) {
        self.allocator.advance(Time::ZERO + self.started.elapsed());
    }
}
