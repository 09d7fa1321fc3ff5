//! A lane: the unfinished events of one key, with that key's state, ban and retry state.
//!
//! A lane has one list of events for each priority, sorted by id.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::key::OwnedKey;
use super::marks::Marks;
use super::slots::Slots;
use super::{
    Claim, Claims, Digest, EventId, EventRef, Key, LanePosition, Mark, Order, RetryState, Slot,
    Time, Wait,
};
use crate::limits::TOP_PRIORITY;

pub const PRIORITIES: usize = TOP_PRIORITY as usize + 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lane {
    key: OwnedKey,
    /// The events of priority 0.
    events: Slots,
    bytes: u64,
    extra: Option<Box<Extra>>,
}

/// The fields that most lanes do not need. They are boxed to keep a plain lane small.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Extra {
    /// The events of priority 1 and up. The last list is never empty.
    higher: Vec<Slots>,
    pub retry_state: Option<Box<RetryState>>,
    /// The key's state, and when it was set.
    pub state: Option<(Bytes, Time)>,
    pub banned_until: Time,
    /// With `on_loss = drop`: the events that may have been sent.
    pub taken: LanePosition,
    /// The events that a handler may have seen. A checkpoint stores this in a separate item.
    #[serde(skip)]
    pub sent: LanePosition,
    /// These two are also in separate items.
    #[serde(skip)]
    pub claims: Option<Box<Claims>>,
    #[serde(skip)]
    pub marks: Option<Box<Marks>>,
}

/// What had happened to an event before it moved to a new partition. Most have none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Past {
    pub retry_state: Option<RetryState>,
    pub was_sent: bool,
    /// How often it has been claimed, and when it first was.
    pub receives: Option<(u32, Time)>,
    pub mark: Option<Mark>,
}

impl Lane {
    pub(super) fn new(key: Key<'_>) -> Self {
        Self { key: OwnedKey::new(key), events: Slots::default(), bytes: 0, extra: None }
    }

