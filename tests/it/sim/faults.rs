//! What happens to the server's machine during the storm.

use std::time::Duration;

use super::{Actor, Phase, World, pick};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    PowerLoss,
    Kill,
    /// Between two changes to the disk, with or without a power loss.
    DeathInWrite,
    FailSync,
    FillDisk,
    /// For a while, in a file that is finished.
    FlipBit,
    /// Another node leads for a moment, and may overwrite what was not committed.
    Depose,
    /// The proof of leadership is late.
    LapseMandate,
    /// A replica that was made from a snapshot takes over.
    FailOver,
    /// As the next process will find it.
    SetClock,
}

impl Fault {
    pub const ALL: [Self; 10] = [
        Self::PowerLoss,
        Self::Kill,
        Self::DeathInWrite,
        Self::FailSync,
        Self::FillDisk,
        Self::FlipBit,
        Self::Depose,
        Self::LapseMandate,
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
        if world.phase != Phase::Storm {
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
            Some(Fault::DeathInWrite) => {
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
                server.depose(*now);
                "deposed"
            }
            Some(Fault::LapseMandate) => {
                server.unproven_until = *now + super::pause(random, 100);
                "mandate-lapsed"
            }
            Some(Fault::FailOver) => match server.fail_over(*now) {
                true => "snapshot",
                false => "no-snapshot",
            },
            Some(Fault::SetClock) => {
                // Forwards, it stays within the hour for which producers are remembered.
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
