//! Checks what workers send against its limits, and converts the messages of a worker's stream.

use bytes::Bytes;
use keylane_core::{
    balancer::{
        Ack, Allowance, BatchSize, CreditRequest, DelayScope, Hello, Nack, Release, Renewal,
        Resume, Settlement, Token,
    },
    ledger::{EventId, HeldLease, Refusal, StreamNumber, WorkerUid},
    limits::{INBOX_EVENTS, KEY_BYTES, PULL_WAIT, STATE_BYTES},
    shard::{Outgoing, PullRequest},
};

use super::{
    emit, encode_leases,
    field::{self, at_most},
    internal::{self, AttendResponse, PullPart},
};
use crate::proto::{self as pb, WorkRequest, WorkResponse};

/// Reads a count field: `default` if it is 0, and never more than an inbox can hold.
fn count(given: u32, default: u32) -> u32 {
    if given == 0 { default } else { given.min(INBOX_EVENTS) }
}

pub fn pull(PullPart { pull, accompanied }: PullPart) -> Result<PullRequest, Refusal> {
    let pull = pull.unwrap_or_default();
    field::queue(&pull.queue)?;
    field::worker_name(&pull.worker)?;
    Ok(PullRequest {
        queue: pull.queue,
        worker: pull.worker,
        max_keys: count(pull.max_keys, 1),
        max_events_per_key: count(pull.max_events_per_key, INBOX_EVENTS),
        has_other_leases: accompanied,
        claim: None,
        min_priority: field::min_priority(pull.min_priority)?,
        wait: field::duration("wait", pull.wait)?.unwrap_or_default().min(PULL_WAIT),
    })
}

/// Returns the queue's name, and the rest of the hello.
pub fn hello(hello: Option<pb::Hello>) -> Result<(String, Hello), Refusal> {
    let missing = "the stream's first request has no `hello`: send one with the queue's name";
    let hello = hello.ok_or_else(|| Refusal::invalid(missing))?;
    field::queue(&hello.queue)?;
    field::worker_name(&hello.worker)?;
    if hello.batch.is_some() && hello.max_inbox == 0 {
        let message =
            "the hello has `batch` but no `max_inbox`: set that too, for example to 20000";
        return Err(Refusal::invalid(message));
    }
    let pb::BatchSize { events, keys } = hello.batch.unwrap_or_default();
    let checked = Hello {
        name: hello.worker,
        concurrency: count(hello.concurrency, 1),
        max_inbox: count(hello.max_inbox, 0),
        min_priority: field::min_priority(hello.min_priority)?,
        batch: BatchSize { events: count(events, 1), keys: count(keys, 1) },
        resume: hello.resume.map(resume).transpose()?,
    };
    Ok((hello.queue, checked))
}

fn resume(pb::Resume { worker_id, stream, leases }: pb::Resume) -> Result<Resume, Refusal> {
    let uid = worker_id[..].try_into().map(u128::from_be_bytes).map_err(|_| {
        Refusal::invalid(format!("a worker_id has 16 bytes, not {}", worker_id.len()))
    })?;
    let events = leases.iter().map(|lease| lease.ids.len().max(1)).sum();
    let remedy = "name only the leases that this worker was sent";
    at_most("the resumed leases", events, 2 * INBOX_EVENTS as usize, "events", remedy)?;
    let longest_key = leases.iter().map(|lease| lease.key.len()).max().unwrap_or(0);
    at_most("a resumed lease's key", longest_key, KEY_BYTES, "bytes", remedy)?;
    let leases = leases.into_iter().map(|pb::HeldLease { key, token, ids, attempt }| HeldLease {
        key,
        token,
        ids: ids.into_iter().map(EventId).collect(),
        attempt,
    });
    let stream = StreamNumber { worker: stream, attempt: 0 };
    Ok(Resume { uid: WorkerUid(uid), stream, leases: leases.collect() })
}

/// Makes the checks of [`settlement`] that concern a request as a whole, before it is split among partitions.
pub fn check_report(request: &WorkRequest) -> Result<(), Refusal> {
    check_sizes(request).and_then(|()| emit::check(&request.acks))
}

fn check_sizes(request: &WorkRequest) -> Result<(), Refusal> {
    let WorkRequest { acks, nacks, releases, renewals, .. } = request;
    for entries in [acks.len(), nacks.len(), releases.len(), renewals.len()] {
        field::batch(entries, "entries")?;
    }
    let names = || acks.iter().flat_map(|ack| &ack.cancel_timers);
    field::batch(names().count(), "timers to cancel")?;
    for name in names() {
        if name.is_empty() {
            return Err(Refusal::invalid("an ack cancels a timer without a name: name it"));
        }
        field::timer_name(name)?;
    }
    let largest = acks.iter().map(|ack| ack.state.as_ref().map_or(0, Bytes::len)).max();
    let remedy = "keep it in a database and store a reference";
    at_most("a key's state", largest.unwrap_or(0), STATE_BYTES, "bytes", remedy)
}

