//! A message from a partition to its child while their queue grows, and the answer. `mover.rs` decides what to send.

use bytes::Bytes;
use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::TargetLayout;
use crate::ledger::{Cargo, EventId, QueueId, Time};

/// Identifies a shipment, and says where it goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShipmentId {
    pub(crate) source: QueueId,
    pub(super) number: u64,
    pub queue: String,
    /// The queue's layout once it has grown, and the child's index in that.
    pub layout: TargetLayout,
    pub child: u32,
    /// It must fail unless the catalog has that layout. Until then, workers and operators do not reach the child.
    pub needs_layout: bool,
}

#[derive(Debug)]
pub struct Shipment {
    pub id: ShipmentId,
    /// Changes whenever an answer may have been lost.
    pub(crate) session: u64,
    /// The queue's pushes wait until the child is open.
    pub(crate) is_sealed: bool,
    /// The parent's clock, to which the times in the cargo refer.
    pub(crate) time: Time,
    pub(crate) cargo: Option<Cargo>,
    /// A parcel's bodies. They are missing if the shard must read them.
    pub(crate) bodies: Vec<Bytes>,
}

/// A child's answer to a shipment that it has stored.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ShipmentAnswer {
    pub(super) is_open: bool,
    /// Keys that it holds, and has not asked for before in this session.
    pub(super) asked: Vec<CompactString>,
}

impl Shipment {
    /// The bodies that the shard must read before it is sent.
    pub(crate) fn missing_bodies(&self) -> Vec<EventId> {
        match &self.cargo {
            Some(Cargo::Parcel(parcel)) if parcel.slots().count() != self.bodies.len() => {
                parcel.slots().map(|slot| slot.id()).collect()
            }
            _ => Vec::new(),
        }
    }
}
