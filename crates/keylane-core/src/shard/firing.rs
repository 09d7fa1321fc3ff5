//! Proposes the events of timers and schedules that are due.
//!
//! An event's id is also the id of its body, and a timer's event gets a new id. So its body is read and written again.

use std::sync::Arc;

use bytes::Bytes;

use super::body::write_body;
use super::leader::ActiveLeader;
use super::proposals::RecordWaiter;
use super::{Body, NewEvent};
use crate::balancer::Source;
use crate::batch::{Bodies, BodiesBuilder, Damage};
use crate::cron::next_occurrence;
use crate::ledger::{QueueChange, QueueId, Record, Schedule, Time, Timer, TimerRef};

/// The header that names the schedule of an event.
pub const SCHEDULE_HEADER: &str = "keylane-schedule";

impl ActiveLeader<'_> {
    pub fn fire_timers(
        &mut self,
        queue: QueueId,
        timers: &[Timer],
        read: Vec<Result<Bytes, Damage>>,
    ) {
        let (mut fired, mut bodies) = (Vec::new(), BodiesBuilder::default());
        // Half of the room leaves enough for the bodies' framing.
        let mut room = self.disk_room_to_fire(queue) / 2;
        for (timer, read) in timers.iter().zip(&read) {
            let timer = TimerRef { key: timer.key(), name: timer.name(), id: timer.slot.id() };
            match read {
                // The rest stay due, and are in the next slice.
                Ok(body) if body.len() as u64 > room && !fired.is_empty() => break,
                Ok(body) => {
                    room = room.saturating_sub(body.len() as u64);
                    fired.push((timer, Body::kind_of(body)));
                    bodies.push(|copy| copy.extend_from_slice(body));
                }
                // If the timer has been cancelled and its file deleted since, this record changes nothing.
                Err(damage) => {
                    self.note_damage(damage, Some((queue, timer.key)));
                    let reason = format!("its timer could not fire, as {damage}");
                    let record = Record::Queue(queue, QueueChange::DeadTimer(timer, &reason));
                    self.leader.context.draft.add(&record);
                }
            }
        }
        let is_proposed = self.propose_events(queue, QueueChange::Fire(fired), bodies.finish());
        self.with_balancer(queue, |balancer| balancer.end_slice(Source::Timers, is_proposed));
    }

    pub fn fire_schedules(&mut self, queue: QueueId, schedules: Vec<(Arc<Schedule>, Time)>) {
        let is_proposed = schedules.iter().all(|(schedule, due)| {
            let Schedule { name, cron, zone, key, kind, payload } = &**schedule;
            let headers = vec![(SCHEDULE_HEADER, name.as_str())];
            let event = NewEvent { kind, headers, ..NewEvent::new(key, payload) };
            let mut bodies = BodiesBuilder::default();
            let size = bodies.push(|body| write_body(*due, &event, body));
            if self.ledger.queue(queue).is_some_and(|it| !it.accepts(key, size.into(), self.now)) {
                self.leader
                    .context
                    .draft
                    .add(&Record::Queue(queue, QueueChange::PostponeSchedule(name)));
                return true;
            }
            // Counting from now makes all the occurrences that were missed fire as one.
            let next = next_occurrence(cron, zone, self.now).unwrap_or(Time::MAX);
            let change = QueueChange::FireSchedule { name, due: *due, next, size };
            self.propose_events(queue, change, bodies.finish())
        });
        self.with_balancer(queue, |balancer| balancer.end_slice(Source::Schedules, is_proposed));
    }

    /// Proposes a change that adds events, unless the server has no room for them. Returns whether it did.
    fn propose_events(&mut self, id: QueueId, change: QueueChange<'_>, bodies: Bodies) -> bool {
        // A retired partition must give out no more ids.
        if self.ledger.queue(id).is_none_or(|it| it.partition().retired) {
            return false;
        }
        let lacks_memory = self.check_memory(0).is_err() && self.has_other_work(id);
        if lacks_memory || bodies.framed().len() as u64 > self.disk_room_to_fire(id) {
            return false;
        }
        let (leader, mut record) = (&mut *self.leader, Vec::new());
        Record::Queue(id, change).encode(&mut record);
        leader.context.draft.add_encoded(&record, bodies.clone());
        leader.proposals.await_record(&leader.context.draft, RecordWaiter::Fire(bodies));
        true
    }

    fn disk_room_to_fire(&self, id: QueueId) -> u64 {
        let room = self.room_left();
        if self.has_other_work(id) { room.for_pushes } else { room.for_draining }
    }

    /// Without other work, timers must fire even on a full server, or nothing would free memory or disk space.
    fn has_other_work(&self, id: QueueId) -> bool {
        let (Some(queue), Some(state)) = (self.ledger.queue(id), self.leader.queues.get(&id))
        else {
            return false;
        };
        state.balancer.ready_keys(queue) + state.balancer.leased_keys() > 0
            || queue.outbox().size().events > 0
    }
}
