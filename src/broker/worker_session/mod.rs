//! One worker's stream, joined to every part of its queue.
//!
//! When a part's leader changes, the stream goes on, and what the worker held of that part is reported lost. But if a
//! worker that resumes holds leases of that part, its stream is ended, so that it names them to the new leader.

mod credit_allocator;
mod inbox;

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    stream::{self, BoxStream, SelectAll},
};
use keylane_core::{
    balancer::Hello,
    ledger::{self, Refusal, Time},
    limits::{INBOX_EVENTS, UNCONFIRMED_BYTES},
};
use prost::Message;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::{Code, Status};

use self::{
    credit_allocator::CreditAllocator,
    inbox::{Count, Inbox},
};
use super::{Broker, partition_of};
use crate::{
    cluster::ELECTION_TIMEOUT,
    proto::{self as pb, WorkRequest, WorkResponse},
    raft::ShardHandle,
    wire::{
        self, Error, Responses, Result, WithLeases, field,
        internal::{AttendRequest, AttendResponse, Parting, Target},
    },
};

/// While keys wait, room that lies unused is dealt again this often.
const REDEAL: Duration = Duration::from_millis(50);
/// Before a part is joined again.
const REJOIN: Duration = Duration::from_millis(50);
/// Messages that wait for the worker to read them. Beyond that, its parts' own outboxes fill.
const UNREAD: usize = 8;

type Out = Result<WithLeases<WorkResponse>>;
/// From a part. `None` is the end of its stream.
type Heard = (usize, Option<Result<AttendResponse>>);

struct WorkerSession {
    broker: Broker,
    /// Without the leases that it names.
    hello: pb::Hello,
    concurrency: u32,
    lines: Vec<PartitionStream>,
    news: SelectAll<BoxStream<'static, Heard>>,
    allocator: CreditAllocator,
    /// Numbers each round of messages to the parts.
    round: u64,
    /// The worker's sequence numbers that await confirming, each with its round.
    asked: VecDeque<(u64, u64)>,
    unconfirmed_bytes: usize,
    /// For the worker, in order.
    outgoing: VecDeque<WithLeases<WorkResponse>>,
    /// What it was last told: the shortest grace among its parts.
    grace: Option<Duration>,
    /// The leases that it has lost and is yet to release. Each may have a handler that has not returned.
    stuck: HashSet<u64>,
    /// What it lost before any part had answered.
    lost_early: Vec<u64>,
    /// It has lost a lease, and has not been heard from since.
    silent: bool,
    draining: bool,
    started: Instant,
    dealt_afresh: Instant,
}

struct PartitionStream {
    part: Target,
    /// `None` once the worker has closed its side. `unconfirmed_bytes` bounds it.
    requests: Option<mpsc::UnboundedSender<AttendRequest>>,
    /// Its stream broke, and the next has not answered yet.
    down: bool,
    /// It is to hear the worker's next request, even if that holds nothing for it.
    attentive: bool,
    inbox: Inbox,
    unconfirmed: VecDeque<Sent>,
    /// The last of the worker's sequence numbers that it has confirmed.
    confirmed: u64,
    /// `None` until it has answered.
    grace: Option<Duration>,
    /// How often it has been joined.
    attempts: u64,
    /// The leases that the worker's hello names, until the part has answered that.
    named: Vec<pb::HeldLease>,
    /// What has been sent behind that hello, to be sent again with it.
    replay: Vec<AttendRequest>,
    /// The named leases may still be valid, so reports of them wait for the part.
    resuming: bool,
}

impl PartitionStream {
    /// Whether reports for it are to be answered as stale, and not kept until it is back.
    fn is_unreachable(&self) -> bool {
        self.down && !self.resuming
    }
}

/// A request to a part that awaits confirming.
struct Sent {
    round: u64,
    /// Of the worker's request, if it holds a part of one.
    sequence: u64,
    bytes: usize,
    /// The tokens that may be forgotten after it.
    finished: Vec<u64>,
}

