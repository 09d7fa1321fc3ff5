//! The network between outboxes and their targets. It delays, loses and repeats transfers, and loses their answers.

use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use keylane_core::batch::{Bodies, BodiesBuilder};
use keylane_core::ledger::{Code, Outcome, Record, Refusal};
use keylane_core::shard::{IncomingTransfer, Request, Transfer, TransferEnd, TransferId};

use super::pause;
use crate::checker::At;
use crate::reply::{self, TryRecvError};

type Answer = reply::Receiver<Result<Outcome, Refusal>>;

/// A fault that the model must notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Planted {
    /// A probe does not report what the target already has.
    ForgetfulProbe,
    ReversedTransfer,
}

/// `sender` is whatever identifies the shard that a transfer comes from.
pub struct Carrier<S> {
    random: Rng,
    planted: Option<Planted>,
    /// Each with the time of its arrival.
    on_the_way: Vec<(At, S, TransferId, (Bytes, Bytes))>,
    /// Each says whether it is a probe.
    unanswered: Vec<(S, TransferId, bool, Answer)>,
    ended: Vec<(At, S, TransferId, TransferEnd)>,
}

impl<S: Copy> Carrier<S> {
    pub fn new(random: Rng, planted: Option<Planted>) -> Self {
        Self { random, planted, on_the_way: Vec::new(), unanswered: Vec::new(), ended: Vec::new() }
    }

    pub fn send(&mut self, now: At, sender: S, transfer: Transfer, is_faulty: bool) {
        let (id, mut message) = (transfer.id().clone(), transfer.encode());
        if self.planted == Some(Planted::ReversedTransfer) {
            message = reversed(message);
        }
        let (soon, late) = (now + pause(&mut self.random, 5), now + pause(&mut self.random, 600));
        let (arrivals, times_out) = match self.random.u8(..if is_faulty { 20 } else { 1 }) {
            1 => (vec![], true),
            2 | 3 => (vec![late], true),
            4 | 5 => (vec![soon], true),
            6 => (vec![soon, late], false),
            _ => (vec![soon], false),
        };
        self.on_the_way
            .extend(arrivals.into_iter().map(|at| (at, sender, id.clone(), message.clone())));
        if times_out {
            self.ended.push((now + Duration::from_millis(2), sender, id, timed_out()));
        }
    }

    /// The requests that reach their targets now.
    pub fn arrivals(&mut self, now: At) -> Vec<(TransferId, Request)> {
        let arrived = self.on_the_way.extract_if(.., |it| it.0 <= now);
        let requests = arrived.map(|(_, sender, id, message)| {
            let (is_probe, (reply, answer)) = (message.1.is_empty(), reply::channel());
            let transfer = IncomingTransfer::decode(message, id.layout).unwrap();
            self.unanswered.push((sender, id.clone(), is_probe, answer));
            (id, Request::Transfer(transfer, reply))
        });
        requests.collect()
    }

    /// The requests that tell senders now how their transfers have ended.
    pub fn ends(&mut self, now: At) -> Vec<(S, Request)> {
        self.unanswered.retain_mut(|(sender, id, is_probe, answer)| {
            let end = match answer.try_recv() {
                Err(TryRecvError::Empty) => return true,
                Ok(Ok(_)) if *is_probe && self.planted == Some(Planted::ForgetfulProbe) => {
                    TransferEnd::Answered(Outcome::default())
                }
                Ok(answer) => answer.map_or_else(TransferEnd::Failed, TransferEnd::Answered),
                Err(TryRecvError::Closed) => timed_out(),
            };
            self.ended.push((now + pause(&mut self.random, 5), *sender, id.clone(), end));
            false
        });
        let ended = self.ended.extract_if(.., |it| it.0 <= now);
        ended.map(|(_, sender, id, end)| (sender, Request::EndTransfer(id, end))).collect()
    }

    pub fn is_idle(&self) -> bool {
        self.on_the_way.is_empty() && self.unanswered.is_empty() && self.ended.is_empty()
    }
}

fn timed_out() -> TransferEnd {
    TransferEnd::Failed(Refusal::new(Code::Unavailable, "no answer"))
}

fn reversed((record, framed): (Bytes, Bytes)) -> (Bytes, Bytes) {
    let Ok(Record::Transfer(mut head, timers, mut push)) = postcard::from_bytes(&record) else {
        unreachable!("it is a transfer")
    };
    head.ids.reverse();
    push.events.reverse();
    let (bodies, mut copy, mut encoded) =
        (Bodies::from_framed(framed).unwrap(), BodiesBuilder::default(), Vec::new());
    for offset in bodies.offsets().collect::<Vec<_>>().into_iter().rev() {
        copy.push(|out| out.extend(bodies.body_at(offset)));
    }
    Record::Transfer(head, timers, push).encode(&mut encoded);
    (encoded.into(), copy.finish().framed().clone())
}
