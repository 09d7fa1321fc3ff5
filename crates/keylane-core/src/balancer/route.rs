//! A route: the events of an outbox that belong to one partition of one target, and which of them to send next.
//!
//! Events go oldest first. If the target refuses one because of its key or its tenant, that group is *parked*: its
//! events step aside, and are tried again later. So one full lane does not hold up the target's other keys.
//!
//! A key's events stay in order, because they pass through the lists in one direction: from `ready` to that of their
//! parked tenant, and from there to that of their parked key.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use compact_str::CompactString;

use crate::ledger::{Backlog, EventId, NotStored, OutboxEvent, Time};
use crate::limits::{TRANSFER_BYTES, TRANSFER_EVENTS};
use crate::reply_budget::Charge;
use crate::routing;

/// The pause after a refusal doubles from the first to the last. A group pauses longer, because there can be many.
const FIRST_PAUSE: Duration = Duration::from_millis(4);
const ROUTE_PAUSE: Duration = Duration::from_millis(500);
const GROUP_PAUSE: Duration = Duration::from_secs(4);
/// However many groups are parked, their retries are refused no faster than this.
const REFUSED_BYTES_PER_SECOND: u32 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    Key,
    Tenant,
}

/// A key or a tenant, by its name.
pub(super) type Group = (Scope, CompactString);

impl Scope {
    fn name_of(self, key: &str) -> &str {
        match self {
            Self::Key => key,
            Self::Tenant => routing::tenant(key),
        }
    }

    pub fn group_of(self, key: &str) -> Group {
        (self, self.name_of(key).into())
    }
}

#[derive(Default)]
pub(super) struct Route {
    /// The number of the last transfer that was answered. Without one, the next transfer is a probe.
    pub last: Option<u64>,
    pub in_flight: Option<InFlight>,
    /// The outcomes up to this number are committed.
    pub settled: u64,
    /// For each later outcome: the batch after which it is committed, and its number.
    pub settling: VecDeque<(u64, u64)>,
    /// Nothing is sent until this batch is applied.
    pub after_batch: u64,
    pub pace: Pace,
    ready: VecDeque<EventId>,
    /// By [`Scope`].
    parked: [BTreeMap<CompactString, Parked>; 2],
    /// When each parked group is tried again, unless it is among those of the transfer in flight.
    retries: BTreeSet<(Time, Group)>,
    /// No group is tried again before this time.
    next_retry: Time,
}

pub(super) struct InFlight {
    pub number: u64,
    pub ids: Vec<EventId>,
    /// The parked groups that have events among those.
    pub retried: Vec<Group>,
    pub _charge: Charge,
}

#[derive(Default)]
struct Parked {
    ids: VecDeque<EventId>,
    pace: Pace,
}

/// When a route or a group may send again, and how much. The target writes even the events that it refuses to its log,
/// so few are sent after a refusal.
pub(super) struct Pace {
    pub not_before: Time,
    pause: Duration,
    window: usize,
    /// Why the last try failed, if it did.
    error: Option<String>,
}

impl Default for Pace {
    fn default() -> Self {
        Self { not_before: Time::ZERO, pause: Duration::ZERO, window: TRANSFER_EVENTS, error: None }
    }
}

impl Pace {
    pub fn speed_up(&mut self) {
        *self = Self { window: (4 * self.window).min(TRANSFER_EVENTS), ..Self::default() };
    }

    /// `taken` is how many events got through before the refusal.
    fn slow_down(&mut self, error: String, taken: usize, longest: Duration, now: Time) {
        let pause =
            if taken > 0 { FIRST_PAUSE } else { (2 * self.pause).clamp(FIRST_PAUSE, longest) };
        *self = Self { not_before: now + pause, pause, window: 2 * taken + 1, error: Some(error) };
    }
}

/// The events of the next transfer.
#[derive(Default)]
pub(super) struct Selection {
    pub events: Vec<OutboxEvent>,
    pub bytes: usize,
    pub retried: Vec<Group>,
}

impl Selection {
    fn add(&mut self, event: &OutboxEvent) {
        self.bytes += event.slot.size() as usize + event.key.len();
        self.events.push(event.clone());
    }

    fn has_room(&self, events: usize, bytes: usize) -> bool {
        self.events.len() < events && self.bytes < bytes
    }
}

/// The groups that are to be parked, each with its error and the number of its events that got through.
pub(super) type Refusals = BTreeMap<Group, (String, usize)>;

impl Route {
    pub fn add(&mut self, id: EventId) {
        self.ready.push_back(id);
    }

    /// When there will be something to send.
    pub fn next_due(&self) -> Option<Time> {
        let first = match self.ready.is_empty() {
            true => self.retries.first()?.0.max(self.next_retry),
            false => Time::ZERO,
        };
        Some(first.max(self.pace.not_before))
    }

    /// Why events wait, if the target has refused any.
    pub fn error(&self) -> Option<String> {
        let of_group = |scope: Scope, noun: &str| {
            let mut parked = self.parked[scope as usize].iter().take(16);
            parked.find_map(|(name, it)| {
                Some(format!("{noun} {name:?}: {}", it.pace.error.as_ref()?))
            })
        };
        let of_groups =
            || of_group(Scope::Tenant, "tenant").or_else(|| of_group(Scope::Key, "key"));
        self.pace.error.clone().or_else(of_groups)
    }

