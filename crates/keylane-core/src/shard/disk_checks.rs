//! Refuses what does not fit on the disk.

use super::leader::ActiveLeader;
use crate::disk_room::DiskRoom;
use crate::ledger::{Code, Refusal};

impl ActiveLeader<'_> {
    /// Proposed batches count as written, because the log must write them before any ack that could free space.
    pub fn room_left(&self) -> DiskRoom {
        let in_flight = self.leader.proposals.bytes(&self.leader.context.draft) as u64;
        DiskRoom {
            for_pushes: self.disk_room.for_pushes.saturating_sub(in_flight),
            for_draining: self.disk_room.for_draining.saturating_sub(in_flight),
        }
    }

    pub fn check_disk(&self, bytes: usize) -> Result<(), Refusal> {
        check(bytes, self.room_left().for_pushes)
    }

    pub fn check_disk_for_draining(&self, bytes: usize) -> Result<(), Refusal> {
        check(bytes, self.room_left().for_draining)
    }
}

fn check(bytes: usize, room: u64) -> Result<(), Refusal> {
    if bytes as u64 > room {
        let message = "the server's disk is full: add workers, or free some space";
        return Err(Refusal::new(Code::ServerFull, message));
    }
    Ok(())
}
