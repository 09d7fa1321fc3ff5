//! Gives disk space back, in small steps, any of which may be the last.
//!
//! A segment that is behind both the checkpoint and the purge leaves the log and is sealed. A sealed
//! file with nothing live is removed. One that is mostly dead is replaced, with its like neighbours, by
//! a pack of their survivors. Only the manifest makes any of this take effect.

use std::ops::Range;
use std::sync::Arc;

use super::files::Name;
use super::live::LiveSet;
use super::manifest::{Layout, Volume};
use super::pack::{PackWriter, Survivors};
use super::state::next_index;
use super::{Bodies, Error, Result, Store};

/// How much one step reads.
const STEP_BYTES: u64 = 1 << 20;

/// Whoever holds its lock may replace the manifest.
#[derive(Default)]
pub(super) struct Keeper {
    job: Option<Job>,
    /// The checkpoint's, while there is work for it.
    live: Option<Arc<LiveSet>>,
    /// Files with a live body that cannot be read. They stay as they are.
    damaged: Vec<Name>,
}

struct Job {
    /// Positions among the sealed files.
    sources: Range<usize>,
    expected: u64,
    survivors: Survivors,
    pack: PackWriter,
}

impl Keeper {
    pub fn is_compacting(&self) -> bool {
        self.job.is_some()
    }

    /// Drops all that was worked out from the checkpoint.
    pub fn forget_checkpoint(&mut self) {
        *self = Self::default();
    }
}

impl Store {
    /// Takes one step towards less disk use. `false` if there was none to take.
    pub fn compact(&self) -> Result<bool> {
        self.0.files.check()?;
        self.compact_with(&mut self.0.keeper.lock())
    }

    pub(super) fn compact_with(&self, keeper: &mut Keeper) -> Result<bool> {
        if let Some(job) = keeper.job.take() {
            return self.copy(keeper, job).map(|()| true);
        }
        let state = self.state();
        let (layout, full) = (&state.layout, state.room.is_full());
        let is_dead = |volume: &Volume| volume.live.is_some_and(|live| live.bodies == 0);
        let leaving = leaving_log(layout);
        if leaving > 0 || layout.sealed.iter().any(is_dead) {
            drop(state);
            self.change_layout(|layout| {
                layout.sealed.extend(layout.log.drain(..leaving));
                layout.sealed.retain(|volume| !is_dead(volume));
            })?;
            return Ok(true);
        }
        let chosen = choose(&layout.sealed, &keeper.damaged, self.0.options.segment_bytes, full);
        let (Some(sources), Some((stored, claim))) = (chosen, layout.checkpoint.clone()) else {
            drop(state);
            keeper.live = None;
            return Ok(false);
        };
        let volumes = layout.sealed[sources.clone()].to_vec();
        drop(state);

        let live = match &keeper.live {
            Some(live) => live.clone(),
            None => keeper.live.insert(Arc::new(stored.live_set(claim.open()?)?)).clone(),
        };
        keeper.job = Some(Job {
            sources,
            expected: volumes.iter().filter_map(|volume| volume.live).map(|it| it.bodies).sum(),
            survivors: Survivors::new(volumes, live, self.0.salt),
            pack: PackWriter::create(self)?,
        });
        Ok(true)
    }

    fn copy(&self, keeper: &mut Keeper, mut job: Job) -> Result<()> {
        let step = STEP_BYTES.min(self.0.options.segment_bytes / 4);
        let run = job.survivors.next(step).inspect_err(|error| {
            if matches!(error, Error::Damaged(_)) {
                keeper.damaged.extend(job.survivors.reading());
            }
        })?;
        if let Some(run) = run {
            job.pack.write(&run)?;
            keeper.job = Some(job);
            return Ok(());
        }
        let Job { sources, expected, pack, .. } = job;
        if pack.tally.bodies != expected {
            let names: Vec<_> =
                self.state().layout.sealed[sources].iter().map(Volume::name).collect();
            keeper.damaged.extend(&names);
            let what = format!("{} of {expected} live events were found", pack.tally.bodies);
            return Err(self.0.files.damage(names[0], 0, what).into());
        }
        let pack = pack.finish()?;
        self.change_layout(|layout| drop(layout.sealed.splice(sources.clone(), [pack.clone()])))
    }
}

/// How many segments at the front of the log are no longer needed as entries.
fn leaving_log(layout: &Layout) -> usize {
    let purged = next_index(layout.purged);
    let leaves = |it: &&Volume| it.live.is_some() && next_index(it.index.last) <= purged;
    layout.log.iter().take_while(leaves).count()
}

/// The first file that is worth rewriting, and the neighbours that can share its pack.
///
/// Files stay two thirds live, and a checkpoint is due before a quarter of what the last one kept has
/// died. Together that holds the files to twice the live data.
fn choose(sealed: &[Volume], damaged: &[Name], segment: u64, full: bool) -> Option<Range<usize>> {
    // A body's frame, its id and its share of a header.
    const OVERHEAD: u64 = Bodies::FRAME as u64 + 3;
    let needs = |volume: &Volume| {
        let live = volume.live.filter(|_| !damaged.contains(&volume.name()))?;
        Some(live.bytes + OVERHEAD * live.bodies)
    };
    let is_wasteful = |volume: &Volume| {
        let has_dead = volume.live.is_some_and(|live| live.bodies < volume.index.bodies);
        let enough = volume.index.size / 30 * if full { 27 } else { 20 };
        (has_dead || matches!(volume.name(), Name::Log(_)))
            && needs(volume).is_some_and(|needs| needs < enough)
    };
    let first = sealed.iter().position(is_wasteful)?;
    let mut total = needs(&sealed[first])?;
    let mut joins = |volume: &Volume| match needs(volume) {
        Some(more) if total + more <= segment => {
            total += more;
            is_wasteful(volume) || volume.index.size < segment / 8
        }
        _ => false,
    };
    let before = sealed[..first].iter().rev().take_while(|volume| joins(volume)).count();
    let after = sealed[first + 1..].iter().take_while(|volume| joins(volume)).count();
    Some(first - before..first + 1 + after)
}
