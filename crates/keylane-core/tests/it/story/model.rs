//! A model of a queue as the manual describes it, in the simplest possible code.
//!
//! The model predicts everything that is deterministic. The server's free choices, such as which worker gets a key,
//! the length of a run and the exact moment of a timeout, are passed in, and the model checks that they are
//! allowed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use keylane_core::balancer::Token;
use keylane_core::ledger::{EventId, NotStored, OnExhausted, OnLoss, Order, Settings, Time};
use keylane_core::shard::NewEvent;

use super::rig::Lease;

#[derive(Clone, Debug)]
pub struct Event {
    pub id: EventId,
    pub payload: String,
    pub kind: String,
    pub due: Time,
    pub failures: u32,
    own_failures: u32,
    /// It has failed or was released with a delay, so it stays first.
    pub pinned: bool,
    pub sent: bool,
}

#[derive(Clone, Debug)]
pub struct Held {
    pub token: Token,
    /// The stream, or `None` for a pull.
    pub holder: Option<usize>,
    pub ids: Vec<EventId>,
    pub expires: Time,
    pub progress: Time,
}

#[derive(Clone, Debug, Default)]
pub struct Lane {
    pub events: Vec<Event>,
    pub lease: Option<Held>,
    pub state: Option<(String, Time)>,
    pub banned_until: Time,
    /// The lane is in backoff, delayed or held until this time.
    pub waits_until: Time,
    pub held: bool,
    pub paced_until: Time,
    last_token: u64,
}

#[derive(Default)]
pub struct Model {
    pub settings: Settings,
    pub paused: bool,
    pub lanes: BTreeMap<String, Lane>,
    pub dead: BTreeMap<EventId, (String, Event)>,
    dedup: BTreeMap<(String, String), (EventId, Time)>,
}

impl Model {
    pub fn lane(&mut self, key: &str) -> &mut Lane {
        self.lanes.entry(key.to_owned()).or_default()
    }

    pub fn priority(&self, event: &Event) -> u8 {
        self.settings.priorities.get(&event.kind).copied().unwrap_or(0)
    }

    pub fn expiry(&self, event: &Event) -> Time {
        let ttl =
            self.settings.type_ttls.get(&event.kind).copied().unwrap_or(self.settings.event_ttl);
        if event.sent || event.pinned { Time::MAX } else { event.due.after(ttl) }
    }

    /// The events that are not under the key's lease, in the order that they are to be sent.
    pub fn line(&self, key: &str) -> Vec<Event> {
        let lane = &self.lanes[key];
        let leased =
            |event: &Event| lane.lease.as_ref().is_some_and(|lease| lease.ids.contains(&event.id));
        let mut line: Vec<_> = lane.events.iter().filter(|event| !leased(event)).cloned().collect();
        let rank = |event: &Event| {
            if self.settings.order == Order::Priority { self.priority(event) } else { 0 }
        };
        line.sort_by_key(|event| (!event.pinned, std::cmp::Reverse(rank(event)), event.id));
        line
    }

    pub fn is_ready(&self, key: &str, now: Time) -> bool {
        let lane = &self.lanes[key];
        let due = self.line(key).first().is_some_and(|first| first.due <= now);
        !self.paused && lane.lease.is_none() && due && lane.waits_until.max(lane.paced_until) <= now
    }

