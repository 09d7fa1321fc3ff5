//! The leader's in-memory state for one queue: workers, assignments of keys, leases, ready lanes and limits.
//!
//! A balancer starts empty with each leader, except for the leases that workers may still hold (`takeover.rs`). It
//! does no I/O and reads no clock. Its inputs are the methods of [`ActiveBalancer`], and its outputs are records and
//! [`Effect`]s. It reads the ledger, and changes its durable contents only by proposing records.
//!
//! An event passes through `place.rs` (its lane becomes ready), `dispatch.rs` (a worker is chosen), `grant.rs` (a
//! lease is made) and `settle.rs` (the worker acks it). Two functions keep the invariants: `place` puts a lane in
//! the right list after every change, and `end_lease` is the only way that a lease ends.
//!
//! `turns.rs` shares the workers among tenants, and `limits.rs` and `peer.rs` hold tenants and the queue to their
//! rates. `firing.rs` moves timers into their lanes. `emit.rs` puts events in the outbox, and `forward.rs` sends
//! them on. While the queue grows, `mover.rs` and `pack.rs` send keys to new partitions, where `awaited.rs` holds them.
//!
//! A *run* is the events that are sent under a lease. A worker's *inbox* is the events that it has been sent and has
//! not finished, and its *credit* is the most that the inbox may hold. To *settle* is to ack, nack, release or renew.
//! A worker gets leases on a stream, or asks for them with a unary *pull*. An SQS consumer gets *claims* instead: one
//! for each event, written to the log, and with no worker behind it. A key never has both a lease and claims in flight.
//!
//! The ledger does not know the leases. So the send of a timer's event is logged first, and only the balancer removes
//! a superseded event.
//!
//! A *suspect* is an event that may be crashing its workers. It is delivered with fewer and fewer other events,
//! until it is clear whether it is the cause. A *critical* lane is so deep that it decides when the backlog is
//! done, so it keeps a handler instead of taking turns.

mod allowance;
mod awaited;
mod backpressure;
mod borrower;
mod bucket;
mod census;
mod claim;
mod context;
mod dispatch;
mod emit;
mod end_lease;
mod fence;
mod firing;
mod forward;
mod grant;
mod handover;
mod jobs;
mod lane_state;
mod lease;
mod leaving;
mod lender;
mod limits;
mod membership;
mod mover;
mod operator;
mod pack;
mod peer;
mod place;
mod report;
mod rescan;
mod route;
mod selection;
mod settle;
mod shipment;
mod supersede;
mod sweep;
mod takeover;
mod tenant_state;
#[cfg(feature = "invariants")]
mod test_support;
mod throughput;
mod tick;
mod turns;
mod worker;
mod workers;

use std::collections::{BTreeMap, BTreeSet};

pub use allowance::{Allowance, CreditRequest};
pub use census::Census;
pub use claim::{ClaimAction, ClaimChange, ClaimOutcome, ClaimRequest};
pub use context::{Context, Effect, Note, Run};
pub use emit::Emitted;
pub(crate) use emit::Share;
pub use firing::Source;
pub use forward::{PlannedTransfer, TargetLayout, TransferEnd, TransferId};
pub use handover::Resume;
pub use jobs::JobKind;
pub use lease::Token;
pub use leaving::Whereabouts;
pub use limits::{DelayScope, Limit};
pub use membership::{BatchSize, Hello, Joined, Pull, SessionId, StreamEnd};
pub use mover::{SplitReport, SplitStage};
pub use peer::PeerMessage;
pub use report::{Counters, KeyReport, KeyStatus, TenantReport};
pub use settle::{Ack, Nack, Release, Renewal, Settled, Settlement, Stale};
pub use shipment::{Shipment, ShipmentAnswer, ShipmentId};
pub use throughput::Throughput;
pub use worker::{Worker, WorkerId, WorkerStatus};

use crate::ledger::{EventId, LaneChange, LaneId, Queue, QueueChange, Record, Time, WorkerUid};
use lane_state::{LaneStates, List, PriorityLists, UnloggedWait};
use lease::Leases;