    pub fn slow_down(&mut self, error: String, taken: usize, now: Time) {
        self.pace.slow_down(error, taken, ROUTE_PAUSE, now);
    }

    /// The group to park for an event that the target has refused, unless the reason concerns the whole queue.
    pub fn group_to_park(&self, key: &str, reason: NotStored) -> Option<Group> {
        let scope = match reason {
            NotStored::TenantFull if !self.parked[Scope::Key as usize].contains_key(key) => {
                Scope::Tenant
            }
            NotStored::TenantFull | NotStored::KeyFull | NotStored::KeyBanned(_) => Scope::Key,
            _ => return None,
        };
        Some(scope.group_of(key))
    }

    /// Takes the events for the next transfer. Parked groups get at most half of it.
    pub fn select(&mut self, backlog: &Backlog, now: Time) -> Selection {
        let (mut selection, window) = (Selection::default(), self.pace.window);
        let has_room = |it: &Selection| it.has_room(window.div_ceil(2), TRANSFER_BYTES / 2);
        let is_due = |(due, _): &(Time, Group)| (*due).max(self.next_retry) <= now;
        while has_room(&selection) && self.retries.first().is_some_and(is_due) {
            let (_, (scope, name)) = self.retries.pop_first().expect("a first one");
            let mut parked = self.parked[scope as usize].remove(&name).expect("a parked group");
            for _ in 0..parked.pace.window {
                let Some(id) = parked.ids.pop_front_if(|_| has_room(&selection)) else { break };
                let Some(event) = backlog.get(id) else { continue };
                match self.parked[Scope::Key as usize].get_mut(&event.key) {
                    Some(of_key) => of_key.ids.push_back(id),
                    None => selection.add(event),
                }
            }
            self.parked[scope as usize].insert(name.clone(), parked);
            selection.retried.push((scope, name));
        }
        for _ in 0..TRANSFER_EVENTS {
            let next = self.ready.pop_front_if(|_| selection.has_room(window, TRANSFER_BYTES));
            let Some(id) = next else { break };
            // An earlier leader may have sent it.
            let Some(event) = backlog.get(id) else { continue };
            match self.first_parked([Scope::Tenant, Scope::Key], &event.key) {
                Some(parked) => parked.ids.push_back(id),
                None => selection.add(event),
            }
        }
        if self.ready.is_empty() {
            self.ready.shrink_to(64);
        }
        selection
    }

    #[inline]
    fn first_parked(&mut self, scopes: [Scope; 2], key: &str) -> Option<&mut Parked> {
        let is_parked = |scope: &Scope| {
            let parked = &self.parked[*scope as usize];
            !parked.is_empty() && parked.contains_key(scope.name_of(key))
        };
        let scope = scopes.into_iter().find(is_parked)?;
        self.parked[scope as usize].get_mut(scope.name_of(key))
    }

    /// Takes about `limit` events, whether they are parked or not.
    pub fn take_any(&mut self, limit: usize) -> Vec<EventId> {
        let mut ids = Vec::new();
        while ids.len() < limit
            && let Some((_, (scope, name))) = self.retries.pop_first()
        {
            ids.extend(self.parked[scope as usize].remove(&name).into_iter().flat_map(|it| it.ids));
        }
        ids.extend(self.ready.drain(..limit.min(self.ready.len())));
        ids
    }

    /// Ends a transfer. `unsent` are the events that must be sent again, in the order in which they were sent.
    pub fn end_transfer(
        &mut self,
        unsent: &[&OutboxEvent],
        refusals: Refusals,
        retried: Vec<Group>,
        now: Time,
    ) {
        let mut groups: BTreeSet<_> = retried.into_iter().collect();
        for (scope, name) in groups.iter().filter(|group| !refusals.contains_key(group)) {
            self.parked[*scope as usize].get_mut(name).expect("a parked group").pace.speed_up();
        }
        if groups.iter().any(|group| refusals.contains_key(group)) {
            let bytes: u32 = unsent.iter().map(|it| it.slot.size() + it.key.len() as u32).sum();
            self.next_retry = now + Duration::from_secs(bytes.into()) / REFUSED_BYTES_PER_SECOND;
        }
        for ((scope, name), (error, taken)) in refusals {
            let parked = self.parked[scope as usize].entry(name.clone()).or_default();
            parked.pace.slow_down(error, taken, GROUP_PAUSE, now);
            groups.insert((scope, name));
        }
        for event in unsent.iter().rev() {
            match self.first_parked([Scope::Key, Scope::Tenant], &event.key) {
                Some(parked) => parked.ids.push_front(event.id()),
                None => self.ready.push_front(event.id()),
            }
        }
        for (scope, name) in groups {
            let all = &mut self.parked[scope as usize];
            match &all[&name] {
                parked if parked.ids.is_empty() => _ = all.remove(&name),
                parked => _ = self.retries.insert((parked.pace.not_before.max(now), (scope, name))),
            }
        }
    }
}
