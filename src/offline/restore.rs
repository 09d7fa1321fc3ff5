//! Creates a data directory from a backup.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use keylane_core::{
    catalog::Stage,
    ledger::{Ledger, Queue, Time},
};
use keylane_storage::{Checkpoint, Directory, Error, Options, Result, Store};

use super::{archive::ArchiveReader, id_jump, io_error, reconcile::reconcile};

pub struct Restored {
    /// The time of the last change in the backup.
    pub time: Time,
    pub queues: usize,
    pub events: u64,
}

/// A shard that is being restored, in a temporary folder that a server would ignore.
struct StagedShard {
    store: Store,
    checkpoint: Checkpoint,
    ledger: Ledger,
}

/// Restores a backup into `path`, which must hold no shard. Shard 0 is moved into place last, so a
/// server cannot start on a partial restore.
pub fn restore(input: &mut dyn Read, name: &str, path: &Path, now: Time) -> Result<Restored> {
    let archive = ArchiveReader::open(input, name)?;
    let directory = Directory::open(path)?;
    if !directory.shards()?.is_empty() {
        return Err(Error::Refused(format!(
            "{} holds data already: restore into a new directory, or move this one away",
            path.display()
        )));
    }
    let mut temporary_folders = Vec::new();
    let restored = restore_shards(&directory, archive, now, &mut temporary_folders);
    temporary_folders.into_iter().for_each(|path| drop(fs::remove_dir_all(path)));
    restored
}

/// Reads each shard into a temporary folder, and moves the folders into place once all are complete.
fn restore_shards(
    directory: &Directory,
    mut archive: ArchiveReader<'_>,
    now: Time,
    temporary_folders: &mut Vec<PathBuf>,
) -> Result<Restored> {
    let staging_path = |shard| directory.shard_path(shard).with_extension("restoring");
    let mut staged = BTreeMap::new();
    while let Some(shard) = archive.next_shard() {
        if staged.contains_key(&shard) || staged.len() > keylane_core::limits::SHARDS as usize {
            return Err(archive.unusable("it is damaged"));
        }
        let path = staging_path(shard);
        drop(fs::remove_dir_all(&path));
        temporary_folders.push(path.clone());
        let store = Store::open(directory.folder(path)?, Options::default())?;
        staged.insert(shard, read(store, &mut archive)?);
    }
    let pool = staged[&0].ledger.catalog().pool.clone();
    staged.retain(|shard, _| *shard == 0 || pool.plan.contains_key(shard));
    if staged.len() <= pool.plan.len() {
        return Err(archive.unusable("a shard is missing"));
    }
    let mut highest_dropped =
        reconcile(staged.iter_mut().map(|(shard, it)| (*shard, &mut it.ledger)).collect());

    let shard_zero = &staged[&0].ledger;
    let spread = shard_zero.catalog().queues.values().filter(|layout| layout.stage == Stage::Ready);
    let unlisted = shard_zero.queues().filter(|queue| queue.partition().is_unpartitioned());
    let ledgers = || staged.values().map(|it| &it.ledger);
    let restored = Restored {
        time: ledgers().map(Ledger::time).max().unwrap_or_default(),
        queues: unlisted.count() + spread.count(),
        events: ledgers().flat_map(Ledger::queues).map(Queue::stored_events).sum(),
    };
    let shards: Vec<_> = staged.keys().copied().collect();
    for StagedShard { store, checkpoint, mut ledger } in staged.into_values() {
        directory.raise_format(ledger.version())?;
        // New queues number from shard 0's counters, which must pass those of the dropped queues.
        ledger.restore(id_jump(&ledger, now) + std::mem::take(&mut highest_dropped));
        store.checkpoint(checkpoint, |out, live| ledger.freeze().write(out, live))?;
    }
    for shard in shards.into_iter().rev() {
        let path = staging_path(shard);
        fs::rename(&path, directory.shard_path(shard)).map_err(io_error(&path))?;
        directory.sync()?;
    }
    Ok(restored)
}

fn read(store: Store, archive: &mut ArchiveReader<'_>) -> Result<StagedShard> {
    let blame_archive = |archive: &ArchiveReader<'_>, error| match error {
        Error::Refused(why) => archive.unusable(&why),
        other => other,
    };
    let mut import = store.import()?;
    while let Some(chunk) = archive.next()? {
        import.push(chunk).map_err(|error| blame_archive(archive, error))?;
    }
    store.install(import).map_err(|error| blame_archive(archive, error))?;
    let (checkpoint, mut state) = store.read_checkpoint()?.expect("one has just been installed");
    let ledger =
        Ledger::read(&mut state, 0).map_err(|cause| archive.unusable(&cause.to_string()))?;
    drop(state);
    Ok(StagedShard { store, checkpoint, ledger })
}
