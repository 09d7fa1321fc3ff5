//! One queue's durable state, and the changes to it other than pushes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use compact_str::CompactString;

use super::dedup::Dedup;
use super::lineage::Lineage;
use super::receipt::Producer;
use super::transfer::Senders;
use super::{
    Arrival, CLAIM_VERSION, DeadLetter, DeadLetters, EventId, EventRef, HANDOVER_VERSION, Handover,
    Holders, Key, Lane, LaneChange, LaneId, Lanes, Outbox, OutboxEvent, Overrides, QueueId,
    Refusal, Schedules, Selection, Setting, Settings, Slot, Split, TENANT_VERSION, TenantId,
    TenantSetting, TenantSettings, Time, Timers, Wait,
};
use crate::limits::{PRODUCER_MEMORY, TENANT_OVERRIDES, TYPE_SETTINGS};

/// The most dedup ids that one `Cleanup` record removes. This many take a few milliseconds.
const CLEANUP_DEDUP_IDS: usize = 50_000;

pub struct Queue {
    pub(super) id: QueueId,
    pub(super) name: String,
    pub(super) settings: Settings,
    pub(super) partition: super::Partition,
    pub(super) paused: bool,
    /// The event types that have had their own `event_ttl`. A slot's class is an index into this list, counted from
    /// 1.
    pub(super) classes: Vec<String>,
    /// The longest `lease_timeout` since the last takeover.
    pub(super) longest_lease: Duration,
    /// When the last lease from before the last takeover expires, at the latest.
    pub(super) old_leases_end: Time,
    /// The sum of the gaps between leaders.
    pub(super) downtime: Duration,
    pub(super) holders: Holders,
    pub(super) lanes: Lanes,
    pub(super) dead: DeadLetters,
    pub(super) timers: Timers,
    pub(super) schedules: Schedules,
    /// When the throttle of each tenant ends. The empty name stands for the whole queue.
    pub(super) throttles: Arc<BTreeMap<CompactString, Time>>,
    pub(super) dedup: Dedup,
    pub(super) producers: BTreeMap<[u8; 16], Arc<Producer>>,
    pub(super) producer_memory: u64,
    /// The highest offset of each source.
    pub(super) sources: Arc<BTreeMap<CompactString, u64>>,
    pub(super) outbox: Outbox,
    pub(super) senders: Senders,
    /// These three are set only once the queue has begun to grow, and the last two only while it does.
    pub(super) lineage: Option<Box<Lineage>>,
    pub(super) split: Option<Box<Split>>,
    pub(super) arrival: Option<Box<Arrival>>,
}

impl Queue {
    pub const DROPPED_AT_TAKEOVER: &str =
        "it may have been sent before the server restarted, and on_loss is drop";

    pub(super) fn new(id: QueueId, name: &str, seed: u64) -> Self {
        Self {
            id,
            name: name.to_owned(),
            settings: Settings::default(),
            partition: super::Partition::UNPARTITIONED,
            paused: false,
            classes: Vec::new(),
            longest_lease: Duration::ZERO,
            old_leases_end: Time::ZERO,
            downtime: Duration::ZERO,
            holders: Holders::default(),
            lanes: Lanes::new(seed),
            dead: DeadLetters::default(),
            timers: Timers::new(seed),
            schedules: Schedules::default(),
            throttles: Arc::default(),
            dedup: Dedup::new(seed),
            producers: BTreeMap::new(),
            producer_memory: 0,
            sources: Arc::default(),
            outbox: Outbox::default(),
            senders: Senders::default(),
            lineage: None,
            split: None,
            arrival: None,
        }
    }

    pub fn partition(&self) -> &super::Partition {
        &self.partition
    }

