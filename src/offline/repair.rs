//! Builds a new store from the intact data of a damaged one. The damaged files are kept.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
};

use keylane_core::{
    catalog::Stage,
    ledger::{EventId, LaneChange, QueueChange, Record, Selection, Time, TimerRef},
};
use keylane_storage::{Checkpoint, Directory, Options, Result, Store, permissions};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{
    Verification, id_jump, io_error,
    verify::{LostEvent, Place},
};

/// Compares the catalog with the shards. Returns the queues that have lost a part, and the queues that have events on
/// a shard but are missing from the catalog.
pub fn mismatches(shards: &BTreeMap<u32, Verification>) -> (BTreeSet<String>, BTreeSet<String>) {
    let map =
        shards.get(&0).map(|shard_zero| shard_zero.ledger.catalog().clone()).unwrap_or_default();
    let parts =
        shards.iter().flat_map(|(shard, it)| it.ledger.queues().map(move |queue| (*shard, queue)));
    let parts = parts.filter(|(_, queue)| !queue.partition().is_unpartitioned());
    let (mut found, mut orphans) = (BTreeSet::new(), BTreeSet::new());
    for (shard, queue) in parts {
        if map
            .queues
            .get(queue.name())
            .is_some_and(|it| it.generation == queue.partition().generation)
        {
            found.insert((queue.name(), shard));
        } else if queue.stored_events() > 0 && !queue.partition().retired {
            orphans.insert(queue.name().to_owned());
        }
    }
    let incomplete = map.queues.iter().filter(|(name, it)| {
        it.stage == Stage::Ready && !it.shards.iter().all(|shard| found.contains(&(name, *shard)))
    });
    (incomplete.map(|(name, _)| name.to_string()).collect(), orphans)
}

/// Makes an undamaged shard forget its cluster, as a repair does for a damaged one.
pub fn leave_cluster(directory: &Directory, shard: u32) -> Result<()> {
    Store::open(directory.shard(shard)?, Options::default())?.save_vote(Default::default())
}

impl Verification {
    /// Atomically replaces the shard's folder with a repaired one. Returns the new path of the
    /// damaged folder, to which it adds the findings as `given-up.json`.
    pub fn repair(self, directory: &Directory, shard: u32, now: Time) -> Result<PathBuf> {
        let shard = directory.shard_path(shard);
        let named = |what| shard.with_extension(format!("{what}-{}", now.as_micros()));
        let (new, kept) = (named("repairing"), named("damaged"));
        let findings =
            serde_json::to_vec_pretty(&self.findings).expect("plain data can be encoded");
        let filled = directory.folder(new.clone()).and_then(|disk| {
            self.salvage(&Store::open(disk, Options::default())?, now)?;
            let list = shard.join("given-up.json");
            fs::write(&list, findings).map_err(io_error(&list))?;
            permissions::make_private(&list);
            // Swap atomically. After a crash between two renames, the server would start with no
            // data.
            renameat_with(CWD, &new, CWD, &shard, RenameFlags::EXCHANGE)
                .map_err(|cause| io_error(&shard)(cause.into()))
        });
        filled.inspect_err(|_| drop(fs::remove_dir_all(&new)))?;
        fs::rename(&new, &kept).map_err(io_error(&kept))?;
        directory.sync()?;
        Ok(kept)
    }

    /// Copies the intact data into an empty store. That has no vote, so it starts as a single
    /// server.
    pub fn salvage(self, into: &Store, now: Time) -> Result<()> {
        let Self { files, mut ledger, last, lost_events, id_bound, findings } = self;
        let mut records = Vec::new();
        let lanes = lost_events.chunk_by(|a, b| (a.queue, a.lane()) == (b.queue, b.lane()));
        for lane in lanes {
            let (queue, mut events) = (lane[0].queue, Vec::new());
            for LostEvent { key, id, place, .. } in lane {
                match place {
                    Place::Lane(event) => events.push(*event),
                    Place::Timer(name) => {
                        let timer = TimerRef { key, name, id: *id };
                        records.push(Record::Queue(queue, QueueChange::DeadTimer(timer, "")));
                    }
                    Place::Outbox(target) => {
                        let change =
                            QueueChange::Undeliverable { target, ids: vec![*id], reason: "" };
                        records.push(Record::Queue(queue, change));
                    }
                    Place::Parcel => {
                        records.push(Record::Queue(queue, QueueChange::DropFromParcels(*id)));
                    }
                    Place::Dead => {}
                }
            }
            let dead_letter = LaneChange::DeadLetter { events, reason: "", failed: false };
            let purge =
                QueueChange::PurgeDead(Selection::Ids(lane.iter().map(|it| it.id).collect()));
            records.push(Record::Lane(queue, lane[0].lane(), dead_letter));
            records.push(Record::Queue(queue, purge));
        }
        if findings.iter().any(|finding| finding.lost_entries > 0 || finding.lost_checkpoint) {
            // The lost records may have used ids and tokens, so jump past them. Without a
            // checkpoint, only the ids in the files show how far earlier restores jumped.
            let unknown = findings.iter().any(|finding| finding.lost_checkpoint);
            let running = ledger.queues().filter(|queue| !queue.is_paused());
            records
                .extend(running.map(|queue| Record::Queue(queue.id(), QueueChange::Pause(false))));
            ledger.restore(id_jump(&ledger, now) + if unknown { id_bound } else { 0 });
        }
        for record in records {
            ledger.apply(record, EventId(0), &mut Vec::new());
        }
        let meta = files.checkpoint().map(|old| old.meta.clone()).unwrap_or_default();
        let frozen = ledger.freeze();
        files.salvage(into, Checkpoint { last, meta }, |out, live| frozen.write(out, live))
    }
}