#[derive(Default)]
pub struct Balancer {
    workers: workers::Workers,
    /// Workers that pull, by name and `min_priority`.
    pullers: BTreeMap<(String, u8), WorkerId>,
    /// The deadline of each open pull.
    pull_deadlines: BTreeMap<(Time, SessionId), WorkerId>,
    /// The workers that can resume their leases, by the uid that they sent.
    by_uid: BTreeMap<WorkerUid, WorkerId>,
    /// How many uids have been generated for workers that sent none.
    generated_uids: u64,
    /// Workers to remove at the end of this step, if nothing refers to them then.
    leaving: Vec<WorkerId>,
    leases: Leases,
    fences: fence::Fences,
    /// The highest token of a lease that the server ended. Any later lease that has ended was ended by its worker.
    last_taken_away: Token,
    takeover: Option<takeover::Takeover>,
    /// Like `Holders::maybe_sent_below`, but set before the record is applied.
    maybe_sent_below: EventId,

    /// The place and the assigned worker of each lane.
    lane_states: LaneStates,
    ready: PriorityLists,
    suspects: List,
    /// Lanes with no events that are kept for their assignment, longest idle first.
    idle: List,
    /// How many lanes have been dropped from the front of `idle`.
    idle_dropped: usize,
    /// When each waiting lane must be placed again.
    wakeups: BTreeSet<(Time, LaneId)>,
    /// With `debounce`: when the first event arrived that has been superseded since the lane's last lease.
    burst_starts: BTreeMap<LaneId, Time>,
    /// The lanes whose superseded events have been proposed for removal since the batch with this number was applied.
    dropping: (u64, BTreeSet<LaneId>),
    unlogged_waits: BTreeMap<LaneId, UnloggedWait>,
    placing: rescan::Pass,
    unassigning: rescan::Pass,
    jobs: jobs::Jobs,
    firing: firing::Firing,
    forwarder: forward::Forwarder,
    stalls: emit::Stalls,
    mover: mover::Mover,
    awaited: awaited::Awaited,

    tenants: tenant_state::TenantStates,
    /// The keys that count toward a concurrency.
    busy_keys: u32,
    /// A new leader has not yet placed every lane, so it may not know all busy keys.
    is_recounting: bool,
    /// When this leader took over. It is 0 if it created the queue.
    took_over: Time,
    throttled_until: Time,
    borrower: borrower::Borrower,
    lender: lender::Lender,

    /// Leases whose lanes may have more to send.
    extendable: Vec<Token>,
    /// Lanes that hold a large part of the backlog.
    deep: Vec<LaneId>,
    /// Workers with runs to send at the end of this dispatch.
    served: Vec<WorkerId>,
    /// With `on_overflow = stop`: the worker whose full inbox the queue waits for.
    stopped_by: Option<WorkerId>,
    priority_shares: dispatch::PriorityShares,
    /// Set while an inbox is being emptied for a suspect. After this time the suspect is sent even if the inbox is
    /// not small enough.
    isolating_until: Option<Time>,
    /// Nothing is granted until the batch with this sequence number is applied.
    pending_batch: u64,
    /// This dispatch stops when `counters.dead_lettered` reaches this value.
    dead_letter_limit: u64,
    /// The bytes that this dispatch may still grant.
    reply_room: usize,
    /// Workers that get nothing more until they have read some of what they were sent.
    backed_up: Vec<WorkerId>,
    recheck_unread: Option<Time>,

    credit_requests: allowance::CreditRequests,
    next_tick: Option<Time>,
    sweep: sweep::Sweep,
    pub counters: Counters,
    /// When the counters started.
    pub since: Time,
}

/// A balancer, together with its queue, the shared context and the current time, for the length of one call.
pub struct ActiveBalancer<'a> {
    state: &'a mut Balancer,
    queue: &'a mut Queue,
    context: &'a mut Context,
    now: Time,
}