    pub fn key(&self) -> Key<'_> {
        self.key.get()
    }

    /// How many events are unfinished.
    pub fn depth(&self) -> usize {
        self.events.len() + self.higher().iter().map(|list| list.len()).sum::<usize>()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The highest priority among its events.
    pub fn top_priority(&self) -> u8 {
        self.higher().len() as u8
    }

    /// Whether the lane holds nothing at all, so that it can be freed.
    pub fn is_vacant(&self) -> bool {
        self.events.is_empty() && self.extra.is_none()
    }

    pub fn retry_state(&self) -> Option<&RetryState> {
        self.extra.as_ref()?.retry_state.as_deref()
    }

    /// The dead letter's reason, if an operator skips the first event now.
    pub fn skip_reason(&self) -> String {
        match self.retry_state().filter(|retry| !retry.reason.is_empty()) {
            Some(retry_state) => format!("skipped by an operator, after: {}", retry_state.reason),
            None => "skipped by an operator".to_owned(),
        }
    }

    pub fn is_held(&self) -> bool {
        self.retry_state().is_some_and(|retry| matches!(retry.wait, Wait::Hold { .. }))
    }

    /// The key's state, unless it is older than `ttl`.
    pub fn state(&self, ttl: Option<Duration>, now: Time) -> Option<&Bytes> {
        let (state, set) = self.extra.as_ref()?.state.as_ref()?;
        (now < set.after(ttl)).then_some(state)
    }

    pub fn banned_until(&self) -> Time {
        self.extra.as_ref().map_or(Time::ZERO, |extra| extra.banned_until)
    }

    pub fn taken(&self) -> Option<&LanePosition> {
        Some(&self.extra.as_ref()?.taken).filter(|taken| !taken.is_empty())
    }

    pub(super) fn sent(&self) -> Option<&LanePosition> {
        Some(&self.extra.as_ref()?.sent).filter(|sent| !sent.is_empty())
    }

    pub fn claims(&self) -> Option<&Claims> {
        self.extra.as_ref()?.claims.as_deref()
    }

    #[inline]
    pub(super) fn marks(&self) -> Option<&Marks> {
        self.extra.as_ref()?.marks.as_deref()
    }

    /// Whether something later can replace any of its events.
    #[inline]
    pub fn has_marks(&self) -> bool {
        self.marks().is_some()
    }

    pub fn mark_of(&self, event: EventRef) -> Option<Mark> {
        self.marks()?.of(event)
    }

    /// The events that a newer one of their type has superseded, if there are any.
    #[inline]
    pub fn superseded(&self) -> Option<&BTreeSet<EventRef>> {
        Some(self.marks()?.superseded()).filter(|events| !events.is_empty())
    }

    pub(super) fn receive_attempt(&self) -> Option<Digest> {
        Some(self.claims()?.attempt?.id)
    }

    /// Whether the log says that a handler may have seen this event.
    pub fn was_sent(&self, event: EventRef) -> bool {
        self.extra.as_ref().is_some_and(|extra| {
            extra.sent.covers(event)
                || extra.retry_state.as_ref().is_some_and(|it| it.event == event)
                || extra.claims.as_ref().is_some_and(|it| it.get(event.id).is_some())
        })
    }

    /// Whether the lane still holds an expired state or ban.
    pub fn needs_cleanup(&self, state_ttl: Option<Duration>, now: Time) -> bool {
        self.extra.as_ref().is_some_and(|extra| {
            (extra.state.is_some() && self.state(state_ttl, now).is_none())
                || (Time::ZERO < extra.banned_until && extra.banned_until <= now)
        })
    }

    /// The lane's events in the order that they are delivered.
    pub fn events(&self, order: Order) -> Events<'_> {
        Events { lane: self, order, passed: [0; PRIORITIES] }
    }

    /// The lane's events after `position`, in the order that they are delivered.
    pub fn events_after(&self, order: Order, position: &LanePosition) -> Events<'_> {
        let mut events = self.events(order);
        for last in &position.0 {
            if let Some(list) = self.list(last.priority) {
                events.passed[usize::from(last.priority)] = list.count_through(last.id) as u32;
            }
        }
        events
    }

    /// The position just after all events with an id up to `id`.
    pub fn through(&self, id: EventId) -> LanePosition {
        (0..=self.top_priority()).map(|priority| EventRef { id, priority }).collect()
    }

    pub fn contains(&self, id: EventId) -> bool {
        self.lists().any(|list| list.find(id).is_some())
    }

    /// The events before a position, sorted by id.
    pub fn events_before(&self, position: &LanePosition) -> Vec<(EventRef, Slot)> {
        let of_priority = |(list, priority): (&Slots, u8)| {
            let events = list.iter().map(|slot| (EventRef { id: slot.id(), priority }, slot));
            events.take_while(|(event, _)| position.covers(*event)).collect::<Vec<_>>()
        };
        let mut events: Vec<_> = self.lists().zip(0..).flat_map(of_priority).collect();
        events.sort_by_key(|(event, _)| event.id);
        events
    }

    /// Finds the event for which `rank` returns `wanted`. The rank must rise with the id.
    pub(super) fn search(&self, wanted: u64, rank: impl Fn(EventId) -> u64) -> Option<EventId> {
        self.lists().find_map(|list| {
            let id = list.get(list.count_while(|id| rank(id) < wanted))?.id();
            (rank(id) == wanted).then_some(id)
        })
    }

    /// The lowest id among its events.
    pub fn lowest_id(&self) -> Option<EventId> {
        self.lists().filter_map(|list| list.front()).map(|slot| slot.id()).min()
    }

    /// The marks of the named timers' events from this id on.
    pub fn timer_marks(&self, id: EventId) -> impl Iterator<Item = Mark> {
        let marks = self.marks().into_iter().flat_map(move |marks| marks.starting_at(id));
        marks.filter(|mark| matches!(mark, Mark::Timer(_)))
    }

    pub fn slot(&self, event: EventRef) -> Option<Slot> {
        self.list(event.priority)?.find(event.id)
    }

    /// About how many events wait for a delay. It is exact if they all had the same delay.
    pub fn delayed(&self, now: Time) -> usize {
        self.lists().map(|list| list.count_due_after(now)).sum()
    }

    /// When the event that has waited longest became due.
    pub fn oldest(&self) -> Option<Time> {
        self.lists().filter_map(|list| list.front()).map(|slot| slot.due()).min()
    }

    /// When the event that was added last became due.
    pub fn newest(&self) -> Option<Time> {
        self.lists().filter_map(|list| list.back()).map(|slot| slot.due()).max()
    }

    /// Starts loading its newest event of priority 0 into the CPU cache.
    #[inline]
    pub(super) fn prefetch_back(&self) {
        self.events.prefetch(self.events.len().saturating_sub(1));
    }

    /// Starts loading its oldest event of priority 0 into the CPU cache.
    #[inline]
    pub(super) fn prefetch_front(&self) {
        self.events.prefetch(0);
    }

    /// Every event, in no particular order.
    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> {
        self.lists().flat_map(|list| list.iter())
    }

    /// Estimates the heap memory that the lane uses beyond its slots and its fixed size.
    pub fn overhead(&self) -> usize {
        let key = self.key().as_str().len();
        let extra = self.extra.as_ref().map_or(0, |extra| {
            size_of::<Extra>()
                + extra.higher.len() * size_of::<Slots>()
                + extra.state.as_ref().map_or(0, |(state, _)| state.len())
                + extra
                    .retry_state
                    .as_ref()
                    .map_or(0, |it| size_of::<RetryState>() + it.reason.len())
                + extra.claims.as_ref().map_or(0, |it| (1 + it.list.len()) * size_of::<Claims>())
                + extra.marks.as_ref().map_or(0, |marks| marks.memory())
        });
        extra + if key > size_of::<OwnedKey>() { key } else { 0 }
    }

    /// Checks the lane's invariants. A lane that was read from a file may violate them.
    pub(super) fn is_consistent(&self) -> bool {
        let leads = |last: EventRef| {
            self.list(last.priority).and_then(|list| list.front()).map(|slot| slot.id())
                == Some(last.id)
        };
        self.higher().len() < PRIORITIES
            && self.higher().last().is_none_or(|list| !list.is_empty())
            && self.retry_state().is_none_or(|retry| leads(retry.event))
            && self.has_valid_marks()
            && self.bytes == self.slots().map(|slot| u64::from(slot.size())).sum::<u64>()
    }

    pub(super) fn has_valid_marks(&self) -> bool {
        self.marks().is_none_or(|marks| marks.events().all(|event| self.slot(event).is_some()))
    }

    pub(super) fn push(&mut self, priority: u8, slot: Slot) {
        self.bytes += u64::from(slot.size());
        let Some(index) = usize::from(priority.min(TOP_PRIORITY)).checked_sub(1) else {
            return self.events.push(slot);
        };
        let higher = &mut self.extra.get_or_insert_default().higher;
        if higher.len() <= index {
            higher.resize_with(index + 1, Slots::default);
        }
        higher[index].push(slot);
    }

    /// Adds events, each with its priority, behind all that have lower ids than `id` and before the others.
    pub(super) fn insert_before(&mut self, id: EventId, events: &[(u8, Slot, Option<&Past>)]) {
        let priorities = 0..=self.top_priority();
        let later = priorities.filter_map(|it| Some((it, self.list_mut(it)?.split_off(id))));
        let later: Vec<_> = later.filter(|(_, slots)| !slots.is_empty()).collect();
        events.iter().for_each(|(priority, slot, _)| self.push(*priority, *slot));
        for (priority, slots) in later {
            let list = self.list_mut(priority).expect("they came from it");
            slots.into_iter().for_each(|slot| list.push(slot));
        }

        let mut marks = Vec::new();
        for &(priority, slot, past) in events {
            let Some(Past { retry_state, was_sent, receives, mark }) = past else { continue };
            let event = EventRef { id: slot.id(), priority: priority.min(TOP_PRIORITY) };
            let extra = self.extra.get_or_insert_default();
            if let Some(retry_state) = retry_state {
                extra.retry_state = Some(Box::new(RetryState { event, ..retry_state.clone() }));
            }
            if *was_sent {
                extra.sent.pass(event);
            }
            if let Some((receives, first_receive)) = *receives {
                let claim = Claim { event, token: 0, until: Time::ZERO, receives, first_receive };
                extra.claims.get_or_insert_default().list.push(claim);
            }
            marks.extend(mark.map(|mark| (event, mark)));
        }
        if !marks.is_empty() {
            self.extra.get_or_insert_default().marks.get_or_insert_default().insert(marks);
        }
        self.normalize();
    }

    /// Sets the body size of the first event of this priority.
    pub(super) fn resize_first(&mut self, priority: u8, size: u32) {
        let Some(list) = self.list_mut(priority) else { return };
        let Some(old) = list.front() else { return };
        let new = old.with_size(size);
        list.set(0, new);
        self.bytes = self.bytes - u64::from(old.size()) + u64::from(new.size());
    }

    /// Marks the event that was pushed last.
    pub(super) fn mark(&mut self, event: EventRef, mark: Mark) {
        self.extra.get_or_insert_default().marks.get_or_insert_default().add(event, mark);
    }

    /// Removes the events before a position, and returns how many there were.
    pub(super) fn finish(&mut self, position: &LanePosition) -> usize {
        let (mut count, mut bytes) = (0, 0);
        let mut marks = self.extra.as_mut().and_then(|extra| extra.marks.take());
        for &EventRef { id, priority } in &position.0 {
            let Some(list) = self.list_mut(priority) else { continue };
            list.remove_through(id, |slot| {
                count += 1;
                bytes += u64::from(slot.size());
                if let Some(marks) = &mut marks {
                    marks.remove(EventRef { id: slot.id(), priority });
                }
            });
        }
        if let Some(extra) = &mut self.extra {
            extra.marks = marks;
        }
        self.bytes -= bytes;
        self.normalize();
        count
    }

    /// Removes these events from wherever they are, and returns them with their priorities.
    pub(super) fn remove(&mut self, events: &[EventRef]) -> Vec<(u8, Slot)> {
        let mut removed = Vec::new();
        for priority in 0..=self.top_priority() {
            let mut ids: Vec<_> =
                events.iter().filter(|it| it.priority == priority).map(|it| it.id).collect();
            ids.sort_unstable();
            if let Some(list) = self.list_mut(priority) {
                list.remove(&ids, |slot| removed.push((priority, slot)));
            }
        }
        if let Some(marks) = self.extra.as_mut().and_then(|extra| extra.marks.as_mut()) {
            for &(priority, slot) in &removed {
                marks.remove(EventRef { id: slot.id(), priority });
            }
        }
        self.bytes -= removed.iter().map(|(_, slot)| u64::from(slot.size())).sum::<u64>();
        self.normalize();
        removed
    }

    /// Removes every event, and returns how many there were.
    pub(super) fn clear(&mut self) -> u64 {
        let count = self.depth() as u64;
        (self.events, self.bytes) = (Slots::default(), 0);
        self.edit(|extra| (extra.higher, extra.marks) = (Vec::new(), None));
        count
    }

    pub(super) fn edit(&mut self, change: impl FnOnce(&mut Extra)) {
        change(self.extra.get_or_insert_default());
        self.normalize();
    }

    /// Drops the retry state, positions and claims of events that have left the lane, and frees `extra` if it is
    /// empty.
    fn normalize(&mut self) {
        let Some(mut extra) = self.extra.take() else { return };
        while extra.higher.pop_if(|list| list.is_empty()).is_some() {}
        let list = |priority: u8| match priority {
            0 => Some(&self.events),
            _ => extra.higher.get(usize::from(priority) - 1),
        };
        let first = |priority| list(priority)?.front().map(|slot| slot.id());
        extra.claims.take_if(|claims| {
            claims
                .retain(|event| list(event.priority).is_some_and(|it| it.find(event.id).is_some()));
            claims.list.is_empty()
        });
        extra.marks.take_if(|marks| marks.is_empty());
        extra.retry_state.take_if(|retry| first(retry.event.priority) != Some(retry.event.id));
        for position in [&mut extra.taken, &mut extra.sent] {
            position.0.retain(|last| first(last.priority).is_some_and(|first| first <= last.id));
        }
        self.extra = (*extra != Extra::default()).then_some(extra);
    }

    fn higher(&self) -> &[Slots] {
        self.extra.as_ref().map_or(&[], |extra| &extra.higher)
    }

    fn lists(&self) -> impl Iterator<Item = &Slots> {
        std::iter::once(&self.events).chain(self.higher())
    }

    fn list(&self, priority: u8) -> Option<&Slots> {
        match priority {
            0 => Some(&self.events),
            _ => self.higher().get(usize::from(priority) - 1),
        }
    }

    fn list_mut(&mut self, priority: u8) -> Option<&mut Slots> {
        match priority {
            0 => Some(&mut self.events),
            _ => self.extra.as_mut()?.higher.get_mut(usize::from(priority) - 1),
        }
    }
}

