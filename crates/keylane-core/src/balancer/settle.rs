//! Handles workers' acks, nacks, releases and renewals.
//!
//! Each is checked against its lease once, when it arrives. Its record is then applied unconditionally.

use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::end_lease::{EndReason, Failure};
use super::{ActiveBalancer, DelayScope, Emitted, Token, WorkerId, WorkerStatus};
use crate::batch::Bodies;
use crate::ledger::{EventId, Key, LaneChange, QueueChange, Refusal, TENANT_VERSION, WARM_BATCH};
use crate::prefetch::prefetch;

#[derive(Clone, Debug)]
pub struct Ack {
    pub key: String,
    pub token: Token,
    pub through: EventId,
    pub state: Option<Bytes>,
    pub cancel_timers: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Nack {
    pub key: String,
    pub token: Token,
    pub id: EventId,
    pub delay: Option<Duration>,
    pub reason: String,
    pub no_retry: bool,
    pub shared: bool,
}

#[derive(Clone, Debug)]
pub struct Release {
    pub key: String,
    pub token: Token,
    pub delay: Duration,
    pub unstarted: bool,
    pub scope: DelayScope,
}

#[derive(Clone, Debug)]
pub struct Renewal {
    pub key: String,
    pub token: Token,
}

/// A worker's report on its leases. The lists take effect in the order of the fields.
#[derive(Clone, Debug, Default)]
pub struct Settlement {
    pub acks: Vec<Ack>,
    pub nacks: Vec<Nack>,
    pub releases: Vec<Release>,
    pub renewals: Vec<Renewal>,
    pub emitted: Option<Box<Emitted>>,
}

impl Settlement {
    pub fn tokens(&self) -> impl Iterator<Item = Token> {
        let outcomes =
            self.acks.iter().map(|it| it.token).chain(self.nacks.iter().map(|it| it.token));
        let releases = self.releases.iter().map(|it| it.token);
        outcomes.chain(releases).chain(self.renewals.iter().map(|it| it.token))
    }
}

/// The result of a settlement.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Settled {
    pub stale: Vec<Stale>,
    /// The bodies of the emitted events that were proposed, with the id of the first.
    pub emitted: Option<(EventId, Bodies)>,
}

/// An entry whose lease was not valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stale {
    /// Its index among the entries of its kind.
    pub position: u32,
    pub token: Token,
}

/// For a valid lease: its position in the table, and how many events of its run an ack or nack covers.
type Coverage = Option<(u32, usize)>;

