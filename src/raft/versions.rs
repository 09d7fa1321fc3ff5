//! Which version of the log's records each member of a group can apply.
//!
//! A node names its version in every answer to a greeting or an append. The leader passes the lowest on to its shard,
//! which logs the raise once every member has a newer one.

use std::{collections::HashMap, time::Duration};

use keylane_core::ledger::{Refusal, Setting, VERSION};
use tokio::time::Instant;

use super::{
    group::Group,
    types::{Membership, NodeId},
};

/// Of the first release, which announces none.
pub const FIRST: u32 = 1;
/// A node that has been silent for longer may have been replaced by another release.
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

    /// What another node has announced lately.
    pub fn of(&self, node: NodeId) -> Option<u32> {
        self.0.get(&node).filter(|(_, at)| at.elapsed() < VALID_FOR).map(|(version, _)| *version)
    }

    /// The version that every member is known to have, and the addresses of those not known to have this node's.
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

impl Group {
    /// Refuses settings that the cluster's version lacks, on shard 0's leader. Each shard does so too, but one that
    /// an older node leads would only call them invalid.
    pub fn check_version(&self, settings: &[(String, String)]) -> Result<(), Refusal> {
        let (settings, version) = (Setting::parse_all(settings)?, self.machine.version());
        let Some(setting) = settings.iter().find(|it| it.version() > version) else {
            return Ok(());
        };
        let members = self.metrics().membership_config;
        let (_, outdated) = self.network.versions.lock().lowest(self.id, members.membership());
        if outdated.is_empty() {
            // The version is about to rise.
            return Ok(());
        }
        let (name, value) = setting.show();
        Err(Refusal::invalid(format!(
            "{name}={value} needs every node to run this version of Keylane: upgrade or start {}",
            outdated.join(", ")
        )))
    }
}