pub(super) fn start(
    broker: Broker,
    parts: Vec<Target>,
    &Hello { concurrency, max_inbox, .. }: &Hello,
    mut first: WorkRequest,
    requests: Responses<WorkRequest>,
) -> Responses<WithLeases<WorkResponse>> {
    let mut hello = first.hello.take().unwrap_or_default();
    let named = hello.resume.as_mut().map(|it| std::mem::take(&mut it.leases)).unwrap_or_default();
    let line = |part| PartitionStream {
        part,
        requests: None,
        down: false,
        attentive: false,
        inbox: Inbox::default(),
        unconfirmed: VecDeque::new(),
        confirmed: 0,
        grace: None,
        attempts: 0,
        named: Vec::new(),
        replay: Vec::new(),
        resuming: false,
    };
    let mut session = WorkerSession {
        allocator: CreditAllocator::new(parts.len(), concurrency, max_inbox, fastrand::usize(..)),
        lines: parts.into_iter().map(line).collect(),
        broker,
        hello,
        concurrency,
        news: SelectAll::new(),
        round: 1,
        asked: VecDeque::new(),
        unconfirmed_bytes: 0,
        outgoing: VecDeque::new(),
        grace: None,
        stuck: HashSet::new(),
        lost_early: Vec::new(),
        silent: false,
        draining: false,
        started: Instant::now(),
        dealt_afresh: Instant::now(),
    };
    // The first response to a worker that resumes has the grace, which only a part can tell.
    if session.hello.resume.is_none() {
        session.outgoing.push_back(plain(WorkResponse::default()));
    }
    named.into_iter().for_each(|lease| session.name(lease));
    let (out, responses) = mpsc::channel(UNREAD);
    tokio::spawn(async move {
        (0..session.lines.len()).for_each(|index| session.join(index, Duration::ZERO));
        let requests = stream::iter([Ok(first)]).chain(requests);
        if let Err((status, parting)) = session.run(requests.boxed(), &out).await {
            session.leave(parting).await;
            drop(out.send(Err(status)).await);
        }
    });
    ReceiverStream::new(responses).boxed()
}

fn plain(response: WorkResponse) -> WithLeases<WorkResponse> {
    WithLeases::new(Default::default(), response)
}

impl WorkerSession {
    async fn run(
        &mut self,
        mut requests: BoxStream<'_, Result<WorkRequest>>,
        out: &mpsc::Sender<Out>,
    ) -> Result<(), (Error, Parting)> {
        let gone = || (Status::cancelled("the stream has ended").into(), Parting::Broken);
        let (stopping, mut open) = (self.broker.shared.options.stopping.clone(), true);
        let mut stopping = std::pin::pin!(stopping.cancelled());
        while open || !self.news.is_empty() || !self.outgoing.is_empty() {
            let behind = self.unconfirmed_bytes > UNCONFIRMED_BYTES
                || self.outgoing.len() > INBOX_EVENTS as usize;
            let redeal = self.dealt_afresh + REDEAL;
            tokio::select! {
                biased;
                () = &mut stopping => return Err((ShardHandle::stopped().into(), Parting::Cut)),
                place = out.reserve(), if !self.outgoing.is_empty() => {
                    let (place, next) = (place.map_err(|_| gone())?, self.outgoing.pop_front());
                    next.into_iter().zip([place]).for_each(|(next, place)| place.send(Ok(next)));
                }
                request = requests.next(), if open && !behind => match request {
                    Some(request) => {
                        let taken = request.and_then(|it| self.take(it));
                        taken.map_err(|status| (status, Parting::Broken))?;
                    }
                    None if self.lines.iter().any(|line| line.resuming) => return Err(gone()),
                    None => {
                        open = false;
                        self.lines.iter_mut().for_each(|line| line.requests = None);
                    }
                },
                Some(heard) = self.news.next(), if self.outgoing.is_empty() => {
                    let mut due = self.hear(heard)?;
                    while self.outgoing.len() < UNREAD && let Some(Some(heard)) = self.news.next().now_or_never() {
                        due |= self.hear(heard)?;
                    }
                    if due {
                        self.deal(Vec::new(), 0);
                    }
                }
                () = sleep_until(redeal), if self.allocator.is_contested() && !behind => self.deal(Vec::new(), 0),
                () = out.closed() => return Err(gone()),
            }
        }
        Ok(())
    }

