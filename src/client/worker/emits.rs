//! The events that handlers emit. Each is checked and encoded once, when it is emitted.

use std::ops::Range;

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
    pub fn append(&mut self, later: &Self) {
        self.encoded.extend_from_slice(&later.encoded);
        self.count += later.count;
    }
}

/// What the handler of one event has emitted so far.
#[derive(Default)]
pub(super) struct EmitBuffer {
    emits: Emits,
    timers: Vec<KeyTimer>,
}

/// An emitted event that has a named timer and the handled event's key. If it is also for the worker's
/// own queue, then `cancel_timer` applies to it.
struct KeyTimer {
    queue: String,
    name: String,
    /// Its place in `Emits::encoded`.
    bytes: Range<usize>,
    is_cancelled: bool,
}

impl EmitBuffer {
    /// Fails if the server would refuse the event. `own_key` is the key of the handled event.
    pub fn add(&mut self, queue: &str, event: &Event, own_key: &str) -> Result<(), Error> {
        let invalid = |message: String| Error::new(ErrorKind::Invalid, message);
        let Emits { encoded, count } = &mut self.emits;
        queue_name::check(queue).map_err(invalid)?;
        event.check_for_emit()?;
        if *count >= EMITS {
            return Err(invalid(format!(
                "one event can emit at most {EMITS} events: send the others with a producer"
            )));
        }
        let length = bytes_size(queue.len()) + bytes_size(event.encoded_len());
        let bytes = encoded.len()..encoded.len() + bytes_size(length);
        if bytes.end > EMIT_BYTES {
            return Err(invalid(format!(
                "this event would emit {} bytes in all, and the limit is {EMIT_BYTES}: send the \
                 rest with a producer",
                bytes.end
            )));
        }
        encoded.reserve(bytes.len());
        start_message(encoded, FIELD, length);
        put_bytes(encoded, 1, queue.as_bytes());
        event.encode(encoded);
        *count += 1;
        if let Some(name) = event.timer_name().filter(|_| event.key == own_key) {
            let (queue, name) = (queue.to_owned(), name.to_owned());
            self.timers.push(KeyTimer { queue, name, bytes, is_cancelled: false });
        }
        Ok(())
    }

    /// Cancels the timers of this name that have been emitted so far. The ack's own cancel would miss
    /// them, because the server applies it first.
    pub fn cancel_timer(&mut self, name: &str) {
        self.timers.iter_mut().for_each(|timer| timer.is_cancelled |= timer.name == name);
    }

    /// Returns the events for the ack, and whether they set a timer that the key's later events can cancel.
    #[inline]
    pub fn finish(self, own_queue: &str) -> (Emits, bool) {
        let (mut emits, mut sets_timer) = (self.emits, false);
        for timer in self.timers.into_iter().rev().filter(|timer| timer.queue == own_queue) {
            if timer.is_cancelled {
                emits.encoded.drain(timer.bytes);
                emits.count -= 1;
            } else {
                sets_timer = true;
            }
        }
        (emits, sets_timer)
    }
}
