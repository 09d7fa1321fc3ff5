//! Builds the records that create and configure queues. It uses only records that every member of the group can
//! apply.

use super::leader::ActiveLeader;
use crate::ledger::{
    Code, HANDOVER_VERSION, Handover, Partition, QueueChange, Record, Refusal, Setting, Settings,
    VERSION,
};

impl ActiveLeader<'_> {
    /// Raises the ledger's version as far as all members allow.
    pub fn raise_version(&mut self) {
        let (context, version) = (&mut self.leader.context, self.members.version.min(VERSION));
        if version > context.version {
            context.draft.add(&Record::Version(version));
            context.version = version;
        }
    }

    /// Validates the settings of a new queue, and returns the record that creates it.
    pub fn create_record<'a>(
        &self,
        name: &'a str,
        changes: &[(String, String)],
        partition: Partition,
    ) -> Result<Record<'a>, Refusal> {
        let changes = self.parse(changes)?;
        let settings = Settings::default().changed(changes.clone())?;
        let as_text = || changes.iter().map(Setting::show).collect();
        Ok(match self.leader.context.version {
            HANDOVER_VERSION.. => Record::CreateQueue { name, settings: settings.all(), partition },
            _ if partition.is_unpartitioned() => Record::Create { name, settings: as_text() },
            _ => Record::CreatePartition { name, settings: as_text(), partition },
        })
    }

    /// Validates changes to a queue's settings, and returns the change to propose.
    pub fn configure_change(
        &self,
        name: &str,
        changes: &[(String, String)],
    ) -> Result<QueueChange<'static>, Refusal> {
        let settings = self.ledger.queue_named(name)?.settings();
        let changes = self.parse(changes)?;
        if settings.changed(changes.clone())?.shards != settings.shards {
            return Err(Refusal::invalid(
                "a queue can get more shards once every node runs this version of Keylane",
            ));
        }
        Ok(match self.leader.context.version {
            HANDOVER_VERSION.. => QueueChange::Set(changes),
            _ => QueueChange::Configure(changes.iter().map(Setting::show).collect()),
        })
    }

    fn parse(&self, changes: &[(String, String)]) -> Result<Vec<Setting>, Refusal> {
        let (changes, version) = (Setting::parse_all(changes)?, self.leader.context.version);
        for change in &changes {
            // Raising the version treats `on-disconnect` as the old default and replaces it, which would undo this
            // choice.
            let undone =
                version < HANDOVER_VERSION && *change == Setting::Handover(Handover::OnDisconnect);
            if change.version() > version || (undone && self.members.outdated.is_empty()) {
                let (name, value) = change.show();
                return Err(self.too_new(&format!("{name}={value}")));
            }
        }
        Ok(changes)
    }

    /// Refuses a feature that needs a later `version` of the ledger.
    pub fn check_version(&self, version: u32, feature: &str) -> Result<(), Refusal> {
        if self.leader.context.version < version { Err(self.too_new(feature)) } else { Ok(()) }
    }

    pub fn too_new(&self, feature: &str) -> Refusal {
        let needs = format!("{feature} needs every node to run this version of Keylane");
        match self.members.outdated.join(", ") {
            nodes if nodes.is_empty() => Refusal::new(
                Code::Unavailable,
                format!("{needs}, and not all have been heard from yet: try again"),
            ),
            nodes => Refusal::invalid(format!("{needs}: upgrade or start {nodes}")),
        }
    }
}
