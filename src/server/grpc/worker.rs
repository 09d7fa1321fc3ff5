//! `WorkerService`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use keylane_core::balancer::{
    Ack, BatchSize, Hello, Nack, Release, Renewal, Resume, Settlement, StreamEnd, Token,
};
use keylane_core::ledger::{EventId, HeldLease, Refusal, StreamNumber, WorkerUid};
use keylane_core::limits::{DEFAULT_INBOX_EVENTS, INBOX_EVENTS, KEY_BYTES, PULL_WAIT, STATE_BYTES};
use keylane_core::shard::{self, SessionId};
use tonic::{Request, Status, Streaming};

use super::field::{self, at_most};
use super::hot::worker_service_server::WorkerService;
use super::{Response, WithLeases, leases, status};
use crate::cluster::Handle;
use crate::cluster::pb::{Leases, Target};
use crate::proto::{self, WorkRequest, WorkResponse};
use crate::server::access::Caller;
use crate::server::grpc::refused;

#[derive(Clone)]
pub struct Worker {
    pub(super) shard: Handle,
}

impl Worker {
    pub fn new(shard: Handle) -> Self {
        Self { shard }
    }

    /// Returns the positions of the stale entries.
    async fn settle(&self, queue: String, entries: WorkRequest) -> Result<Vec<u32>, Refusal> {
        field::queue(&queue)?;
        let settlement = settlement(entries)?;
        let stale =
            self.shard.call(|reply| shard::Request::Settle { queue, settlement, reply }).await?;
        Ok(stale.iter().map(|stale| stale.position).collect())
    }

    pub async fn lease(
        &self,
        request: proto::PullRequest,
        accompanied: bool,
    ) -> Result<Leases, Refusal> {
        let proto::PullRequest { queue, worker, max_keys, max_events_per_key, wait, min_priority } =
            request;
        field::queue(&queue)?;
        field::worker_name(&worker)?;
        let pull = shard::PullRequest {
            queue,
            worker,
            max_keys: count(max_keys, 1),
            max_events_per_key: count(max_events_per_key, INBOX_EVENTS),
            has_other_leases: accompanied,
            min_priority: field::min_priority(min_priority)?,
            wait: field::duration("wait", wait)?.unwrap_or_default().min(PULL_WAIT),
        };
        let session = self.shard.new_session();
        let mut open = OpenPull(&self.shard, Some(session));
        let deliveries = self.shard.call(|reply| shard::Request::Pull(session, pull, reply)).await;
        open.1 = None;
        let deliveries = deliveries?;
        let retried = deliveries.iter().any(|delivery| delivery.run.attempt > 1);
        Ok(Leases {
            encoded: leases::encode(&deliveries)?,
            count: deliveries.len() as u32,
            retried,
        })
    }
}

/// Tells the shard when a pull's caller has gone, so that nothing is granted to it.
struct OpenPull<'a>(&'a Handle, Option<SessionId>);

impl Drop for OpenPull<'_> {
    fn drop(&mut self) {
        // If this does not get through, the shard finds out when it has something to send.
        self.1
            .inspect(|session| self.0.try_send(shard::Request::Leave(*session, StreamEnd::Broken)));
    }
}

#[tonic::async_trait]
impl WorkerService for Worker {
    async fn pull(
        &self,
        request: Request<proto::PullRequest>,
    ) -> Response<WithLeases<proto::PullResponse>> {
        Caller::of(&request).check(&request.get_ref().queue)?;
        let leases = self.lease(request.into_inner(), false).await.map_err(refused)?;
        Ok(WithLeases::encoded(leases.encoded, proto::PullResponse::default()).into())
    }

    async fn ack(&self, request: Request<proto::AckRequest>) -> Response<proto::AckResponse> {
        Caller::of(&request).check(&request.get_ref().queue)?;
        let proto::AckRequest { queue, acks } = request.into_inner();
        Ok(proto::AckResponse {
            stale: self
                .settle(queue, WorkRequest { acks, ..WorkRequest::default() })
                .await
                .map_err(refused)?,
        }
        .into())
    }

    async fn nack(&self, request: Request<proto::NackRequest>) -> Response<proto::NackResponse> {
        Caller::of(&request).check(&request.get_ref().queue)?;
        let proto::NackRequest { queue, nacks } = request.into_inner();
        Ok(proto::NackResponse {
            stale: self
                .settle(queue, WorkRequest { nacks, ..WorkRequest::default() })
                .await
                .map_err(refused)?,
        }
        .into())
    }

    async fn renew(&self, request: Request<proto::RenewRequest>) -> Response<proto::RenewResponse> {
        Caller::of(&request).check(&request.get_ref().queue)?;
        let proto::RenewRequest { queue, leases: renewals } = request.into_inner();
        Ok(proto::RenewResponse {
            stale: self
                .settle(queue, WorkRequest { renewals, ..WorkRequest::default() })
                .await
                .map_err(refused)?,
        }
        .into())
    }

    async fn release(
        &self,
        request: Request<proto::ReleaseRequest>,
    ) -> Response<proto::ReleaseResponse> {
        Caller::of(&request).check(&request.get_ref().queue)?;
        let proto::ReleaseRequest { queue, leases: releases } = request.into_inner();
        Ok(proto::ReleaseResponse {
            stale: self
                .settle(queue, WorkRequest { releases, ..WorkRequest::default() })
                .await
                .map_err(refused)?,
        }
        .into())
    }

    type WorkStream = BoxStream<'static, Result<WithLeases<WorkResponse>, Status>>;