impl Balancer {
    pub fn activate<'a>(
        &'a mut self,
        queue: &'a mut Queue,
        context: &'a mut Context,
        now: Time,
    ) -> ActiveBalancer<'a> {
        if self.since == Time::ZERO {
            self.since = now;
        }
        ActiveBalancer { state: self, queue, context, now }
    }

    fn select_workers(&self, test: impl Fn(&Worker) -> bool) -> Vec<WorkerId> {
        self.workers.iter().filter(|(_, worker)| test(worker)).map(|(id, _)| id).collect()
    }

    /// When [`ActiveBalancer::advance`] has something to do without any input.
    pub fn next_wake(&self, queue: &Queue, applied: u64, now: Time) -> Option<Time> {
        let lane = self.wakeups.first().map(|(due, _)| *due);
        let pull = self.pull_deadlines.first_key_value().map(|((due, _), _)| *due);
        let pull = pull.map(|due| due.max(self.borrower.holds_pulls_until()));
        let ahead = |time: &Time| now < *time;
        let takeover =
            self.takeover.as_ref().filter(|_| self.pending_batch <= applied).map(|it| it.until);
        let opens = Some(self.opens_at(queue)).filter(ahead);
        let busy = self.placing.is_due() || self.unassigning.is_due() || self.jobs.is_due(applied);
        let (slice, isolating) = (busy.then_some(now), self.isolating_until.filter(ahead));
        let background = [
            self.next_tick,
            self.sweep.next,
            self.credit_requests.again,
            self.recheck_unread,
            self.forwarder.next_wake,
            self.mover.next_wake,
        ];
        let limits = [
            self.tenants.wakeups.first().map(|(due, _)| *due),
            Some(self.throttled_until).filter(ahead),
            self.borrower.next_wake(),
            self.lender.next_wake,
        ];
        let firing =
            [Source::Timers, Source::Schedules].map(|it| self.next_firing(queue, it, applied));
        let lanes = [lane, pull, takeover, opens, slice, isolating];
        lanes.into_iter().chain(background).chain(limits).chain(firing).flatten().min()
    }
}

impl ActiveBalancer<'_> {
    /// Runs the wake-ups and background work that are due, and then grants as many leases as it can.
    pub fn advance(&mut self) {
        self.continue_passes();
        self.state.is_recounting &= self.state.placing.is_due();
        self.continue_job();
        self.end_takeover();
        for _ in 0..rescan::SLICE {
            let due = self.state.wakeups.first().filter(|(due, _)| *due <= self.now);
            let Some(&(_, lane)) = due else { break };
            self.place(lane);
        }
        self.wake_tenants();
        let ticked = self.state.next_tick.take_if(|due| *due <= self.now).is_some();
        if ticked {
            self.tick();
        }
        self.sweep();
        self.move_keys();
        self.dispatch();
        if ticked {
            self.handle_full_inboxes();
        }
        self.remove_unused_workers();
        self.reindex_workers();
        self.review_tenants();
        self.fire();
        self.forward();
        self.report_usage();
        self.lend();
        self.request_credit(ticked);
        if self.state.next_tick.is_none() && !self.state.leases.is_empty() {
            self.state.next_tick = Some(self.now + self.tick_period());
        }
    }

    fn reindex_workers(&mut self) {
        self.state.workers.reindex(self.queue.settings().inbox_target);
    }

    /// Proposes a change to a lane. The lane gets no new lease until the change is applied.
    fn change_lane(&mut self, lane: LaneId, change: LaneChange<'_>) {
        self.state.lane_states[lane].pending_batch = self.propose_for_lane(lane, change);
    }

    /// Adds a record about a lane to the next batch, and returns that batch's sequence number.
    fn propose_for_lane(&mut self, lane: LaneId, change: LaneChange<'_>) -> u64 {
        self.queue.lanes_mut().expect(lane);
        let key = self.queue.lanes()[lane].key();
        self.context.draft.add(&Record::Lane(self.queue.id(), key, change));
        self.context.draft.sequence()
    }

    /// Adds a record about the queue to the next batch, and returns that batch's sequence number.
    fn propose(&mut self, change: QueueChange<'_>) -> u64 {
        self.context.draft.add(&Record::Queue(self.queue.id(), change));
        self.context.draft.sequence()
    }

    fn effect(&mut self, effect: Effect) {
        self.context.effects.push(effect);
    }

    /// Adds a note for the history, unless the rate limit is reached.
    fn note(
        &mut self,
        kind: &'static str,
        lane: Option<LaneId>,
        worker: Option<WorkerId>,
        detail: &str,
    ) {
        // Every partition sees a worker join and leave, so only the first one records that.
        let repeated = lane.is_none() && kind != Note::DEAD && self.queue.partition().index() > 0;
        if !repeated && self.context.may_note(kind, self.now) {
            self.context.notes.push(Note {
                at: self.now,
                queue: self.queue.name().to_owned(),
                key: lane.map(|lane| self.queue.lanes()[lane].key().as_str().to_owned()),
                worker: worker.map(|worker| self.state.workers[worker].name.clone()),
                kind,
                detail: detail.to_owned(),
            });
        }
    }
}
