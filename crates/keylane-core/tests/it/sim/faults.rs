//! The faults of the server's machine, which occur during the faulty phase.

use std::time::Duration;

use keylane_storage::{Error, Purpose, Store, simulated::SimulatedDisk};

use super::process::{Process, Task};
use super::server::Server;
use super::{Actor, Phase, World, pause, pick};
use crate::checker::At;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    PowerLoss,
    Kill,
    /// As on SIGTERM.
    Stop,
    /// Between two changes to the disk, with or without a power loss.
    KillInWrite,
    FailSync,
    FillDisk,
    /// Flips a bit in a closed file, and later restores it.
    FlipBit,
    /// Another node leads for a moment, and may overwrite what was not committed.
    Depose,
    /// The Raft leader lease is not renewed in time.
    ExpireLeaderLease,
    /// A replica that was made from a snapshot takes over.
    FailOver,
    /// Changes the wall clock that the next process reads.
    SetClock,
}

impl Fault {
    pub const ALL: [Self; 11] = [
        Self::PowerLoss,
        Self::Kill,
        Self::Stop,
        Self::KillInWrite,
        Self::FailSync,
        Self::FillDisk,
        Self::FlipBit,
        Self::Depose,
        Self::ExpireLeaderLease,
        Self::FailOver,
        Self::SetClock,
    ];
}

#[derive(Default)]
pub struct Faults {
    over: bool,
}

impl Actor for Faults {
    fn act(&mut self, world: &mut World) -> Duration {
        let World { now, random, server, log, .. } = world;
        if world.phase != Phase::Faulty {
            server.disk.kill_after(None);
            server.disk.fail_sync_after(None);
            server.disk.leave_free(None);
            server.heal();
            self.over = true;
            return Duration::from_secs(1000);
        }
        if random.bool() {
            server.disk.leave_free(None);
        }
        let fault = random.choice(world.plan.faults.iter().copied());
        let kind = match fault {
            None => return Duration::from_millis(100),
            Some(Fault::PowerLoss) => {
                server.crash(*now, true);
                "power-loss"
            }
            Some(Fault::Kill) => {
                server.crash(*now, false);
                "kill"
            }
            Some(Fault::Stop) => {
                server.stop(*now);
                "stop"
            }
            Some(Fault::KillInWrite) => {
                server.disk.kill_after(Some(random.u64(..40)));
                "death-arranged"
            }
            Some(Fault::FailSync) => {
                server.disk.fail_sync_after(Some(random.u64(..12)));
                "failed-sync-arranged"
            }
            Some(Fault::FillDisk) => {
                server.disk.leave_free(Some(pick(random, &[0, 100, 2000])));
                "full-disk"
            }
            Some(Fault::FlipBit) => {
                server.flip();
                "flip"
            }
            Some(Fault::Depose) => {
                if random.u8(..3) == 0 {
                    server.disk.kill_after(Some(random.u64(..12)));
                }
                server.depose(*now);
                "deposed"
            }
            Some(Fault::ExpireLeaderLease) => {
                server.unproven_until = *now + pause(random, 100);
                "leader-lease-lapsed"
            }
            Some(Fault::FailOver) => match server.fail_over(*now) {
                true => "snapshot",
                false => "no-snapshot",
            },
            Some(Fault::SetClock) => {
                // A forward jump stays within the hour for which producers are remembered.
                server.clock_error = pick(random, &[-3600, 0, 1200]);
                "clock-set"
            }
        };
        log.note(*now, kind, format_args!(""));
        world.pause(700)
    }

    fn is_done(&self, _: Phase) -> bool {
        self.over
    }
}

impl Server {
    pub fn crash(&mut self, now: At, power_lost: bool) {
        self.disk.kill();
        if power_lost {
            self.heal();
            self.disk.lose_power();
        }
        self.lost_leadership |= self.process.take().is_some();
        self.restart_at = now + pause(&mut self.random, 60);
    }

    pub fn stop(&mut self, now: At) {
        let exit = now + pause(&mut self.random, 50);
        if let Some(process) = &mut self.process {
            process.shard.follow();
            process.exits = exit;
        }
    }

    pub fn depose(&mut self, now: At) {
        self.heal();
        let Some(process) = &mut self.process else { return };
        process.shard.follow();
        process.tasks.retain(|(_, task)| !matches!(task, Task::Apply(_)));
        let kept = self.random.u64(process.applied..=process.next_index());
        let led =
            process.store.truncate_after(kept.checked_sub(1)).and_then(|()| process.lead(now));
        (self.lost_leadership, self.led_since) = (true, now);
        if led.is_err() {
            let power_lost = self.random.bool();
            self.crash(now, power_lost);
        }
    }

    /// Copies a snapshot and the log behind it to a new disk, and goes on there.
    pub fn fail_over(&mut self, now: At) -> bool {
        self.heal();
        let Some(Process { store, .. }) = &self.process else { return false };
        let Some(export) = store.export().unwrap() else { return false };
        let disk = SimulatedDisk::new(self.random.u64(..), self.capacity);
        let replica = Store::open(disk.mount(), self.options.1.clone()).unwrap();
        let copy = || {
            let (mut import, next) = (replica.import()?, export.checkpoint().last.index + 1);
            export.into_iter().try_for_each(|chunk| import.push(chunk?))?;
            replica.install(import)?;
            replica.append(store.entries(next..u64::MAX, usize::MAX, Purpose::Send)?)?;
            replica.save_vote(store.vote().expect("it has led"))
        };
        match copy() {
            Err(Error::Full(_)) => return false,
            copied => copied.unwrap(),
        }
        self.disk = disk;
        self.crash(now, true);
        true
    }

    pub fn flip(&mut self) {
        self.heal();
        let mut files = self.disk.files();
        files.retain(|(name, _)| name.ends_with(char::is_numeric));
        // Avoid the last segment, where the bit could be in space that is yet to be written.
        files.iter().rposition(|(name, _)| name.starts_with("log")).map(|last| files.remove(last));
        if let Some((name, size @ 1..)) = self.random.choice(files) {
            let (offset, bit) = (self.random.u64(..size), self.random.u8(..8));
            self.disk.flip_bit(&name, offset, bit);
            self.flipped = Some((name, offset, bit));
        }
    }

    pub fn heal(&mut self) {
        if let Some((name, offset, bit)) = self.flipped.take() {
            self.disk.flip_bit(&name, offset, bit);
        }
    }
}
