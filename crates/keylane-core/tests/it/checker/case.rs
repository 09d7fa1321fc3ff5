//! One key's part of a history, which is judged on its own.

use super::{Act, At, HandlerRun, History, Lane, Lease, Settlement, Tag, Terms, Word};

/// All that happened to one key.
#[derive(Default)]
pub(super) struct Story<'a> {
    pub tags: Vec<Tag>,
    /// By token.
    pub leases: Vec<&'a Lease>,
    pub settlements: Vec<&'a Settlement>,
    pub runs: Vec<&'a HandlerRun>,
}

pub(super) struct Case<'a> {
    pub history: &'a History,
    pub lane: &'a Lane,
    pub terms: &'a Terms,
    pub story: Story<'a>,
}

impl Case<'_> {
    pub fn settlements_of(&self, lease: &Lease) -> impl Iterator<Item = &Settlement> {
        self.story.settlements.iter().copied().filter(move |it| it.token == lease.token)
    }

    /// Whether something from outside may have ended the lease by then.
    pub fn was_upset(&self, lease: &Lease, by: At) -> bool {
        let hit =
            |act: &Act| act.reaches(self.lane) && act.began <= by && lease.sent.0 <= act.ended;
        lease.upset.is_some_and(|at| at <= by)
            || self.history.upsets.iter().chain(&self.history.purges).any(hit)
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
        match self.word {
            Word::Ack { through, .. } => position(through).map_or(0, |at| at + 1),
            Word::Nack { id, .. } => position(id).unwrap_or(0),
            Word::Release | Word::Renew => 0,
        }
    }

    pub fn gives_back(&self) -> bool {
        matches!(self.word, Word::Nack { .. } | Word::Release)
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