    /// Counts a lease that the worker brings with it as part of its inbox.
    fn name(&mut self, lease: pb::HeldLease) {
        let index = partition_of(lease.token, self.lines.len());
        let line = &mut self.lines[index];
        let run = [&[lease.token, lease.ids.len() as u64], &lease.ids[..]].concat();
        let held = line.inbox.deliver(&run);
        self.allocator.sent(index, held.leases, held.events);
        // Its confirmation tells the worker that the lease is renewed.
        (line.attentive, line.resuming) = (true, true);
        self.stuck.extend(lease.ids.is_empty().then_some(lease.token));
        line.named.push(lease);
    }

    fn join(&mut self, index: usize, pause: Duration) {
        let ((requests, unsent), line) = (mpsc::unbounded_channel(), &mut self.lines[index]);
        let (broker, part, mut hello) = (self.broker.clone(), line.part, self.hello.clone());
        hello.resume.iter_mut().for_each(|resume| resume.leases.clone_from(&line.named));
        line.replay.iter().for_each(|request| _ = requests.send(request.clone()));
        line.attempts += 1;
        let first = WorkRequest { hello: Some(hello), drain: self.draining, ..Default::default() };
        let (first, urgent) =
            (AttendRequest { attempt: line.attempts, ..first.into() }, line.resuming);
        let joined = async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            let rest = UnboundedReceiverStream::new(unsent);
            let join = broker.clone().join(part, ELECTION_TIMEOUT / 4, first, rest);
            // A leader that hangs closes nothing, and the grace is too short to wait for a keepalive.
            tokio::select! {
                news = join => news,
                () = broker.shards().leader_change(part.shard), if urgent => {
                    Err(Error::unavailable("the shard's leader has changed"))
                }
            }
        };
        // It ends with its first error.
        let news = stream::unfold(Some(stream::once(joined).try_flatten().boxed()), async |news| {
            let mut news = news?;
            let next = news.next().await;
            let rest = matches!(next, Some(Ok(_))).then_some(news);
            Some((next, rest))
        });
        self.news.push(news.map(move |news| (index, news)).boxed());
        self.lines[index].requests = Some(requests);
    }

    /// Tells the parts how the worker went, and gives that time to arrive.
    async fn leave(&mut self, parting: Parting) {
        for requests in self.lines.iter_mut().filter_map(|line| line.requests.take()) {
            _ = requests.send(parting.into());
        }
        _ = timeout(ELECTION_TIMEOUT / 4, self.news.by_ref().count()).await;
    }

    fn now(&mut self) {
        self.allocator.advance(Time::ZERO + self.started.elapsed());
    }

    /// Takes in what a part says, and returns whether room should be dealt again.
    fn hear(&mut self, (index, heard): Heard) -> Result<bool, (Error, Parting)> {
        self.now();
        let heard = match heard {
            Some(Ok(heard)) => heard,
            Some(Err(status)) if status.code() == Code::InvalidArgument => {
                return Err((status, Parting::Broken));
            }
            Some(Err(status)) if status.code() != Code::Unavailable => {
                return Err((status, Parting::Cut));
            }
            _ => return self.lose(index).map(|()| true).map_err(|status| (status, Parting::Cut)),
        };
        let AttendResponse { leases, runs, news, appetite } = heard;
        let (mut news, line) = (news.unwrap_or_default(), &mut self.lines[index]);
        (line.down, line.resuming, line.named, line.replay) = Default::default();
        // A node that knows of no grace tells none.
        let told = news.grace.take().and_then(|grace| grace.try_into().ok());
        line.grace = told.or(line.grace).or(Some(Duration::ZERO));
        let mut due = self.allocator.open(index) || appetite.is_some() || !news.lost.is_empty();
        let sent = line.inbox.deliver(&runs);
        due |= self.allocator.sent(index, sent.leases, sent.events);
        for token in &news.lost {
            let lost = line.inbox.lose(*token);
            self.allocator.lost(index, lost.leases, lost.events);
            (line.attentive, self.silent) = (true, self.silent || lost.events > 0);
            if lost.events > 0 && line.grace.is_some_and(|grace| !grace.is_zero()) {
                self.stuck.insert(*token);
            }
        }
        let before = line.confirmed;
        while let Some(sent) = line.unconfirmed.pop_front_if(|it| it.round <= news.confirmed) {
            self.unconfirmed_bytes -= sent.bytes;
            line.confirmed = line.confirmed.max(sent.sequence);
            sent.finished.into_iter().for_each(|token| line.inbox.confirm(token, sent.round));
        }
        let advanced = line.confirmed > before;
        if self.hello.resume.is_some() {
            if advanced {
                news.confirmed_by_shard = self.lines.iter().map(|line| line.confirmed).collect();
            }
            let grace = self.lines.iter().filter_map(|line| line.grace).min();
            if std::mem::replace(&mut self.grace, grace) != grace {
                news.grace = grace.map(field::wire_duration);
                news.lost.append(&mut self.lost_early);
            }
        }
        due |= self.allocator.confirmed(index, news.confirmed);
        appetite.into_iter().for_each(|appetite| self.allocator.hear(index, appetite.into()));
        news.confirmed = self.confirmable();
        if !leases.is_empty() || news != WorkResponse::default() {
            self.outgoing.push_back(WithLeases::new(leases, news));
        }
        Ok(due)
    }

    /// A part's stream has ended.
    fn lose(&mut self, index: usize) -> Result<()> {
        let stuck = self.stuck.iter().any(|token| partition_of(*token, self.lines.len()) == index);
        let line = &mut self.lines[index];
        line.down = true;
        let (again, generation) = (line.requests.is_some(), line.part.generation);
        let keeps_leases = line.grace.take().is_some_and(|grace| !grace.is_zero());
        if again && keeps_leases && (stuck || !line.inbox.is_empty()) {
            return Err(Error::unavailable("a shard's leader has changed: resume on a new stream"));
        }
        // Once the grace has passed, the worker has lost the leases that it named, by its own clock.
        let too_late = self.grace.is_some_and(|grace| self.started.elapsed() >= grace);
        if !line.resuming || too_late || !again {
            self.drop_leases(index);
        }
        let map = self.broker.shards().catalog();
        if map.queues.get(&*self.hello.queue).is_none_or(|it| it.generation != generation) {
            return Err(
                Refusal::new(ledger::Code::QueueNotFound, "the queue has been deleted").into()
            );
        }
        if again && self.lines.iter().all(|line| line.down) {
            return Err(Error::unavailable(
                "this node reaches none of the queue's shards: try another",
            ));
        }
        if again {
            self.join(index, REJOIN);
        }
        Ok(())
    }

    /// Tells the worker that it has lost all that it held of a part, and all that it had reported there.
    fn drop_leases(&mut self, index: usize) {
        let line = &mut self.lines[index];
        let lost = line.inbox.tokens();
        for token in &lost {
            let lost = line.inbox.lose(*token);
            self.allocator.lost(index, lost.leases, lost.events);
        }
        self.allocator.close(index);
        self.unconfirmed_bytes -= line.unconfirmed.drain(..).map(|it| it.bytes).sum::<usize>();
        // The part must still hear that handlers have seen those events, or it would send them as new.
        line.named.iter_mut().for_each(|lease| lease.ids.clear());
        let release = |it: &pb::HeldLease| pb::Release {
            key: it.key.clone(),
            token: it.token,
            ..Default::default()
        };
        let report = WorkRequest {
            releases: line.named.iter().map(release).collect(),
            ..Default::default()
        };
        let report = Some(report).filter(|_| !line.named.is_empty());
        line.replay = Vec::from_iter(report.map(AttendRequest::from));
        line.resuming = false;
        self.tell(lost);
    }

    /// Reports leases as lost, and then whatever is confirmed.
    fn tell(&mut self, lost: Vec<u64>) {
        if self.hello.resume.is_some() && self.grace.is_none() {
            // Nothing may come before the grace.
            return self.lost_early.extend(lost);
        }
        let news = WorkResponse { lost, confirmed: self.confirmable(), ..Default::default() };
        if news != WorkResponse::default() {
            self.outgoing.push_back(plain(news));
        }
    }

    /// The worker's last sequence number that has just been confirmed by every part, or 0.
    fn confirmable(&mut self) -> u64 {
        let pending =
            self.lines.iter().filter_map(|line| Some(line.unconfirmed.front()?.round)).min();
        let done = |(round, _): &mut (u64, u64)| pending.is_none_or(|pending| *round < pending);
        std::iter::from_fn(|| self.asked.pop_front_if(done))
            .last()
            .map_or(0, |(_, sequence)| sequence)
    }

    /// Sorts a request of the worker's by part.
    fn take(&mut self, request: WorkRequest) -> Result<()> {
        wire::work::check_report(&request)?;
        self.now();
        let WorkRequest { sequence, acks, nacks, releases, renewals, drain, .. } = request;
        (self.silent, self.draining) = (false, self.draining || drain);
        let mut reports =
            vec![(WorkRequest { drain, ..Default::default() }, Vec::new()); self.lines.len()];
        let (mut stale, round) = (Vec::new(), self.round);
        let mut sort =
            |token: u64, through: Option<u64>, end: bool, add: &mut dyn FnMut(&mut WorkRequest)| {
                let index = partition_of(token, self.lines.len());
                if end {
                    self.stuck.remove(&token);
                }
                if self.lines[index].is_unreachable() {
                    // A worker that resumes answers `lost` with a release, and need not hear it again.
                    let answered = end && through.is_none() && self.hello.resume.is_some();
                    return stale.extend((!answered).then_some(token));
                }
                let (Count { leases, events }, over) =
                    self.lines[index].inbox.report(token, through, end, round);
                let finished = if end { u32::from(through.is_some()).min(events) } else { events };
                self.allocator.freed(index, leases, events, finished);
                reports[index].1.extend(over.then_some(token));
                add(&mut reports[index].0);
            };
        for mut it in acks {
            sort(it.token, Some(it.through_id), false, &mut |to| {
                to.acks.push(std::mem::take(&mut it))
            });
        }
        for mut it in nacks {
            sort(it.token, Some(it.id), true, &mut |to| to.nacks.push(std::mem::take(&mut it)));
        }
        for mut it in releases {
            sort(it.token, None, true, &mut |to| to.releases.push(std::mem::take(&mut it)));
        }
        for mut it in renewals {
            sort(it.token, None, false, &mut |to| to.renewals.push(std::mem::take(&mut it)));
        }
        if sequence > 0 {
            self.asked.push_back((round, sequence));
        }
        self.deal(reports, sequence);
        self.tell(stale);
        Ok(())
    }

    /// Sends each part its allowance, if that has changed, and its report, if it has one.
    fn deal(&mut self, reports: Vec<(WorkRequest, Vec<u64>)>, worker_sequence: u64) {
        let (round, afresh) = (self.round, self.dealt_afresh.elapsed() >= REDEAL);
        self.round += 1;
        if afresh {
            self.now();
            self.dealt_afresh = Instant::now();
        }
        let has_handler = self.stuck.len() < self.concurrency as usize;
        let allowances = self.allocator.deal(round, has_handler && !self.silent, afresh);
        let mut reports = reports.into_iter();
        for (line, allowance) in self.lines.iter_mut().zip(allowances) {
            let (report, tokens) = reports.next().unzip();
            let report = report
                .filter(|it| std::mem::take(&mut line.attentive) || *it != WorkRequest::default());
            let Some(requests) =
                line.requests.as_ref().filter(|_| report.is_some() || allowance.is_some())
            else {
                continue;
            };
            let confirm = !line.is_unreachable()
                && (report.is_some() || allowance.is_some_and(|(_, cut)| cut));
            let worker_sequence = if report.is_some() { worker_sequence } else { 0 };
            let allowance = allowance.map(|(allowance, _)| allowance.into());
            let sequence = if confirm { round } else { 0 };
            let request = AttendRequest { allowance, report, sequence, ..Default::default() };
            if confirm {
                let bytes = request.encoded_len() + size_of::<AttendRequest>();
                self.unconfirmed_bytes += bytes;
                let finished = tokens.unwrap_or_default();
                line.unconfirmed.push_back(Sent {
                    round,
                    sequence: worker_sequence,
                    bytes,
                    finished,
                });
            }
            if line.resuming {
                line.replay.push(request.clone());
            }
            _ = requests.send(request);
        }
    }
}
