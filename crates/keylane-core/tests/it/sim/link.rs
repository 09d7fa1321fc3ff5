//! A worker's connection, with delays in both directions. When it breaks, each end finds out in its own time.

use std::collections::VecDeque;

use crate::reply::TryRecvError;
use keylane_core::balancer::{Hello, StreamEnd};
use keylane_core::shard::{Mailbox, MailboxReceiver, Outgoing, Request, SessionId, TargetLayout};

use super::worker::as_received;
use super::{Phase, World};
use crate::checker::{At, Verb};

pub struct Link {
    pub session: SessionId,
    queue: String,
    /// `None` once the server has ended the stream.
    receiver: Option<MailboxReceiver>,
    to_server: VecDeque<(At, Request)>,
    /// `None` marks the end of the stream.
    to_worker: VecDeque<(At, Option<Outgoing>)>,
    broken: bool,
    /// The key and token of each lease that the server has sent on it.
    leases: Vec<(String, u64)>,
}

fn delay(world: &mut World) -> At {
    let longest = if world.fault_occurs(40) { 300 } else { 4 };
    if world.phase == Phase::Faulty { world.now + world.pause(longest) } else { world.now }
}

impl Link {
    pub fn open(queue: &str, hello: Hello, world: &mut World) -> Self {
        let (session, (mailbox, receiver)) = (world.new_session(), Mailbox::new());
        let join = Request::Join {
            session,
            queue: queue.into(),
            layout: TargetLayout::UNPARTITIONED,
            hello,
            mailbox,
        };
        Self {
            session,
            queue: queue.into(),
            receiver: Some(receiver),
            to_server: [(delay(world), join)].into(),
            to_worker: VecDeque::new(),
            broken: false,
            leases: Vec::new(),
        }
    }

    pub fn send(&mut self, request: Request, world: &mut World) {
        if !self.broken {
            self.to_server.push_back((delay(world), request));
        }
    }

    /// Breaks the connection, and drops the newest messages in each direction.
    pub fn cut(&mut self, world: &mut World) {
        if std::mem::replace(&mut self.broken, true) {
            return;
        }
        self.to_server.truncate(world.random.usize(..=self.to_server.len()));
        self.to_worker.truncate(world.random.usize(..=self.to_worker.len()));
        let leave = Request::Leave(self.session, StreamEnd::Broken);
        self.to_server.push_back((world.now + world.pause(200), leave));
        self.to_worker.push_back((world.now + world.pause(200), None));
        self.interrupt_leases(world);
    }

    /// Tells the checker that these leases may end: the worker gives up any that it does not list on its next
    /// stream.
    fn interrupt_leases(&mut self, world: &mut World) {
        for (key, token) in self.leases.drain(..) {
            world.history.settling(&self.queue, &key, token, Verb::Release, world.now);
        }
    }

    /// Notes what the server sends, whether or not it will arrive.
    pub fn listen(&mut self, world: &mut World) {
        while let Some(receiver) = &mut self.receiver {
            let message = match receiver.try_next() {
                Err(TryRecvError::Empty) => break,
                next => next.ok().and_then(Result::ok),
            };
            for delivery in message.iter().flat_map(|message| &message.deliveries) {
                world.note("lease", format_args!("{} {:?}", self.queue, delivery.run));
                world.history.leased(&self.queue, &as_received(delivery), (world.now, world.now));
                self.leases.push((delivery.run.key.to_string(), delivery.run.token.0));
            }
            self.receiver.take_if(|_| message.is_none());
            if self.broken || message.is_none() {
                self.interrupt_leases(world);
            }
            if !self.broken {
                self.to_worker.push_back((delay(world), message));
            }
        }
    }

    /// Hands the server what has reached it, and returns what has reached the worker.
    pub fn transfer(&mut self, world: &mut World) -> Vec<Option<Outgoing>> {
        while let Some((_, request)) = self.to_server.pop_front_if(|(at, _)| *at <= world.now) {
            world.send(request);
        }
        let arrived = std::iter::from_fn(|| self.to_worker.pop_front_if(|it| it.0 <= world.now));
        arrived.map(|(_, message)| message).collect()
    }

    pub fn is_quiet(&self) -> bool {
        self.to_server.is_empty() && self.to_worker.is_empty()
    }

    pub fn is_over(&self) -> bool {
        self.is_quiet() && self.receiver.is_none()
    }
}
