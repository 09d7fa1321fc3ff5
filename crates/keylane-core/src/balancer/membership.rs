//! Adds and removes workers, and keeps the open pulls of workers that have no stream.

use std::collections::BTreeSet;
use std::time::Duration;

use super::allowance::SharedWorker;
use super::end_lease::EndReason;
use super::{
    ActiveBalancer, ClaimRequest, Effect, Note, Resume, Token, Worker, WorkerId, WorkerStatus,
};
use crate::ledger::{Code, Handover, HolderChange, Refusal, Time};
use crate::limits::{INBOX_BYTES, INBOX_EVENTS, WORKERS};

/// The first message of a worker's stream.
#[derive(Clone, Debug, Default)]
pub struct Hello {
    pub name: String,
    /// At least 1.
    pub concurrency: u32,
    /// 0 if the worker does not ask for prefetching.
    pub max_inbox: u32,
    pub min_priority: u8,
    pub batch: BatchSize,
    pub resume: Option<Resume>,
}

impl Hello {
    /// The most unfinished events that the worker may hold. Without prefetching, one for each handler.
    pub fn credit(&self) -> u32 {
        if self.max_inbox == 0 { self.concurrency } else { self.max_inbox }
    }
}

/// The most events and keys that one call of a worker's handler takes. 0 counts as 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct BatchSize {
    pub events: u32,
    pub keys: u32,
}

impl BatchSize {
    /// Whether an event with this many failures may still share a handler call with other events.
    pub(super) fn is_shared_after(self, failures: u32) -> bool {
        self.events.checked_shr(failures.saturating_mul(2)).is_some_and(|events| events > 1)
    }
}

/// The answer to a worker's hello.
#[derive(Debug, Default)]
pub struct Joined {
    pub worker: WorkerId,
    pub grace: Duration,
    /// The leases that the worker listed and no longer has.
    pub lost: Vec<Token>,
}

/// Identifies a worker's stream or a pull. The shard's caller chooses it, and never reuses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId(pub u64);

/// An open pull. Its counts are at least 1.
#[derive(Clone, Debug)]
pub struct Pull {
    pub id: SessionId,
    pub max_keys: u32,
    pub max_events_per_key: u32,
    pub deadline: Time,
    /// Whether other shards have already granted leases to this pull.
    pub has_other_leases: bool,
    /// Only for a pull without a worker's name.
    pub claim: Option<ClaimRequest>,
}

/// How a stream ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamEnd {
    /// The worker's side ended without an error. A reset stream looks the same, so this counts as a goodbye only if
    /// the worker was draining.
    Closed,
    Broken,
    /// The server ended the stream, so the worker's events use no attempt.
    ByServer,
}

