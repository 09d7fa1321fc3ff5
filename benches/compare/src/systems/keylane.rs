//! Keylane with its default settings.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::StreamExt;
use keylane::admin::{Member, Role};
use keylane::{Client, Delivery, Failure, Producer};
use tokio::time::sleep;

use super::{Pusher, Queue, System};
use crate::event::{Event, Stamp};
use crate::load::BatchStream;
use crate::metadata::Metadata;
use crate::process::Process;
use crate::recorder::{Handler, Recorder};

const POLL: Duration = Duration::from_millis(20);

/// A node on each port. Several make a cluster.
pub fn start(program: &Path, dir: &Path, ports: &[u16]) -> Result<Vec<Process>> {
    let start = |port: &u16| {
        let mut command = Command::new(program);
        command.args(["serve", "--data", &format!("data-{port}"), "--http", "127.0.0.1:0"]);
        command.args(["--listen", &addresses(&[*port])]);
        if ports.len() > 1 {
            command.args(["--cluster", &addresses(ports)]);
        }
        Process::start(&mut command, dir)
    };
    ports.iter().map(start).collect()
}

fn addresses(ports: &[u16]) -> String {
    ports.iter().map(|port| format!("127.0.0.1:{port}")).collect::<Vec<_>>().join(",")
}

pub struct Keylane {
    ports: Vec<u16>,
}

impl Keylane {
    pub fn new(ports: &[u16]) -> Self {
        Self { ports: ports.into() }
    }

    async fn connect(&self) -> Result<Client> {
        Ok(Client::connect(addresses(&self.ports)).await?)
    }

    /// For producers and workers, which open connections of their own.
    fn connect_lazy(&self) -> Result<Client> {
        Ok(Client::builder(addresses(&self.ports)).connect_lazy()?)
    }
}

fn convert(event: Event, has_metadata: bool) -> keylane::Event {
    let stamp = if has_metadata { Stamp::read(&event.payload) } else { None };
    let event = keylane::Event::new(event.key.to_string(), event.payload);
    let Some(metadata) = stamp.map(Metadata::of) else { return event };
    event.dedup_id(metadata.dedup_id()).headers(metadata.headers())
}

fn has_its_metadata(event: &Delivery) -> bool {
    let Some(metadata) = Stamp::read(event.payload()).map(Metadata::of) else { return false };
    let has = |(name, value)| event.header(name) == Some(value);
    event.dedup_id() == metadata.dedup_id() && metadata.headers().into_iter().all(has)
}

#[async_trait]
impl Pusher for Producer {
    async fn push(&mut self, event: Event) -> Result<()> {
        self.send(convert(event, false)).await?.await?;
        Ok(())
    }
}

#[async_trait]
impl System for Keylane {
    async fn create(&self, queue: &Queue) -> Result<()> {
        let shards = queue.shards.to_string();
        self.connect().await?.admin().create_queue(&queue.name, &[("shards", &shards)]).await?;
        Ok(())
    }

    async fn produce(&self, queue: &Queue, mut stream: BatchStream) -> Result<()> {
        let producer = self.connect().await?.producer(&queue.name).build();
        while let Some(batch) = stream.next().await {
            producer
                .send_batch(batch.into_iter().map(|it| convert(it, queue.has_metadata)))
                .await?;
        }
        Ok(producer.close().await?)
    }

    async fn pusher(&self, queue: &Queue) -> Result<Box<dyn Pusher>> {
        Ok(Box::new(self.connect_lazy()?.producer(&queue.name).build()))
    }

    async fn consume(&self, queue: &Queue, _: usize, recorder: Arc<Recorder>) -> Result<()> {
        let confirmed = recorder.clone();
        let worker = (self.connect_lazy()?.worker(&queue.name))
            .on_confirm(move |events| confirmed.acked(events as usize));
        if queue.handler == Handler::Instant {
            // Flat out, it takes events in batches, as the others' consumers do.
            let has_metadata = queue.has_metadata;
            let handler = move |events: Vec<Delivery>| {
                let recorder = recorder.clone();
                async move {
                    for event in events {
                        if has_metadata && !has_its_metadata(&event) {
                            recorder.checker.fail("an event lost a header or its dedup id".into());
                        }
                        recorder.handle(event.payload()).await;
                    }
                    Ok(())
                }
            };
            return Ok(worker.run_batches(queue.batch, handler).await?);
        }
        // Where handlers take time, it has as many as the others: one for each consumer.
        let worker = if queue.handler == Handler::Slow { worker.concurrency(1) } else { worker };
        let handler = move |event: Delivery| {
            let recorder = recorder.clone();
            async move {
                let succeeded = recorder.handle(event.payload()).await;
                if succeeded { Ok(()) } else { Err(Failure::new("it always fails")) }
            }
        };
        Ok(worker.run(handler).await?)
    }

    async fn await_consumers(&self, queue: &Queue) -> Result<()> {
        let admin = self.connect().await?.admin();
        while (admin.queue(&queue.name).await?.workers as usize) < queue.consumers {
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn settle(&self) -> Result<()> {
        let admin = self.connect().await?.admin();
        let votes = |member: &&Member| member.in_sync && member.role() != Role::Learner;
        while admin.cluster().await?.members.iter().filter(votes).count() < self.ports.len()
            || !admin.pool().await?.shards.iter().all(|shard| shard.settled)
        {
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn delete(&self, queue: &Queue) -> Result<()> {
        Ok(self.connect().await?.admin().delete_queue(&queue.name).await?)
    }
}
