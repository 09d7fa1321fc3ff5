//! The timers that the running events of one lease have asked to cancel.

use std::collections::BTreeMap;

use keylane_core::limits::{BATCH_EVENTS, REQUEST_BYTES};

use crate::{Error, ErrorKind};

/// The number and size of the names in one ack. It must fit a request together with other acks.
const NAMES_PER_ACK: usize = BATCH_EVENTS / 2;
const NAME_BYTES_PER_ACK: usize = REQUEST_BYTES / 2;

#[derive(Default)]
pub(super) struct Cancellations {
    /// Each name, with the position of the first event that cancels it.
    names: BTreeMap<String, u64>,
    bytes: usize,
}

impl Cancellations {
    /// Records that the event at `position` cancels a timer. Fails if no ack could hold the names.
    pub fn add(&mut self, position: u64, name: String) -> Result<(), Error> {
        if let Some(first) = self.names.get_mut(&name) {
            *first = position.min(*first);
            return Ok(());
        }
        if self.names.len() >= NAMES_PER_ACK || self.bytes + name.len() > NAME_BYTES_PER_ACK {
            let count = self.names.len();
            let message = format!("one ack cannot cancel more than these {count} timers");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        self.bytes += name.len();
        self.names.insert(name, position);
        Ok(())
    }

    /// Removes all names, and returns each with the position of the first event that cancels it.
    pub fn take(&mut self) -> BTreeMap<String, u64> {
        std::mem::take(self).names
    }
}
