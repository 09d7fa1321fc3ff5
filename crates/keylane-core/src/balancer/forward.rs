//! Sends the events of the outbox to their queues, and proposes their removal once they have arrived.
//!
//! Each partition of each target has a [`Route`], with one transfer on its way at a time. `ledger/transfer.rs`
//! explains how the target stores each event exactly once. None of this state is logged: a new leader reads the
//! outbox from its start, and asks the targets what they already have.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use compact_str::CompactString;

use super::route::{InFlight, Refusals, Route, Scope, Selection};
use super::{ActiveBalancer, Balancer, Effect, Note};
use crate::batch::Damage;
use crate::ledger::{
    Backlog, Code, EventId, NotStored, OutboxEvent, Outcome, QueueChange, QueueId, Refusal, Time,
    TransferHead,
};
use crate::limits::{TRANSFER_EVENTS, TRANSFERS_BYTES};
use crate::routing;

/// A route may send this many transfers ahead of the removals that it has committed.
const UNSETTLED: usize = 4;
/// A step turns to no further target once it has routed and sent this many events.
const STEP_EVENTS: usize = 2 * TRANSFER_EVENTS;
/// How long a removal may wait to share a sync with other records.
const REMOVAL_DELAY: Duration = Duration::from_millis(20);
/// What a transfer costs beyond its events, which bounds the number of probes.
const TRANSFER_OVERHEAD: usize = 16 << 10;
/// The pause while the shard has as many bytes on their way as it may.
const BUSY_PAUSE: Duration = Duration::from_millis(5);
/// Targets whose routes are kept although nothing waits for them, to save a probe.
const IDLE_TARGETS: usize = 256;

/// Which partitions a queue has, as far as the sender of a request knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TargetLayout {
    pub generation: u64,
    pub count: u32,
}

impl TargetLayout {
    /// That of a queue which the catalog does not list.
    pub const UNPARTITIONED: Self = Self { generation: 0, count: 1 };
}

/// Identifies a transfer, and says where it goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransferId {
    pub(crate) source: QueueId,
    pub(crate) number: u64,
    pub target: String,
    /// As far as the sender knows.
    pub layout: TargetLayout,
    pub index: u32,
}

/// How a transfer has ended.
#[derive(Clone, Debug)]
pub enum TransferEnd {
    Answered(Outcome),
    /// It was not sent, because the target has other partitions than its id says.
    Misrouted(TargetLayout),
    /// It may or may not have been stored.
    Failed(Refusal),
}

/// A transfer whose bodies have not been read yet.
#[derive(Debug)]
pub struct PlannedTransfer {
    pub id: TransferId,
    pub head: TransferHead,
    pub events: Vec<OutboxEvent>,
}

#[derive(Default)]
pub(super) struct Forwarder {
    targets: BTreeMap<CompactString, Target>,
    /// The batch with the newest removal.
    pending_batch: u64,
    /// The target that the next step starts with.
    next_target: CompactString,
    pub next_wake: Option<Time>,
}

struct Target {
    layout: TargetLayout,
    routes: Vec<Route>,
    /// The events from this id on are on no route yet.
    next_id: EventId,
}

impl Target {
    fn new(layout: TargetLayout, after_batch: u64) -> Self {
        let mut routes: Vec<_> = (0..layout.count.max(1)).map(|_| Route::default()).collect();
        routes.iter_mut().for_each(|route| route.after_batch = after_batch);
        Self { layout, routes, next_id: EventId(0) }
    }

    /// Adds a slice of the new events to their routes. Returns how many.
    fn route_new_events(&mut self, backlog: &Backlog) -> usize {
        let (count, mut added) = (self.routes.len() as u32, 0);
        for event in backlog.starting_at(self.next_id).take(STEP_EVENTS) {
            let dedup_id = event.options.as_ref().map_or(&[][..], |it| it.dedup_id.as_bytes());
            let route = routing::Route { key: event.key.as_bytes(), dedup_id, position: None };
            // Every leader must choose the same partition, also for an event that could go to any.
            let index = || route.shard(count).unwrap_or((event.id().0 % u64::from(count)) as u32);
            self.routes[if count == 1 { 0 } else { index() as usize }].add(event.id());
            self.next_id = EventId(event.id().0 + 1);
            added += 1;
        }
        added
    }
}

