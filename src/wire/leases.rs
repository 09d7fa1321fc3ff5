//! Encodes the `Lease` messages of `worker.proto` directly from the stored bodies.
//!
//! This is the hot path of delivery. Building the generated types first would allocate and copy for every event.

use bytes::{BufMut, Bytes};
use keylane_core::ledger::{EventId, Refusal};
use keylane_core::shard::{Body, Delivery};
use prefetch_index::prefetch_index;
use prost::Message;

use super::field;
use crate::codec::Encode;

/// About what an event or a lease adds to its own bytes.
const OVERHEAD: usize = 32;
/// The bodies are scattered in memory. Each is prefetched this many events before it is copied.
const BODIES_AHEAD: usize = 8;

/// A `WorkResponse` or a `PullResponse`: both have their leases in field 1.
#[derive(Debug)]
pub struct WithLeases<M> {
    leases: Bytes,
    rest: M,
}

impl<M> WithLeases<M> {
    /// `leases` is from [`encode_leases`].
    pub fn new(leases: Bytes, rest: M) -> Self {
        Self { leases, rest }
    }
}

pub fn encode_leases(deliveries: &[Delivery]) -> Result<Bytes, Refusal> {
    let bodies = deliveries.iter().flat_map(|delivery| &delivery.bodies).map(|it| it.len());
    let heads = deliveries.iter().map(|it| it.run.key.len() + it.run.state.len());
    let mut out = Writer(Vec::with_capacity(bodies.chain(heads).map(|it| it + OVERHEAD).sum()));
    let mut ahead = deliveries.iter().flat_map(|delivery| &delivery.bodies);
    ahead.by_ref().take(BODIES_AHEAD).for_each(prefetch);
    deliveries.iter().try_for_each(|delivery| out.lease(delivery, &mut ahead))?;
    Ok(out.0.into())
}

impl<M: Message> Encode for WithLeases<M> {
    fn size(&self) -> usize {
        self.leases.len() + self.rest.encoded_len()
    }

    fn write(&self, buffer: &mut impl BufMut) {
        buffer.put_slice(&self.leases);
        self.rest.encode_raw(buffer);
    }
}

/// Starts loading a body into the processor's cache. The processor finds the rest of a long one by itself.
#[inline(always)]
fn prefetch(body: &Bytes) {
    (0..body.len().min(512) + 63).step_by(64).for_each(|at| prefetch_index(&body[..], at));
}

struct Writer(Vec<u8>);

impl Writer {
    /// For each event that it writes, it prefetches one body of `ahead`.
    fn lease<'a>(
        &mut self,
        Delivery { run, bodies }: &Delivery,
        ahead: &mut impl Iterator<Item = &'a Bytes>,
    ) -> Result<(), Refusal> {
        let start = self.open(1);
        self.bytes(1, run.key.as_bytes());
        self.number(2, run.token.0);
        self.time(3, run.ttl.as_secs(), run.ttl.subsec_nanos());
        self.bytes(4, &run.state);
        let mut attempt = run.attempt;
        for (at, (id, body)) in run.events.iter().zip(bodies).enumerate() {
            ahead.next().into_iter().for_each(prefetch);
            let body = Body::decode(body).ok_or_else(|| field::unreadable_body(*id))?;
            self.event(*id, std::mem::replace(&mut attempt, 1), at < run.redelivered, body);
        }
        self.number(6, run.follows.unwrap_or_default().0);
        self.number(7, run.keep_running.into());
        self.number(8, run.returning.into());
        self.close(start);
        Ok(())
    }

    #[inline(always)]
    fn event(&mut self, id: EventId, attempt: u32, redelivered: bool, body: Body<'_>) {
        let start = self.open(5);
        self.number(1, id.0);
        self.bytes(2, body.payload);
        self.bytes(3, body.kind);
        for (name, value) in body.headers {
            let start = self.open(4);
            self.bytes(1, name);
            self.bytes(2, value);
            self.close(start);
        }
        self.number(5, attempt.into());
        let micros = body.pushed.as_micros();
        self.time(6, micros / 1_000_000, (micros % 1_000_000) as u32 * 1000);
        self.bytes(7, body.dedup_id);
        self.number(8, redelivered.into());
        self.close(start);
    }

    /// A `Timestamp` or a `Duration`.
    #[inline(always)]
    fn time(&mut self, field: u8, seconds: u64, nanos: u32) {
        self.0.extend_from_slice(&[field << 3 | 2, 0]);
        let start = self.0.len();
        self.number(1, seconds);
        self.number(2, nanos.into());
        self.0[start - 1] = (self.0.len() - start) as u8;
    }

    /// Starts a nested message whose length is not known yet. The length always takes four bytes, which the wire
    /// format allows, and which is enough for 256 MiB.
    #[inline(always)]
    fn open(&mut self, field: u8) -> usize {
        self.0.extend_from_slice(&[field << 3 | 2, 0, 0, 0, 0]);
        self.0.len()
    }

    #[inline(always)]
    fn close(&mut self, start: usize) {
        let length = self.0.len() - start;
        let [a, b, c, d] = [0, 7, 14, 21].map(|shift| (length >> shift) as u8);
        self.0[start - 4..start].copy_from_slice(&[a | 0x80, b | 0x80, c | 0x80, d]);
    }

    #[inline(always)]
    fn bytes(&mut self, field: u8, value: &[u8]) {
        if !value.is_empty() {
            self.0.push(field << 3 | 2);
            self.varint(value.len() as u64);
            self.0.extend_from_slice(value);
        }
    }

    #[inline(always)]
    fn number(&mut self, field: u8, value: u64) {
        if value != 0 {
            self.0.push(field << 3);
            self.varint(value);
        }
    }

    #[inline(always)]
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }
}
