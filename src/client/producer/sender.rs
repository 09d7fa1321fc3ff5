//! The producer's background task. For each shard it runs another task, which moves batches from the
//! accumulator through a `SendQueue` to a `PushStream`.
//!
//! When a server reports a different shard count, all shards stop sending until every batch in flight
//! has been answered. Only then can events move to other streams without being reordered.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Mutex, task::JoinSet, time::Instant};

use super::{
    accumulator::{Accumulator, shard_of},
    push_stream::{PushStream, Update},
    send_queue::{MAX_FILL_TIME, SendQueue},
};
use crate::{
    Client, Error, ErrorKind,
    client::{backoff::Backoff, locator::Locator, log, timer::Timer},
};

/// An outage that is shorter than this is not logged. Growing a queue causes one, and so does moving a leader.
const BRIEF_OUTAGE: Duration = Duration::from_secs(1);

pub(super) struct Sender {
    accumulator: Arc<Accumulator>,
    /// Indexed by shard. Each is locked by its shard's task for as long as that runs.
    queues: Vec<Mutex<SendQueue>>,
}

impl Sender {
    pub fn new(accumulator: Arc<Accumulator>) -> Self {
        let queue = SendQueue::new(accumulator.clone(), 0, 1, Vec::new());
        Self { queues: vec![Mutex::new(queue)], accumulator }
    }

    pub async fn run(self, client: Client) {
        let locator = Arc::new(Locator::new(client, self.accumulator.options.queue.clone()));
        let (mut sender, mut connection) = (Arc::new(self), None);
        // The first change of the count is expected. Back off from more, since nodes may disagree.
        let mut backoff = Backoff::default();
        let delays = [Duration::ZERO; 2].into_iter();
        for delay in delays.chain(std::iter::repeat_with(|| backoff.next())) {
            let (mut tasks, count) = (JoinSet::new(), sender.queues.len());
            for shard in 0..count {
                let (sender, connection) = (sender.clone(), connection.take());
                let mut stream = PushStream::new(locator.clone(), shard, count, delay, connection);
                tasks.spawn(async move {
                    let mut queue = sender.queues[shard].lock().await;
                    run_shard(&sender.accumulator, shard, &mut queue, &mut stream).await;
                    stream.into_spare_connection()
                });
            }
            while let Some(ended) = tasks.join_next().await {
                let Ok(spare) = ended else { return };
                connection = connection.or(spare);
            }
            let Some(count) = sender.accumulator.new_shard_count() else { return };
            Arc::get_mut(&mut sender).expect("the shards' tasks have ended").reshard(count);
        }
    }

    /// Redistributes all unconfirmed events among `count` shards.
    fn reshard(&mut self, count: usize) {
        let old = self
            .queues
            .drain(..)
            .map(Mutex::into_inner)
            .zip(self.accumulator.replace_buffers(count));
        let mut events: Vec<_> = old.flat_map(|(queue, rest)| queue.into_events(rest)).collect();
        events.sort_by_key(|queued| queued.ordinal);
        let mut by_shard: Vec<_> = (0..count).map(|_| Vec::new()).collect();
        let mut round_robin = fastrand::usize(..count);
        for queued in events {
            by_shard[shard_of(&queued.event, count, &mut round_robin)].push(queued);
        }
        for (shard, events) in by_shard.into_iter().enumerate() {
            let queue = SendQueue::new(self.accumulator.clone(), shard, count, events);
            self.queues.push(Mutex::new(queue));
        }
    }
}

/// Fails the remaining events, so that nobody waits forever if the runtime shuts down.
impl Drop for Sender {
    fn drop(&mut self) {
        self.accumulator.close();
        if self.accumulator.has_unconfirmed() {
            let advice = "await `Producer::close` before the program ends";
            let message = format_args!(
                "the producer has ended with unconfirmed events, which may be lost: {advice}"
            );
            log::warn_program(&self.accumulator.options.queue, message);
        }
        let error = Error::new(ErrorKind::Closed, "the producer's runtime has shut down");
        for queue in self.queues.iter_mut().map(Mutex::get_mut) {
            queue.on_stream_end(true);
            queue.fail_all(&error);
        }
        self.accumulator.finish();
    }
}

/// Returns when the closed producer has nothing left for this shard, or when all shards are idle and
/// ready to be resharded.
async fn run_shard(
    accumulator: &Accumulator,
    shard: usize,
    queue: &mut SendQueue,
    stream: &mut PushStream,
) {
    let (mut failing_since, mut warned, mut timer) = (None, false, Timer::default());
    loop {
        let (now, is_resharding) = (Instant::now(), accumulator.new_shard_count().is_some());
        if queue.expire(now) {
            stream.abort();
        }
        while (!is_resharding || queue.must_resend())
            && let Some(push) = queue.next_request(stream.credit(), now)
        {
            stream.send(push);
        }
        if queue.close_if_full() {
            stream.reopen();
        }

        let buffer = accumulator.status(shard);
        let is_empty = buffer.is_empty && queue.is_empty();
        let is_done = buffer.is_closed && is_empty;
        let is_idle = is_done || (is_resharding && !queue.awaits_response());
        if is_idle && (accumulator.set_idle(shard) || is_done) {
            return;
        }
        let seal_at = buffer.linger_end.map(|at| if at > now { at } else { at + MAX_FILL_TIME });
        let timers = [seal_at, queue.next_timer(now)];
        let needs_stream = !is_idle && (!is_empty || is_resharding || queue.can_fence());

        let update = tokio::select! {
            biased;
            update = stream.next(needs_stream) => update,
            () = accumulator.wake_shard[shard].notified() => continue,
            () = timer.sleep_until_first(timers) => continue,
        };
        let result = update.and_then(|update| match update {
            Update::Response(response) => {
                (failing_since, warned) = (None, false);
                queue.on_response(response, Instant::now()).inspect_err(|_| stream.abort())
            }
            Update::Located { shard_count, moved } => {
                if moved {
                    queue.on_stream_end(true);
                }
                shard_count.into_iter().for_each(|count| accumulator.set_shard_count(count));
                Ok(())
            }
        });
        if let Err(error) = result {
            queue.on_stream_error(&error);
            let has_lasted = error.is_outage()
                && !is_empty
                && failing_since.get_or_insert_with(Instant::now).elapsed() >= BRIEF_OUTAGE;
            if has_lasted && !std::mem::replace(&mut warned, true) {
                let queue = &accumulator.options.queue;
                log::warn(queue, format_args!("cannot push, and will try again: {error}"));
            }
        }
    }
}
