//! Takes a partition's children through the steps of growing its queue, which `ledger/split.rs` describes.
//!
//! Each child has one *shipment* on its way at a time: copies, its opening, a parcel, or a probe that carries nothing.
//! A new leader starts with a probe, so nothing here has to be logged. `pack.rs` chooses what goes in a parcel.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::selection::{Plan, Selection};
use super::{ActiveBalancer, Balancer, Effect, Shipment, ShipmentAnswer, ShipmentId, TargetLayout};
use crate::ledger::{
    Cargo, Copied, Emitter, Parcel, Queue, QueueChange, Record, Refusal, Split, Time,
};
use crate::limits::SHIPMENT_BYTES;

/// The pause when a child needs nothing now. It is short while the child may be holding a key for want of an answer.
const SHORT_PAUSE: Duration = Duration::from_millis(10);
const LONG_PAUSE: Duration = Duration::from_millis(50);
/// A child that has not answered for this long may be down.
const CHILD_SILENCE: Duration = Duration::from_millis(500);
/// The dedup ids that one step looks at. A child that lacks fewer than these has caught up.
const DEDUP_SLICE: usize = 32_768;
/// A queue with `fan_out` is sealed only while nothing has waited longer than this in its outbox, because its children
/// cannot pass anything on before that has left.
const FAN_OUT_LAG: Duration = Duration::from_secs(1);

/// How far a partition has come with a growth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SplitStage {
    NotStarted,
    Preparing,
    ReadyToSeal,
    Sealed,
    /// All of its children are open.
    Moving,
    Done,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SplitReport {
    pub stage: SplitStage,
    /// The part of its lanes and timers that it has been through, from 0 to 1.
    pub progress: f64,
    /// Why it cannot go on at once, for operators.
    pub waits_for: Option<String>,
    /// The child and the number of each parcel that is on its way.
    pub parcels: Vec<(u32, u64)>,
}

#[derive(Default)]
pub(super) struct Mover {
    pub children: BTreeMap<u32, Child>,
    /// The seal has been proposed.
    pub is_sealing: bool,
    /// Includes every leaving key with emitted events in the outbox, and is rebuilt at that time.
    pub emitters: (BTreeSet<Emitter>, Time),
    /// The lanes that this dispatch has passed over because they are moving.
    pub passed_over: usize,
    pub next_wake: Option<Time>,
}

#[derive(Default)]
pub(super) struct Child {
    phase: Phase,
    pub step: Step,
    pub not_before: Time,
    session: Option<u64>,
    /// When it last answered.
    answered: Time,
    /// Why the last shipment failed.
    pub error: Option<String>,
    copier: Copier,
    pub selection: Selection,
    /// The bodies that were read for the parcel that is being packed.
    pub bodies: Vec<Bytes>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    #[default]
    Unknown,
    Closed,
    Open,
    /// The catalog has it.
    Reachable,
}

/// What is under way for a child.
#[derive(Default)]
pub(super) enum Step {
    #[default]
    Idle,
    /// The shard is reading the bodies for the next parcel.
    Reading(Plan),
    /// The record that packs it has been proposed.
    Packing(Plan),
    /// The shipment with this number is on its way.
    Shipping(u64, Shipped),
    /// Its records are in the batch with this sequence number.
    Proposed(u64),
}

#[derive(Clone, Copy)]
pub(super) enum Shipped {
    Copies(usize),
    Parcel,
    Other,
}

#[derive(Default)]
struct Copier {
    unsent: VecDeque<Copied>,
    next_dedup_id: usize,
    /// The last slice of dedup ids was not the end of them.
    is_behind: bool,
    /// When the producers were last copied.
    producers_copied: Option<Time>,
    has_last_copies: bool,
    /// The child has stored all that there was to copy at some time.
    was_complete: bool,
}

impl Mover {
    /// Whether every child of the split passes `test`. One that this leader has not met does not.
    fn all(&self, split: &Split, test: impl Fn(&Child) -> bool) -> bool {
        split.children.keys().all(|index| self.children.get(index).is_some_and(&test))
    }
}

