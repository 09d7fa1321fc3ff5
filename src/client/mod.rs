//! The Rust client: a connection, and the producer, worker and admin client that are made from it.
//!
//! It speaks only the public protocol, and builds without the server.

pub mod admin;
mod backoff;
mod backup;
mod cluster;
mod connection;
mod duplex;
mod error;
mod event;
#[cfg(feature = "cli")]
mod health;
mod history;
mod locator;
mod pages;
mod producer;
#[cfg(feature = "kafka")]
mod push;
mod stream_size;
mod tls;
mod trace;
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
    event::Event,
    producer::{
        Acks, Confirmation, Confirmations, Interceptor, Json, Producer, ProducerBuilder, Protobuf,
        Raw, Receipt, Serializer, Text,
    },
    tls::Tls,
    worker::{Delivery, Failure, Listener, Stop, Worker},
};

/// A duration for the wire. One that is too long stays too long, so that it is refused.
fn to_wire(duration: Duration) -> prost_types::Duration {
    let duration = duration.min(2 * LONGEST_DURATION);
    prost_types::Duration {
        seconds: duration.as_secs() as i64,
        nanos: duration.subsec_nanos() as i32,
    }
}

/// A duration from the wire, made safe to add to an instant.
fn from_wire(duration: prost_types::Duration) -> Duration {
    Duration::try_from(duration).unwrap_or_default().min(2 * LONGEST_DURATION)
}

/// Two producers or workers with one id would lose events, so this does not rest on a seeded generator.
fn random_id() -> Bytes {
    let mut id = [0; 16];
    getrandom::fill(&mut id).expect("the system has no source of randomness");
    Bytes::copy_from_slice(&id)
}

fn cut_reason(mut reason: String) -> String {
    reason.truncate(reason.floor_char_boundary(REASON_BYTES));
    reason
}

/// No user's code runs under the client's locks, and destructors need them even after a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// With no deadline, sleeps for ever.
async fn sleep_until(deadline: Option<tokio::time::Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