/// The acks, nacks, releases and renewals of one request.
pub fn settlement(request: WorkRequest) -> Result<Settlement, Refusal> {
    check_sizes(&request)?;
    let emitted = emit::prepare(&request.acks)?;
    let acks = request.acks.into_iter().map(|ack| Ack {
        key: ack.key,
        token: Token(ack.token),
        through: EventId(ack.through_id),
        state: ack.state,
        cancel_timers: ack.cancel_timers,
    });
    let nacks = request.nacks.into_iter().map(|nack| {
        Ok(Nack {
            key: nack.key,
            token: Token(nack.token),
            id: EventId(nack.id),
            delay: field::duration("a nack's delay", nack.delay)?,
            reason: field::reason(&nack.reason).to_owned(),
            no_retry: nack.no_retry,
            shared: nack.shared,
        })
    });
    let releases = request.releases.into_iter().map(|release| {
        Ok(Release {
            scope: match release.scope() {
                pb::DelayScope::Unspecified => DelayScope::Key,
                pb::DelayScope::Tenant => DelayScope::Tenant,
                pb::DelayScope::Queue => DelayScope::Queue,
            },
            key: release.key,
            token: Token(release.token),
            delay: field::duration("a release's delay", release.delay)?.unwrap_or_default(),
            unstarted: release.unstarted,
        })
    });
    let renewal = |pb::Renewal { key, token }| Renewal { key, token: Token(token) };
    Ok(Settlement {
        acks: acks.collect(),
        nacks: nacks.collect::<Result<_, Refusal>>()?,
        releases: releases.collect::<Result<_, Refusal>>()?,
        renewals: request.renewals.into_iter().map(renewal).collect(),
        emitted,
    })
}

/// Encodes what a shard sends to a worker. If the queue is `partitioned`, the response also lists the runs, so
/// that the worker's session can track the inbox without decoding the leases.
pub fn response(
    outgoing: Outgoing,
    partitioned: bool,
    resumes: bool,
) -> Result<AttendResponse, Refusal> {
    let Outgoing { deliveries, lost, recalled, confirmed, drain, credit_request, grace } = outgoing;
    let mut runs = Vec::with_capacity(if partitioned { 3 * deliveries.len() } else { 0 });
    for run in deliveries.iter().map(|delivery| &delivery.run).take_while(|_| partitioned) {
        runs.extend([run.token.0, run.events.len() as u64]);
        runs.extend(run.events.iter().map(|id| id.0));
    }
    let numbers = |tokens: Vec<Token>| tokens.into_iter().map(|token| token.0).collect();
    let by_shard = (resumes && !partitioned && confirmed > 0).then_some(confirmed);
    let news = WorkResponse {
        leases: Vec::new(),
        lost: numbers(lost),
        recalled: numbers(recalled),
        confirmed,
        drain,
        grace: grace.map(field::wire_duration),
        confirmed_by_shard: Vec::from_iter(by_shard),
    };
    let (appetite, leases) = (credit_request.map(Into::into), encode_leases(&deliveries)?);
    Ok(AttendResponse { news: Some(news), appetite, leases, runs })
}

impl From<internal::Allowance> for Allowance {
    fn from(
        internal::Allowance { handlers, prefetch, credit, alone, crowded }: internal::Allowance,
    ) -> Self {
        let [handlers, prefetch, credit] = [handlers, prefetch, credit].map(|it| count(it, 0));
        Self { handlers, prefetch, credit, alone, crowded }
    }
}

impl From<Allowance> for internal::Allowance {
    fn from(Allowance { handlers, prefetch, credit, alone, crowded }: Allowance) -> Self {
        Self { handlers, prefetch, credit, alone, crowded }
    }
}

impl From<internal::Appetite> for CreditRequest {
    fn from(
        internal::Appetite { waiting, alone, inbox_target, weight, crowds }: internal::Appetite,
    ) -> Self {
        let inbox_target = inbox_target.and_then(|it| it.try_into().ok()).unwrap_or_default();
        Self { waiting, alone, inbox_target, weight, crowds }
    }
}

impl From<CreditRequest> for internal::Appetite {
    fn from(CreditRequest { waiting, alone, inbox_target, weight, crowds }: CreditRequest) -> Self {
        Self {
            waiting,
            alone,
            inbox_target: Some(field::wire_duration(inbox_target)),
            weight,
            crowds,
        }
    }
}

impl From<WorkRequest> for internal::AttendRequest {
    fn from(report: WorkRequest) -> Self {
        Self { report: Some(report), ..Self::default() }
    }
}

impl From<internal::Parting> for internal::AttendRequest {
    fn from(parting: internal::Parting) -> Self {
        Self { parting: parting.into(), ..Self::default() }
    }
}