    async fn work(&self, request: Request<Streaming<WorkRequest>>) -> Response<Self::WorkStream> {
        let caller = Caller::of(&request);
        let mut requests = request.into_inner();
        let first = greeting(&caller, &mut requests).await?;
        Ok(self.clone().serve(Target::default(), first, requests)?.into())
    }
}

/// A stream's first request, with a valid hello that has a name.
pub(crate) async fn greeting(
    caller: &Caller,
    requests: &mut Streaming<WorkRequest>,
) -> Result<WorkRequest, Status> {
    static UNNAMED: AtomicU64 = AtomicU64::new(0);
    let mut first = requests.message().await.map_err(status::unreadable)?.unwrap_or_default();
    caller.check(&hello(first.hello.clone()).map_err(refused)?.0)?;
    for hello in first.hello.iter_mut().filter(|hello| hello.worker.is_empty()) {
        // Other nodes make names up too.
        hello.worker =
            format!("worker-{}-{:04x}", UNNAMED.fetch_add(1, Relaxed), fastrand::u16(..));
    }
    Ok(first)
}

/// A worker's concurrency and credit.
pub fn room(hello: &proto::Hello) -> (u32, u32) {
    let concurrency = count(hello.concurrency, 1);
    (concurrency, count(hello.max_inbox, DEFAULT_INBOX_EVENTS.max(concurrency)))
}

/// A count that is `unset` if 0, and never more than an inbox can hold.
fn count(given: u32, unset: u32) -> u32 {
    if given == 0 { unset } else { given.min(INBOX_EVENTS) }
}

pub(super) fn hello(hello: Option<proto::Hello>) -> Result<(String, Hello), Refusal> {
    let hello = hello.ok_or_else(|| {
        Refusal::invalid(
            "the stream's first request has no `hello`: send one with the queue's name",
        )
    })?;
    field::queue(&hello.queue)?;
    field::worker_name(&hello.worker)?;
    let ((concurrency, max_inbox), min_priority) =
        (room(&hello), field::min_priority(hello.min_priority)?);
    let proto::BatchSize { events, keys } = hello.batch.unwrap_or_default();
    let batch = BatchSize { events: count(events, 1), keys: count(keys, 1) };
    let (name, resume) = (hello.worker, hello.resume.map(resume).transpose()?);
    Ok((hello.queue, Hello { name, concurrency, max_inbox, min_priority, batch, resume }))
}

fn resume(proto::Resume { worker_id, stream, leases }: proto::Resume) -> Result<Resume, Refusal> {
    let uid = worker_id[..].try_into().map(u128::from_be_bytes).map_err(|_| {
        Refusal::invalid(format!("a worker_id has 16 bytes, not {}", worker_id.len()))
    })?;
    let events = leases.iter().map(|lease| lease.ids.len().max(1)).sum();
    let remedy = "name only the leases that this worker was sent";
    at_most("the resumed leases", events, 2 * INBOX_EVENTS as usize, "events", remedy)?;
    let longest_key = leases.iter().map(|lease| lease.key.len()).max().unwrap_or(0);
    at_most("a resumed lease's key", longest_key, KEY_BYTES, "bytes", remedy)?;
    let leases = leases.into_iter().map(|proto::HeldLease { key, token, ids, attempt }| {
        HeldLease { key, token, ids: ids.into_iter().map(EventId).collect(), attempt }
    });
    let stream = StreamNumber { worker: stream, attempt: 0 };
    Ok(Resume { uid: WorkerUid(uid), stream, leases: leases.collect() })
}

pub fn check_report(request: &WorkRequest) -> Result<(), Refusal> {
    let WorkRequest { acks, nacks, releases, renewals, .. } = request;
    for entries in [acks.len(), nacks.len(), releases.len(), renewals.len()] {
        field::batch(entries, "entries")?;
    }
    let largest_state =
        acks.iter().map(|ack| ack.state.as_ref().map_or(0, Bytes::len)).max().unwrap_or(0);
    at_most(
        "a key's state",
        largest_state,
        STATE_BYTES,
        "bytes",
        "keep it in a database and store a reference",
    )
}

pub(super) fn settlement(request: WorkRequest) -> Result<Settlement, Refusal> {
    check_report(&request)?;
    let WorkRequest { acks, nacks, releases, renewals, .. } = request;
    let acks = acks.into_iter().map(|it| Ack {
        key: it.key,
        token: Token(it.token),
        through: EventId(it.through_id),
        state: it.state,
    });
    let nacks = nacks.into_iter().map(|it| {
        let (delay, reason) =
            (field::duration("a nack's delay", it.delay)?, field::reason(&it.reason).to_owned());
        Ok(Nack {
            key: it.key,
            token: Token(it.token),
            id: EventId(it.id),
            delay,
            reason,
            no_retry: it.no_retry,
            shared: it.shared,
        })
    });
    let releases = releases.into_iter().map(|it| {
        Ok(Release {
            key: it.key,
            token: Token(it.token),
            delay: field::duration("a release's delay", it.delay)?.unwrap_or_default(),
            unstarted: it.unstarted,
        })
    });
    Ok(Settlement {
        acks: acks.collect(),
        nacks: nacks.collect::<Result<_, Refusal>>()?,
        releases: releases.collect::<Result<_, Refusal>>()?,
        renewals: renewals
            .into_iter()
            .map(|it| Renewal { key: it.key, token: Token(it.token) })
            .collect(),
    })
}
