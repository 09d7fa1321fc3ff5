//! What only tests use: a check that a shard is consistent, and a way to read a mailbox without a runtime.

use std::task::{Context, Poll, Waker};

use futures_channel::mpsc::TryRecvError;

use super::leader::Leader;
use super::{MailboxReceiver, Outgoing, Shard};
use crate::ledger::{Ledger, Refusal};

impl Shard {
    /// Panics if the ledger and the balancers are inconsistent. They are consistent after each [`Self::step`].
    pub fn check_invariants(&self) {
        self.ledger.check_invariants();
        if let Some(leader) = &self.leader {
            leader.check_invariants(&self.ledger);
        }
    }
}

impl Leader {
    fn check_invariants(&self, ledger: &Ledger) {
        for (id, state) in self.queues.iter().filter(|(_, state)| !state.dirty) {
            state.balancer.check_invariants(
                ledger.queue(*id).expect("a balancer's queue"),
                self.context.applied,
                self.last_step,
            );
        }
        assert!(!self.is_serving() || self.queues.len() == ledger.queues().len());
    }
}

impl MailboxReceiver {
    pub fn try_next(&mut self) -> Result<Result<Outgoing, Refusal>, TryRecvError> {
        match self.poll_next(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(message) => message.ok_or(TryRecvError::Closed),
            Poll::Pending => Err(TryRecvError::Empty),
        }
    }
}