    pub fn id(&self) -> QueueId {
        self.id
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn is_paused(&self) -> bool {
        self.paused
    }

    pub fn old_leases_end(&self) -> Time {
        self.old_leases_end
    }

    /// Converts a time to the clock of claims, which stands still between one leader's last batch and the next
    /// leader's first. So a claim does not end early if the new leader's clock is ahead.
    pub fn claim_time(&self, time: Time) -> Time {
        Time::ZERO + time.since(Time::ZERO + self.downtime)
    }

    /// When a lane's last claim stops being in flight.
    pub fn claimed_until(&self, lane: &Lane) -> Option<Time> {
        lane.claims().map(|claims| claims.until() + self.downtime)
    }

    pub fn holders(&self) -> &Holders {
        &self.holders
    }

    pub fn lanes(&self) -> &Lanes {
        &self.lanes
    }

    /// For the balancer to open and free lanes and tenants. The public methods of [`Lanes`] change no durable state.
    pub fn lanes_mut(&mut self) -> &mut Lanes {
        &mut self.lanes
    }

    pub fn dead(&self) -> &DeadLetters {
        &self.dead
    }

    pub fn timers(&self) -> &Timers {
        &self.timers
    }

    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub fn schedules(&self) -> &Schedules {
        &self.schedules
    }

    /// When the throttle of each tenant ends. The empty name stands for the whole queue.
    pub fn throttles(&self) -> &Arc<BTreeMap<CompactString, Time>> {
        &self.throttles
    }

    /// The settings of a tenant. One without an entry has the queue's defaults.
    #[inline]
    pub fn tenant_settings(&self, tenant: Option<TenantId>) -> TenantSettings {
        match tenant.and_then(|id| self.lanes.tenants()[id].overrides()) {
            Some(overrides) => overrides.over(&self.settings),
            None => Overrides::default().over(&self.settings),
        }
    }

    /// The highest offset of each source.
    pub fn sources(&self) -> &BTreeMap<CompactString, u64> {
        &self.sources
    }

    /// The events in lanes, and those in parcels on their way to a new partition.
    pub fn unfinished_events(&self) -> u64 {
        let parcels = self.split().into_iter().flat_map(Split::parcels);
        self.lanes.totals().events + parcels.map(|it| it.events().count() as u64).sum::<u64>()
    }

    /// Unfinished events, timers, dead letters and the outbox: what `max_pending` limits.
    pub fn stored_events(&self) -> u64 {
        self.lanes.totals().events
            + self.dead.count()
            + self.timers.count()
            + self.outbox.size().events
    }

    pub fn stored_bytes(&self) -> u64 {
        self.lanes.totals().bytes
            + self.dead.bytes()
            + self.timers.bytes()
            + self.outbox.size().bytes
    }

    /// A generous estimate of the memory that the ledger and the balancer use for this queue.
    pub fn memory(&self) -> u64 {
        let totals = self.lanes.totals();
        let lanes = 24 * totals.events + 200 * self.lanes.count() as u64 + totals.overhead;
        let senders =
            self.producer_memory + 320 * self.sources.len() as u64 + self.senders.memory();
        let tenants = self.lanes.tenants();
        let tenants = 256 * (tenants.count() + tenants.overrides().len() + self.throttles.len());
        let waiting = self.dead.memory()
            + self.timers.memory()
            + self.schedules.memory()
            + self.outbox.memory()
            + self.imports().map_or(0, |imports| imports.memory());
        lanes + senders + tenants as u64 + waiting + 128 * self.dedup.count()
    }

    /// When this event goes to the dead letters if it has not been sent.
    pub fn expiry(&self, slot: Slot) -> Time {
        let kind =
            usize::from(slot.class()).checked_sub(1).and_then(|class| self.classes.get(class));
        let own = kind.and_then(|kind| self.settings.type_ttls.get(kind));
        slot.due().after(own.copied().unwrap_or(self.settings.event_ttl))
    }

    /// Whether the queue has any dedup ids, producers or throttles. All of them expire.
    pub fn has_expiring_entries(&self) -> bool {
        self.dedup.count() > 0 || !self.producers.is_empty() || !self.throttles.is_empty()
    }

    /// When the next dedup id, producer or throttle expires.
    pub fn next_cleanup(&self) -> Time {
        let producers =
            self.producers.values().map(|producer| producer.last_seen + PRODUCER_MEMORY);
        let times = producers.chain(self.throttles.values().copied());
        let next_dedup = self.dedup.next_expiry(self.settings.dedup_window);
        times.fold(if self.is_closed() { Time::MAX } else { next_dedup }, Time::min)
    }

    pub(super) fn class_of(&self, kind: &str) -> u8 {
        self.classes.iter().position(|class| class == kind).map_or(0, |class| class as u8 + 1)
    }

    pub(super) fn configure(&mut self, changes: Vec<Setting>, version: u32) -> Result<(), Refusal> {
        let mut settings = self.settings.changed(changes)?;
        if version < HANDOVER_VERSION && settings.handover == Handover::AfterGrace {
            // The default of version 1.
            settings.handover = Handover::OnDisconnect;
        }
        if version < TENANT_VERSION {
            settings.max_pending_per_tenant = None;
        }
        let expects_events =
            self.arrival().is_some_and(|it| it.is_open) && !self.settings.fans_out();
        if settings.fans_out() && (self.lanes.totals().events > 0 || expects_events) {
            return Err(Refusal::has_backlog(&self.name));
        }
        let mut classes = if self.stored_events() == 0 { Vec::new() } else { self.classes.clone() };
        let new: Vec<_> =
            settings.type_ttls.keys().filter(|kind| !classes.contains(kind)).cloned().collect();
        classes.extend(new);
        if classes.len() > TYPE_SETTINGS {
            return Err(Refusal::invalid(format!(
                "at most {TYPE_SETTINGS} types can have had an event_ttl since the queue was last empty: drain it first"
            )));
        }
        self.longest_lease = self.longest_lease.max(settings.lease_timeout);
        (self.settings, self.classes) = (settings, classes);
        Ok(())
    }

    pub(super) fn configure_tenant(
        &mut self,
        name: &str,
        changes: &[TenantSetting],
    ) -> Result<(), Refusal> {
        let all = self.lanes.tenants().overrides();
        let mut overrides = all.get(name).copied().unwrap_or_default();
        changes.iter().for_each(|change| overrides.set(*change));
        let is_new = overrides != Overrides::default() && !all.contains_key(name);
        if is_new && all.len() >= TENANT_OVERRIDES {
            let what = "tenants with their own settings on one shard: set some to default";
            return Err(Refusal { retry_after: None, ..self.too_many(TENANT_OVERRIDES, what) });
        }
        let id = self.lanes.open_tenant(name);
        self.lanes.tenants_mut().set_overrides(id, overrides);
        Ok(())
    }

    /// Beyond the limit, a tenant's throttle lasts only as long as the leader does.
    pub(super) fn throttle(&mut self, tenant: Option<&str>, until: Time) {
        let (name, throttles) = (tenant.unwrap_or_default(), Arc::make_mut(&mut self.throttles));
        if throttles.remove(name).is_some()
            || tenant.is_none()
            || throttles.len() < TENANT_OVERRIDES
        {
            throttles.insert(name.into(), until);
        }
    }

    /// Applies a change of leader. `earlier` is the time of the previous leader's last batch.
    pub(super) fn take_over(&mut self, earlier: Time, now: Time, version: u32) {
        // The gap between two leaders is measured on two different clocks, so it does not count toward the wait.
        if earlier < self.old_leases_end {
            self.old_leases_end = now + self.old_leases_end.since(earlier);
        }
        if self.lanes.totals().events > 0 {
            self.old_leases_end = self.old_leases_end.max(now + self.longest_lease);
        }
        self.longest_lease = self.settings.lease_timeout;
        if version >= CLAIM_VERSION {
            self.downtime = self.downtime.saturating_add(now.since(earlier));
        }
        // In later versions the leader does this itself, and only for the leases that no worker resumes.
        if version < HANDOVER_VERSION {
            for id in self.lanes.taken() {
                self.dead_letter(id, &self.taken_events(id), Self::DROPPED_AT_TAKEOVER, true, now);
            }
        }
    }

    /// With `on_loss = drop`: the events of a lane that may have been sent.
    pub fn taken_events(&self, id: LaneId) -> Vec<EventRef> {
        let lane = &self.lanes[id];
        let Some(taken) = lane.taken() else { return Vec::new() };
        let count = lane.events_after(self.settings.order, taken).passed() as usize;
        let events = lane.events(self.settings.order).map(|(event, _)| event);
        events.filter(|event| taken.covers(*event)).take(count).collect()
    }

    pub(super) fn purge(&mut self) -> u64 {
        let ids = self.lanes_where(|lane| lane.depth() > 0);
        ids.into_iter().map(|id| self.lanes.edit(id, Lane::clear)).sum()
    }

    pub(super) fn resume_all(&mut self) -> u64 {
        self.lanes_where(Lane::is_held).into_iter().map(|id| self.resume(id)).sum()
    }

    pub(super) fn clean_up(&mut self, now: Time) {
        if !self.is_closed() {
            self.dedup.expire(self.settings.dedup_window, now, CLEANUP_DEDUP_IDS);
        }
        Arc::make_mut(&mut self.throttles).retain(|_, until| now < *until);
        self.producers.retain(|_, producer| now < producer.last_seen + PRODUCER_MEMORY);
        self.producer_memory = self.producers.values().map(|producer| producer.memory()).sum();
    }

    /// Moves dead letters back to their lanes or the outbox, under new ids. The per-key limits do not apply,
    /// because the queue does not grow.
    pub(super) fn redrive(
        &mut self,
        letters: &[(EventId, &str)],
        first_id: EventId,
        now: Time,
        touched: &mut Vec<LaneId>,
    ) -> u64 {
        let mut redriven = 0;
        for (&(old, kind), new) in letters.iter().zip((first_id.0..).map(EventId)) {
            let undelivered = self.dead.undelivered(old).cloned();
            let Some(letter) = self.dead.remove(old) else { continue };
            let slot = Slot::new(new, letter.slot.class(), letter.slot.size(), now, Duration::ZERO);
            if let Some(undelivered) = undelivered {
                let (key, options) = (letter.key, undelivered.options);
                let event = OutboxEvent { slot, key, options, emitter: None };
                undelivered.targets.iter().for_each(|it| _ = self.outbox.push(it, event.clone()));
            } else if !self.owns(&letter.key) {
                // The key has moved to another partition since.
                let event = OutboxEvent { slot, key: letter.key, options: None, emitter: None };
                self.outbox.push(&self.name, event);
            } else if !self.fan_out(&letter.key, kind, slot, now) {
                let lane = self.lanes.open(Key::of(&letter.key, new));
                self.lanes.edit(lane, |lane| lane.push(letter.priority, slot));
                touched.push(lane);
            }
            redriven += 1;
        }
        redriven
    }

    pub(super) fn purge_dead(&mut self, selection: Selection<'_>) -> u64 {
        let ids = match selection {
            Selection::All => return std::mem::take(&mut self.dead).count(),
            Selection::Key(key) => {
                self.dead.iter().filter(|(_, letter)| letter.key == key).map(|(id, _)| id).collect()
            }
            Selection::Ids(ids) => ids,
        };
        ids.into_iter().filter_map(|id| self.dead.remove(id)).count() as u64
    }

    /// Returns how many events or keys the change affected. For `Skip`, it returns the event's external id.
    pub(super) fn change_lane(&mut self, id: LaneId, change: LaneChange<'_>, now: Time) -> u64 {
        let state_ttl = self.settings.state_ttl;
        match change {
            LaneChange::Finish { through, state } => self.lanes.edit(id, |lane| {
                let finished = lane.finish(&through);
                if let Some(state) = state.filter(|_| finished > 0) {
                    lane.edit(|extra| {
                        extra.state =
                            (!state.is_empty()).then(|| (Bytes::copy_from_slice(state), now))
                    });
                }
                finished as u64
            }),
            LaneChange::Retry(retry_state) => {
                self.edit_extra(id, |extra| extra.retry_state = Some(retry_state))
            }
            LaneChange::DeadLetter { events, reason, failed } => {
                self.dead_letter(id, &events, reason, failed, now)
            }
            LaneChange::Take(position) => self.edit_extra(id, |extra| extra.taken = position),
            LaneChange::Sent(position) => self.edit_extra(id, |extra| extra.sent.merge(&position)),
            LaneChange::Claim(claims) => {
                self.edit_extra(id, |extra| extra.claims.get_or_insert_default().merge(*claims))
            }
            LaneChange::WithdrawClaims(token) => self.edit_extra(id, |extra| {
                extra.claims.iter_mut().for_each(|claims| claims.withdraw(token))
            }),
            LaneChange::Remove(event) => {
                self.lanes.edit(id, |lane| lane.remove(&[event]).len() as u64)
            }
            LaneChange::DropSuperseded(events) => {
                self.lanes.edit(id, |lane| lane.remove(&events).len() as u64)
            }
            LaneChange::Resume => self.resume(id),
            LaneChange::Skip => {
                let lane = &self.lanes[id];
                let Some((first, _)) = lane.events(self.settings.order).next() else { return 0 };
                let reason = lane.skip_reason();
                self.dead_letter(id, &[first], &reason, false, now);
                self.external_id(first.id)
            }
            LaneChange::Purge => {
                self.timers.remove_key(self.lanes[id].key().as_str());
                self.lanes.edit(id, Lane::clear)
            }
            LaneChange::Ban { until } => self.edit_extra(id, |extra| extra.banned_until = until),
            LaneChange::ClearState => self.edit_extra(id, |extra| extra.state = None),
            LaneChange::Cleanup => self.edit_extra(id, |extra| {
                extra.state.take_if(|(_, set)| set.after(state_ttl) <= now);
                if extra.banned_until <= now {
                    extra.banned_until = Time::ZERO;
                }
            }),
        }
    }

    fn edit_extra(&mut self, id: LaneId, change: impl FnOnce(&mut super::lane::Extra)) -> u64 {
        self.lanes.edit(id, |lane| lane.edit(change));
        1
    }

    fn resume(&mut self, id: LaneId) -> u64 {
        if self.lanes[id].retry_state().is_none_or(|retry| retry.wait == Wait::None) {
            return 0;
        }
        self.edit_extra(id, |extra| {
            let Some(retry_state) = &mut extra.retry_state else { return };
            if matches!(retry_state.wait, Wait::Hold { .. }) {
                (retry_state.own_failures, retry_state.shared_losses) = (0, 0);
            }
            retry_state.wait = Wait::None;
        })
    }

    fn dead_letter(
        &mut self,
        id: LaneId,
        events: &[EventRef],
        reason: &str,
        failed: bool,
        now: Time,
    ) -> u64 {
        let lane = &self.lanes[id];
        let (key, reason) = (CompactString::from(lane.key().as_str()), Arc::<str>::from(reason));
        let retried = lane.retry_state().map(|retry| (retry.event.id, retry.failures));
        let removed = self.lanes.edit(id, |lane| lane.remove(events));
        for &(priority, slot) in &removed {
            let before = retried
                .filter(|(event, _)| *event == slot.id())
                .map_or(0, |(_, failures)| failures);
            let attempts = before.saturating_add(u32::from(failed && events[0].id == slot.id()));
            self.dead.insert(DeadLetter {
                key: key.clone(),
                slot,
                priority,
                attempts,
                reason: reason.clone(),
                died: now,
            });
        }
        removed.len() as u64
    }

    fn lanes_where(&self, test: impl Fn(&Lane) -> bool) -> Vec<LaneId> {
        self.lanes.iter().filter(|(_, lane)| test(lane)).map(|(id, _)| id).collect()
    }
}