impl Child {
    fn is_open(&self) -> bool {
        self.phase >= Phase::Open
    }
}

impl Copier {
    /// Whether the last copies would be few.
    fn has_caught_up(&self) -> bool {
        self.was_complete && !self.is_behind && self.unsent.len() <= DEDUP_SLICE / 4
    }
}

impl Balancer {
    /// The number of partitions by which a request must have been routed.
    #[inline]
    pub fn routing_count(&self, queue: &Queue) -> u32 {
        let sealing = queue.split().filter(|_| self.mover.is_sealing);
        sealing.map_or(queue.partition().count(), |split| split.count)
    }

    /// How far the partition has come with the growth to `count` partitions.
    pub fn split_report(&self, queue: &Queue, count: u32, now: Time) -> SplitReport {
        let Some(split) = queue.split().filter(|split| split.count == count) else {
            let (stage, progress) = match queue.partition().count() >= count {
                true => (SplitStage::Done, 1.0),
                false => (SplitStage::NotStarted, 0.0),
            };
            return SplitReport { stage, progress, waits_for: None, parcels: Vec::new() };
        };
        let obstacle = match split.seal {
            None => self.obstacle_to_seal(queue, split, now),
            Some(_) => self.obstacle_to_packing(queue, now),
        };
        // Pushes wait from the seal on, so every child must be able to open at once.
        let has_copies = |it: &Child| {
            let is_up = it.error.is_none() && now < it.answered + CHILD_SILENCE;
            is_up && it.phase == Phase::Closed && it.copier.has_caught_up()
        };
        let stage = match split.seal {
            None if obstacle.is_none() && self.mover.all(split, has_copies) => {
                SplitStage::ReadyToSeal
            }
            None => SplitStage::Preparing,
            Some(_) if self.mover.all(split, Child::is_open) => SplitStage::Moving,
            Some(_) => SplitStage::Sealed,
        };
        let left = split.children.keys().map(|index| {
            1.0 - self.mover.children.get(index).map_or(0.0, |it| it.selection.progress(queue))
        });
        let failed = self.mover.children.values().find_map(|child| child.error.clone());
        let parcels = split.children.iter().filter(|(_, channel)| channel.parcel.is_some());
        SplitReport {
            stage,
            progress: 1.0 - left.sum::<f64>() / f64::from(split.child_count()),
            waits_for: failed.or(obstacle),
            parcels: parcels.map(|(index, channel)| (*index, channel.packed)).collect(),
        }
    }

    /// Why the partition may not be sealed now. The main reason is a token from before the growth, which may lead to
    /// another partition once the catalog has the new count.
    fn obstacle_to_seal(&self, queue: &Queue, split: &Split, now: Time) -> Option<String> {
        let (lanes, is_old) = (queue.lanes(), |token| token < split.first_token);
        let leased = self.leases.select(|lease| is_old(lease.token.0));
        let fenced =
            self.fences.by_lane.iter().filter(|(it, fence)| is_old(it.1.0) && now < fence.until);
        let claimed = lanes.banned_or_claimed().into_iter().filter(|id| {
            let mut claims = lanes[*id].claims().into_iter().flat_map(|claims| &claims.list);
            claims.any(|claim| is_old(claim.token) && queue.claim_time(now) < claim.until)
        });
        let leased = leased.into_iter().map(|at| self.leases[at].lane);
        if let Some(lane) = leased.chain(fenced.map(|((lane, _), _)| *lane)).chain(claimed).next() {
            return Some(format!("a handler is running key {:?}", lanes[lane].key().as_str()));
        }
        let mut targets =
            queue.outbox().targets().iter().filter(|_| queue.settings().has_fan_out());
        let lagging = targets.find(|(_, backlog)| {
            backlog.iter().next().is_some_and(|oldest| oldest.slot.due() + FAN_OUT_LAG < now)
        });
        let lagging = lagging.map(|(target, _)| format!("events wait for queue {target:?}"));
        self.obstacle_of_takeover(queue, now).or(lagging)
    }

