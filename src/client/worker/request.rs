//! Encodes a `WorkRequest`. Acks are encoded as they are added, because there is one for each lease.

use bytes::BufMut;

use super::pending_acks::PendingAck;
use crate::{
    client::encoding::{bytes_size, number_size, put_bytes, put_number, start_message},
    codec::Encode,
    proto as pb,
};

pub(super) struct Request {
    /// The `acks` field.
    acks: Vec<u8>,
    /// The other fields.
    pub rest: pb::WorkRequest,
}

impl Request {
    /// Allocates `ack_bytes` for the acks that will be added.
    pub fn new(rest: pb::WorkRequest, ack_bytes: usize) -> Self {
        Self { acks: Vec::with_capacity(ack_bytes), rest }
    }

    #[inline]
    pub fn add_ack(
        &mut self,
        key: &str,
        token: u64,
        through_id: u64,
        effects: Option<&PendingAck>,
    ) {
        let size = bytes_size(key.len())
            + number_size(token)
            + number_size(through_id)
            + effects.map_or(0, PendingAck::effect_bytes);
        start_message(&mut self.acks, 3, size);
        put_bytes(&mut self.acks, 1, key.as_bytes());
        put_number(&mut self.acks, 2, token);
        put_number(&mut self.acks, 3, through_id);
        if let Some(effects) = effects {
            effects.fields().for_each(|(number, value)| put_bytes(&mut self.acks, number, value));
            self.acks.extend_from_slice(&effects.emits.encoded);
        }
    }
}

impl PendingAck {
    /// How many bytes its effects add to an `Ack`.
    pub fn effect_bytes(&self) -> usize {
        let fields: usize = self.fields().map(|(_, value)| bytes_size(value.len())).sum();
        fields + self.emits.encoded.len()
    }

    /// The numbers and values of its effects' fields in an `Ack`, apart from `emit`.
    fn fields(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let names = self.cancel_timers.iter().map(|name| (5, name.as_bytes()));
        self.state.iter().map(|state| (4, &state[..])).chain(names)
    }
}

impl Encode for Request {
    fn size(&self) -> usize {
        self.rest.size() + self.acks.len()
    }

    fn write(&self, buffer: &mut impl BufMut) {
        self.rest.write(buffer);
        buffer.put_slice(&self.acks);
    }
}
