//! What a leader knows now about one queue: workers, assignments, leases, ready keys and timers.
//!
//! It starts empty with each leader, apart from the leases that may still be out (`takeover`). It does no I/O and
//! reads no clock: inputs and `now` go in through a [`ActiveBalancer`]; records and [`Effect`]s come out. It reads the ledger,
//! and changes it only by proposing records.
//!
//! Two functions carry the invariants. `place` decides where a lane stands, after anything that may have
//! changed that. `end_lease` is the only way that a lease ends.

mod allowance;
mod backpressure;
mod context;
mod dispatch;
mod end_lease;
mod fence;
mod grant;
mod handover;
mod jobs;
mod lane_state;
mod lease;
mod membership;
mod operator;
mod place;
mod report;
mod rescan;
mod settle;
mod sweep;
mod takeover;
mod throughput;
mod tick;
mod worker;

use std::collections::{BTreeMap, BTreeSet};

use slotmap::SlotMap;

pub use allowance::{Allowance, CreditRequest};
pub use context::{Context, Effect, Note, Run};
pub use handover::Resume;
pub use jobs::JobKind;
pub use lease::Token;
pub use membership::{BatchSize, Hello, Joined, Pull, PullId, StreamEnd};
pub use report::{Counters, KeyReport, KeyStatus};
pub use settle::{Ack, Nack, Release, Renewal, Settlement, Stale};
pub use throughput::Throughput;
pub use worker::{Worker, WorkerId, WorkerStatus};

use crate::ledger::{EventId, LaneChange, LaneId, Queue, Record, Time, WorkerUid};
use lane_state::{LaneStates, List, PriorityLists};
use lease::Leases;
use place::Pause;

#[derive(Default)]
pub struct Balancer {
    workers: SlotMap<WorkerId, Worker>,
    /// Workers that pull, by name and `min_priority`.
    pullers: BTreeMap<(String, u8), WorkerId>,
    /// When each open pull is answered at the latest.
    pull_deadlines: BTreeMap<(Time, PullId), WorkerId>,
    /// Workers that resume.
    by_uid: BTreeMap<WorkerUid, WorkerId>,
    /// How many uids have been made up for the others.
    generated_uids: u64,
    /// Workers that may have nothing left, to be forgotten if so.
    leaving: Vec<WorkerId>,
    leases: Leases,
    fences: fence::Fences,
    /// Every lease with a higher token that has ended was ended by its own worker.
    last_taken_away: Token,
    takeover: Option<takeover::Takeover>,
    /// As in the ledger, which hears of it later.
    maybe_sent_below: EventId,

    /// For each lane: where it stands, and whose it is.
    lane_states: LaneStates,
    ready: PriorityLists,
    suspects: List,
    /// Lanes with no events that are kept for their assignment, longest idle first.
    idle: List,
    /// How many have left it by its front.
    idle_dropped: usize,
    /// At most one for each lane.
    timers: BTreeSet<(Time, LaneId)>,
    pauses: BTreeMap<LaneId, Pause>,
    placing: rescan::Pass,
    unassigning: rescan::Pass,
    jobs: jobs::Jobs,

    /// Leases whose lanes may have more to send.
    extendable: Vec<Token>,
    /// Lanes that hold a large part of the backlog.
    deep: Vec<LaneId>,
    /// Workers with runs to send at the end of this dispatch.
    served: Vec<WorkerId>,
    /// With `on_overflow = stop`: the worker whose full inbox the queue waits for.
    stopped_by: Option<WorkerId>,
    priority_shares: dispatch::PriorityShares,
    /// While an inbox is kept from filling for a suspect: when the suspect is sent as things are.
    isolating_until: Option<Time>,
    /// Nothing is granted until the batch with this sequence number is applied.
    pending_batch: u64,
    /// The count of dead letters at which this dispatch stops.
    dead_letter_limit: u64,
    /// The bytes that this dispatch may still grant.
    reply_room: usize,
    /// Workers that are sent no more until they have read some.
    backed_up: Vec<WorkerId>,
    recheck_unread: Option<Time>,

    credit_requests: allowance::CreditRequests,
    next_tick: Option<Time>,
    sweep: sweep::Sweep,
    pub counters: Counters,
    /// When it began to count.
    pub since: Time,
}

/// A balancer at work, with everything that it may touch.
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

    /// When [`ActiveBalancer::advance`] has something to do without any input.
    pub fn next_wake(&self, queue: &Queue, applied: u64, now: Time) -> Option<Time> {
        let lane = self.timers.first().map(|(due, _)| *due);
        let pull = self.pull_deadlines.first_key_value().map(|((due, _), _)| *due);
        let ahead = |time: &Time| now < *time;
        let takeover = self
            .takeover
            .as_ref()
            .filter(|_| self.pending_batch <= applied)
            .map(takeover::Takeover::until);
        let opens = Some(self.opens_at(queue)).filter(ahead);
        let busy = self.placing.is_due() || self.unassigning.is_due() || self.jobs.is_due(applied);
        let (slice, isolating) = (busy.then_some(now), self.isolating_until.filter(ahead));
        [
            lane,
            pull,
            takeover,
            opens,
            slice,
            isolating,
            self.next_tick,
            self.sweep.next,
            self.credit_requests.again,
            self.recheck_unread,
        ]
        .into_iter()
        .flatten()
        .min()
    }
}

impl ActiveBalancer<'_> {
    /// Runs what is due, then hands out all the work that it can.
    pub fn advance(&mut self) {
        self.continue_passes();
        self.continue_job();
        self.end_takeover();
        for _ in 0..rescan::SLICE {
            let due = self.state.timers.first().filter(|(due, _)| *due <= self.now);
            let Some(&(_, lane)) = due else { break };
            self.place(lane);
        }
        let ticked = self.state.next_tick.take_if(|due| *due <= self.now).is_some();
        if ticked {
            self.tick();
        }
        self.sweep();
        self.dispatch();
        if ticked {
            self.handle_full_inboxes();
        }
        self.remove_unused_workers();
        self.request_credit();
        if self.state.next_tick.is_none() && !self.state.leases.is_empty() {
            self.state.next_tick = Some(self.now + self.tick_period());
        }
    }

    /// Proposes a change. The lane gets no new lease until it is applied.
    fn record(&mut self, lane: LaneId, change: LaneChange<'_>) {
        self.context.draft.add(&Record::Lane(
            self.queue.id(),
            self.queue.lanes()[lane].key(),
            change,
        ));
        self.queue.lanes_mut().expect(lane);
        self.state.lane_states[lane].pending_batch = self.context.draft.sequence();
    }

    fn emit(&mut self, effect: Effect) {
        self.context.effects.push(effect);
    }

    /// Tells the history, if it has room.
    fn note(
        &mut self,
        kind: &'static str,
        lane: Option<LaneId>,
        worker: Option<WorkerId>,
        detail: &str,
    ) {
        // Every part of a queue sees its workers come and go.
        let repeated = lane.is_none() && self.queue.partition().index() > 0;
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
