//! Makes a data directory from a backup.

use std::fs;
use std::io::Read;
use std::path::Path;

use super::archive::ArchiveReader;
use super::{failed, leap};
use crate::ledger::{Ledger, Time};
use crate::storage::{Directory, Error, Options, Result, Store};

pub struct Restored {
    /// Of the last change that the backup holds.
    pub time: Time,
    pub queues: usize,
    pub events: u64,
}

/// `path` must hold no shard. It gets one only when all has gone well.
pub fn restore(input: &mut dyn Read, name: &str, path: &Path, now: Time) -> Result<Restored> {
    let archive = ArchiveReader::open(input, name)?;
    let directory = Directory::open(path)?;
    if !directory.shards()?.is_empty() {
        return Err(Error::Refused(format!(
            "{} holds data already: restore into a new directory, or move this one away",
            path.display()
        )));
    }
    let draft = path.join("shard-0.restoring");
    let discard = || drop(fs::remove_dir_all(&draft));
    discard();
    let filled = directory
        .folder(draft.clone())
        .and_then(|disk| fill(&Store::open(disk, Options::default())?, archive, now));
    let restored = filled.inspect_err(|_| discard())?;
    fs::rename(&draft, directory.shard_path(0)).map_err(failed(&draft))?;
    directory.sync()?;
    Ok(restored)
}

fn fill(store: &Store, mut archive: ArchiveReader<'_>, now: Time) -> Result<Restored> {
    let blame = |archive: &ArchiveReader<'_>, error| match error {
        Error::Refused(why) => archive.unusable(&why),
        other => other,
    };
    let mut import = store.import()?;
    while let Some(chunk) = archive.next()? {
        import.push(chunk).map_err(|error| blame(&archive, error))?;
    }
    store.install(import).map_err(|error| blame(&archive, error))?;

    let (checkpoint, mut state) = store.read_checkpoint()?.expect("one has just been installed");
    let ledger = Ledger::read(&mut state, 0);
    let mut ledger = ledger.map_err(|cause| archive.unusable(&cause.to_string()))?;
    ledger.restore(leap(&ledger, now));
    store.checkpoint(checkpoint, |out, live| ledger.freeze().write(out, live))?;
    Ok(Restored {
        time: ledger.time(),
        queues: ledger.queues().len(),
        events: ledger.queues().map(|queue| queue.stored_events()).sum(),
    })
}
