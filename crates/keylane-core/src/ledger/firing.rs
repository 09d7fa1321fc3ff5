//! Applies the records that set, cancel and fire timers and schedules.

use std::sync::Arc;
use std::time::Duration;

use super::{
    DeadLetter, Due, EventId, Key, LaneId, Mark, NewTimer, Origin, PushedEvent, Queue, Refusal,
    Schedule, Slot, Time, TimerRef,
};
use crate::limits::SCHEDULES;

/// An occurrence that does not fit its queue or lane is tried again after this time.
const RETRY: Duration = Duration::from_secs(1);

impl Queue {
    pub(super) fn set_timer(
        &mut self,
        key: &str,
        size: u32,
        timer: &NewTimer<'_>,
        id: EventId,
        now: Time,
        touched: &mut Vec<LaneId>,
    ) {
        if !timer.name.is_empty() {
            self.cancel_timer(key, timer.name, touched);
        }
        let wait = match timer.due {
            Due::After(wait) => wait,
            Due::At(time) => time.since(now),
        };
        self.timers.insert(key, timer.name, Slot::new(id, 0, size, now, wait));
    }

    /// Removes a timer, or its event if that has not been sent. Returns whether there was either.
    ///
    /// The balancer logs the send of such an event before a worker gets it, so the order of the log decides a race.
    pub(super) fn cancel_timer(
        &mut self,
        key: &str,
        name: &str,
        touched: &mut Vec<LaneId>,
    ) -> bool {
        if self.timers.remove_named(key, name) {
            return true;
        }
        let Some(id) = self.lanes.find(Key::Named(key)) else { return false };
        let lane = &self.lanes[id];
        let fired = lane.marks().and_then(|marks| marks.newest(Mark::timer(name)));
        let Some(event) = fired.filter(|event| !lane.was_sent(*event)) else { return false };
        self.lanes.edit(id, |lane| lane.remove(&[event]));
        touched.push(id);
        true
    }

    /// Moves timers to their lanes under new ids, and returns how many of them still existed. The limits per key and
    /// tenant do not apply, because the queue does not grow.
    pub(super) fn fire(
        &mut self,
        timers: &[(TimerRef<'_>, &str)],
        first_id: EventId,
        now: Time,
        touched: &mut Vec<LaneId>,
    ) -> u64 {
        let mut fired = 0;
        for (&(TimerRef { key, name, id }, kind), new) in
            timers.iter().zip((first_id.0..).map(EventId))
        {
            // The key's new partition fires it, behind the events that it has got since.
            if self.is_leaving(key) {
                continue;
            }
            let Some(slot) = self.timers.remove(key, name, id) else { continue };
            let slot = Slot::new(new, self.class_of(kind), slot.size(), now, Duration::ZERO);
            if !self.fan_out(key, kind, slot, now) {
                let lane = self.lanes.open(Key::of(key, new));
                self.append(lane, kind, slot, (!name.is_empty()).then(|| Mark::timer(name)));
                touched.push(lane);
            }
            fired += 1;
        }
        fired
    }

    pub(super) fn dead_letter_timer(&mut self, timer: TimerRef<'_>, reason: &str, now: Time) {
        if let Some(slot) = self.timers.remove(timer.key, timer.name, timer.id) {
            let (key, reason) = (timer.key.into(), reason.into());
            self.dead.insert(DeadLetter { key, slot, priority: 0, attempts: 0, reason, died: now });
        }
    }

    /// Creating the same schedule again changes nothing, so the call is safe to repeat.
    pub(super) fn create_schedule(
        &mut self,
        schedule: Schedule,
        first: Time,
    ) -> Result<(), Refusal> {
        match self.schedules.by_name().get(&schedule.name) {
            Some((existing, _)) if **existing == schedule => {}
            Some(_) => return Err(Refusal::schedule_exists(&self.name, &schedule.name)),
            None if self.schedules.count() >= SCHEDULES => {
                let full =
                    self.too_many(SCHEDULES, "schedules on one shard: delete some, or use timers");
                return Err(Refusal { retry_after: None, ..full });
            }
            None => self.schedules.insert(Arc::new(schedule), first),
        }
        Ok(())
    }

    /// Tries an occurrence again later, because there was no room for it.
    pub(super) fn postpone_schedule(&mut self, name: &str, now: Time) {
        if let Some((schedule, _)) =
            self.schedules.by_name().get(name).filter(|(_, due)| *due <= now)
        {
            self.schedules.insert(schedule.clone(), now + RETRY);
        }
    }

    /// Stores the event of the occurrence at `due`, and returns whether it did. `event` is its id and size.
    pub(super) fn fire_schedule(
        &mut self,
        name: &str,
        (due, next): (Time, Time),
        (id, size): (EventId, u32),
        now: Time,
        touched: &mut Vec<LaneId>,
    ) -> bool {
        let found = self.schedules.by_name().get(name).filter(|(_, its_due)| *its_due == due);
        let Some((schedule, _)) = found.cloned() else { return false };
        let event = PushedEvent { key: &schedule.key, kind: &schedule.kind, size, options: None };
        let stored = self.check_size(&event, Origin::Producer).is_ok()
            && self
                .store((&event, None), Origin::Producer, id, LaneId::default(), now, touched)
                .is_ok();
        self.schedules.insert(schedule, if stored { next } else { now + RETRY });
        stored
    }
}