impl ActiveBalancer<'_> {
    /// Adds a streaming worker. A worker that resumes gets its old id if that is still known, and the caller must
    /// then close its earlier stream.
    pub fn join(&mut self, hello: Hello) -> Result<Joined, Refusal> {
        let (max_inbox, prefetches) = (hello.credit(), hello.max_inbox > 0);
        let Hello { name, concurrency, min_priority, batch, resume, .. } = hello;
        resume.iter().try_for_each(|resume| self.check_order(resume))?;
        let known = resume.as_ref().and_then(|resume| self.state.by_uid.get(&resume.uid));
        let id = match known.copied() {
            Some(id) => id,
            None => self.add_worker(Worker { name, streaming: true, ..Worker::default() })?,
        };
        if self.state.workers[id].min_priority != min_priority {
            self.unassign_all(id, "its worker takes other priorities now");
        }
        let concurrency = concurrency.min(max_inbox);
        let partitions = self.queue.partition().count() as usize;
        let worker = &mut self.state.workers[id];
        worker.share =
            (partitions > 1).then(|| SharedWorker { concurrency, ..SharedWorker::default() });
        (worker.concurrency, worker.max_inbox) =
            if partitions > 1 { (0, 0) } else { (concurrency, max_inbox) };
        worker.bytes_elsewhere = INBOX_BYTES - INBOX_BYTES / partitions;
        (worker.min_priority, worker.batch, worker.prefetches) = (min_priority, batch, prefetches);
        (worker.status, worker.ended_by_server) = (WorkerStatus::Active, false);
        let lost = match resume {
            Some(resume) => self.resume(id, resume),
            None => {
                self.register(id);
                Vec::new()
            }
        };
        // The number of handlers decides which lanes are critical, so review them now.
        self.state.next_tick = Some(self.now);
        self.state.credit_requests.outstanding = true;
        Ok(Joined { worker: id, grace: self.state.workers[id].announced_grace(), lost })
    }

    /// Opens a pull. It is answered by an [`Effect::Deliver`], with no runs if its deadline passes.
    pub fn pull(&mut self, name: &str, min_priority: u8, pull: Pull) -> Result<WorkerId, Refusal> {
        self.check_room_for_worker()?;
        let identity = (name.to_owned(), min_priority);
        let id = match self.state.pullers.get(&identity) {
            // A refusal is the only way to tell a pulling worker to drain. It does not count as activity, so the
            // name eventually expires.
            Some(known) if self.state.workers[*known].status == WorkerStatus::Draining => {
                let message = format!(
                    "an operator has drained worker {name:?}: finish its leases and stop. The name gets work again after affinity_idle, or `keylane worker evict`"
                );
                return Err(Refusal { retry_after: None, ..Refusal::new(Code::Evicted, message) });
            }
            Some(known) => *known,
            None => {
                let name = name.to_owned();
                self.add_worker(Worker {
                    name,
                    concurrency: 1,
                    max_inbox: INBOX_EVENTS,
                    min_priority,
                    ..Worker::default()
                })?
            }
        };
        if !name.is_empty() {
            self.state.pullers.insert(identity, id);
        }
        self.state.pull_deadlines.insert((pull.deadline, pull.id), id);
        let (worker, session, claim) = (&mut self.state.workers[id], pull.id, pull.claim);
        worker.pulls.push_back(pull);
        worker.progress = self.now;
        if worker.status == WorkerStatus::Silent {
            worker.status = WorkerStatus::Active;
        }
        if let Some(request) = claim {
            self.repeat_claims(id, request);
            if request.repeat_only {
                self.close_pull(id, session);
            }
        }
        Ok(id)
    }

    /// Answers an open pull with no leases.
    pub fn close_pull(&mut self, to: WorkerId, pull: SessionId) {
        let Some(worker) = self.state.workers.get_mut(to) else { return };
        let Some(at) = worker.pulls.iter().position(|it| it.id == pull) else { return };
        let open = worker.pulls.remove(at).expect("a position in the list");
        worker.progress = self.now;
        self.state.pull_deadlines.remove(&(open.deadline, pull));
        self.effect(Effect::Deliver {
            to,
            pull: Some(pull),
            runs: Vec::new(),
            after_batch: 0,
            charge: Default::default(),
        });
        self.remove_if_unused(to);
    }

    fn close_pulls(&mut self, id: WorkerId) {
        for pull in self.state.workers[id].pulls.iter().map(|pull| pull.id).collect::<Vec<_>>() {
            self.close_pull(id, pull);
        }
    }

    pub(super) fn answer_overdue_pulls(&mut self) {
        if self.now < self.state.borrower.holds_pulls_until() {
            return;
        }
        while let Some((&(_, pull), &worker)) =
            self.state.pull_deadlines.first_key_value().filter(|((due, _), _)| *due <= self.now)
        {
            self.close_pull(worker, pull);
        }
    }

    /// Stops granting to a worker. It keeps what it has been sent.
    pub fn drain(&mut self, id: WorkerId) {
        let Some(worker) =
            self.state.workers.get_mut(id).filter(|it| it.status != WorkerStatus::Gone)
        else {
            return;
        };
        worker.status = WorkerStatus::Draining;
        if !worker.streaming {
            worker.progress = self.now;
        }
        self.close_pulls(id);
        self.unassign_all(id, "its worker is draining");
        // Nothing may reach it after its drain is confirmed.
        for at in
            self.state.leases.select(|lease| lease.worker == id && lease.sent < lease.run.len())
        {
            self.truncate_lease(at, 0);
        }
    }

    pub fn leave(&mut self, id: WorkerId, end: StreamEnd) {
        let Some(worker) = self.state.workers.get(id).filter(|it| it.status != WorkerStatus::Gone)
        else {
            return;
        };
        // A proxy may close a stream cleanly while handlers run, so a goodbye requires that no lease is left.
        let goodbye = end == StreamEnd::Closed
            && worker.status == WorkerStatus::Draining
            && worker.leases == 0;
        let reason = match end {
            StreamEnd::ByServer => "the server ended its stream",
            _ if goodbye => "it said goodbye",
            _ => "its stream broke",
        };
        let deadline = match self.queue.settings().handover {
            Handover::AfterLease => Time::MAX,
            Handover::AfterGrace | Handover::OnDisconnect => self.now + worker.grace,
        };
        self.state.workers[id].ended_by_server = end == StreamEnd::ByServer;
        self.mark_gone(id, reason);
        for at in self.state.leases.select(|lease| lease.worker == id) {
            let lease = &mut self.state.leases[at];
            lease.expires = lease.expires.min(deadline);
            if !self.end_if_overdue(at) {
                self.truncate_lease(at, 0);
            }
        }
    }

    /// Disconnects a worker, and moves its inbox and keys to the others.
    pub(super) fn evict(&mut self, id: WorkerId, reason: &str) {
        if self.state.workers[id].streaming {
            self.effect(Effect::Disconnect(
                id,
                Refusal::new(Code::Evicted, format!("this worker was disconnected: {reason}")),
            ));
        }
        self.mark_gone(id, reason);
        for at in self.state.leases.select(|lease| lease.worker == id) {
            self.end_lease(at, EndReason::Evicted);
        }
    }

    /// Marks a worker as gone, and drops its assignments and pulls. The caller decides what happens to its leases.
    fn mark_gone(&mut self, id: WorkerId, reason: &str) {
        if !self.state.workers[id].name.is_empty() {
            self.note(Note::LEFT, None, Some(id), reason);
        }
        self.unassign_all(id, "its worker left");
        let worker = &mut self.state.workers[id];
        if !worker.streaming {
            let identity = (worker.name.clone(), worker.min_priority);
            if self.state.pullers.get(&identity) == Some(&id) {
                self.state.pullers.remove(&identity);
            }
        }
        worker.status = WorkerStatus::Gone;
        self.close_pulls(id);
        // The worker will send no release for its fences, so they can now expire.
        let fenced: BTreeSet<_> =
            self.state.fences.held_by(id).into_iter().map(|(lane, _)| lane).collect();
        self.place_lanes(fenced);
        self.remove_if_unused(id);
    }

    /// Schedules a worker for removal at the end of this step, if it is unused.
    pub(super) fn remove_if_unused(&mut self, id: WorkerId) {
        if self.state.workers.get(id).is_some_and(Worker::is_unused) {
            self.state.leaving.push(id);
        }
    }

    pub(super) fn remove_unused_workers(&mut self) {
        for id in std::mem::take(&mut self.state.leaving) {
            if !self.state.workers.get(id).is_some_and(Worker::is_unused) {
                continue;
            }
            let worker = self.state.workers.remove(id).expect("it is there");
            let Some(uid) = worker.uid else { continue };
            self.state.by_uid.remove(&uid);
            if worker.logged.is_some() {
                self.log_holders(HolderChange::Left(uid));
            }
        }
    }

    /// Removes the named workers that have not pulled for `affinity_idle`.
    pub(super) fn expire_idle_pullers(&mut self) {
        let idle = self.queue.settings().affinity_idle;
        let gone =
            |it: &Worker| it.leases == 0 && it.pulls.is_empty() && it.progress + idle <= self.now;
        let pullers = self.state.pullers.values().copied();
        for id in pullers.filter(|id| gone(&self.state.workers[*id])).collect::<Vec<_>>() {
            self.mark_gone(id, "it stopped pulling");
        }
    }

    fn add_worker(&mut self, worker: Worker) -> Result<WorkerId, Refusal> {
        self.check_room_for_worker()?;
        let named = !worker.name.is_empty();
        let id =
            self.state.workers.insert(Worker { joined: self.now, progress: self.now, ..worker });
        if named {
            self.note(Note::JOINED, None, Some(id), "");
        }
        Ok(id)
    }

    fn check_room_for_worker(&self) -> Result<(), Refusal> {
        if self.state.workers.count().max(self.state.pull_deadlines.len()) < WORKERS {
            return Ok(());
        }
        let message = format!(
            "queue {:?} has {WORKERS} workers or open pulls: use fewer, each with more keys at once",
            self.queue.name()
        );
        Err(Refusal::new(Code::ServerFull, message))
    }
}