    /// `None` if the whole push is refused.
    pub fn push(
        &mut self,
        events: &[NewEvent<'_>],
        first_id: EventId,
        now: Time,
    ) -> Option<Vec<(u32, NotStored)>> {
        let stored =
            self.dead.len() + self.lanes.values().map(|lane| lane.events.len()).sum::<usize>();
        let new = events.iter().filter(|event| self.original(event, now).is_none()).count();
        if (stored + new) as u64 > self.settings.max_pending {
            return None;
        }
        let (mut exceptions, mut refused) = (Vec::new(), BTreeSet::new());
        for (position, event) in (0..).zip(events) {
            let (id, most) =
                (EventId(first_id.0 + u64::from(position)), self.settings.max_pending_per_key);
            let (original, lane) = (self.original(event, now), self.lane(event.key));
            let exception = match () {
                () if original.is_some() => NotStored::Duplicate(original),
                () if refused.contains(event.key) => NotStored::BehindRefused,
                () if now < lane.banned_until => NotStored::KeyBanned(None),
                () if lane.events.len() as u64 >= most => NotStored::KeyFull,
                () => {
                    let payload = String::from_utf8(event.payload.to_vec()).unwrap();
                    lane.events.push(Event::new(
                        id,
                        payload,
                        event.kind.to_owned(),
                        now,
                        event.delay,
                    ));
                    self.dedup.insert((event.key.into(), event.dedup_id.into()), (id, now));
                    continue;
                }
            };
            refused.extend(original.is_none().then_some(event.key));
            exceptions.push((position, exception));
        }
        Some(exceptions)
    }

    fn original(&self, event: &NewEvent<'_>, now: Time) -> Option<EventId> {
        let (id, stored) = self.dedup.get(&(event.key.into(), event.dedup_id.into()))?;
        (!event.dedup_id.is_empty() && now < *stored + self.settings.dedup_window).then_some(*id)
    }

    /// Checks a run that a worker got.
    pub fn deliver(&mut self, run: &Lease, holder: Option<usize>, min_priority: u8, now: Time) {
        let line = self.line(&run.key);
        let expected = &line[..run.ids.len().min(line.len())];
        assert_eq!(
            run.ids,
            expected.iter().map(|event| event.id).collect::<Vec<_>>(),
            "out of order: {run:?}"
        );
        assert_eq!(
            run.payloads,
            expected.iter().map(|event| event.payload.clone()).collect::<Vec<_>>()
        );
        assert_eq!(run.attempt, expected[0].failures + 1, "the wrong attempt: {run:?}");
        assert!(
            expected.iter().all(|event| event.due <= now && now < self.expiry(event)),
            "not due, or expired: {run:?}"
        );
        assert!(
            line[expected.len() - 1..].iter().any(|event| self.priority(event) >= min_priority),
            "unwanted: {run:?}"
        );
        assert!(
            !self.paused && (run.follows.is_some() || self.is_ready(&run.key, now)),
            "not ready: {run:?}"
        );

        let settings = self.settings.clone();
        let lane = self.lane(&run.key);
        if let Some(follows) = run.follows {
            let lease = lane.lease.as_mut().expect("an extension has a lease");
            assert_eq!(
                (lease.token, lease.holder, lease.ids.last()),
                (run.token, holder, Some(&follows))
            );
            assert!(holder.is_some() && settings.rate_per_key.is_none());
            lease.ids.extend(&run.ids);
        } else {
            let state = lane
                .state
                .iter()
                .filter(|(_, set)| now < set.after(settings.state_ttl))
                .map(|(state, _)| state.as_str());
            assert_eq!(run.state, state.collect::<String>(), "the wrong state: {run:?}");
            assert!(
                run.token.0 > std::mem::replace(&mut lane.last_token, run.token.0),
                "an old token: {run:?}"
            );
            lane.lease = Some(Held {
                token: run.token,
                holder,
                ids: run.ids.clone(),
                expires: now + settings.lease_timeout,
                progress: now,
            });
            if let Some(rate) = settings.rate_per_key {
                lane.paced_until = now + Duration::from_secs_f64(run.ids.len() as f64 / rate.0);
            }
        }
        assert!(lane.lease.as_ref().unwrap().ids.len() <= settings.max_events_per_lease as usize);
        lane.events
            .iter_mut()
            .filter(|event| run.ids.contains(&event.id))
            .for_each(|event| event.sent = true);
    }

    /// Finishes the first `count` events of the key's lease.
    pub fn finish(&mut self, key: &str, count: usize, now: Time) {
        let ttl = self.settings.lease_timeout;
        let lane = self.lane(key);
        let lease = lane.lease.as_mut().unwrap();
        let finished: Vec<_> = lease.ids.drain(..count).collect();
        (lease.expires, lease.progress) = (now + ttl, now);
        lane.lease.take_if(|lease| lease.ids.is_empty());
        lane.remove(&finished);
    }

    /// The first event of the key's lease has failed.
    pub fn fail(&mut self, key: &str, delay: Duration, no_retry: bool, now: Time) {
        let (most, hold_retry) =
            (self.settings.max_attempts, self.settings.hold_retry.filter(|_| !no_retry));
        let event = self.count_failure(key);
        event.own_failures += 1;
        let (id, exhausted) = (event.id, no_retry || event.own_failures >= most);
        self.lane(key).waits_until = now + delay;
        if exhausted {
            self.exhaust(key, id, now.after(hold_retry));
        }
    }

    /// The key's lease has expired, or its worker has died. Whether an event that was `alone` uses an attempt
    /// depends on what the server last heard, so the caller passes in the server's decision.
    pub fn lose(&mut self, key: &str, alone: bool, own_failures: u32, exhausted: bool, now: Time) {
        if self.settings.on_loss == OnLoss::Drop {
            return self.drop_lease(key);
        }
        let (most, backoff) = (self.settings.max_attempts, self.settings.retry_max);
        let event = self.count_failure(key);
        assert!(
            alone || (!exhausted && own_failures == event.own_failures),
            "a bystander was blamed: {event:?}"
        );
        assert!(!exhausted || event.failures >= most, "exhausted early: {event:?}");
        let backs_off = own_failures > event.own_failures && own_failures > 1;
        event.own_failures = own_failures;
        let id = event.id;
        self.lane(key).waits_until = now + if backs_off { backoff } else { Duration::ZERO };
        if exhausted {
            self.exhaust(key, id, Time::MAX);
        }
    }

    /// Ends the key's lease. With `on_loss = drop`, its events go with it.
    pub fn drop_lease(&mut self, key: &str) {
        let lease = self.lane(key).lease.take();
        if let Some(lease) = lease.filter(|_| self.settings.on_loss == OnLoss::Drop) {
            self.dead_letter(key, &lease.ids);
        }
    }

    pub fn delay(&mut self, key: &str, until: Time) {
        self.pin(key);
        let lane = self.lane(key);
        (lane.waits_until, lane.held) = (until, false);
    }

    pub fn resume(&mut self, key: &str) {
        let lane = self.lane(key);
        if std::mem::take(&mut lane.held) {
            lane.events.iter_mut().for_each(|event| event.own_failures = 0);
        }
        lane.waits_until = Time::ZERO;
    }

    pub fn dead_letter(&mut self, key: &str, ids: &[EventId]) {
        for event in self.lane(key).remove(ids) {
            self.dead.insert(event.id, (key.to_owned(), event));
        }
    }

    pub fn purge(&mut self, key: &str) -> u64 {
        let lane = self.lane(key);
        lane.lease = None;
        lane.remove(&lane.events.iter().map(|event| event.id).collect::<Vec<_>>()).len() as u64
    }

    pub fn redrive(&mut self, old: EventId, new: EventId, now: Time) {
        let (key, event) = self.dead.remove(&old).unwrap();
        self.lane(&key).events.push(Event::new(
            new,
            event.payload,
            event.kind,
            now,
            Duration::ZERO,
        ));
    }

    pub fn restart(&mut self) {
        for key in self.lanes.keys().cloned().collect::<Vec<_>>() {
            self.drop_lease(&key);
            self.lane(&key).paced_until = Time::ZERO;
        }
    }

    /// Ends the key's lease, and keeps its first event first.
    fn pin(&mut self, key: &str) -> &mut Event {
        let lane = self.lane(key);
        let id = lane.lease.take().unwrap().ids[0];
        let event = lane.events.iter_mut().find(|event| event.id == id).unwrap();
        event.pinned = true;
        event
    }

    fn count_failure(&mut self, key: &str) -> &mut Event {
        self.lane(key).held = false;
        let event = self.pin(key);
        event.failures += 1;
        event
    }

    fn exhaust(&mut self, key: &str, id: EventId, until: Time) {
        let lane = self.lane(key);
        (lane.held, lane.waits_until) = (true, until);
        if self.settings.on_exhausted == OnExhausted::Skip {
            self.dead_letter(key, &[id]);
        }
    }
}

impl Event {
    fn new(id: EventId, payload: String, kind: String, now: Time, delay: Duration) -> Self {
        // Due times are kept in milliseconds.
        let micros = (now + delay).as_micros();
        let due = Time::from_micros(
            1000 * if delay.is_zero() { micros / 1000 } else { micros.div_ceil(1000) },
        );
        Self { id, payload, kind, due, failures: 0, own_failures: 0, pinned: false, sent: false }
    }
}

impl Lane {
    fn remove(&mut self, ids: &[EventId]) -> Vec<Event> {
        let removed: Vec<_> = self.events.extract_if(.., |event| ids.contains(&event.id)).collect();
        if removed.iter().any(|event| event.pinned) {
            (self.waits_until, self.held) = (Time::ZERO, false);
        }
        removed
    }
}
