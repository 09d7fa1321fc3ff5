//! Applies a push: detects duplicates, refuses events that do not fit, and stores the rest.

use std::collections::BTreeSet;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::dedup;
use super::lanes::{Guesses, WARM_BATCH};
use super::receipt::Producer;
use super::{
    BatchNumber, Code, DeadLetter, Digest, EventId, EventRef, Key, Lane, LaneId, Mark, NewTimer,
    NotStored, Order, Push, PushedEvent, Queue, Receipt, Refusal, Size, Slot, Time,
};
use crate::limits::{PRODUCERS, SOURCES};

/// What a push would add to a queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct PushSize {
    pub events: u64,
    pub bytes: u64,
    pub dedup_ids: u64,
}

impl PushSize {
    pub fn plus(self, event: &PushedEvent<'_>) -> Self {
        Self {
            events: self.events + 1,
            bytes: self.bytes + u64::from(event.size),
            dedup_ids: self.dedup_ids + u64::from(digest(event).is_some()),
        }
    }
}

/// Where pushed events come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Producer,
    /// Another queue's outbox.
    Outbox,
    /// The outbox of the queue itself, on any of its partitions.
    Itself,
}

impl Origin {
    pub fn of_transfer(sender: &str, target: &str) -> Self {
        if sender == target { Self::Itself } else { Self::Outbox }
    }
}

fn digest(event: &PushedEvent<'_>) -> Option<Digest> {
    event.options.as_ref()?.dedup
}

/// Hashes of the event's key and source. If the event is refused, later events with one of these hashes are refused
/// too, so that they cannot overtake it. A hash collision only causes a needless retry.
fn ordering_hashes(event: &PushedEvent<'_>) -> impl Iterator<Item = u64> {
    let key = Some(event.key)
        .filter(|key| !key.is_empty())
        .map(|key| xxh3_64_with_seed(key.as_bytes(), 0));
    let source = event.options.as_ref().and_then(|options| options.position);
    key.into_iter().chain(source.map(|(source, _)| xxh3_64_with_seed(source.as_bytes(), 1)))
}

impl Queue {
    /// Checks that the queue has room for a push. The error names the limit that it would exceed.
    pub fn check_room(&self, push_size: PushSize, origin: Origin) -> Result<(), Refusal> {
        if self.has_room(push_size, origin) {
            return Ok(());
        }
        let (settings, (events, bytes)) = (&self.settings, self.room_used(origin));
        let (usage, limit, never_fits) = if events + push_size.events > settings.max_pending {
            (
                format!("{events} of {} events", settings.max_pending),
                "max_pending",
                push_size.events > settings.max_pending,
            )
        } else if bytes + push_size.bytes > settings.max_bytes.0 {
            (
                format!("{} of {}", Size(bytes), settings.max_bytes),
                "max_bytes",
                push_size.bytes > settings.max_bytes.0,
            )
        } else {
            let usage = format!("{} of {} dedup ids", self.dedup.count(), settings.max_dedup_ids);
            (usage, "max_dedup_ids", push_size.dedup_ids > settings.max_dedup_ids)
        };
        let remedy = match limit {
            _ if never_fits => "push less at once",
            "max_dedup_ids" => "shorten dedup_window",
            _ if self.outbox.size().events > self.lanes.totals().events => {
                "see which targets its outbox waits for with `keylane queue show`"
            }
            _ if self.dead.count() > 0 => "add workers, purge its dead letters",
            _ => "add workers",
        };
        let message =
            format!("queue {:?} is full ({usage}): {remedy}, or raise {limit}", self.name);
        let refusal = Refusal::new(Code::QueueFull, message);
        Err(Refusal { retry_after: refusal.retry_after.filter(|_| !never_fits), ..refusal })
    }

    /// Whether this batch was stored before, so that it needs no room.
    pub fn has_stored(&self, number: BatchNumber) -> bool {
        self.last_batch(number.producer).is_some_and(|last| number.sequence <= last)
    }

    /// The number of a producer's last batch, if it is remembered.
    pub fn last_batch(&self, producer: [u8; 16]) -> Option<u64> {
        self.producers.get(&producer).map(|producer| producer.sequence)
    }

