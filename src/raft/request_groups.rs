//! Passes requests to a shard's thread in groups.
//!
//! A small request is held while the thread that serves the connections has other tasks ready. An idle server
//! therefore passes each one on at once. A busy server passes on what it has read from many connections, so those
//! requests share one wake-up and one sync, and each worker gets their events in one message.

use std::vec;

use keylane_core::{
    limits::{KIB, QUEUED_REQUESTS},
    shard::Request,
};
use tokio::sync::mpsc;

/// A push of this size is not held, so that the shard can work on it while the next one is decoded.
const LARGE_PUSH: usize = 64 * KIB;

/// The receiving end, for the shard's thread. Dropping it closes the channel.
pub struct Requests {
    groups: mpsc::Receiver<Vec<Request>>,
    /// What is left of the last group.
    current: vec::IntoIter<Request>,
}

/// Call this on the runtime that serves the connections.
pub fn channel() -> (mpsc::Sender<Request>, Requests) {
    let (sender, requests) = mpsc::channel(QUEUED_REQUESTS);
    let (group_sender, groups) = mpsc::channel(1);
    tokio::spawn(async move {
        tokio::select! {
            () = pass_on(requests, &group_sender) => {}
            () = group_sender.closed() => {}
        }
    });
    (sender, Requests { groups, current: Default::default() })
}

async fn pass_on(mut requests: mpsc::Receiver<Request>, groups: &mpsc::Sender<Vec<Request>>) {
    while let Some(first) = requests.recv().await
        && let Ok(slot) = groups.reserve().await
    {
        if !matches!(&first, Request::Push(push, _) if push.size() >= LARGE_PUSH) {
            // Tokio resumes this task when no other task is ready, or after it has run a few dozen.
            tokio::task::yield_now().await;
        }
        let mut group = Vec::with_capacity(1 + requests.len());
        let rest = std::iter::from_fn(|| requests.try_recv().ok());
        group.extend([first].into_iter().chain(rest).take(QUEUED_REQUESTS));
        slot.send(group);
    }
}

impl Requests {
    /// Waits for the next request. Cancel-safe.
    pub async fn recv(&mut self) -> Option<Request> {
        if self.current.len() == 0 {
            self.current = self.groups.recv().await?.into_iter();
        }
        self.current.next()
    }

    /// The next request of the same group.
    pub fn next_in_group(&mut self) -> Option<Request> {
        self.current.next()
    }
}

#[cfg(test)]
mod tests;