impl Balancer {
    /// Why events wait for a target, if it has refused some or cannot be reached.
    pub fn target_error(&self, target: &str) -> Option<String> {
        self.forwarder.targets.get(target)?.routes.iter().find_map(Route::error)
    }
}

impl ActiveBalancer<'_> {
    /// Starts a transfer on each route that can send one.
    #[inline]
    pub(super) fn forward(&mut self) {
        self.state.forwarder.next_wake = None;
        let (outbox, settings) = (self.queue.outbox(), self.queue.settings());
        // In a new partition, what the parent has fanned out must go first.
        let awaits_parent = self.queue.arrival().is_some_and(|arrival| !arrival.has_fanned_out);
        let is_paused = (self.queue.is_paused() || awaits_parent) && settings.has_fan_out();
        if outbox.targets().is_empty() || is_paused || self.queue.partition().retired {
            return;
        }
        if self.now < self.context.transfers_held_until {
            self.state.forwarder.next_wake = Some(self.context.transfers_held_until);
            return;
        }
        let mut forwarder = std::mem::take(&mut self.state.forwarder);
        if forwarder.targets.len() > outbox.targets().len() + IDLE_TARGETS {
            forwarder.targets.retain(|name, _| outbox.targets().contains_key(name));
        }
        let mut names: Vec<_> = outbox.targets().keys().cloned().collect();
        let first = names.partition_point(|name| *name < forwarder.next_target);
        names.rotate_left(first);
        let mut events = 0;
        for name in names {
            if events >= STEP_EVENTS {
                (forwarder.next_target, forwarder.next_wake) = (name, Some(self.now));
                break;
            }
            // The answer to the first probe corrects this guess.
            let unknown = || Target::new(TargetLayout::UNPARTITIONED, forwarder.pending_batch);
            let target = forwarder.targets.entry(name.clone()).or_insert_with(unknown);
            let backlog = &self.queue.outbox().targets()[&name];
            events += target.route_new_events(backlog);
            let has_more = backlog.last_id() >= Some(target.next_id);
            let wakes = (0..).zip(&mut target.routes).filter_map(|(index, route)| {
                let was_idle = route.in_flight.is_none();
                let wake = self.advance_route(route, &name, target.layout, index);
                events +=
                    route.in_flight.as_ref().filter(|_| was_idle).map_or(0, |it| it.ids.len());
                wake
            });
            let wakes = wakes.chain(has_more.then_some(Time::ZERO)).chain(forwarder.next_wake);
            forwarder.next_wake = wakes.min().map(|wake| wake.max(self.now));
        }
        self.state.forwarder = forwarder;
    }

    /// Starts the route's next transfer. If it must wait for a time, this returns that time.
    fn advance_route(
        &mut self,
        route: &mut Route,
        target: &str,
        layout: TargetLayout,
        index: u32,
    ) -> Option<Time> {
        let applied = self.context.applied;
        while let Some((_, number)) = route.settling.pop_front_if(|(batch, _)| *batch <= applied) {
            route.settled = number;
        }
        let due = route.next_due().filter(|_| route.in_flight.is_none())?;
        if route.after_batch > applied || route.settling.len() >= UNSETTLED {
            self.context.draft.cancel_delay();
            return None;
        } else if self.now < due {
            return Some(due);
        } else if self.context.transfers.bytes() >= TRANSFERS_BYTES
            || self.context.tokens.is_empty()
        {
            return Some(self.now + BUSY_PAUSE);
        }
        let Selection { events, bytes, retried } = match route.last {
            Some(_) => route.select(&self.queue.outbox().targets()[target], self.now),
            None => Selection::default(),
        };
        if events.is_empty() && route.last.is_some() {
            route.end_transfer(&[], BTreeMap::new(), retried, self.now);
            return route.next_due();
        }
        let number = self.queue.external_token(self.context.tokens.next()?);
        let head = TransferHead {
            sender: (self.queue.name().into(), self.queue.partition().index()),
            number,
            follows: route.last,
            settled: route.settled,
            ids: events.iter().map(|event| self.queue.external_id(event.id())).collect(),
        };
        let (ids, _charge) = (
            events.iter().map(OutboxEvent::id).collect(),
            self.context.transfers.charge(bytes + TRANSFER_OVERHEAD),
        );
        route.in_flight = Some(InFlight { number, ids, retried, _charge });
        let id =
            TransferId { source: self.queue.id(), number, target: target.into(), layout, index };
        self.effect(Effect::Transfer(Box::new(PlannedTransfer { id, head, events })));
        None
    }

    /// Handles the end of a transfer. One that this leader no longer waits for is ignored.
    pub fn end_transfer(&mut self, id: &TransferId, end: TransferEnd) {
        let Some((mut route, sent)) = self.take_route(id) else { return };
        match end {
            TransferEnd::Misrouted(layout) => {
                let forwarder = &mut self.state.forwarder;
                let target = Target::new(layout, forwarder.pending_batch);
                return drop(forwarder.targets.insert(id.target.as_str().into(), target));
            }
            // While a backup holds the outbox, nothing may leave it. A probe will return the outcome again.
            _ if self.now < self.context.transfers_held_until => {
                route.last = None;
                self.send_again(&mut route, &id.target, sent, |_| true, BTreeMap::new());
            }
            TransferEnd::Answered(outcome) => {
                self.on_outcome(&mut route, &id.target, sent, outcome)
            }
            TransferEnd::Failed(refusal) => self.on_failure(&mut route, &id.target, sent, refusal),
        }
        self.put_route(id, route);
    }

    /// Gives up a transfer before it is sent, because these of its bodies cannot be read. Their keys wait for a
    /// repair, so that they stay in order.
    pub fn end_damaged_transfer(&mut self, id: &TransferId, damaged: &[(&OutboxEvent, &Damage)]) {
        let Some((mut route, sent)) = self.take_route(id) else { return };
        let (mut refused, mut keyless) = (BTreeMap::new(), BTreeSet::new());
        for (event, damage) in damaged {
            let reason = format!("its payload cannot be read, as {damage}");
            if event.key.is_empty() {
                keyless.insert(event.id());
                self.propose_undeliverable(&id.target, vec![event.id()], &reason);
            } else {
                refused.insert(Scope::Key.group_of(&event.key), (reason, 0));
            }
        }
        self.send_again(&mut route, &id.target, sent, |id| !keyless.contains(&id), refused);
        self.put_route(id, route);
    }

    /// Takes the route that waits for this transfer out of the forwarder.
    fn take_route(&mut self, id: &TransferId) -> Option<(Route, InFlight)> {
        let routes = &mut self.state.forwarder.targets.get_mut(id.target.as_str())?.routes;
        let route = routes.get_mut(id.index as usize)?;
        let sent = route.in_flight.take_if(|sent| sent.number == id.number)?;
        Some((std::mem::take(route), sent))
    }

    fn put_route(&mut self, id: &TransferId, route: Route) {
        let target = self.state.forwarder.targets.get_mut(id.target.as_str());
        target.expect("its route was taken from it").routes[id.index as usize] = route;
    }

    fn on_outcome(&mut self, route: &mut Route, target: &str, sent: InFlight, outcome: Outcome) {
        let (number, is_probe) = (sent.number, route.last.is_none());
        // A probe also returns outcomes that have been applied before.
        let backlog = self.queue.outbox().targets().get(target);
        let waits = |id: &EventId| !is_probe || backlog.is_some_and(|it| it.get(*id).is_some());
        let mut taken: Vec<_> =
            outcome.taken.iter().map(|id| self.queue.own_id(*id)).filter(waits).collect();
        taken.sort_unstable();
        let refused = outcome.refused.iter().map(|(id, reason)| (self.queue.own_id(*id), *reason));
        let (dead, deferred): (Vec<_>, Vec<_>) =
            refused.filter(|(id, _)| waits(id)).partition(|(_, reason)| reason.is_final());

        let mut refusals = Refusals::new();
        let key_of = |id: EventId| backlog.and_then(|it| it.get(id)).map(|event| &event.key);
        for (id, reason) in &deferred {
            if let Some(group) = key_of(*id).and_then(|key| route.group_to_park(key, *reason)) {
                refusals.entry(group).or_insert_with(|| (message(*reason), 0));
            }
        }
        for key in taken.iter().take_while(|_| !deferred.is_empty()).filter_map(|id| key_of(*id)) {
            for group in [Scope::Key, Scope::Tenant].map(|scope| scope.group_of(key)) {
                refusals.entry(group).and_modify(|(_, taken)| *taken += 1);
            }
        }
        if deferred.iter().any(|(_, reason)| *reason == NotStored::QueueFull) {
            route.slow_down(message(NotStored::QueueFull), taken.len(), self.now);
        } else if !is_probe {
            route.pace.speed_up();
        }
        let deferred: BTreeSet<_> = deferred.into_iter().map(|(id, _)| id).collect();
        self.send_again(route, target, sent, |id| deferred.contains(&id), refusals);

        if !taken.is_empty() {
            self.state.forwarder.pending_batch =
                self.propose(QueueChange::Forwarded(target, taken));
            if self.state.stalls.is_empty() {
                self.context.draft.allow_delay(REMOVAL_DELAY);
            }
        }
        for same in dead.chunk_by(|a, b| a.1 == b.1) {
            let ids = same.iter().map(|(id, _)| *id).collect();
            self.propose_undeliverable(target, ids, &message(same[0].1));
        }
        let batch = self.state.forwarder.pending_batch;
        route.settling.push_back((batch, number));
        route.last = Some(number);
        if is_probe {
            // The route may still list the events that the probe has found.
            route.after_batch = batch;
        }
    }

    fn on_failure(&mut self, route: &mut Route, target: &str, sent: InFlight, refusal: Refusal) {
        self.send_again(route, target, sent, |_| true, BTreeMap::new());
        let is_full = matches!(refusal.code, Code::QueueFull | Code::ServerFull);
        let cannot_exist =
            refusal.code == Code::QueueNotFound || (is_full && refusal.retry_after.is_none());
        // Only a probe can tell that the events have not been stored.
        if cannot_exist && route.last.is_none() {
            self.propose_undeliverable(target, route.take_any(TRANSFER_EVENTS), &refusal.message);
            route.after_batch = self.state.forwarder.pending_batch;
            return;
        }
        route.last.take_if(|_| !is_full || cannot_exist);
        route.slow_down(refusal.message, 0, self.now);
    }

    /// Returns the events of a transfer that `is_unsent` to their route, and parks the `refused` groups.
    fn send_again(
        &self,
        route: &mut Route,
        target: &str,
        sent: InFlight,
        is_unsent: impl Fn(EventId) -> bool,
        refused: Refusals,
    ) {
        let backlog = self.queue.outbox().targets().get(target);
        let unsent = sent.ids.into_iter().filter(|id| is_unsent(*id));
        let unsent: Vec<_> = unsent.filter_map(|id| backlog?.get(id)).collect();
        route.end_transfer(&unsent, refused, sent.retried, self.now);
    }

    fn propose_undeliverable(&mut self, target: &str, mut ids: Vec<EventId>, cause: &str) {
        let reason = format!("it cannot be passed on to queue {target:?}: {cause}");
        self.note(Note::DEAD, None, None, &reason);
        ids.sort_unstable();
        let change = QueueChange::Undeliverable { target, ids, reason: &reason };
        self.state.forwarder.pending_batch = self.propose(change);
    }
}

fn message(reason: NotStored) -> String {
    reason.refusal().map(|refusal| refusal.message).unwrap_or_default()
}