    /// The events and bytes that count toward `max_pending` and `max_bytes`.
    ///
    /// Emitted events do not count against the events of an outbox, or a queue that emits to itself could be full
    /// for ever. Fan-out has no such cycles.
    #[inline]
    fn room_used(&self, origin: Origin) -> (u64, u64) {
        let (events, bytes, outbox) =
            (self.stored_events(), self.stored_bytes(), self.outbox.size());
        match origin == Origin::Itself || (origin == Origin::Outbox && !self.settings.has_fan_out())
        {
            true => (events - outbox.events, bytes - outbox.bytes),
            false => (events, bytes),
        }
    }

    #[inline]
    fn has_room(&self, push_size: PushSize, origin: Origin) -> bool {
        let (events, bytes) = self.room_used(origin);
        events + push_size.events <= self.settings.max_pending
            && bytes + push_size.bytes <= self.settings.max_bytes.0
            && (push_size.dedup_ids == 0
                || self.dedup.count() + push_size.dedup_ids <= self.settings.max_dedup_ids)
    }

    pub(super) fn push(
        &mut self,
        push: &Push<'_>,
        timers: &[(u32, NewTimer<'_>)],
        first_id: EventId,
        now: Time,
        touched: &mut Vec<LaneId>,
    ) -> Result<Receipt, Refusal> {
        self.expire_dedup_ids(push, now);
        if let Some(number) = push.number {
            let producer = self.producers.get(&number.producer).map(|it| &**it);
            if let Some(receipt) = Producer::check(producer, number)? {
                return Ok(receipt.clone());
            }
            if producer.is_none() && self.producers.len() >= PRODUCERS {
                return Err(self.too_many(
                    PRODUCERS,
                    "producers in the last hour: keep a producer for longer",
                ));
            }
        } else {
            // A push without a batch number is all or nothing. A numbered batch is stored as far as it fits,
            // because its producer can resend the rest.
            let new = push.events.iter().filter(|event| self.duplicate(event, now).is_none());
            self.check_room(
                new.fold(PushSize::default(), |size, event| self.add_size(size, event)),
                Origin::Producer,
            )?;
        }
        let sources =
            push.events.iter().filter_map(|event| Some(event.options.as_ref()?.position?.0));
        let new_sources: BTreeSet<_> =
            sources.filter(|source| !self.sources.contains_key(*source)).collect();
        if self.sources.len() + new_sources.len() > SOURCES {
            return Err(
                self.too_many(SOURCES, "sources: use one for each partition, or another queue")
            );
        }

        let (receipt, refused) =
            self.store_all(push, timers, Origin::Producer, first_id, now, touched);
        if let Some(number) = push.number {
            let known =
                self.producers.get(&number.producer).map_or(0, |producer| producer.memory());
            let producer = Arc::make_mut(self.producers.entry(number.producer).or_default());
            producer.stored(number, receipt.clone(), refused.into_iter().collect(), now);
            self.producer_memory = self.producer_memory + producer.memory() - known;
        }
        Ok(receipt)
    }

    /// Expiring two dedup ids for each new event keeps up with them, and bounds the work of one push.
    pub(super) fn expire_dedup_ids(&mut self, push: &Push<'_>, now: Time) {
        self.dedup.expire(self.settings.dedup_window, now, 2 * push.events.len());
    }

    /// Stores as many of the events as it may. Also returns the [`ordering_hashes`] of those that it refuses.
    pub(super) fn store_all(
        &mut self,
        push: &Push<'_>,
        mut timers: &[(u32, NewTimer<'_>)],
        origin: Origin,
        first_id: EventId,
        now: Time,
        touched: &mut Vec<LaneId>,
    ) -> (Receipt, BTreeSet<u64>) {
        let earlier = push
            .number
            .and_then(|it| Some(self.producers.get(&it.producer)?.refused_since(it.seen)));
        let mut blocked: BTreeSet<_> = earlier.into_iter().flatten().collect();
        let mut receipt = Receipt { first_id, ..Receipt::default() };
        let (mut refused, mut full, mut guesses) = (BTreeSet::new(), false, Guesses::new());
        for (position, event) in (0..).zip(&push.events) {
            if (position as usize).is_multiple_of(WARM_BATCH) {
                let next = push.events[position as usize..].iter().take(WARM_BATCH);
                self.dedup.warm(next.clone().filter_map(digest));
                guesses = self.lanes.warm(next.map(|event| event.key));
            }
            let timer = match timers {
                [(at, timer), rest @ ..] if *at == position => {
                    Some(timer).inspect(|_| timers = rest)
                }
                _ => None,
            };
            let outcome = if let Some(duplicate) = self.duplicate(event, now) {
                Err(duplicate)
            } else if !blocked.is_empty()
                && ordering_hashes(event).any(|order| blocked.contains(&order))
            {
                Err(NotStored::BehindRefused)
            } else if full {
                Err(NotStored::QueueFull)
            } else {
                let id = EventId(first_id.0 + u64::from(position));
                let guess = guesses[position as usize % WARM_BATCH];
                self.check_size(event, origin)
                    .and_then(|()| self.store((event, timer), origin, id, guess, now, touched))
            };
            let Err(reason) = outcome else { continue };
            receipt.not_stored.push((position, reason));
            full |= reason == NotStored::QueueFull;
            // An outbox does not send an event again after a final refusal, so later ones need not wait for it.
            let is_done = origin != Origin::Producer && reason.is_final();
            if !is_done && !matches!(reason, NotStored::Duplicate(_)) {
                blocked.extend(ordering_hashes(event));
                refused.extend(ordering_hashes(event));
            }
        }
        (receipt, refused)
    }

    pub(super) fn too_many(&self, limit: usize, what: &str) -> Refusal {
        Refusal::new(
            Code::QueueFull,
            format!("queue {:?} has reached its limit of {limit} {what}", self.name),
        )
    }

    fn duplicate(&self, event: &PushedEvent<'_>, now: Time) -> Option<NotStored> {
        let options = event.options.as_ref()?;
        let original = options
            .dedup
            .and_then(|digest| self.dedup.original(digest, self.settings.dedup_window, now));
        let replayed = options.position.is_some_and(|(source, offset)| {
            self.sources.get(source).is_some_and(|last| offset <= *last)
        });
        (original.is_some() || replayed).then_some(NotStored::Duplicate(original))
    }

    /// Adds an event to `size`. One that is fanned out counts once for each target.
    #[inline]
    fn add_size(&self, size: PushSize, event: &PushedEvent<'_>) -> PushSize {
        let copies = self.settings.fan_out_of(event.kind).len().saturating_sub(1) as u64;
        let size = size.plus(event);
        PushSize {
            events: size.events + copies,
            bytes: size.bytes + copies * u64::from(event.size),
            ..size
        }
    }

    /// Checks that the queue has room for one more event.
    #[inline]
    pub(super) fn check_size(
        &self,
        event: &PushedEvent<'_>,
        origin: Origin,
    ) -> Result<(), NotStored> {
        if u64::from(event.size) > self.settings.max_bytes.0.min(self.settings.max_bytes_per_key.0)
        {
            return Err(NotStored::TooLarge);
        }
        match self.has_room(self.add_size(PushSize::default(), event), origin) {
            true => Ok(()),
            false => Err(NotStored::QueueFull),
        }
    }

    /// Stores an event that has passed [`Self::check_size`], unless its key refuses it.
    #[inline]
    pub(super) fn store(
        &mut self,
        (event, timer): (&PushedEvent<'_>, Option<&NewTimer<'_>>),
        origin: Origin,
        id: EventId,
        guess: LaneId,
        now: Time,
        touched: &mut Vec<LaneId>,
    ) -> Result<(), NotStored> {
        let (options, size) = (event.options.as_ref(), u64::from(event.size));
        let delay = options.map(|options| options.delay).unwrap_or_default();
        let slot = Slot::new(id, self.class_of(event.kind), event.size, now, delay);

        if let Some(reason) = options.and_then(|options| options.dead_reason) {
            let (key, reason) = (event.key.into(), reason.into());
            let priority = self.priority_of(event.kind);
            self.dead.insert(DeadLetter { key, slot, priority, attempts: 0, reason, died: now });
        } else if let Some(timer) = timer {
            self.check_key(event.key, now)?;
            self.check_timers_of_tenant(event.key, timer.name)?;
            self.set_timer(event.key, event.size, timer, id, now, touched);
        } else if !self.settings.fan_out_of(event.kind).is_empty() {
            self.check_key(event.key, now)?;
            self.fan_out(event.key, event.kind, slot, now);
        } else {
            let lane = self.lanes.open_guessed(Key::of(event.key, id), Some(guess));
            // The lane is touched even if it refuses the event, so that it is freed if it is new.
            if touched.last() != Some(&lane) {
                touched.push(lane);
            }
            match origin {
                // The full lane may be that of a key which waits for this very event to leave the outbox.
                Origin::Itself => check_ban(&self.lanes[lane], now)?,
                Origin::Producer | Origin::Outbox => self.check_lane(lane, size, now)?,
            }
            self.append(lane, event.kind, slot, None);
        }

        if let Some(digest) = digest(event) {
            self.dedup.insert(dedup::Entry::new(digest, event.key, id, now));
        }
        if let Some((source, offset)) = options.and_then(|options| options.position) {
            Arc::make_mut(&mut self.sources).insert(source.into(), offset);
        }
        Ok(())
    }

    /// Whether the queue, the key's lane and its tenant accept an event of this size now.
    pub fn accepts(&self, key: &str, size: u64, now: Time) -> bool {
        let lane = self.lanes.find(Key::Named(key));
        let tenant = self.lanes.tenants().find(crate::routing::tenant(key));
        let pending = tenant.map_or(0, |id| self.lanes.tenants()[id].pending());
        size <= self.settings.max_bytes_per_key.0
            && self.has_room(PushSize { events: 1, bytes: size, dedup_ids: 0 }, Origin::Producer)
            && self.tenant_settings(tenant).max_pending.is_none_or(|limit| pending < limit)
            && lane.is_none_or(|lane| self.check_lane(lane, size, now).is_ok())
    }

    /// Checks that a key accepts an event that does not join its lane.
    fn check_key(&self, key: &str, now: Time) -> Result<(), NotStored> {
        self.lanes.find(Key::Named(key)).map_or(Ok(()), |lane| check_ban(&self.lanes[lane], now))
    }

    /// Checks that a key's tenant may have one more timer. Its timers are counted apart from its events, so that they
    /// never keep out the event whose handler would cancel them.
    fn check_timers_of_tenant(&self, key: &str, name: &str) -> Result<(), NotStored> {
        let tenant = crate::routing::tenant(key);
        let limit = self.tenant_settings(self.lanes.tenants().find(tenant)).max_pending;
        let is_full =
            |limit| self.timers.count() >= limit && self.timers.count_of_tenant(tenant) >= limit;
        let replaces = || !name.is_empty() && self.timers.has_named(key, name);
        match !key.is_empty() && limit.is_some_and(is_full) && !replaces() {
            true => Err(NotStored::TenantFull),
            false => Ok(()),
        }
    }

    /// Checks that a lane and its tenant accept one more event of this size.
    #[inline]
    fn check_lane(&self, id: LaneId, size: u64, now: Time) -> Result<(), NotStored> {
        let (lane, tenants) = (&self.lanes[id], self.lanes.tenants());
        check_ban(lane, now)?;
        let (depth, tenant) = (lane.depth() as u64, tenants.of(id));
        if depth >= self.settings.max_pending_per_key
            || lane.bytes() + size > self.settings.max_bytes_per_key.0
        {
            return Err(NotStored::KeyFull);
        }
        let pending = tenant.map_or(depth, |tenant| tenants[tenant].pending());
        match self.tenant_settings(tenant).max_pending {
            Some(limit) if pending >= limit => Err(NotStored::TenantFull),
            _ => Ok(()),
        }
    }

    /// Adds an event to the tail of its lane. Unless it has a `mark` already, it may supersede an earlier event.
    #[inline]
    pub(super) fn append(&mut self, lane: LaneId, kind: &str, slot: Slot, mark: Option<Mark>) {
        // A named timer's event must not overtake an event whose handler may cancel it.
        let would_overtake = mark.is_some() && self.settings.order == Order::Priority;
        let priority = if would_overtake { 0 } else { self.priority_of(kind) };
        let event = EventRef { id: slot.id(), priority };
        let mark = mark.or_else(|| self.settings.keeps_latest(kind).then(|| Mark::latest(kind)));
        self.lanes.edit(lane, |lane| {
            lane.push(event.priority, slot);
            if let Some(mark) = mark.filter(|_| matches!(lane.key(), Key::Named(_))) {
                lane.mark(event, mark);
            }
        });
    }

    pub(super) fn priority_of(&self, kind: &str) -> u8 {
        self.settings.priorities.get(kind).copied().unwrap_or(0)
    }
}

#[inline]
fn check_ban(lane: &Lane, now: Time) -> Result<(), NotStored> {
    let until = lane.banned_until();
    match now < until {
        true => {
            Err(NotStored::KeyBanned(until.finite().map(|it| it.since(now).as_millis() as u64 + 1)))
        }
        false => Ok(()),
    }
}
