//! Builds a new store from all that is sound in a damaged one, which is kept as it is.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
};

use keylane_core::ledger::{EventId, LaneChange, QueueChange, Record, Selection, Stage, Time};
use keylane_storage::{Checkpoint, Directory, Options, Result, Store, private};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{Examination, failed, leap};

/// Where the map and the pool disagree after a loss: the queues that have lost a part, and those whose events are
/// on a shard where the map no longer knows them.
pub fn mismatches(shards: &BTreeMap<u32, Examination>) -> (BTreeSet<String>, BTreeSet<String>) {
    let map = shards.get(&0).map(|home| home.ledger.map().clone()).unwrap_or_default();
    let parts = shards.iter().filter(|(shard, _)| **shard > 0);
    let parts = parts.flat_map(|(shard, it)| it.ledger.queues().map(move |queue| (*shard, queue)));
    let (mut found, mut orphans) = (BTreeSet::new(), BTreeSet::new());
    for (shard, queue) in parts {
        if map.queues.get(queue.name()).is_some_and(|it| it.generation == queue.part().generation) {
            found.insert((queue.name(), shard));
        } else if queue.stored_events() > 0 && !queue.part().retired {
            orphans.insert(queue.name().to_owned());
        }
    }
    let torn = map.queues.iter().filter(|(name, it)| {
        it.stage == Stage::Ready && !it.shards.iter().all(|shard| found.contains(&(name, *shard)))
    });
    (torn.map(|(name, _)| name.to_string()).collect(), orphans)
}

/// Makes a sound shard forget its cluster, as a repaired one does.
pub fn disband(directory: &Directory, shard: u32) -> Result<()> {
    Store::open(directory.shard(shard)?, Options::default())?.save_vote(Default::default())
}

impl Examination {
    /// Replaces the shard's folder, in one step, and returns where the damaged one now is. That also
    /// gets the findings, as `given-up.json`.
    pub fn repair(self, directory: &Directory, shard: u32, now: Time) -> Result<PathBuf> {
        let shard = directory.shard_path(shard);
        let named = |what| shard.with_extension(format!("{what}-{}", now.as_micros()));
        let (draft, kept) = (named("repairing"), named("damaged"));
        let findings =
            serde_json::to_vec_pretty(&self.findings).expect("plain data can be encoded");
        let filled = directory.folder(draft.clone()).and_then(|disk| {
            self.salvage(&Store::open(disk, Options::default())?, now)?;
            let list = shard.join("given-up.json");
            fs::write(&list, findings).map_err(failed(&list))?;
            private::tighten(&list);
            // With two renames, a crash between them would leave a server to start empty.
            renameat_with(CWD, &draft, CWD, &shard, RenameFlags::EXCHANGE)
                .map_err(|cause| failed(&shard)(cause.into()))
        });
        filled.inspect_err(|_| drop(fs::remove_dir_all(&draft)))?;
        fs::rename(&draft, &kept).map_err(failed(&kept))?;
        directory.sync()?;
        Ok(kept)
    }

    /// Fills an empty store with what is sound. It has no vote, so it will start as a single server.
    pub fn salvage(self, into: &Store, now: Time) -> Result<()> {
        let Self { survey, mut ledger, last, casualties, id_bound, findings } = self;
        let mut records = Vec::new();
        let lanes = casualties.chunk_by(|a, b| (a.queue, a.lane()) == (b.queue, b.lane()));
        for lane in lanes {
            let (queue, events) = (lane[0].queue, lane.iter().filter_map(|it| it.mark).collect());
            let bury = LaneChange::Bury { events, reason: "", failed: false };
            let purge =
                QueueChange::PurgeDead(Selection::Ids(lane.iter().map(|it| it.id).collect()));
            records
                .extend([Record::Lane(queue, lane[0].lane(), bury), Record::Queue(queue, purge)]);
        }
        if findings.iter().any(|finding| finding.lost_entries > 0 || finding.lost_checkpoint) {
            // What was lost may have used ids and tokens. Earlier leaps show in the ids that were seen.
            let unknown = findings.iter().any(|finding| finding.lost_checkpoint);
            let running = ledger.queues().filter(|queue| !queue.is_paused());
            records
                .extend(running.map(|queue| Record::Queue(queue.id(), QueueChange::Pause(false))));
            ledger.restore(leap(&ledger, now) + if unknown { id_bound } else { 0 });
        }
        for record in records {
            ledger.apply(record, EventId(0), &mut Vec::new());
        }
        let meta = survey.checkpoint().map(|old| old.meta.clone()).unwrap_or_default();
        let frozen = ledger.freeze();
        survey.salvage(into, Checkpoint { last, meta }, |out, live| frozen.write(out, live))
    }
}