impl ActiveBalancer<'_> {
    /// Applies a settlement. If an entry names an event that its lease never had, the whole settlement is refused.
    pub fn settle(
        &mut self,
        from: Option<WorkerId>,
        settlement: &Settlement,
    ) -> Result<Settled, Refusal> {
        let Settlement { acks, nacks, releases, renewals, emitted } = settlement;
        for acks in acks.chunks(WARM_BATCH) {
            let leases = &self.state.leases;
            let found: SmallVec<[_; WARM_BATCH]> =
                acks.iter().filter_map(|it| leases.find(it.token)).collect();
            std::hint::black_box(found.iter().fold(0, |all, at| all ^ leases[*at].touch_memory()));
            found.iter().filter_map(|at| leases[*at].run.last()).for_each(prefetch);
            self.warm(
                &found.iter().map(|at| leases[*at].lane).collect::<SmallVec<[_; WARM_BATCH]>>(),
            );
        }
        let mut coverages = Vec::with_capacity(acks.len() + nacks.len());
        for (key, token, id) in acks
            .iter()
            .map(|it| (&it.key, it.token, it.through))
            .chain(nacks.iter().map(|it| (&it.key, it.token, it.id)))
        {
            coverages.push(self.coverage(key, token, id)?);
        }

        let Settled { mut stale, emitted } = self.ack_all(acks, &coverages, emitted.as_deref());
        for (position, (nack, coverage)) in (0..).zip(nacks.iter().zip(&coverages[acks.len()..])) {
            match coverage.filter(|(at, _)| self.state.leases.holds(*at, nack.token)) {
                Some((at, count)) => self.nack(at, count, nack),
                None => {
                    self.release_fenced(&nack.key, nack.token);
                    stale.push(Stale { position, token: nack.token });
                }
            }
        }
        // A worker that resumes releases every lease that it is told is lost, so such a release is not reported as
        // stale.
        let resumes = from.and_then(|it| self.state.workers.get(it)).is_some_and(|it| it.resumes);
        for (position, Release { key, token, delay, unstarted, scope }) in (0..).zip(releases) {
            match self.valid_lease(key, *token) {
                Some(at) if *unstarted && delay.is_zero() => {
                    self.end_lease(at, EndReason::Unstarted)
                }
                Some(at) => {
                    // A throttle holds this key too. A delay of its own would outlast an operator's resume.
                    let throttled = self.throttle(self.state.leases[at].lane, *scope, *delay);
                    self.end_lease(
                        at,
                        EndReason::Released(if throttled { Duration::ZERO } else { *delay }),
                    )
                }
                None => {
                    self.release_fenced(key, *token);
                    stale.extend((!resumes).then_some(Stale { position, token: *token }));
                }
            }
        }
        for (position, Renewal { key, token }) in (0..).zip(renewals) {
            match self.valid_lease(key, *token) {
                Some(at) => self.renew(at),
                None => stale.push(Stale { position, token: *token }),
            }
        }
        if let Some(worker) = from.and_then(|worker| self.state.workers.get_mut(worker)) {
            worker.heard_from(self.now);
            worker.reported_inbox = worker.inbox;
            if worker.status == WorkerStatus::Silent {
                worker.status = WorkerStatus::Active;
            }
        }
        Ok(Settled { stale, emitted })
    }

    fn ack_all(
        &mut self,
        acks: &[Ack],
        coverages: &[Coverage],
        emitted: Option<&Emitted>,
    ) -> Settled {
        let (mut stale, mut proposed) = (Vec::new(), Vec::new());
        let mut shares = emitted.map_or(&[][..], |it| &it.shares).iter().peekable();
        for (position, (ack, coverage)) in (0..).zip(acks.iter().zip(coverages)) {
            let emit = emitted.zip(shares.next_if(|share| share.ack == position));
            match coverage.filter(|(at, _)| self.state.leases.holds(*at, ack.token)) {
                // A repeat changes nothing.
                Some((at, count)) if count <= self.state.leases[at].acked => {}
                Some((at, _)) if let Some((Emitted { refusal: Some(refusal), .. }, _)) = emit => {
                    self.end_lease(at, EndReason::NoRoom(&refusal.message));
                    self.ack_fenced(ack);
                    stale.push(Stale { position, token: ack.token });
                }
                Some((at, count)) => {
                    self.ack(at, count, ack);
                    if let Some((emitted, share)) = emit {
                        self.propose_emit(&ack.key, emitted, share);
                        proposed.push(share.positions.clone());
                    }
                }
                None if self.ack_fenced(ack) => {}
                None => stale.push(Stale { position, token: ack.token }),
            }
        }
        let emitted = emitted.filter(|_| !proposed.is_empty()).map(|emitted| {
            let (first_id, bodies) =
                (self.context.draft.next_id(), emitted.bodies.select(&proposed));
            self.context.draft.add_bodies(bodies.clone());
            (first_id, bodies)
        });
        Settled { stale, emitted }
    }

    /// Handles an ack for a fenced lease, and lifts the fence if the ack covers its last event. Returns whether the
    /// ack repeats one that was accepted.
    fn ack_fenced(&mut self, ack: &Ack) -> bool {
        let Some((_, &fence)) = self.state.fences.get(ack.token) else { return false };
        let is_forgotten = self.queue.is_forgotten(ack.through);
        let has_returned = if is_forgotten { fence.finished } else { fence.last == ack.through };
        if has_returned {
            self.release_fenced(&ack.key, ack.token);
        }
        fence.finished
    }

    fn release_fenced(&mut self, key: &str, token: Token) {
        let lane = self.state.fences.get(token).map(|(lane, _)| lane);
        if lane.is_some_and(|lane| self.queue.lanes()[lane].key().as_str() == key) {
            self.lift_fence(token);
        }
    }

    pub(super) fn valid_lease(&mut self, key: &str, token: Token) -> Option<u32> {
        let at = self.state.leases.find(token)?;
        let lease = &self.state.leases[at];
        let known = lease.sent > 0 && self.queue.lanes()[lease.lane].key().as_str() == key;
        // The lease may have expired since the last tick.
        (known && !self.end_if_overdue(at)).then_some(at)
    }

    fn coverage(&mut self, key: &str, token: Token, id: EventId) -> Result<Coverage, Refusal> {
        let Some(at) = self.valid_lease(key, token) else { return Ok(None) };
        let count = self.count_through(at, id).ok_or_else(|| {
            let (id, token) = (self.queue.external_id(id), self.queue.external_token(token.0));
            Refusal::invalid(format!("event {id} was not sent under the lease of key {key:?} with token {token}: name one that was"))
        })?;
        Ok(Some((at, count)))
    }

    /// How many events of a lease are up to and including `id`. `None` if that was never sent.
    pub(super) fn count_through(&self, at: u32, id: EventId) -> Option<usize> {
        self.state.leases[at].count_through(id).or_else(|| self.queue.is_forgotten(id).then_some(0))
    }

    fn ack(&mut self, at: u32, count: usize, ack: &Ack) {
        self.finish(at, count, ack.state.as_deref());
        self.context.draft.allow_delay(self.max_ack_delay(at));
        // An older ledger has no timers.
        if self.context.version >= TENANT_VERSION {
            for name in &ack.cancel_timers {
                self.propose(QueueChange::CancelTimer { key: &ack.key, name });
                self.cancel_in_child(&ack.key, name);
            }
        }
        if self.state.leases[at].outstanding().is_empty() {
            return self.end_lease(at, EndReason::Acked);
        }
        let lease = &mut self.state.leases[at];
        (lease.progress, lease.recalled) = (self.now, None);
        self.renew(at);
        self.offer_more(at);
    }

    /// How long an ack's record may be delayed to share a sync with other records. It may wait briefly if its lane
    /// has nothing more to send, and longer if the lane is far from its next turn.
    fn max_ack_delay(&self, at: u32) -> Duration {
        let (lease, settings) = (&self.state.leases[at], self.queue.settings());
        let rest = || self.queue.lanes()[lease.lane].events_after(settings.order, &lease.end);
        let limit = (settings.inbox_target / 2).min(lease.ttl / 10);
        if self.state.workers[lease.worker].status != WorkerStatus::Active || lease.truncated {
            Duration::ZERO
        } else if self.state.has_long_wait(self.queue, lease.lane) {
            limit
        } else if rest().next().is_none() {
            limit / 10
        } else {
            Duration::ZERO
        }
    }

    fn nack(&mut self, at: u32, count: usize, nack: &Nack) {
        if count <= self.state.leases[at].acked {
            // The event is acked, and an ack is never undone.
            return self.end_lease(at, EndReason::Released(Duration::ZERO));
        }
        self.finish(at, count - 1, None);
        self.state.workers[self.state.leases[at].worker].progressed(self.now);
        let Nack { delay, no_retry, shared, .. } = *nack;
        let failure = Failure { reason: &nack.reason, delay, no_retry, shared };
        self.end_lease(at, EndReason::Nacked(failure));
    }

    fn renew(&mut self, at: u32) {
        let lease = &mut self.state.leases[at];
        lease.expires = self.now + lease.ttl;
    }

    /// Finishes the run's first `count` events.
    fn finish(&mut self, at: u32, count: usize, state: Option<&[u8]>) {
        let lease = &mut self.state.leases[at];
        let Some(events) = lease.run.get(lease.acked..count).filter(|events| !events.is_empty())
        else {
            return;
        };
        let (lane, through) = (lease.lane, events.iter().map(|(event, _)| *event).collect());
        let worker = &mut self.state.workers[lease.worker];
        worker.measure(self.now, self.queue.settings().inbox_target);
        worker.throughput.finished(events.len() as u32);
        worker.remove_from_inbox(events);
        worker.acked += events.len() as u64;
        worker.reported_inbox = worker.inbox;
        worker.progressed(self.now);
        self.state.counters.acked += events.len() as u64;
        lease.acked = count;
        // Only the first event was a suspect.
        worker.lift_isolation(lease.isolation_limit.take());
        // An event without a key has no next lease that could read a state.
        let state = state.filter(|_| matches!(self.queue.lanes()[lane].key(), Key::Named(_)));
        self.change_lane(lane, LaneChange::Finish { through, state });
    }
}
