//! Apache Kafka as one KRaft node: a topic with a partition for each consumer, through librdkafka.
//!
//! An ack is a committed offset. Consumers are given their partitions, and use the group's
//! rebalancing only where one of them is killed.

use std::ops::Deref;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::{CommitMode, Consumer, DefaultConsumerContext, StreamConsumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode::QueueFull};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};
use tokio::sync::{mpsc, watch};
use tokio::task::{spawn_blocking, yield_now};
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::{Pusher, Queue, System};
use crate::event::Event;
use crate::load::BatchStream;
use crate::process::{self, Process, free_port};
use crate::recorder::{Handler, Recorder};

/// The garbage collector with the most throughput, and a heap that never grows.
const JAVA_OPTIONS: [&str; 4] =
    ["-Xms2g", "-Xmx2g", "-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"];
/// The broker's session is long because the broker is paused between its turns.
const SETTINGS: &str = "
    process.roles=broker,controller
    node.id=1
    controller.listener.names=CONTROLLER
    log.dirs=data
    auto.create.topics.enable=false
    num.network.threads=2
    socket.send.buffer.bytes=-1
    socket.receive.buffer.bytes=-1
    socket.listen.backlog.size=1024
    queued.max.requests=2000
    message.max.bytes=4000000
    log.segment.delete.delay.ms=0
    offsets.topic.num.partitions=1
    offsets.topic.replication.factor=1
    group.initial.rebalance.delay.ms=0
    group.min.session.timeout.ms=1000
    broker.session.timeout.ms=3600000";
/// A thread waits for each flush, so more threads let the file system combine more of them.
const SYNC_SETTINGS: &str = "
    log.flush.interval.messages=1
    num.io.threads=32";
const TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(1);

pub fn version(jars: &Path) -> Result<String> {
    let names = std::fs::read_dir(jars)?.flatten().map(|file| file.file_name());
    let version = names.into_iter().find_map(|name| {
        Some(name.to_str()?.strip_prefix("kafka-server-common-")?.strip_suffix(".jar")?.to_owned())
    });
    let java = process::output(Command::new("java").arg("--version"))?;
    let java = java.lines().next().unwrap_or_default();
    let (version, client) =
        (version.context("a jar is missing")?, rdkafka::util::get_rdkafka_version().1);
    Ok(format!("Kafka {version} on {java}, with librdkafka {client}"))
}

pub fn start(jars: &Path, dir: &Path, port: u16, syncs: bool) -> Result<Process> {
    let (controller, sync) = (free_port()?, if syncs { SYNC_SETTINGS } else { "" });
    let settings = format!(
        "listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}
         controller.quorum.voters=1@127.0.0.1:{controller}{SETTINGS}{sync}\n"
    );
    std::fs::write(dir.join("server.properties"), settings)?;
    let java = |class| {
        let mut command = Command::new("java");
        command.current_dir(dir).args(JAVA_OPTIONS).arg("-cp").arg(jars.join("*")).arg(class);
        command
    };
    let format = ["format", "--config", "server.properties", "--cluster-id=a2V5bGFuZS1jb21wYXJlIQ"];
    process::output(java("kafka.tools.StorageTool").args(format))?;
    Process::start(java("kafka.Kafka").arg("server.properties"), dir)
}

pub struct Kafka {
    port: u16,
    /// Clients that are being closed.
    closing: TaskTracker,
    /// How many consumers of the latest topic have found the broker.
    ready: AtomicUsize,
}

/// A client that is closed on another thread when this is dropped, because closing it blocks.
struct Client<T: Send + Sync + 'static>(Option<Arc<T>>, TaskTracker);

impl<T: Send + Sync + 'static> Deref for Client<T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        self.0.as_ref().expect("it is taken only when this is dropped")
    }
}

impl<T: Send + Sync + 'static> Client<T> {
    /// Runs a call that blocks on another thread.
    async fn call<R: Send + 'static>(
        &self,
        call: impl FnOnce(&T) -> KafkaResult<R> + Send + 'static,
    ) -> Result<R> {
        let client = Arc::clone(self);
        Ok(spawn_blocking(move || call(&client)).await??)
    }
}

impl<T: Send + Sync + 'static> Drop for Client<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        self.1.spawn_blocking(move || drop(client));
    }
}

/// Passes on a producer's delivery reports.
struct Reporter(mpsc::UnboundedSender<KafkaResult<()>>);

