//! Workers that behave like those of the SDKs, with handlers that take a fixed time on the rig's clock.

use std::collections::VecDeque;
use std::time::Duration;

use keylane_core::balancer::{Hello, Token};
use keylane_core::ledger::Time;

use super::rig::*;

struct Held {
    /// The lease, with only its unfinished events.
    lease: Lease,
    /// When its running handler finishes.
    running: Option<Time>,
}

pub struct TimedWorker {
    pub stream: Stream,
    pub handler_time: Duration,
    concurrency: usize,
    held: VecDeque<Held>,
    /// The key and payload of each event that it has finished, and when.
    pub finished: Vec<(String, String, Time)>,
}

impl TimedWorker {
    pub fn join(rig: &mut Rig, name: &str, concurrency: u32, handler_time: Duration) -> Self {
        let hello = Hello {
            name: name.into(),
            concurrency,
            max_inbox: 10_000,
            min_priority: 0,
            ..Hello::default()
        };
        Self::join_with(rig, hello, handler_time)
    }

    pub fn join_with(rig: &mut Rig, hello: Hello, handler_time: Duration) -> Self {
        Self {
            concurrency: hello.concurrency as usize,
            stream: rig.join_with(hello),
            handler_time,
            held: VecDeque::new(),
            finished: Vec::new(),
        }
    }

    pub fn inbox(&self) -> usize {
        self.held.iter().map(|held| held.lease.ids.len()).sum()
    }

    fn position(&self, token: Token) -> Option<usize> {
        self.held.iter().position(|held| held.lease.token == token)
    }

    fn work(&mut self, rig: &mut Rig) {
        self.receive(rig);
        while let Some(at) =
            self.held.iter().position(|held| held.running.is_some_and(|end| end <= rig.now))
        {
            let Held { mut lease, .. } = self.held.remove(at).unwrap();
            let fails = lease.payloads[0] == "fails";
            let word = if fails { lease.nack(0, None) } else { lease.ack(1) };
            if !fails {
                lease.ids.remove(0);
                self.finished.push((lease.key.clone(), lease.payloads.remove(0), rig.now));
            }
            if !fails && !lease.ids.is_empty() {
                self.held.push_back(Held { lease, running: None });
            }
            rig.report(&self.stream, word);
            self.receive(rig);
        }
        let free =
            self.concurrency - self.held.iter().filter(|held| held.running.is_some()).count();
        let mut waiting: Vec<_> =
            self.held.iter_mut().filter(|held| held.running.is_none()).collect();
        waiting.sort_by_key(|held| !held.lease.keep_running);
        waiting
            .into_iter()
            .take(free)
            .for_each(|held| held.running = Some(rig.now + self.handler_time));
    }

    fn receive(&mut self, rig: &mut Rig) {
        for lease in self.stream.take() {
            let Some(at) = self.position(lease.token) else {
                self.held.push_back(Held { lease, running: None });
                continue;
            };
            let known = &mut self.held[at].lease;
            known.keep_running = lease.keep_running;
            known.ids.extend(lease.ids);
            known.payloads.extend(lease.payloads);
        }
        for token in std::mem::take(&mut self.stream.recalled) {
            if let Some(at) = self.position(token).filter(|at| self.held[*at].running.is_none()) {
                let word = self.held.remove(at).unwrap().lease.release(Duration::ZERO);
                rig.report(&self.stream, word);
            }
        }
    }
}

/// Advances the clock by one millisecond, while the workers run.
pub fn work(rig: &mut Rig, timed_workers: &mut [TimedWorker]) {
    timed_workers.iter_mut().for_each(|hand| hand.work(rig));
    rig.pass(ms(1));
}

/// When an event of this key last finished.
pub fn finish_time(timed_workers: &[TimedWorker], key: &str) -> Option<Time> {
    timed_workers
        .iter()
        .flat_map(|hand| &hand.finished)
        .filter(|(it, ..)| it == key)
        .map(|(.., at)| *at)
        .max()
}
