//! Producers. They send one batch at a time with dedup ids or source positions, or several at once with batch
//! numbers. All of them lose replies, resend batches that are still in flight, and retry refused events in order.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::reply::{self, TryRecvError};
use fastrand::Rng;

use keylane_core::ledger::{BatchNumber, Code, NotStored, Receipt, Refusal, Time};
use keylane_core::shard::{Acks, NewEvent, PushBuilder, Request};

use super::plan::{LONGEST_INBOX_TARGET, Queue, TYPES};
use super::{Actor, Phase, World, pick};
use crate::checker::{Event, Tag};

pub struct Producer {
    number: usize,
    queue: Queue,
    deduplication: Deduplication,
    /// The phase in which it makes events, and how many more.
    active: Phase,
    budget: usize,
    longest_pause: u64,
    waiting: BTreeMap<Tag, Event>,
    unanswered: VecDeque<Batch>,
    /// The last batch whose results it has taken.
    seen: u64,
}

/// What keeps an event that is sent twice from being stored twice.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Deduplication {
    DedupId,
    Position,
    BatchNumber,
}

struct Batch {
    events: Vec<(Tag, Event)>,
    number: BatchNumber,
    state: State,
}

enum State {
    Unsent,
    Sent(reply::Receiver<Result<Receipt, Refusal>>),
    Answered(Receipt),
}

impl Producer {
    pub fn new(number: usize, queue: Queue, random: &mut Rng) -> Self {
        Self {
            deduplication: pick(
                random,
                &[Deduplication::DedupId, Deduplication::Position, Deduplication::BatchNumber],
            ),
            active: Phase::Faulty,
            budget: random.usize(10..90),
            longest_pause: pick(random, &[30, 100, 300]),
            ..Self::probe(number, queue)
        }
    }

    /// Pushes a delayed event, one behind it, and one of another key, which must not wait.
    pub fn probe(number: usize, queue: Queue) -> Self {
        let (waiting, unanswered) = Default::default();
        let (deduplication, active) = (Deduplication::DedupId, Phase::Probe);
        Self {
            number,
            queue,
            deduplication,
            active,
            budget: 3,
            longest_pause: 80,
            waiting,
            unanswered,
            seen: 0,
        }
    }

    fn make_event(&mut self, world: &mut World) {
        self.budget -= 1;
        let (key, delay) = match (self.active, self.budget) {
            (Phase::Probe, 2) => ("blocked".into(), Some(4 * LONGEST_INBOX_TARGET)),
            (Phase::Probe, 1) => ("blocked".into(), None),
            (Phase::Probe, _) => ("free".into(), None),
            _ => {
                // The first keys get most of the events.
                let among = world.random.usize(1..=self.queue.keys.len());
                let key = pick(&mut world.random, &self.queue.keys[..among]);
                (key, world.fault_occurs(25).then(|| world.pause(300)))
            }
        };
        let mut event = Event {
            key,
            kind: if self.active == Phase::Probe { "" } else { pick(&mut world.random, &TYPES) }
                .into(),
            delay: delay.unwrap_or_default(),
            ..Default::default()
        };
        let size = world.random.usize(..world.plan.payload_bytes);
        let tag = world.history.offer(&self.queue.name, self.number, &mut event, size, world.now);

        self.waiting.insert(tag, event);
    }

    fn take_answers(&mut self, world: &mut World) {
        while let Some(batch) =
            self.unanswered.pop_front_if(|it| matches!(it.state, State::Answered(_)))
        {
            let State::Answered(receipt) = &batch.state else { unreachable!() };
            for (position, exception) in &receipt.not_stored {
                let given_up = world.fault_occurs(10);
                if !matches!(exception, NotStored::Duplicate(_)) && !given_up {
                    self.waiting.extend([batch.events[*position as usize].clone()]);
                }
            }
            self.seen = batch.number.sequence;
        }
    }
}