impl ClientContext for Reporter {}

impl ProducerContext for Reporter {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        let _ = self.0.send(result.as_ref().map(drop).map_err(|(error, _)| error.clone()));
    }
}

struct Sender {
    producer: Client<ThreadedProducer<Reporter>>,
    reports: mpsc::UnboundedReceiver<KafkaResult<()>>,
    queue: Queue,
}

impl Sender {
    /// Waits only while the producer's buffer is full.
    async fn send(&self, event: &Event) -> Result<()> {
        let (key, partition) = (event.key.to_string(), event.partition(self.queue.consumers));
        loop {
            let record = BaseRecord::to(&self.queue.name).partition(partition as i32);
            let sent = self.producer.send(record.key(&key).payload(&event.payload[..]));
            match sent.map_err(|(error, _)| error) {
                Err(KafkaError::MessageProduction(QueueFull)) => sleep(POLL).await,
                sent => return Ok(sent?),
            }
        }
    }
}

#[async_trait]
impl Pusher for Sender {
    async fn push(&mut self, event: Event) -> Result<()> {
        self.send(&event).await?;
        Ok(self.reports.recv().await.context("the producer ended")??)
    }
}

impl Kafka {
    pub fn new(port: u16) -> Self {
        let closing = TaskTracker::new();
        // `wait` then returns whenever no task is left.
        closing.close();
        Self { port, closing, ready: AtomicUsize::new(0) }
    }

    fn config(&self, settings: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", format!("127.0.0.1:{}", self.port));
        config.set("enable.sparse.connections", "false");
        config.set("reconnect.backoff.max.ms", "200").set("enable.metrics.push", "false");
        config.extend(settings.iter().map(|&(name, value)| (name.into(), value.into())));
        config
    }

    /// Creating a client blocks too, until its threads have started.
    async fn client<T, C>(&self, config: ClientConfig, context: C) -> Result<Client<T>>
    where
        T: FromClientConfigAndContext<C> + Send + Sync + 'static,
        C: ClientContext + 'static,
    {
        let client = spawn_blocking(move || config.create_with_context(context)).await??;
        Ok(Client(Some(Arc::new(client)), self.closing.clone()))
    }

    async fn admin(&self) -> Result<Client<AdminClient<DefaultClientContext>>> {
        self.client(self.config(&[]), DefaultClientContext).await
    }

    /// Without retries, it keeps order without the cost of idempotence.
    async fn sender(&self, queue: &Queue, settings: &[(&str, &str)]) -> Result<Sender> {
        let (reporter, reports) = mpsc::unbounded_channel();
        let mut config = self.config(settings);
        config.set("acks", "all").set("retries", "0");
        let producer: Client<ThreadedProducer<_>> = self.client(config, Reporter(reporter)).await?;
        // librdkafka spins while an event waits for a connection, so it must connect first. The
        // bootstrap connection answers first, with an id of -1.
        let topic = queue.name.clone();
        let ask = move |it: &ThreadedProducer<_>| {
            Ok(it.client().fetch_metadata(Some(&topic), TIMEOUT)?.orig_broker_id())
        };
        while producer.call(ask.clone()).await? < 0 {
            sleep(10 * POLL).await;
        }
        Ok(Sender { producer, reports, queue: queue.clone() })
    }

    /// Returns once it has found the coordinator of its group.
    async fn consumer(&self, queue: &Queue) -> Result<Client<StreamConsumer>> {
        let mut config = self.config(&[
            ("group.id", &queue.name),
            ("session.timeout.ms", &queue.timeout().as_millis().to_string()),
            ("heartbeat.interval.ms", "100"),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("auto.offset.reset", "earliest"),
            ("max.partition.fetch.bytes", "4000000"),
            // By default, it stops fetching for a second whenever its buffer is full.
            ("fetch.queue.backoff.ms", "5"),
        ]);
        if let Some(linger) = queue.linger() {
            config.set("fetch.min.bytes", "100000");
            config.set("fetch.wait.max.ms", linger.as_millis().to_string());
        }
        let consumer: Client<StreamConsumer> = self.client(config, DefaultConsumerContext).await?;
        // The broker refuses until it has created its topic of offsets.
        let first = offset(&queue.name, 0, 0)?;
        let ask = move |it: &StreamConsumer| it.committed_offsets(first, TIMEOUT).map(drop);
        while consumer.call(ask.clone()).await.is_err() {
            sleep(20 * POLL).await;
        }
        Ok(consumer)
    }
}

