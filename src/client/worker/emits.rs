//! The events that handlers emit. Each is checked and encoded once, when it is emitted.

use keylane_core::{
    limits::{EMIT_BYTES, EMITS},
    queue_name,
};

use crate::{
    Error, ErrorKind, Event,
    client::encoding::{bytes_size, put_bytes, start_message},
};

/// The number of `emit` in the `Ack` message.
const FIELD: u8 = 6;

/// Emitted events, in order, as entries of an ack's `emit` field.
#[derive(Default)]
pub(super) struct Emits {
    pub encoded: Vec<u8>,
    pub count: usize,
}

impl Emits {
    /// Adds an event to those of one handled event. Fails if the server would refuse it.
    pub fn add(&mut self, queue: &str, event: &Event) -> Result<(), Error> {
        let invalid = |message: String| Error::new(ErrorKind::Invalid, message);
        queue_name::check(queue).map_err(invalid)?;
        event.check_for_emit()?;
        if self.count >= EMITS {
            return Err(invalid(format!(
                "one event can emit at most {EMITS} events: send the others with a producer"
            )));
        }
        let length = bytes_size(queue.len()) + bytes_size(event.encoded_len());
        let total = self.encoded.len() + bytes_size(length);
        if total > EMIT_BYTES {
            return Err(invalid(format!(
                "this event would emit {total} bytes in all, and the limit is {EMIT_BYTES}: send \
                 the rest with a producer"
            )));
        }
        self.encoded.reserve(bytes_size(length));
        start_message(&mut self.encoded, FIELD, length);
        put_bytes(&mut self.encoded, 1, queue.as_bytes());
        event.encode(&mut self.encoded);
        self.count += 1;
        Ok(())
    }

    pub fn append(&mut self, later: &Self) {
        self.encoded.extend_from_slice(&later.encoded);
        self.count += later.count;
    }
}