impl Batch {
    fn send(&mut self, queue: &str, deduplication: Deduplication, source: &str, world: &mut World) {
        let dedup_ids: Vec<_> = self.events.iter().map(|(tag, _)| tag.to_string()).collect();
        let mut push = PushBuilder::new(Time::ZERO, 0, 0);
        for ((tag, event), dedup_id) in self.events.iter().zip(&dedup_ids) {
            world.history.sending(*tag);
            push.add(&NewEvent {
                kind: &event.kind,
                dedup_id: if deduplication == Deduplication::DedupId { dedup_id } else { "" },
                position: (deduplication == Deduplication::Position)
                    .then_some((source, *tag as u64)),
                delay: event.delay,
                ..NewEvent::new(&event.key, &event.payload)
            });
        }
        let number = (deduplication == Deduplication::BatchNumber).then_some(self.number);
        let events: Vec<_> = self.events.iter().map(|(tag, event)| (tag, &event.key)).collect();
        world.note(
            "push",
            format_args!("{queue} {events:?} {:?}", number.map(|it| (it.sequence, it.seen))),
        );
        let (reply, answer) = reply::channel();
        world.send(Request::Push(push.finish(queue, number, Acks::Quorum), reply));
        self.state = State::Sent(answer);
    }

    fn take_receipt(&self, receipt: &Receipt, world: &mut World) {
        world.note("pushed", format_args!("from #{}: {receipt:?}", self.events[0].0));
        for (position, (tag, event)) in (0..).zip(&self.events) {
            let exception = receipt.not_stored.iter().find(|(at, _)| *at == position);
            let id = match exception.map(|(_, exception)| exception) {
                None => receipt.first_id.0 + u64::from(position),
                Some(NotStored::Duplicate(original)) => {
                    world.note("duplicate", format_args!("#{tag}"));
                    original.map_or(0, |id| id.0)
                }
                Some(_) => {
                    world.note("refused", format_args!("#{tag}"));
                    world.history.refused(*tag);
                    continue;
                }
            };
            world.history.confirmed(*tag, id, world.now);
            if event.key == "free" {
                world.note("probe", format_args!("#{tag}"));
                world.history.expect_by(*tag, world.now + LONGEST_INBOX_TARGET);
            }
        }
    }
}

impl Actor for Producer {
    fn listen(&mut self, world: &mut World) {
        for batch in &mut self.unanswered {
            let State::Sent(answer) = &mut batch.state else { continue };
            batch.state = match answer.try_recv() {
                Err(TryRecvError::Empty) => continue,
                Err(TryRecvError::Closed) => State::Unsent,
                Ok(Ok(receipt)) => {
                    batch.take_receipt(&receipt, world);
                    if world.fault_occurs(12) { State::Unsent } else { State::Answered(receipt) }
                }
                Ok(Err(refusal)) => {
                    let full = refusal.code == Code::ServerFull;
                    world.note(
                        if full { "push-refused-for-disk" } else { "push-failed" },
                        format_args!("{refusal}"),
                    );
                    if refusal.code != Code::Unavailable {
                        batch.events.iter().for_each(|(tag, _)| world.history.refused(*tag));
                    }
                    State::Unsent
                }
            };
        }
    }

    fn act(&mut self, world: &mut World) -> Duration {
        let numbered = self.deduplication == Deduplication::BatchNumber;
        self.take_answers(world);
        if world.phase == self.active {
            (0..world.random.usize(1..8).min(self.budget)).for_each(|_| self.make_event(world));
        }
        if !self.waiting.is_empty() && self.unanswered.len() < if numbered { 4 } else { 1 } {
            let events =
                (0..world.random.usize(1..8)).filter_map(|_| self.waiting.pop_first()).collect();
            let sequence = self.seen + self.unanswered.len() as u64 + 1;
            let number =
                BatchNumber { producer: [self.number as u8; 16], sequence, seen: self.seen };
            self.unanswered.push_back(Batch { events, number, state: State::Unsent });
        }
        let impatient = world.fault_occurs(15);
        for batch in &mut self.unanswered {
            if matches!(batch.state, State::Unsent)
                || (impatient && matches!(batch.state, State::Sent(_)))
            {
                batch.send(&self.queue.name, self.deduplication, &self.number.to_string(), world);
            }
        }
        match (world.phase, self.is_done(world.phase)) {
            (_, true) => Duration::from_millis(200),
            (Phase::Faulty, _) => world.pause(self.longest_pause),
            _ => Duration::from_millis(world.random.u64(10..40)),
        }
    }

    fn is_done(&self, phase: Phase) -> bool {
        self.waiting.is_empty()
            && self.unanswered.is_empty()
            && (phase != self.active || self.budget == 0)
    }
}