fn offset(topic: &str, partition: usize, offset: i64) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(topic, partition as i32, Offset::Offset(offset))?;
    Ok(list)
}

#[async_trait]
impl System for Kafka {
    async fn create(&self, queue: &Queue) -> Result<()> {
        let topic = NewTopic::new(&queue.name, queue.consumers as i32, TopicReplication::Fixed(1));
        let admin = self.admin().await?;
        for result in admin.create_topics([&topic], &AdminOptions::new()).await? {
            result.map_err(|(_, code)| code)?;
        }
        // The broker opens the partitions after it has answered.
        for partition in 0..queue.consumers as i32 {
            let topic = queue.name.clone();
            let is_open =
                move |it: &AdminClient<_>| it.inner().fetch_watermarks(&topic, partition, TIMEOUT);
            while admin.call(is_open.clone()).await.is_err() {
                sleep(20 * POLL).await;
            }
        }
        self.ready.store(0, Relaxed);
        Ok(())
    }

    async fn produce(&self, queue: &Queue, mut stream: BatchStream) -> Result<()> {
        // With one request in flight, a batch is what arrived during the last request.
        let (linger, in_flight) =
            if queue.handler == Handler::Timed { ("1", "1") } else { ("5", "5") };
        let settings = [
            ("linger.ms", linger),
            ("max.in.flight", in_flight),
            ("batch.size", "2000000"),
            ("message.max.bytes", "4000000"),
            ("queue.buffering.max.kbytes", "32768"),
            ("delivery.report.only.error", "true"),
        ];
        let mut sender = self.sender(queue, &settings).await?;
        while let Some(batch) = stream.next().await {
            for event in &batch {
                sender.send(event).await?;
            }
            sender.reports.try_recv().unwrap_or(Ok(()))?;
            yield_now().await;
        }
        while sender.producer.in_flight_count() > 0 {
            sleep(POLL).await;
        }
        Ok(sender.reports.try_recv().unwrap_or(Ok(()))?)
    }

    async fn pusher(&self, queue: &Queue) -> Result<Box<dyn Pusher>> {
        Ok(Box::new(self.sender(queue, &[("linger.ms", "0")]).await?))
    }

    async fn consume(&self, queue: &Queue, number: usize, recorder: Arc<Recorder>) -> Result<()> {
        let consumer = self.consumer(queue).await?;
        let topic = queue.name.clone();
        consumer.call(move |it| it.fetch_watermarks(&topic, number as i32, TIMEOUT)).await?;
        match queue.handler {
            Handler::Stuck => consumer.subscribe(&[&queue.name])?,
            _ => consumer.assign(&offset(&queue.name, number, 0)?)?,
        }
        self.ready.fetch_add(1, Relaxed);
        let (handled, mut unacked) = watch::channel(0);
        let reading = async {
            let mut batches = consumer.stream().try_ready_chunks(queue.batch);
            while let Some(batch) = batches.try_next().await.map_err(|error| error.1)? {
                for message in &batch {
                    recorder.handle(message.payload().unwrap_or_default()).await;
                }
                handled.send(batch.last().map_or(0, Message::offset) + 1)?;
                // The stream never yields while it has messages.
                yield_now().await;
            }
            Ok(())
        };
        let acking = async {
            let mut acked = 0;
            while unacked.changed().await.is_ok() {
                let next = *unacked.borrow_and_update();
                let offsets = offset(&queue.name, number, next)?;
                consumer.call(move |it| it.commit(&offsets, CommitMode::Sync)).await?;
                recorder.acked((next - acked) as usize);
                acked = next;
            }
            Ok(())
        };
        tokio::select! { ended = reading => ended, ended = acking => ended }
    }

    async fn await_consumers(&self, queue: &Queue) -> Result<()> {
        while self.ready.load(Relaxed) < queue.consumers {
            sleep(10 * POLL).await;
        }
        Ok(())
    }

    async fn delete(&self, queue: &Queue) -> Result<()> {
        self.closing.wait().await;
        for result in
            self.admin().await?.delete_topics(&[&queue.name], &AdminOptions::new()).await?
        {
            result.map_err(|(_, code)| code)?;
        }
        Ok(())
    }
}
