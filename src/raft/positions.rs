//! What a replica knows of how far each member's log reaches. `rollback.rs` explains what that is for.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    convert::pb,
    types::{LogId, NodeId},
};

#[derive(Default)]
pub struct Positions {
    pub known: BTreeMap<NodeId, LogId>,
    pub unsaved: bool,
    pub own_log: OwnLog,
    /// The group's voters, with their addresses.
    pub voters: Vec<(NodeId, String)>,
    /// The members that have told this replica, as their leader, that their logs have diverged from its own.
    pub diverged: BTreeSet<NodeId>,
}

/// What this replica has learned about its log since it started.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum OwnLog {
    #[default]
    Unknown,
    RolledBack,
    CaughtUp,
}

impl Positions {
    pub fn to_message(&self) -> pb::Positions {
        pb::Positions { synced: self.known.iter().map(|(id, at)| (*id, (*at).into())).collect() }
    }

    pub fn set_caught_up(&mut self) {
        self.own_log = OwnLog::CaughtUp;
    }

    /// Whether this replica is known to have been rolled back, and has not caught up since.
    pub fn is_rolled_back(&self) -> bool {
        self.own_log == OwnLog::RolledBack
    }

    pub fn raise(&mut self, id: NodeId, position: LogId) {
        if self.known.get(&id) < Some(&position) {
            self.known.insert(id, position);
            self.unsaved = true;
        }
    }
}