    /// Whether the partition refuses pushes, and some child does not take them yet.
    pub fn is_switching(&self, queue: &Queue) -> bool {
        queue.split().is_some_and(|split| {
            (split.seal.is_some() || self.mover.is_sealing)
                && !self.mover.all(split, Child::is_open)
        })
    }

    pub(super) fn obstacle_of_takeover(&self, queue: &Queue, now: Time) -> Option<String> {
        let waits = self.takeover.is_some() || now < self.opens_at(queue);
        waits.then(|| "a shard's new leader is waiting for the workers".into())
    }
}

impl ActiveBalancer<'_> {
    /// Proposes the seal. From now on, whatever is routed by the old count is refused.
    pub fn seal(&mut self) {
        self.state.mover.is_sealing = true;
        self.propose(QueueChange::Seal);
    }

    /// Starts the next step for each child that is ready for one.
    #[inline]
    pub(super) fn move_keys(&mut self) {
        if self.queue.split().is_some() && !self.queue.partition().retired {
            self.advance_children();
        } else if self.state.mover.next_wake.is_some() || !self.state.mover.children.is_empty() {
            self.state.mover = Mover::default();
        }
    }

    fn advance_children(&mut self) {
        let split = self.queue.split().expect("the caller has checked");
        let indexes: Vec<_> = split.children.keys().copied().collect();
        self.state.mover.children.retain(|index, _| indexes.contains(index));
        self.state.mover.next_wake = None;
        for index in indexes {
            let mut child = self.state.mover.children.remove(&index).unwrap_or_default();
            if matches!(child.step, Step::Proposed(batch) if batch <= self.context.applied) {
                child.step = Step::Idle;
            }
            let due = |child: &Child, held: Time| {
                matches!(child.step, Step::Idle).then_some(child.not_before.max(held))
            };
            if due(&child, self.context.transfers_held_until).is_some_and(|due| due <= self.now) {
                self.advance_child(index, &mut child);
            }
            let due = due(&child, self.context.transfers_held_until).map(|due| due.max(self.now));
            let mover = &mut self.state.mover;
            mover.next_wake = due.into_iter().chain(mover.next_wake).min();
            mover.children.insert(index, child);
        }
    }

    fn advance_child(&mut self, index: u32, child: &mut Child) {
        if child.selection.needs_asks_again() {
            child.session = None;
        }
        let cargo = match child.phase {
            _ if self.context.tokens.is_empty() => {
                return child.not_before = self.now + SHORT_PAUSE;
            }
            Phase::Unknown | Phase::Open => None,
            Phase::Closed => match self.next_copies(index, &mut child.copier) {
                None if child.copier.is_behind => return,
                None if self.now < child.answered + LONG_PAUSE => {
                    return child.not_before = self.now + SHORT_PAUSE;
                }
                cargo => cargo,
            },
            Phase::Reachable => match self.parcel_for(index) {
                Some(parcel) => Some(Cargo::Parcel(parcel)),
                None if self.start_parcel(index, child) => return,
                None if child.selection.has_named_all => {
                    return child.not_before = self.now + LONG_PAUSE;
                }
                None => None,
            },
        };
        self.ship(index, child, cargo);
    }

    pub(super) fn parcel_for(&self, child: u32) -> Option<Arc<Parcel>> {
        self.queue.split()?.children.get(&child)?.parcel.clone()
    }

    /// The next copies for a child that is not open, or else its opening once the partition is sealed.
    fn next_copies(&self, index: u32, copier: &mut Copier) -> Option<Cargo> {
        let (queue, is_sealed) = (&*self.queue, self.queue.seal().is_some());
        if copier.unsent.is_empty() {
            copier.was_complete |= copier.producers_copied.is_some();
            let left = queue.copy_dedup_ids(
                index,
                &mut copier.next_dedup_id,
                DEDUP_SLICE,
                &mut copier.unsent,
            );
            copier.is_behind = left > 0;
            let is_last = is_sealed && left == 0 && !copier.has_last_copies;
            if is_last || (left == 0 && copier.producers_copied.is_none()) {
                copier
                    .unsent
                    .extend(queue.copy_producers(copier.producers_copied.unwrap_or_default()));
                // Later batches have no earlier time than the newest producer.
                copier.producers_copied = Some(queue.last_numbered_push());
            }
            if is_last {
                copier.unsent.extend(queue.copy_rest(index));
                copier.has_last_copies = true;
            }
        }
        let mut bytes = 0;
        let fits = |copy: &&Copied| {
            bytes += copy.size();
            bytes - copy.size() < SHIPMENT_BYTES
        };
        match copier.unsent.iter().take_while(fits).cloned().collect::<Vec<_>>() {
            copies if !copies.is_empty() => Some(Cargo::Copies(copies)),
            _ => queue.opening().filter(|_| copier.has_last_copies).map(Cargo::Opening),
        }
    }

    fn ship(&mut self, index: u32, child: &mut Child, cargo: Option<Cargo>) {
        let (Some(number), Some(split)) = (self.context.tokens.next(), self.queue.split()) else {
            return;
        };
        let shipped = match &cargo {
            Some(Cargo::Copies(copies)) => Shipped::Copies(copies.len()),
            Some(Cargo::Parcel(_)) => Shipped::Parcel,
            Some(Cargo::Opening(_)) | None => Shipped::Other,
        };
        child.step = Step::Shipping(number, shipped);
        let id = ShipmentId {
            source: self.queue.id(),
            number,
            queue: self.queue.name().into(),
            layout: TargetLayout {
                generation: self.queue.partition().generation,
                count: split.count,
            },
            child: index,
            needs_layout: child.is_open(),
        };
        let (session, bodies) =
            (*child.session.get_or_insert(number), std::mem::take(&mut child.bodies));
        let is_sealed = split.seal.is_some();
        let shipment = Shipment { id, session, is_sealed, time: self.now, cargo, bodies };
        self.effect(Effect::Ship(Box::new(shipment)));
    }

    /// Handles the end of a shipment. One that this leader no longer waits for is ignored.
    pub fn end_shipment(&mut self, id: &ShipmentId, end: Result<ShipmentAnswer, Refusal>) {
        let Some(child) = self.state.mover.children.get_mut(&id.child) else { return };
        let Step::Shipping(number, shipped) = child.step else { return };
        if number != id.number {
            return;
        }
        child.step = Step::Idle;
        // While a backup takes its snapshots, the child's may lack what it has just stored.
        let is_held = self.now < self.context.transfers_held_until;
        let answer = match end {
            Ok(answer) if !is_held => answer,
            end => {
                // The catalog gets the new layout a moment after the children have opened.
                let pause = if child.phase == Phase::Open { SHORT_PAUSE } else { LONG_PAUSE };
                (child.session, child.not_before) = (None, self.now + pause);
                child.error = end.err().map(|refusal| refusal.message);
                return;
            }
        };
        (child.error, child.answered) = (None, self.now);
        let was_reachable = child.phase == Phase::Reachable;
        child.phase = match (answer.is_open, id.needs_layout) {
            (false, _) => Phase::Closed,
            (true, false) => Phase::Open,
            (true, true) => Phase::Reachable,
        };
        let is_idle = answer.asked.is_empty() && id.needs_layout && !child.selection.can_scan_on;
        answer.asked.into_iter().for_each(|key| child.selection.add_asked(key));
        match shipped {
            Shipped::Copies(count) => drop(child.copier.unsent.drain(..count)),
            Shipped::Parcel => {
                self.context
                    .draft
                    .add(&Record::Queue(id.source, QueueChange::ParcelDelivered(id.child)));
                child.step = Step::Proposed(self.context.draft.sequence());
            }
            Shipped::Other if is_idle => child.not_before = self.now + SHORT_PAUSE,
            Shipped::Other => {}
        }
        if id.needs_layout && !was_reachable {
            // A pull that waits here alone would miss the children's events.
            for ((_, pull), worker) in self.state.pull_deadlines.clone() {
                self.close_pull(worker, pull);
            }
        }
    }
}
