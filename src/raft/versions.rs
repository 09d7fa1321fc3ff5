//! Tracks which version of the log's records each member of a group can apply.
//!
//! A node includes its version in every response to a hello or an append. The leader passes the lowest one to its
//! shard, which raises the ledger's version with a log record once all members support a newer one.

use std::{collections::HashMap, time::Duration};

use keylane_core::ledger::VERSION;
use tokio::time::Instant;

use super::types::{Membership, NodeId};

/// The version of the first release, which does not announce one.
pub const FIRST: u32 = 1;
/// An announcement expires after this long, because the node may have been restarted with another release.
const VALID_FOR: Duration = Duration::from_secs(10);

const _: () = assert!(
    keylane_storage::LATEST_FORMAT == VERSION,
    "a directory's format is its ledgers' version"
);

#[derive(Default)]
pub struct Versions(HashMap<NodeId, (u32, Instant)>);

impl Versions {
    pub fn announced(&mut self, node: NodeId, version: u32) {
        if self.0.insert(node, (version.max(FIRST), Instant::now())).is_none() {
            self.0.retain(|_, (_, at)| at.elapsed() < VALID_FOR);
        }
    }

    /// The version that another node has announced recently.
    pub fn of(&self, node: NodeId) -> Option<u32> {
        self.0.get(&node).filter(|(_, at)| at.elapsed() < VALID_FOR).map(|(version, _)| *version)
    }

    /// Returns the version that all members are known to support, and the addresses of those that may be older than
    /// this node.
    pub fn lowest(&self, own: NodeId, members: &Membership) -> (u32, Vec<String>) {
        let (mut lowest, mut outdated) = (VERSION, Vec::new());
        for (id, address) in members.nodes().filter(|(id, _)| **id != own) {
            match self.of(*id) {
                Some(version) if version >= VERSION => {}
                Some(_) => outdated.push(address.clone()),
                None => outdated.push(format!("{address} (which does not answer)")),
            }
            lowest = lowest.min(self.of(*id).unwrap_or(FIRST));
        }
        outdated.sort();
        (lowest, outdated)
    }
}
