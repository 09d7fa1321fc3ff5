//! RabbitMQ: a quorum queue with a single active consumer for each partition, and publisher confirms.
//!
//! It does not confirm acks, so its clock stops when the last one is sent.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt};
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties};
use tokio::sync::mpsc;

use super::{IN_FLIGHT, Pusher, Queue, System};
use crate::event::Event;
use crate::load::BatchStream;
use crate::process::{self, Process, free_port};
use crate::recorder::Recorder;

const PERSISTENT: u8 = 2;

/// A command with a name server of its own. Erlang would otherwise leave one running, on every interface.
fn erlang(program: &str, dir: &Path) -> Result<(Command, Process)> {
    let port = free_port()?.to_string();
    let epmd =
        Process::start(Command::new("epmd").args(["-address", "127.0.0.1", "-port", &port]), dir)?;
    let mut command = Command::new(program);
    command.env("HOME", dir).env("ERL_EPMD_ADDRESS", "127.0.0.1").env("ERL_EPMD_PORT", port);
    Ok((command, epmd))
}

pub fn version() -> Result<String> {
    let home = tempfile::tempdir()?;
    let (mut command, _epmd) = erlang("rabbitmqctl", home.path())?;
    Ok(format!("RabbitMQ {}", process::output(command.arg("version"))?))
}

pub fn start(dir: &Path, port: u16) -> Result<Vec<Process>> {
    let settings = format!(
        "listeners.tcp.1 = 127.0.0.1:{port}
         distribution.listener.interface = 127.0.0.1
         raft.segment_max_entries = 32768
         log.console = true
         log.file = false\n"
    );
    std::fs::write(dir.join("rabbitmq.conf"), settings)?;
    let (mut command, epmd) = erlang("rabbitmq-server", dir)?;
    command.envs([
        ("RABBITMQ_CONFIG_FILE", dir.join("rabbitmq.conf")),
        ("RABBITMQ_MNESIA_BASE", dir.join("data")),
        ("RABBITMQ_LOG_BASE", dir.join("logs")),
        ("RABBITMQ_ENABLED_PLUGINS_FILE", dir.join("plugins")),
    ]);
    command.envs([
        ("RABBITMQ_NODENAME", "compare@localhost"),
        ("RABBITMQ_DIST_PORT", &free_port()?.to_string()),
    ]);
    Ok(vec![Process::start(&mut command, dir)?, epmd])
}

pub struct Rabbitmq {
    pub port: u16,
}

impl Rabbitmq {
    /// The channel lasts as long as the connection is kept.
    async fn connect(&self) -> Result<(Connection, Channel)> {
        let address = format!("amqp://127.0.0.1:{}/%2f", self.port);
        let connection = Connection::connect(&address, ConnectionProperties::default()).await?;
        let channel = connection.create_channel().await?;
        Ok((connection, channel))
    }
}

fn partitions(queue: &Queue) -> Vec<ShortString> {
    (0..queue.consumers).map(|number| queue.partition(number).into()).collect()
}

struct Publisher {
    _connection: Connection,
    channel: Channel,
    queue: Queue,
}

#[async_trait]
impl Pusher for Publisher {
    async fn push(&mut self, event: Event) -> Result<()> {
        let name = self.queue.partition(event.partition(self.queue.consumers)).into();
        let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
        let publish =
            self.channel.basic_publish("".into(), name, <_>::default(), &event.payload, properties);
        ensure!(publish.await?.await?.is_ack(), "it refused an event");
        Ok(())
    }
}

#[async_trait]
impl System for Rabbitmq {
    async fn create(&self, queue: &Queue) -> Result<()> {
        let (_connection, channel) = self.connect().await?;
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        arguments.insert("x-single-active-consumer".into(), true.into());
        for name in partitions(queue) {
            channel.queue_declare(name, QueueDeclareOptions::durable(), arguments.clone()).await?;
        }
        Ok(())
    }

    async fn produce(&self, queue: &Queue, mut stream: BatchStream) -> Result<()> {
        let ((_connection, channel), names) = (self.connect().await?, partitions(queue));
        channel.confirm_select(Default::default()).await?;
        let (unconfirmed, mut confirming) = mpsc::channel(IN_FLIGHT * queue.batch);
        let sending = async {
            let unconfirmed = unconfirmed;
            while let Some(batch) = stream.next().await {
                // A publish returns once it is written, so a batch's are started together, in order.
                let publishes = batch.iter().map(|event| {
                    let name = names[event.partition(names.len())].clone();
                    let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
                    channel.basic_publish(
                        "".into(),
                        name,
                        <_>::default(),
                        &event.payload,
                        properties,
                    )
                });
                let publishes: Vec<_> = publishes.collect();
                for confirmation in futures_util::future::try_join_all(publishes).await? {
                    unconfirmed.send(confirmation).await?;
                }
            }
            Ok(())
        };
        let confirming = async {
            while let Some(confirmation) = confirming.recv().await {
                ensure!(confirmation.await?.is_ack(), "it refused an event");
            }
            Ok(())
        };
        tokio::try_join!(sending, confirming).map(drop)
    }

    async fn pusher(&self, queue: &Queue) -> Result<Box<dyn Pusher>> {
        let (_connection, channel) = self.connect().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(Box::new(Publisher { _connection, channel, queue: queue.clone() }))
    }

    async fn consume(&self, queue: &Queue, number: usize, recorder: Arc<Recorder>) -> Result<()> {
        let (_connection, channel) = self.connect().await?;
        channel.basic_qos(2 * queue.batch as u16, Default::default()).await?;
        let name = queue.partition(number).into();
        let consumer =
            channel.basic_consume(name, "".into(), <_>::default(), <_>::default()).await?;
        let mut batches = consumer.try_ready_chunks(queue.batch);
        while let Some(batch) = batches.try_next().await? {
            for delivery in &batch {
                recorder.handle(&delivery.data).await;
            }
            if let Some(last) = batch.last() {
                last.ack(BasicAckOptions { multiple: true }).await?;
            }
            recorder.acked(batch.len());
            queue.linger_after(batch.len()).await;
        }
        Ok(())
    }

    async fn delete(&self, queue: &Queue) -> Result<()> {
        let (_connection, channel) = self.connect().await?;
        for name in partitions(queue) {
            channel.queue_delete(name, Default::default()).await?;
        }
        Ok(())
    }
}
