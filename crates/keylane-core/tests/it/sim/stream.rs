//! A worker's stream, and how the worker reads it.

use std::collections::{BTreeSet, VecDeque};

use crate::reply;
use keylane_core::balancer::{StreamEnd, Token};
use keylane_core::shard::{MailboxReceiver, Outgoing, SessionId};

use super::World;
use super::worker::Worker;
use crate::checker::At;

pub struct Stream {
    pub session: SessionId,
    pub receiver: MailboxReceiver,
    pub tokens: Vec<u64>,
    /// Leases that are known to have ended, or that it gave back.
    pub lost: BTreeSet<u64>,
    pub given_back: BTreeSet<u64>,
    pub sequence: u64,
    /// Sequence, token, and the history's number.
    pub unconfirmed: VecDeque<(u64, u64, usize)>,
    pub must_report: bool,
    pub draining: bool,
    pub left: Option<(At, StreamEnd)>,
}

impl Stream {
    pub fn new(session: SessionId, receiver: MailboxReceiver) -> Self {
        let (tokens, lost, given_back, sequence, unconfirmed, must_report, draining, left) =
            Default::default();
        Self {
            session,
            receiver,
            tokens,
            lost,
            given_back,
            sequence,
            unconfirmed,
            must_report,
            draining,
            left,
        }
    }
}

impl Worker {
    pub fn read_stream(&mut self, world: &mut World) {
        while let Some(stream) = &mut self.stream {
            match stream.receiver.try_next() {
                Err(reply::TryRecvError::Empty) => break,
                Ok(Ok(message)) => self.read_message(message, world),
                ended => {
                    world.note("stream-ended", format_args!("{} {ended:?}", self.hello.name));
                    let (left, how) = stream.left.unwrap_or((world.now, StreamEnd::Broken));
                    let grace =
                        if how == StreamEnd::Closed { Some(At::ZERO) } else { self.queue.grace };
                    for (token, grace) in stream.tokens.iter().zip(grace.iter().cycle()) {
                        world.history.lease_interrupted(*token, left + *grace);
                    }
                    // Its handlers may go on, and report by unary calls.
                    self.held.retain(|_, _| world.fault_occurs(3));
                    self.stream = None;
                }
            }
        }
    }

    fn read_message(&mut self, message: Outgoing, world: &mut World) {
        let Outgoing { deliveries, lost, recalled, confirmed, drain, .. } = message;
        deliveries.into_iter().for_each(|delivery| self.receive(delivery, world));
        let stream = self.stream.as_mut().expect("it is being read");
        for Token(token) in lost {
            world.note("lost", format_args!("{token}"));
            stream.lost.insert(token);
            stream.must_report = true;
            self.held.remove(&token);
        }
        for Token(token) in recalled {
            world.note("recalled", format_args!("{token}"));
            self.recalled.push(token);
        }
        while let Some((_, token, settlement)) =
            stream.unconfirmed.pop_front_if(|it| it.0 <= confirmed)
        {
            // The lease may have been lost before or after this report.
            if !stream.lost.contains(&token) {
                world.note("confirmed", format_args!("settlement {settlement}"));
                world.history.answered(settlement, true, world.now);
            }
        }
        stream.draining |= drain;
    }
}
