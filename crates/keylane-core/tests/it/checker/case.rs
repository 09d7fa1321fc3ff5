//! The history of one key, which is checked on its own.

use super::claims::ClaimChange;
use super::{At, Guarantees, HandlerRun, History, Lane, Lease, Operation, Settlement, Tag, Verb};

/// All that happened to one key.
#[derive(Default)]
pub(super) struct KeyHistory<'a> {
    pub tags: Vec<Tag>,
    /// By token.
    pub leases: Vec<&'a Lease>,
    pub settlements: Vec<&'a Settlement>,
    pub receives: Vec<&'a Lease>,
    pub claim_changes: Vec<&'a ClaimChange>,
    pub runs: Vec<&'a HandlerRun>,
}

pub(super) struct Case<'a> {
    pub history: &'a History,
    pub lane: &'a Lane,
    pub guarantees: &'a Guarantees,
    pub of_key: KeyHistory<'a>,
}

impl Case<'_> {
    /// The leases and the receives.
    pub fn deliveries(&self) -> impl Iterator<Item = &Lease> {
        self.of_key.leases.iter().chain(&self.of_key.receives).copied()
    }

    pub fn settlements_of(&self, lease: &Lease) -> impl Iterator<Item = &Settlement> {
        self.of_key.settlements.iter().copied().filter(move |it| it.token == lease.token)
    }

    /// Whether something from outside may have ended the lease by then.
    pub fn was_interrupted(&self, lease: &Lease, by: At) -> bool {
        let hit = |act: &Operation| {
            act.reaches(self.lane) && act.began <= by && lease.sent.0 <= act.ended
        };
        lease.interrupted.is_some_and(|at| at <= by)
            || self.history.interruptions.iter().chain(&self.history.purges).any(hit)
    }
}

impl Settlement {
    pub fn accepted(&self) -> Option<At> {
        self.answer.filter(|(accepted, _)| *accepted).map(|(_, at)| at)
    }

    pub fn may_count(&self) -> bool {
        self.answer.is_none_or(|(accepted, _)| accepted)
    }

    /// How many of its lease's events it finishes.
    pub fn finishes(&self, lease: &Lease) -> usize {
        let position = |id| lease.events.iter().position(|event| event.id == id);
        match self.verb {
            Verb::Ack { through, .. } => position(through).map_or(0, |at| at + 1),
            Verb::Nack { id, .. } => position(id).unwrap_or(0),
            Verb::Release | Verb::Renew => 0,
        }
    }

    pub fn gives_back(&self) -> bool {
        matches!(self.verb, Verb::Nack { .. } | Verb::Release)
    }
}

macro_rules! require {
    ($holds:expr, $($why:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($why)*));
        }
    };
}
pub(super) use require;
