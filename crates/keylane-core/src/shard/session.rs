//! The open streams and pulls of a shard, and the mapping from a balancer's workers to their streams.

use std::collections::BTreeMap;

use super::{Delivery, Mailbox, Outgoing, Reply, SessionId};
use crate::balancer::WorkerId;
use crate::ledger::{QueueId, Refusal};

/// Identifies a worker across all queues of the shard.
pub(super) type WorkerRef = (QueueId, WorkerId);

#[derive(Default)]
pub(super) struct Sessions {
    streams: BTreeMap<SessionId, (WorkerRef, Mailbox)>,
    by_worker: BTreeMap<WorkerRef, SessionId>,
    pulls: BTreeMap<SessionId, (WorkerRef, Reply<Vec<Delivery>>)>,
    /// Streams that have been written to since they were last flushed.
    written: Vec<SessionId>,
}

impl Sessions {
    pub fn open_stream(&mut self, session: SessionId, worker_ref: WorkerRef, mut mailbox: Mailbox) {
        mailbox.send_message();
        self.by_worker.insert(worker_ref, session);
        self.streams.insert(session, (worker_ref, mailbox));
    }

    pub fn open_pull(
        &mut self,
        session: SessionId,
        worker_ref: WorkerRef,
        reply: Reply<Vec<Delivery>>,
    ) {
        self.pulls.insert(session, (worker_ref, reply));
    }

    pub fn stream_worker(&self, session: SessionId) -> Option<WorkerRef> {
        self.streams.get(&session).map(|(worker_ref, _)| *worker_ref)
    }

    pub fn pull_worker(&self, session: SessionId) -> Option<WorkerRef> {
        self.pulls.get(&session).map(|(worker_ref, _)| *worker_ref)
    }

    pub fn stream_of(&self, worker_ref: WorkerRef) -> Option<SessionId> {
        self.by_worker.get(&worker_ref).copied()
    }

    pub fn streams_of(&self, queue: QueueId) -> Vec<SessionId> {
        self.by_worker.iter().filter(|((it, _), _)| *it == queue).map(|(_, it)| *it).collect()
    }

    /// Does nothing if the stream has ended.
    pub fn write(&mut self, session: SessionId, write: impl FnOnce(&mut Mailbox)) {
        let Some((_, mailbox)) = self.streams.get_mut(&session) else { return };
        write(mailbox);
        if self.written.last() != Some(&session) {
            self.written.push(session);
        }
    }

    /// Sets one token or other small field in a stream's next message.
    pub fn send(&mut self, session: SessionId, set: impl FnOnce(&mut Outgoing)) {
        self.write(session, |mailbox| set(mailbox.next_message()));
    }

    /// Removes a pull, and returns its reply channel unless the caller has gone.
    pub fn take_pull(&mut self, session: SessionId) -> Option<Reply<Vec<Delivery>>> {
        self.pulls.remove(&session).map(|(_, reply)| reply).filter(|reply| !reply.is_canceled())
    }

    /// Sends what has been written. Returns the streams that have too many unread bytes.
    pub fn flush(&mut self) -> Vec<SessionId> {
        let mut overflowing = std::mem::take(&mut self.written);
        overflowing.retain(|session| {
            self.streams.get_mut(session).is_some_and(|(_, mailbox)| {
                mailbox.flush();
                mailbox.is_overflowing()
            })
        });
        overflowing
    }

    /// Ends a stream without an error.
    pub fn end_stream(&mut self, session: SessionId) {
        self.remove_stream(session).iter_mut().for_each(Mailbox::flush);
    }

    pub fn close_stream(&mut self, session: SessionId, refusal: Refusal) {
        if let Some(mailbox) = self.remove_stream(session) {
            mailbox.close(refusal);
        }
    }

    /// Ends the streams and pulls of some queues.
    pub fn close_where(&mut self, chosen: impl Fn(QueueId) -> bool, refusal: &Refusal) {
        for (_, (worker_ref, mailbox)) in
            self.streams.extract_if(.., |_, ((queue, _), _)| chosen(*queue))
        {
            self.by_worker.remove(&worker_ref);
            mailbox.close(refusal.clone());
        }
        for (_, (_, reply)) in self.pulls.extract_if(.., |_, ((queue, _), _)| chosen(*queue)) {
            _ = reply.send(Err(refusal.clone()));
        }
    }

    fn remove_stream(&mut self, session: SessionId) -> Option<Mailbox> {
        let (worker_ref, mailbox) = self.streams.remove(&session)?;
        self.by_worker.remove(&worker_ref);
        Some(mailbox)
    }
}
