//! NATS JetStream: one stream on files, with a subject and a pull consumer for each partition.
//!
//! One ack covers a whole batch, in both directions. Acked events stay in the stream: a work queue,
//! which removes them, needs an ack for each.
//!
//! A stream syncs single events one after another, so with many producers each partition is a stream.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use async_nats::jetstream::consumer::{AckPolicy, PullConsumer, pull};
use async_nats::jetstream::{self, Context, stream};
use async_nats::{HeaderMap, Subject, header};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{IN_FLIGHT, Pusher, Queue, System};
use crate::event::Event;
use crate::load::BatchStream;
use crate::process::Process;
use crate::recorder::Recorder;

pub fn start(dir: &Path, port: u16, syncs: bool) -> Result<Process> {
    let sync = if syncs { "sync_interval: always" } else { "" };
    let settings =
        format!("listen: \"127.0.0.1:{port}\"\njetstream {{\nstore_dir: data\n{sync}\n}}\n");
    std::fs::write(dir.join("nats.conf"), settings)?;
    Process::start(Command::new("nats-server").args(["-c", "nats.conf"]), dir)
}

pub struct Nats {
    pub port: u16,
    pub syncs: bool,
}

impl Nats {
    async fn connect(&self) -> Result<Context> {
        let client = async_nats::connect(format!("127.0.0.1:{}", self.port)).await?;
        let mut context = jetstream::new(client);
        context.set_timeout(std::time::Duration::from_secs(60));
        Ok(context)
    }
}

fn stream_count(queue: &Queue) -> usize {
    if queue.is_crowded { queue.consumers } else { 1 }
}

/// The stream that holds a partition.
fn stream_name(queue: &Queue, partition: usize) -> String {
    format!("{}-{}", queue.name, partition % stream_count(queue))
}

struct Publisher {
    context: Context,
    queue: Queue,
}

#[async_trait]
impl Pusher for Publisher {
    async fn push(&mut self, event: Event) -> Result<()> {
        let subject = self.queue.partition(event.partition(self.queue.consumers));
        self.context.publish(subject, event.payload).await?.await?;
        Ok(())
    }
}

#[async_trait]
impl System for Nats {
    async fn create(&self, queue: &Queue) -> Result<()> {
        let (context, streams) = (self.connect().await?, stream_count(queue));
        for number in 0..streams {
            let config = stream::Config {
                name: stream_name(queue, number),
                subjects: (number..queue.consumers)
                    .step_by(streams)
                    .map(|it| queue.partition(it))
                    .collect(),
                allow_atomic_publish: self.syncs,
                ..Default::default()
            };
            context.create_stream(config).await?;
        }
        for number in 0..queue.consumers {
            let is_shared = queue.consumers > streams;
            let filter = if is_shared { queue.partition(number) } else { String::new() };
            let config = pull::Config {
                durable_name: Some(number.to_string()),
                filter_subject: filter,
                ack_policy: AckPolicy::All,
                ack_wait: queue.timeout(),
                max_ack_pending: (2 * IN_FLIGHT * queue.batch) as i64,
                ..Default::default()
            };
            context.create_consumer_on_stream(config, stream_name(queue, number)).await?;
        }
        Ok(())
    }

    async fn produce(&self, queue: &Queue, mut stream: BatchStream) -> Result<()> {
        let context = self.connect().await?;
        let subjects: Vec<Subject> =
            (0..queue.consumers).map(|number| queue.partition(number).into()).collect();
        let (unconfirmed, mut confirming) = mpsc::channel(IN_FLIGHT - 1);
        let sending = async {
            let (client, unconfirmed, mut sent) = (context.client(), unconfirmed, 0);
            while let Some(batch) = stream.next().await {
                // With syncs, a batch is atomic, which lets its events share them.
                let (id, count) = (sent, batch.len());
                let atomic = self.syncs && count > 1;
                for (place, event) in (1..).zip(batch) {
                    let subject = subjects[event.partition(subjects.len())].clone();
                    let mut headers = HeaderMap::new();
                    if atomic {
                        headers.insert(header::NATS_BATCH_ID, id.to_string());
                        headers.insert(header::NATS_BATCH_SEQUENCE, place.to_string());
                    }
                    sent += 1;
                    if place < count {
                        client.publish_with_headers(subject, headers, event.payload).await?;
                        continue;
                    }
                    if atomic {
                        headers.insert(header::NATS_BATCH_COMMIT, header::NATS_BATCH_COMMIT_FINAL);
                    }
                    let ack = context.publish_with_headers(subject, headers, event.payload).await?;
                    unconfirmed.send((ack, sent)).await?;
                }
            }
            Ok(())
        };
        let confirming = async {
            // The position of a batch's last event shows that none before it was dropped.
            while let Some((ack, sent)) = confirming.recv().await {
                let stored = ack.await?.sequence;
                ensure!(stored == sent, "it stored {stored} events of {sent}");
            }
            Ok(())
        };
        tokio::try_join!(sending, confirming).map(drop)
    }

    async fn pusher(&self, queue: &Queue) -> Result<Box<dyn Pusher>> {
        Ok(Box::new(Publisher { context: self.connect().await?, queue: queue.clone() }))
    }

    async fn consume(&self, queue: &Queue, number: usize, recorder: Arc<Recorder>) -> Result<()> {
        let context = self.connect().await?;
        let consumer: PullConsumer = context
            .get_consumer_from_stream(number.to_string(), stream_name(queue, number))
            .await?;
        let messages = consumer.stream().max_messages_per_batch(2 * queue.batch).messages().await?;
        let (handled, unacked) = mpsc::channel(IN_FLIGHT * queue.batch);
        let reading = async {
            let mut batches = messages.try_ready_chunks(queue.batch);
            while let Some(mut batch) = batches.try_next().await? {
                for message in &batch {
                    recorder.handle(&message.payload).await;
                }
                handled.send((batch.len(), batch.pop())).await?;
            }
            Ok(())
        };
        let acking = async {
            let mut unacked = ReceiverStream::new(unacked).ready_chunks(queue.batch);
            while let Some(batches) = unacked.next().await {
                if let Some((_, Some(last))) = batches.last() {
                    last.double_ack().await.map_err(|error| anyhow!(error))?;
                }
                let events = batches.iter().map(|(events, _)| events).sum();
                recorder.acked(events);
                queue.linger_after(events).await;
            }
            Ok(())
        };
        tokio::select! { ended = reading => ended, ended = acking => ended }
    }

    async fn delete(&self, queue: &Queue) -> Result<()> {
        let context = self.connect().await?;
        let names = (0..stream_count(queue)).map(|number| stream_name(queue, number));
        try_join_all(names.map(|name| context.delete_stream(name))).await?;
        Ok(())
    }
}
