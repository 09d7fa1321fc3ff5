//! Reclaims disk space in small steps. A crash between any two steps is safe.
//!
//! A segment that is both checkpointed and purged leaves the log, and is then called *sealed*. A sealed file
//! without live bodies is deleted. One with few live bodies is rewritten into a pack, together with similar
//! neighbours. Each change takes effect only when the manifest is replaced.

use std::ops::Range;
use std::sync::Arc;

use super::entry::next_index;
use super::files::Name;
use super::live::LiveSet;
use super::manifest::{DataFile, Layout};
use super::pack::{LiveBodies, PackWriter};
use super::{Bodies, Error, Result, Store};

/// How much one step reads.
const STEP_BYTES: u64 = 1 << 20;

/// The state of compaction. Its lock also guards the manifest: only the holder may replace that.
#[derive(Default)]
pub(super) struct Compactor {
    job: Option<Job>,
    /// The checkpoint's live ids, cached while there are files to compact.
    live: Option<Arc<LiveSet>>,
    /// Files with a live body that cannot be read. They are never compacted.
    damaged: Vec<Name>,
}

struct Job {
    /// The files being rewritten, as indexes into the sealed files.
    sources: Range<usize>,
    expected: u64,
    live_bodies: LiveBodies,
    pack: PackWriter,
}

impl Compactor {
    pub fn is_compacting(&self) -> bool {
        self.job.is_some()
    }

    /// Drops everything that was derived from the previous checkpoint.
    pub fn forget_checkpoint(&mut self) {
        *self = Self::default();
    }
}

impl Store {
    /// Runs one step of compaction. Returns false if there was nothing to do.
    pub fn compact(&self) -> Result<bool> {
        self.0.files.check()?;
        self.compact_with(&mut self.0.compactor.lock())
    }

    pub(super) fn compact_with(&self, compactor: &mut Compactor) -> Result<bool> {
        if let Some(job) = compactor.job.take() {
            return self.copy(compactor, job).map(|()| true);
        }
        let state = self.state();
        let (layout, full) = (&state.layout, state.free_space.is_full());
        let is_dead = |file: &DataFile| file.live.is_some_and(|live| live.bodies == 0);
        let leaving = leaving_log(layout);
        if leaving > 0 || layout.sealed.iter().any(is_dead) {
            drop(state);
            self.change_layout(|layout| {
                layout.sealed.extend(layout.log.drain(..leaving));
                layout.sealed.retain(|file| !is_dead(file));
            })?;
            return Ok(true);
        }
        let segment = self.0.options.segment_bytes;
        let is_due = full || state.free_space.has_paused() || !can_wait(&layout.sealed, segment);
        let chosen = choose(&layout.sealed, &compactor.damaged, segment, full).filter(|_| is_due);
        let (Some(sources), Some((stored, file_ref))) = (chosen, layout.checkpoint.clone()) else {
            drop(state);
            compactor.live = None;
            return Ok(false);
        };
        let data_files = layout.sealed[sources.clone()].to_vec();
        drop(state);

        let live = match &compactor.live {
            Some(live) => live.clone(),
            None => compactor.live.insert(Arc::new(stored.live_set(file_ref.open()?)?)).clone(),
        };
        compactor.job = Some(Job {
            sources,
            expected: data_files.iter().filter_map(|file| file.live).map(|it| it.bodies).sum(),
            live_bodies: LiveBodies::new(data_files, live, self.0.salt),
            pack: PackWriter::create(self)?,
        });
        Ok(true)
    }

    fn copy(&self, compactor: &mut Compactor, mut job: Job) -> Result<()> {
        let step = STEP_BYTES.min(self.0.options.segment_bytes / 4);
        let run = job.live_bodies.next(step).inspect_err(|error| {
            if matches!(error, Error::Damaged(_)) {
                compactor.damaged.extend(job.live_bodies.reading());
            }
        })?;
        if let Some(run) = run {
            job.pack.write(&run)?;
            compactor.job = Some(job);
            return Ok(());
        }
        let Job { sources, expected, pack, .. } = job;
        if pack.live_size.bodies != expected {
            let names: Vec<_> =
                self.state().layout.sealed[sources].iter().map(DataFile::name).collect();
            compactor.damaged.extend(&names);
            let what = format!("{} of {expected} live events were found", pack.live_size.bodies);
            return Err(self.0.files.damage(names[0], 0, what).into());
        }
        let pack = pack.finish()?;
        self.change_layout(|layout| drop(layout.sealed.splice(sources.clone(), [pack.clone()])))
    }
}

/// How many segments at the front of the log are no longer needed as entries.
fn leaving_log(layout: &Layout) -> usize {
    let purged = next_index(layout.purged);
    let leaves = |it: &&DataFile| it.live.is_some() && next_index(it.index.last) <= purged;
    layout.log.iter().take_while(leaves).count()
}

/// Whether the files hold so little waste that a busy store can leave them. Under load, most of their last live
/// bodies are about to be acked, and the next checkpoint then deletes the files without copying anything.
fn can_wait(sealed: &[DataFile], segment: u64) -> bool {
    let sizes = sealed.iter().filter_map(|file| Some((file.index.size, file.live?.bytes)));
    let (size, live) = sizes.fold((0, 0), |sum, file| (sum.0 + file.0, sum.1 + file.1));
    size <= live + live.max(3 * segment) / 2
}

/// Chooses the first file that is worth rewriting, and the neighbours that fit in the same pack.
///
/// A file is rewritten when it is less than two thirds live. A checkpoint is due before a quarter of what the last
/// one kept is dead. Together, these rules keep the files within twice the size of the live data.
fn choose(sealed: &[DataFile], damaged: &[Name], segment: u64, full: bool) -> Option<Range<usize>> {
    // A body's frame, its id and its share of a header.
    const OVERHEAD: u64 = Bodies::FRAME as u64 + 3;
    let needs = |file: &DataFile| {
        let live = file.live.filter(|_| !damaged.contains(&file.name()))?;
        Some(live.bytes + OVERHEAD * live.bodies)
    };
    let is_wasteful = |file: &DataFile| {
        let has_dead = file.live.is_some_and(|live| live.bodies < file.index.bodies);
        let enough = file.index.size / 30 * if full { 27 } else { 20 };
        (has_dead || matches!(file.name(), Name::Log(_)))
            && needs(file).is_some_and(|needs| needs < enough)
    };
    let first = sealed.iter().position(is_wasteful)?;
    let mut total = needs(&sealed[first])?;
    let mut joins = |file: &DataFile| match needs(file) {
        Some(more) if total + more <= segment => {
            total += more;
            is_wasteful(file) || file.index.size < segment / 8
        }
        _ => false,
    };
    let before = sealed[..first].iter().rev().take_while(|file| joins(file)).count();
    let after = sealed[first + 1..].iter().take_while(|file| joins(file)).count();
    Some(first - before..first + 1 + after)
}
