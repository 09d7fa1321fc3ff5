//! Makes a data directory from a backup.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use keylane_core::ledger::{EventId, Ledger, MapChange, Queue, QueueChange, Record, Stage, Time};
use keylane_storage::{Checkpoint, Directory, Error, Options, Result, Store};

use super::{archive::ArchiveReader, failed, leap};

pub struct Restored {
    /// Of the last change that the backup holds.
    pub time: Time,
    pub queues: usize,
    pub events: u64,
}

/// One shard, in a folder of its own that no server would open.
struct Draft {
    store: Store,
    checkpoint: Checkpoint,
    ledger: Ledger,
}

/// `path` must hold no shard. It gets shard 0, without which it cannot start, only when all has gone well.
pub fn restore(input: &mut dyn Read, name: &str, path: &Path, now: Time) -> Result<Restored> {
    let archive = ArchiveReader::open(input, name)?;
    let directory = Directory::open(path)?;
    if !directory.shards()?.is_empty() {
        return Err(Error::Refused(format!(
            "{} holds data already: restore into a new directory, or move this one away",
            path.display()
        )));
    }
    let mut made = Vec::new();
    let restored = fill(&directory, archive, now, &mut made).and_then(|(restored, shards)| {
        for shard in shards.into_iter().rev() {
            let draft = draft_path(&directory, shard);
            fs::rename(&draft, directory.shard_path(shard)).map_err(failed(&draft))?;
            directory.sync()?;
        }
        Ok(restored)
    });
    made.into_iter().for_each(|draft| drop(fs::remove_dir_all(draft)));
    restored
}

fn draft_path(directory: &Directory, shard: u32) -> PathBuf {
    directory.shard_path(shard).with_extension("restoring")
}

/// Returns the shards that are to be kept. `made` gets every folder that was made.
fn fill(
    directory: &Directory,
    mut archive: ArchiveReader<'_>,
    now: Time,
    made: &mut Vec<PathBuf>,
) -> Result<(Restored, Vec<u32>)> {
    let mut drafts = BTreeMap::new();
    while let Some(shard) = archive.next_shard() {
        if drafts.contains_key(&shard) || drafts.len() > keylane_core::limits::SHARDS as usize {
            return Err(archive.unusable("it is damaged"));
        }
        let path = draft_path(directory, shard);
        drop(fs::remove_dir_all(&path));
        made.push(path.clone());
        let store = Store::open(directory.folder(path)?, Options::default())?;
        drafts.insert(shard, read(store, &mut archive)?);
    }
    let pool = drafts[&0].ledger.map().pool.clone();
    drafts.retain(|shard, _| *shard == 0 || pool.plan.contains_key(shard));
    if drafts.len() <= pool.plan.len() {
        return Err(archive.unusable("a shard is missing"));
    }
    let mut forgotten = reconcile(&mut drafts);

    let home = &drafts[&0].ledger;
    let spread = home.map().queues.values().filter(|layout| layout.stage == Stage::Ready);
    let ledgers = || drafts.values().map(|draft| &draft.ledger);
    let restored = Restored {
        time: ledgers().map(Ledger::time).max().unwrap_or_default(),
        queues: home.queues().len() + spread.count(),
        events: ledgers().flat_map(Ledger::queues).map(Queue::stored_events).sum(),
    };
    let shards = drafts.keys().copied().collect();
    for Draft { store, checkpoint, mut ledger } in drafts.into_values() {
        directory.raise_format(ledger.version())?;
        // A later queue starts above shard 0's numbers, and must clear those of the ones that are left out.
        ledger.restore(leap(&ledger, now) + std::mem::take(&mut forgotten));
        store.checkpoint(checkpoint, |out, live| ledger.freeze().write(out, live))?;
    }
    Ok((restored, shards))
}

fn read(store: Store, archive: &mut ArchiveReader<'_>) -> Result<Draft> {
    let blame = |archive: &ArchiveReader<'_>, error| match error {
        Error::Refused(why) => archive.unusable(&why),
        other => other,
    };
    let mut import = store.import()?;
    while let Some(chunk) = archive.next()? {
        import.push(chunk).map_err(|error| blame(archive, error))?;
    }
    store.install(import).map_err(|error| blame(archive, error))?;
    let (checkpoint, mut state) = store.read_checkpoint()?.expect("one has just been installed");
    let ledger =
        Ledger::read(&mut state, 0).map_err(|cause| archive.unusable(&cause.to_string()))?;
    drop(state);
    Ok(Draft { store, checkpoint, ledger })
}

/// The map was copied first. A queue that was made or deleted while the other shards were is left out.
/// Returns a number above the ids and tokens of those.
fn reconcile(drafts: &mut BTreeMap<u32, Draft>) -> u64 {
    let mut highest = 0;
    let mut queues = (*drafts[&0].ledger.map().queues).clone();
    let has_part = |shard: &u32, name: &str, generation: u64| {
        let ledger = drafts.get(shard).map(|draft| &draft.ledger);
        let queue = ledger.and_then(|ledger| ledger.queue(ledger.find(name).ok()?));
        queue.is_some_and(|it| it.part().generation == generation && !it.part().retired)
    };
    let torn = queues.extract_if(.., |name, it| {
        it.stage != Stage::Ready || !it.shards.iter().all(|at| has_part(at, name, it.generation))
    });
    let torn: Vec<_> = torn
        .map(|(name, it)| MapChange::Advance {
            name: name.to_string(),
            generation: it.generation,
            to: None,
        })
        .map(Record::Map)
        .collect();
    for (shard, Draft { ledger, .. }) in drafts {
        let stray = |queue: &&Queue| {
            queues.get(queue.name()).is_none_or(|it| it.generation != queue.part().generation)
        };
        let strays =
            ledger.queues().filter(stray).map(|it| Record::Queue(it.id(), QueueChange::Delete));
        let strays: Vec<_> = strays.collect();
        for queue in ledger.queues().filter(stray).filter(|_| *shard > 0) {
            let floor = ledger.floor(queue.part());
            highest = highest.max(floor.id).max(floor.token);
        }
        for record in if *shard == 0 { torn.clone() } else { strays } {
            ledger.apply(record, EventId(0), &mut Vec::new());
        }
    }
    highest
}
