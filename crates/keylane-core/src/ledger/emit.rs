//! Applies the records that put events in a queue's outbox, and those that take them out.

use std::sync::Arc;
use std::time::Duration;

use super::dead::Undelivered;
use super::{
    DeadLetter, Digest, Due, EmitOptions, EmittedEvent, Emitter, EventId, LaneId, NewTimer,
    OutboxEvent, OutboxOptions, Queue, Slot, Time, dedup,
};
use crate::limits::OUTBOX_BYTES;

impl Queue {
    /// Stores what an ack of `key` has emitted. Returns the ids of the events whose targets are too far behind.
    pub(super) fn emit(
        &mut self,
        key: &str,
        events: &[EmittedEvent<'_>],
        first_id: EventId,
        now: Time,
        touched: &mut Vec<LaneId>,
    ) -> Vec<EventId> {
        let (mut beyond_limit, emitter) = (Vec::new(), Emitter::of(key));
        for (event, id) in events.iter().zip((first_id.0..).map(EventId)) {
            let slot = Slot::new(id, 0, event.size, now, Duration::ZERO);
            // In the outbox, the key's next ack could not cancel it.
            if let Some(EmitOptions { dedup_id, timer: Some(timer), .. }) = &event.options
                && (event.queue, event.key) == (&self.name, key)
                && !key.is_empty()
                // Only the key's new partition knows all of its dedup ids.
                && !(timer.name.is_empty() && self.is_leaving(key))
            {
                self.set_own_timer(key, dedup_id, timer, slot, now, touched);
                continue;
            }
            let options =
                event.options.as_ref().map(|options| Box::new(outbox_options(options, now)));
            let waiting = OutboxEvent { slot, key: event.key.into(), options, emitter };
            let size = self.outbox.push(event.queue, waiting);
            if size.events > self.settings.max_outbox || size.bytes > OUTBOX_BYTES {
                beyond_limit.push(id);
            }
        }
        beyond_limit
    }

    /// The queue's limits do not apply, because an ack cannot be refused once it is in the log.
    fn set_own_timer(
        &mut self,
        key: &str,
        dedup_id: &str,
        timer: &NewTimer<'_>,
        slot: Slot,
        now: Time,
        touched: &mut Vec<LaneId>,
    ) {
        if !dedup_id.is_empty() {
            let digest = Digest::new(key, dedup_id);
            if self.dedup.original(digest, self.settings.dedup_window, now).is_some() {
                return;
            }
            let entry = dedup::Entry::new(digest, key, slot.id(), now);
            if self.is_leaving(key) {
                self.tell_child(key, self.dedup_fact(&entry));
            }
            self.dedup.insert(entry);
        }
        if self.is_leaving(key) {
            self.cancel_in_child(key, timer.name);
        }
        self.set_timer(key, slot.size(), timer, slot.id(), now, touched);
    }

    /// Puts an event in the outbox for each target of its type. Returns false if the type has none.
    #[inline]
    pub(super) fn fan_out(&mut self, key: &str, kind: &str, slot: Slot, now: Time) -> bool {
        let targets = self.settings.fan_out_of(kind);
        if targets.is_empty() {
            return false;
        }
        let delayed = OutboxOptions { due: slot.due(), ..OutboxOptions::default() };
        let event = OutboxEvent {
            slot: Slot::new(slot.id(), 0, slot.size(), now, Duration::ZERO),
            key: key.into(),
            options: (now < slot.due()).then(|| Box::new(delayed)),
            emitter: None,
        };
        targets.iter().for_each(|target| _ = self.outbox.push(target, event.clone()));
        true
    }

    /// Moves events from the outbox to the dead letters. The targets of one event share its dead letter.
    pub(super) fn dead_letter_undelivered(
        &mut self,
        target: &str,
        ids: &[EventId],
        reason: &str,
        now: Time,
    ) -> u64 {
        let reason = Arc::<str>::from(reason);
        self.outbox.remove(target, ids, |OutboxEvent { slot, key, options, .. }| {
            let earlier = self.dead.undelivered(slot.id());
            let mut targets = earlier.map(|it| it.targets.clone()).unwrap_or_default();
            targets.push(target.into());
            let reason = match targets.len() {
                1 => reason.clone(),
                count => format!("{count} queues have refused it. The last: {reason}").into(),
            };
            self.dead.insert(DeadLetter { key, slot, priority: 0, attempts: 0, reason, died: now });
            self.dead.set_undelivered(slot.id(), Undelivered { targets, options });
        })
    }
}

fn outbox_options(options: &EmitOptions<'_>, now: Time) -> OutboxOptions {
    let due = match options.timer.map(|timer| timer.due) {
        Some(Due::At(time)) => time,
        Some(Due::After(wait)) => now + wait,
        None => now + options.delay,
    };
    let timer = options.timer.map(|timer| timer.name.into());
    OutboxOptions { dedup_id: options.dedup_id.into(), due, timer }
}
