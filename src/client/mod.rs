//! The Rust SDK: [`Client`], and the producer, worker and admin client that it creates.
//!
//! The SDK uses only the public protocol, so it builds without the server.

pub mod admin;
mod backoff;
mod bidi_stream;
mod connection;
mod encoding;
mod error;
mod event;
mod headers;
mod locator;
mod log;
mod producer;
mod stream_limit;
mod timer;
mod tls;
mod trace;
mod unary;
mod worker;

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

pub use bytes::Bytes;
use keylane_core::limits::{LONGEST_DURATION, REASON_BYTES};

pub use self::{
    admin::Admin,
    connection::{Client, ClientBuilder},
    error::{BoxError, Error, ErrorKind},
    event::{Event, Timer},
    producer::{
        Acks, Confirmation, Confirmations, Interceptor, Json, Producer, ProducerBuilder, Protobuf,
        Raw, Receipt, Serializer, Text,
    },
    tls::Tls,
    worker::{Delivery, Failure, Listener, Stop, Worker},
};

/// Converts a duration to protobuf. One over the limit stays over it, so the server refuses it.
fn to_wire(duration: Duration) -> prost_types::Duration {
    duration.min(2 * LONGEST_DURATION).try_into().unwrap_or_default()
}

/// Converts a duration from protobuf, capped so that adding it to an `Instant` cannot overflow.
fn from_wire(duration: prost_types::Duration) -> Duration {
    Duration::try_from(duration).unwrap_or_default().min(2 * LONGEST_DURATION)
}

/// A new producer or worker id. A collision would lose events, so it comes from the operating system.
fn random_id() -> Bytes {
    let mut id = [0; 16];
    getrandom::fill(&mut id).expect("the system has no source of randomness");
    Bytes::copy_from_slice(&id)
}

fn truncate_reason(mut reason: String) -> String {
    reason.truncate(reason.floor_char_boundary(REASON_BYTES));
    reason
}

/// Locks a mutex and ignores poisoning, because destructors need the lock even after a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
