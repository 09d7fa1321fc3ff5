//! The producer's background task: for each shard, it joins a tray, an outbox and a line.
//!
//! When the queue turns out to have another number of shards, nothing new is sent until every batch
//! under way has been answered. Only then can events move to other streams without overtaking.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::Instant;

use super::{
    accumulator::{Accumulator, shard_of},
    batch::Part,
    interceptor::Observer,
    line::{Heard, Line},
    outbox::{LONGEST_FILL, Outbox},
};
use crate::{
    Client, Error, ErrorKind,
    client::{backoff::Backoff, locator::Locator, sleep_until},
};

pub(super) struct Sender {
    accumulator: Arc<Accumulator>,
    observer: Option<Arc<dyn Observer>>,
    /// By shard.
    outboxes: Vec<Outbox>,
}

impl Sender {
    pub fn new(accumulator: Arc<Accumulator>, observer: Option<Arc<dyn Observer>>) -> Self {
        let outbox = Outbox::new(accumulator.clone(), observer.clone(), 0, 1);
        Self { accumulator, observer, outboxes: vec![outbox] }
    }

    pub async fn run(mut self, client: Client) {
        let locator = Arc::new(Locator::new(client, self.accumulator.options.queue.clone()));
        // For as long as nodes disagree about the count, it goes back and forth.
        let (mut backoff, mut pause, mut is_first) = (Backoff::default(), Duration::ZERO, true);
        loop {
            let shards = FuturesUnordered::new();
            for (shard, outbox) in self.outboxes.iter_mut().enumerate() {
                let line = Line::new(locator.clone(), shard, pause);
                shards.push(serve(&self.accumulator, shard, outbox, line));
            }
            shards.collect::<()>().await;
            let Some(count) = self.accumulator.recount() else { return };
            self.sort_anew(count);
            if !std::mem::take(&mut is_first) {
                pause = backoff.next();
            }
        }
    }

    fn sort_anew(&mut self, count: usize) {
        let trays = self.accumulator.replace_trays(count);
        let old = self.outboxes.drain(..).zip(trays);
        let mut parts: Vec<_> = old.flat_map(|(outbox, tray)| outbox.recall(tray)).collect();
        parts.sort_by_key(|part| part.ordinal);
        let mut sorted: Vec<Vec<Part>> = (0..count).map(|_| Vec::new()).collect();
        let mut turn = fastrand::usize(..count);
        for part in parts {
            sorted[shard_of(&part.event, count, &mut turn)].push(part);
        }
        for (shard, parts) in sorted.into_iter().enumerate() {
            let mut outbox =
                Outbox::new(self.accumulator.clone(), self.observer.clone(), shard, count);
            outbox.adopt(parts);
            self.outboxes.push(outbox);
        }
    }
}

/// If the runtime shuts down, nobody is left waiting for a result.
impl Drop for Sender {
    fn drop(&mut self) {
        self.accumulator.close();
        let error = Error::new(ErrorKind::Closed, "the producer's runtime has shut down");
        for outbox in &mut self.outboxes {
            outbox.stream_ended(true);
            outbox.fail_all(&error);
        }
        if let Some(observer) = &self.observer {
            observer.closed();
        }
        self.accumulator.end();
    }
}

/// Returns when the shard has sent its last event, or when all shards are ready for a new count.
async fn serve(accumulator: &Accumulator, shard: usize, outbox: &mut Outbox, mut line: Line) {
    let queue = &accumulator.options.queue;
    let mut warned = false;
    loop {
        let (now, winds_down) = (Instant::now(), accumulator.recount().is_some());
        if outbox.sweep(now) {
            line.hang_up();
        }
        while (!winds_down || outbox.owes_resend())
            && let Some(push) = outbox.next(line.credit(), now)
        {
            line.send(push);
        }
        if outbox.leaves_full_stream() {
            line.reopen();
        }

        let outlook = accumulator.outlook(shard);
        let is_empty = outlook.is_empty && outbox.is_empty();
        let is_done = outlook.is_closed && is_empty;
        let rests = is_done || (winds_down && !outbox.awaits_answer());
        if rests && (accumulator.rest(shard) || is_done) {
            return;
        }
        let lingered = outlook.due.map(|at| if at > now { at } else { at + LONGEST_FILL });
        let wake = lingered.into_iter().chain(outbox.next_wake(now)).min();
        let wants_stream = !rests && (!is_empty || winds_down || outbox.can_fence());

        let heard = tokio::select! {
            biased;
            heard = line.next(wants_stream) => heard,
            () = accumulator.work[shard].notified() => continue,
            () = sleep_until(wake) => continue,
        };
        let outcome = heard.and_then(|heard| match heard {
            Heard::Answer(answer) => {
                warned = false;
                outbox.answer(answer, Instant::now()).inspect_err(|_| line.hang_up())
            }
            Heard::Located { count, hung_up } => {
                if hung_up {
                    outbox.stream_ended(true);
                }
                if let Some(count) = count {
                    accumulator.located(count);
                }
                Ok(())
            }
        });
        if let Err(error) = outcome {
            outbox.broke(&error);
            if error.is_outage() && !is_empty && !std::mem::replace(&mut warned, true) {
                tracing::warn!(queue, "cannot push, and will try again: {error}");
            }
        }
    }
}
