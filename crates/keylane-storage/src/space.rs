//! Decides when the disk counts as full, and when a checkpoint is due.
//!
//! Pushes are refused while less than the *reserve* is free. The reserve fits a segment of acks, a pack and a
//! checkpoint, which is all that draining a queue needs. Events that drain by being copied, such as timers, may use
//! the rest of it, which is one segment. If another program uses that space too, the store deletes its *ballast*
//! file to get more. This module counts time in calls of [`Store::tick`].

use keylane_core::disk_room::DiskRoom;

use super::entry::next_index;
use super::files::BALLAST;
use super::manifest::Layout;
use super::state::FreeSpace;
use super::{Result, Store};

/// The ticks without an append that count as a pause. After twice as many, a store is idle. It is also the delay
/// before a failed checkpoint is retried.
const PAUSE_TICKS: u32 = 8;

impl FreeSpace {
    /// Whether nothing has been appended for long enough that all unused space should be returned.
    pub fn has_paused(&self) -> bool {
        self.idle_ticks >= PAUSE_TICKS
    }
}

impl Store {
    /// Whether pushes should be refused. This clears by itself once there is space again.
    pub fn is_full(&self) -> bool {
        self.state().free_space.is_full()
    }

    /// Whether nothing has been appended for some seconds, so that background work can stop.
    pub fn is_idle(&self) -> bool {
        let room = &self.state().free_space;
        room.idle_ticks >= 2 * PAUSE_TICKS && room.checkpoint_delay_ticks == 0 && !room.is_full()
    }

    /// How many more bytes may be appended.
    pub fn room(&self) -> DiskRoom {
        let room = &self.state().free_space;
        DiskRoom {
            for_pushes: room.spare.saturating_sub(room.reserved_elsewhere),
            for_draining: room.drain_spare.saturating_sub(room.reserved_elsewhere),
        }
    }

    /// Sets how much of the disk other stores keep free, which this one must not fill.
    pub fn set_reserved_elsewhere(&self, bytes: u64) {
        self.state().free_space.reserved_elsewhere = bytes;
    }

    /// Pushes are refused when less than this is free.
    pub fn reserve_bytes(&self) -> u64 {
        self.reserve(&self.state().layout)
    }

    /// Whether a checkpoint would now save enough recovery time or disk space to be worth writing. `live_bytes` is
    /// the size of the bodies that are still needed.
    pub fn checkpoint_due(&self, live_bytes: u64) -> bool {
        let state = self.state();
        let (layout, room) = (&state.layout, &state.free_space);
        if room.checkpoint_delay_ticks > 0
            || next_index(state.last) <= next_index(layout.checkpointed())
        {
            return false;
        }
        let (segment, cost) = (self.0.options.segment_bytes, layout.checkpoint_bytes());
        let kept = layout.data_files().map(|it| it.live.map_or(it.index.size, |live| live.bytes));
        let dead = kept.sum::<u64>().saturating_sub(live_bytes);
        let worth_freeing = if room.is_full() {
            self.min_bytes_to_free().max(cost / 8)
        } else if room.has_paused() {
            self.min_bytes_to_free().max(live_bytes / 3)
        } else {
            (3 * segment).max(live_bytes / 3).max(cost)
        };
        // The reserve grows with the log, so a full disk gains room from an early checkpoint.
        let worth_skipping = match room.is_full() {
            true => (segment / 2).max(cost / 2),
            false => (4 * segment).max(2 * cost),
        };
        dead >= worth_freeing || replay_bytes(layout) >= worth_skipping
    }

    /// Measures the free space, and syncs the watermark. Call it a few times a second.
    pub fn tick(&self) -> Result<()> {
        self.sync_watermark()?;
        let state = self.state();
        let (reserve, stored) = (self.reserve(&state.layout), state.layout.data_bytes());
        let segment = self.0.options.segment_bytes;
        let max_ballast = 3 * segment + state.layout.checkpoint_bytes();
        drop(state);
        let ballast = |data: u64| {
            (data.min(2 * max_ballast).next_power_of_two() / 2).max(segment / 128).min(max_ballast)
        };

        let held = self.resize_ballast(ballast(stored), self.free_bytes().saturating_sub(reserve));
        // Space that the ballast freed is for draining, so pushes wait until the ballast is restored. Pushes may
        // fill the disk before the next tick, so reserve the ballast that a full disk would need.
        let free = self.free_bytes();
        let set_aside = reserve + ballast(stored.saturating_add(free)).saturating_sub(held);

        let state = &mut *self.state();
        let free = free.saturating_sub(state.unwritten_bytes as u64);
        let (room, spare) = (&mut state.free_space, free.saturating_sub(set_aside));
        // The margin keeps a nearly full disk from switching between full and not full with every push.
        let stays_full = room.is_full() && spare < room.reserved_elsewhere + segment / 4;
        room.spare = if stays_full { 0 } else { spare };
        room.drain_spare = free.saturating_sub(reserve - segment);
        room.set_aside = set_aside;

        room.idle_ticks = room.idle_ticks.saturating_add(1);
        room.checkpoint_delay_ticks = room.checkpoint_delay_ticks.saturating_sub(1);
        if room.idle_ticks == PAUSE_TICKS {
            // The store is idle, so drop the cached entries. A late reader can get them from the disk.
            state.written(&[], 0);
        }
        Ok(())
    }

    /// Measures the free space, and keeps the reserve of the last tick.
    pub(super) fn measure_room(&self) {
        let free = self.free_bytes();
        let room = &mut self.state().free_space;
        if !room.is_full() {
            room.spare = free.saturating_sub(room.set_aside);
            room.drain_spare = room.spare;
        }
    }

    /// If the free space is unknown, assume that there is enough until a write fails.
    fn free_bytes(&self) -> u64 {
        self.0.files.disk.space().map_or(u64::MAX, |space| space.free)
    }

    pub(super) fn delay_next_checkpoint(&self, succeeded: bool) {
        self.state().free_space.checkpoint_delay_ticks = if succeeded { 1 } else { PAUSE_TICKS };
    }

    pub(super) fn min_bytes_to_free(&self) -> u64 {
        self.0.options.segment_bytes / 16
    }

    /// The next checkpoint may be larger than the last one, by a part of what was logged since.
    fn reserve(&self, layout: &Layout) -> u64 {
        3 * self.0.options.segment_bytes + layout.checkpoint_bytes() + replay_bytes(layout) / 2
    }

    /// Returns the new size of the ballast.
    fn resize_ballast(&self, wanted: u64, spare: u64) -> u64 {
        let disk = &self.0.files.disk;
        let size = disk.open(BALLAST).and_then(|file| file.size()).unwrap_or(0);
        let resized = if wanted < size / 2 {
            disk.open(BALLAST).and_then(|file| file.truncate(wanted))
        } else if wanted > size + size / 8 && wanted - size <= spare {
            disk.open(BALLAST).or_else(|_| disk.create(BALLAST)).and_then(|it| it.allocate(wanted))
        } else {
            return size;
        };
        resized.map_or(size, |()| wanted)
    }
}

fn replay_bytes(layout: &Layout) -> u64 {
    layout.log.iter().filter(|it| it.live.is_none()).map(|segment| segment.index.size).sum()
}