/// An iterator over a lane's events, in delivery order.
#[derive(Clone)]
pub struct Events<'a> {
    lane: &'a Lane,
    order: Order,
    passed: [u32; PRIORITIES],
}

impl Events<'_> {
    /// How many events the iterator has passed.
    pub fn passed(&self) -> u32 {
        self.passed.iter().sum()
    }

    /// Loads the next `count` events of priority 0 into the CPU cache.
    pub fn warm(&self, count: usize) {
        let (slots, first) = (&self.lane.events, self.passed[0] as usize);
        let lines = (first..slots.len().min(first + count)).step_by(64 / size_of::<Slot>());
        lines.for_each(|at| slots.prefetch(at));
    }

    /// The highest priority among the remaining events.
    pub fn top_priority(&self) -> Option<u8> {
        (0..=self.lane.top_priority()).rev().find(|&priority| self.head(priority).is_some())
    }

    /// Skips this event if it is the next one of its priority, even if it is not next in delivery order.
    pub fn pass_event(&mut self, id: EventId) -> Option<(EventRef, Slot)> {
        let heads = (0..=self.lane.top_priority()).filter_map(|it| Some((it, self.head(it)?)));
        let (priority, slot) = { heads }.find(|(_, slot)| slot.id() == id)?;
        self.passed[usize::from(priority)] += 1;
        Some((EventRef { id, priority }, slot))
    }

    fn head(&self, priority: u8) -> Option<Slot> {
        self.lane.list(priority)?.get(self.passed[usize::from(priority)] as usize)
    }

    fn next_priority(&self) -> Option<u8> {
        if self.lane.top_priority() == 0 {
            return Some(0);
        }
        // A failed event stays first, even if an event of higher priority has arrived since.
        let failed = self.lane.retry_state().map(|retry| retry.event.priority);
        failed.filter(|&priority| self.passed[usize::from(priority)] == 0).or_else(|| {
            match self.order {
                Order::Priority => self.top_priority(),
                Order::Fifo => {
                    let heads = (0..=self.lane.top_priority())
                        .filter_map(|it| Some((self.head(it)?.id(), it)));
                    heads.min().map(|(_, priority)| priority)
                }
            }
        })
    }
}

impl Iterator for Events<'_> {
    type Item = (EventRef, Slot);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let priority = self.next_priority()?;
        let slot = self.head(priority)?;
        self.passed[usize::from(priority)] += 1;
        Some((EventRef { id: slot.id(), priority }, slot))
    }
}
