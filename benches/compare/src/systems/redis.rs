//! Redis Streams with `appendfsync always`: a stream and a consumer group for each partition.
//!
//! A consumer owns its partition through a key that expires, and starts with what the last one left pending.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_trait::async_trait;
use futures_util::{Stream, StreamExt, TryStreamExt};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, cmd, pipe};
use tokio::task::coop::unconstrained;

use super::{IN_FLIGHT, Pusher, Queue, System};
use crate::event::Event;
use crate::load::BatchStream;
use crate::process::Process;
use crate::recorder::Recorder;

const POLL: Duration = Duration::from_millis(10);

/// Streams by name, each with its entries: an id, and fields with their values.
type Reply = Option<Vec<(String, Vec<(String, (Vec<u8>, Vec<u8>))>)>>;

pub fn start(dir: &Path, port: u16) -> Result<Process> {
    let mut command = Command::new("redis-server");
    command.args(["--bind", "127.0.0.1", "--port", &port.to_string()]);
    command.args(["--appendonly", "yes", "--appendfsync", "always"]);
    // Neither snapshots nor rewrites of the log compete with the run.
    command.args(["--save", "", "--auto-aof-rewrite-percentage", "0"]);
    Process::start(&mut command, dir)
}

pub struct Redis {
    pub port: u16,
}

impl Redis {
    async fn connect(&self) -> Result<MultiplexedConnection> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let client = redis::Client::open(("127.0.0.1", self.port))?;
        Ok(client.get_multiplexed_async_connection_with_config(&config).await?)
    }
}

/// Runs several calls at once, each of which queues its request when it is first polled.
async fn pipelined<E>(calls: impl Stream<Item: Future<Output = Result<(), E>>>) -> Result<(), E> {
    // If tokio made one yield before that, a later one could go first.
    calls.map(unconstrained).buffered(IN_FLIGHT).try_collect().await
}

struct Adder {
    connection: MultiplexedConnection,
    queue: Queue,
}

#[async_trait]
impl Pusher for Adder {
    async fn push(&mut self, event: Event) -> Result<()> {
        let mut add = cmd("XADD");
        add.arg(self.queue.partition(event.partition(self.queue.consumers)));
        add.arg("*").arg(event.key).arg(&event.payload[..]);
        Ok(add.exec_async(&mut self.connection).await?)
    }
}

#[async_trait]
impl System for Redis {
    async fn create(&self, queue: &Queue) -> Result<()> {
        let mut commands = pipe();
        for stream in (0..queue.consumers).map(|number| queue.partition(number)) {
            commands.cmd("XGROUP").arg(&["CREATE", &stream, "group", "0", "MKSTREAM"]);
        }
        Ok(commands.exec_async(&mut self.connect().await?).await?)
    }

    async fn produce(&self, queue: &Queue, stream: BatchStream) -> Result<()> {
        let connection = self.connect().await?;
        let streams: Vec<_> = (0..queue.consumers).map(|number| queue.partition(number)).collect();
        let add = |batch: Vec<Event>| {
            let mut commands = redis::Pipeline::with_capacity(batch.len());
            for event in batch {
                let stream = &streams[event.partition(streams.len())];
                commands.cmd("XADD").arg(stream).arg("*").arg(event.key).arg(&event.payload[..]);
                commands.ignore();
            }
            let mut connection = connection.clone();
            async move { commands.exec_async(&mut connection).await }
        };
        Ok(pipelined(stream.map(add)).await?)
    }

    async fn pusher(&self, queue: &Queue) -> Result<Box<dyn Pusher>> {
        Ok(Box::new(Adder { connection: self.connect().await?, queue: queue.clone() }))
    }

    async fn consume(&self, queue: &Queue, number: usize, recorder: Arc<Recorder>) -> Result<()> {
        let (mut connection, stream) = (self.connect().await?, queue.partition(number));
        let (owner, timeout) = (format!("{stream}.owner"), queue.timeout());
        let mut own = cmd("SET");
        own.arg(&owner).arg(1).arg("NX").arg("PX").arg(timeout.as_millis() as u64);
        while !own.query_async::<bool>(&mut connection).await? {
            tokio::time::sleep(POLL).await;
        }
        let (mut renewed, mut from, mut handled) = (Instant::now(), "0", Vec::<String>::new());
        loop {
            // The ack goes with the next read, which then must not block: the two share a sync.
            let mut commands = pipe();
            if renewed.elapsed() > timeout / 3 {
                commands.pexpire(&owner, timeout.as_millis() as i64).ignore();
                renewed = Instant::now();
            }
            if let Some(last) = handled.last() {
                commands.cmd("XACK").arg(&stream).arg("group").arg(&handled).ignore();
                commands.cmd("XTRIM").arg(&[&stream, "MINID", "~", last]).ignore();
            }
            commands.cmd("XREADGROUP").arg(&["GROUP", "group", "owner", "COUNT"]).arg(queue.batch);
            if handled.is_empty() {
                commands.arg("BLOCK").arg(timeout.as_millis() as u64 / 3);
            }
            commands.arg(&["STREAMS", &stream, from]);
            let (reply,): (Reply,) = commands.query_async(&mut connection).await?;
            recorder.acked(handled.drain(..).count());
            for (id, (_, payload)) in reply.into_iter().flatten().flat_map(|(_, entries)| entries) {
                recorder.handle(&payload).await;
                handled.push(id);
            }
            if handled.is_empty() {
                from = ">";
            } else {
                queue.linger_after(handled.len()).await;
            }
        }
    }

    async fn delete(&self, _: &Queue) -> Result<()> {
        Ok(cmd("FLUSHALL").exec_async(&mut self.connect().await?).await?)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use tokio::{sync::mpsc, task::coop::consume_budget};

    use super::*;

    #[tokio::test]
    async fn calls_keep_their_order_wherever_the_task_must_yield() {
        for spent in 0..256 {
            let (connection, mut queued) = mpsc::channel(16);
            for _ in 0..spent {
                consume_budget().await;
            }
            pipelined(stream::iter(0..16).map(|number| connection.send(number))).await.unwrap();
            let order: Vec<_> = std::iter::from_fn(|| queued.try_recv().ok()).collect();
            assert_eq!(order, Vec::from_iter(0..16));
        }
    }
}
