//! The timers that the running events of one lease have asked to cancel.

use std::collections::{BTreeMap, BTreeSet};

use keylane_core::limits::{BATCH_EVENTS, REQUEST_BYTES};

use crate::{Error, ErrorKind};

/// The number and size of the names in one ack. It must fit a request together with other acks.
const NAMES_PER_ACK: usize = BATCH_EVENTS / 2;
const NAME_BYTES_PER_ACK: usize = REQUEST_BYTES / 2;

#[derive(Default)]
pub(super) struct Cancellations {
    /// Each name, with the positions of the events that cancel it.
    names: BTreeMap<String, BTreeSet<u64>>,
    bytes: usize,
}

impl Cancellations {
    /// Records that the event at `position` cancels a timer. Fails if no ack could hold the names.
    pub fn add(&mut self, position: u64, name: &str) -> Result<(), Error> {
        if let Some(positions) = self.names.get_mut(name) {
            positions.insert(position);
            return Ok(());
        }
        if self.names.len() >= NAMES_PER_ACK || self.bytes + name.len() > NAME_BYTES_PER_ACK {
            let count = self.names.len();
            let message = format!("one ack cannot cancel more than these {count} timers");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        self.bytes += name.len();
        self.names.insert(name.into(), [position].into());
        Ok(())
    }

    /// Removes all names, and returns each with the positions of the events that cancel it.
    pub fn take(&mut self) -> BTreeMap<String, BTreeSet<u64>> {
        std::mem::take(self).names
    }
}
