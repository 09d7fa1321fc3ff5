//! The balancer's state for each tenant that the ledger has an entry for.

use std::collections::BTreeSet;
use std::time::Duration;

use smallvec::SmallVec;

use super::bucket::Bucket;
use super::lane_state::{LaneStates, List};
use crate::ledger::{LaneId, Lanes, PRIORITIES, TenantId, Time};

/// A tenant's delivery rate is measured over this time.
const METER_WINDOW: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct TenantState {
    /// The serial of the ledger's entry. If that has changed, the state is left from an earlier tenant.
    serial: u32,
    /// Its lanes that count toward its concurrency.
    pub busy: u32,
    /// It was at a limit when it was last reviewed, so none of its lanes is in a ready list.
    pub is_blocked: bool,
    pub is_changed: bool,
    pub ready: SmallVec<[ReadyLanes; 1]>,
    pub pacing: Option<Box<Pacing>>,
    pub meter: Meter,
    pub oldest: Oldest,
}

/// A tenant's ready lanes of one priority.
pub(super) struct ReadyLanes {
    pub priority: u8,
    /// The lane that stands for the tenant in the ready list, and the tenant's weight when it was put there.
    pub head: Option<(LaneId, u32)>,
    pub queued: List,
    /// Where the last head's run ended on the clock of turns, if it has just been granted.
    pub turn_end: Option<Time>,
}

/// What only a tenant with a rate or a throttle needs.
pub(super) struct Pacing {
    pub bucket: Bucket,
    pub throttled_until: Time,
    /// Its entry in [`TenantStates::wakeups`]. While it has one, the balancer holds the ledger's entry.
    pub wakeup: Option<Time>,
}

#[derive(Default)]
pub(super) struct TenantStates {
    states: Vec<TenantState>,
    /// The tenants to review before the next grant.
    pub changed: Vec<TenantId>,
    pub wakeups: BTreeSet<(Time, TenantId)>,
    /// For each priority, the clock of turns. See `turns.rs`.
    pub clocks: [Time; PRIORITIES],
    /// The queued lanes of the tenants that are not blocked.
    pub queued: usize,
    /// The number of heads in the ready lists, and the sum of their weights.
    pub heads: (usize, u64),
    /// How many lanes have passed a bulk tenant since one was last served.
    pub passes: u32,
}

impl TenantStates {
    pub fn get(&self, lanes: &Lanes, id: TenantId) -> Option<&TenantState> {
        let serial = lanes.tenants().get(id)?.serial();
        self.states.get(id.0 as usize).filter(|state| state.serial == serial)
    }

    pub fn open(
        &mut self,
        lanes: &Lanes,
        lane_states: &LaneStates,
        id: TenantId,
    ) -> &mut TenantState {
        if self.states.len() <= id.0 as usize {
            self.states.resize_with(id.0 as usize + 1, TenantState::default);
        }
        let (state, tenant) = (&mut self.states[id.0 as usize], &lanes.tenants()[id]);
        if state.serial != tenant.serial() {
            // The plain key may have been leased before its tenant had an entry.
            let busy = tenant.plain_lane().is_some_and(|lane| lane_states[lane].busy).into();
            *state = TenantState { serial: tenant.serial(), busy, ..TenantState::default() };
        }
        state
    }

    /// Like [`Self::open`], and has the tenant reviewed.
    pub fn change(
        &mut self,
        lanes: &Lanes,
        lane_states: &LaneStates,
        id: TenantId,
    ) -> &mut TenantState {
        if !std::mem::replace(&mut self.open(lanes, lane_states, id).is_changed, true) {
            self.changed.push(id);
        }
        &mut self.states[id.0 as usize]
    }

    /// Frees the states from `bound` on, if that is worth it.
    pub fn shrink(&mut self, bound: usize) {
        if self.states.len() > 2 * bound + 4096 {
            self.states.truncate(bound);
            self.states.shrink_to_fit();
            self.changed.shrink_to_fit();
        }
    }

    /// Loads the states of these lanes' tenants into the CPU cache.
    pub fn warm(&self, lanes: &Lanes, ids: &[LaneId]) {
        if !self.states.is_empty() {
            let tenants = ids.iter().filter_map(|lane| lanes.tenants().of(*lane));
            let states = tenants.filter_map(|id| self.states.get(id.0 as usize));
            let touch = |it: &TenantState| it.serial ^ it.meter.window ^ it.ready.len() as u32;
            std::hint::black_box(states.fold(0, |all, state| all ^ touch(state)));
        }
    }
}

impl TenantState {
    pub fn ready_at(&mut self, priority: u8) -> &mut ReadyLanes {
        let at = self.ready.iter().position(|it| it.priority == priority).unwrap_or_else(|| {
            self.ready.push(ReadyLanes {
                priority,
                head: None,
                queued: List::default(),
                turn_end: None,
            });
            self.ready.len() - 1
        });
        &mut self.ready[at]
    }

    pub fn queued(&self) -> usize {
        self.ready.iter().map(|ready| ready.queued.count()).sum()
    }

    /// A new bucket is empty at `took_over`, because the previous leader may just have used its tokens.
    pub fn pacing(&mut self, took_over: Time) -> &mut Pacing {
        self.pacing.get_or_insert_with(|| {
            let bucket = Bucket::empty_at(took_over);
            Box::new(Pacing { bucket, throttled_until: Time::ZERO, wakeup: None })
        })
    }
}

/// Counts a tenant's events in the current window of time and in the one before.
#[derive(Clone, Copy, Default)]
pub(super) struct Meter {
    window: u32,
    current: u32,
    previous: u32,
}

impl Meter {
    pub fn add(&mut self, events: u32, now: Time) {
        *self = self.at(now);
        self.current = self.current.saturating_add(events);
    }

    pub fn rate(self, now: Time) -> f64 {
        let (Self { current, previous, .. }, length) = (self.at(now), METER_WINDOW.as_secs_f64());
        let passed = (now.since(Time::ZERO).as_secs_f64() / length).fract();
        (f64::from(current) + f64::from(previous) * (1.0 - passed)) / length
    }

    fn at(self, now: Time) -> Self {
        let window = (now.as_micros() / METER_WINDOW.as_micros() as u64) as u32;
        match window.wrapping_sub(self.window) {
            0 => self,
            1 => Self { window, current: 0, previous: self.current },
            _ => Self { window, current: 0, previous: 0 },
        }
    }
}

/// When a tenant's oldest event became due, as the sweep found it.
#[derive(Clone, Copy)]
pub(super) struct Oldest {
    round: u32,
    in_round: Time,
    before: Time,
}

impl Default for Oldest {
    fn default() -> Self {
        Self { round: 0, in_round: Time::MAX, before: Time::MAX }
    }
}

impl Oldest {
    pub fn add(&mut self, round: u32, due: Time) {
        if round != self.round {
            *self =
                Self { round, in_round: Time::MAX, before: self.get(round).unwrap_or(Time::MAX) };
        }
        self.in_round = self.in_round.min(due);
    }

    /// `round` is the round of the sweep that is running, or is next.
    pub fn get(self, round: u32) -> Option<Time> {
        match round.wrapping_sub(self.round) {
            0 => self.before.finite().or(self.in_round.finite()),
            1 => self.in_round.finite(),
            _ => None,
        }
    }
}
