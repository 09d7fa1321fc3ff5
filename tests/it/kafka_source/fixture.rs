//! The fixture of the Kafka tests: a server with the queue "q", a Kafka topic, and sources.

use std::{collections::BTreeMap, ops::Range, process::Stdio};

use keylane::{Admin, Client};
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer},
    mocking::MockCluster,
    producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer},
};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::support::{LastSeen, Process, WAIT_TIMEOUT, eventually, keylane, within};

pub struct Fixture {
    pub server: Process,
    pub admin: Admin,
    pub brokers: String,
    pub topic: String,
    pub partitions: i32,
    pub mock: Option<MockCluster<'static, DefaultProducerContext>>,
}

pub type Record<'a> = BaseRecord<'a, [u8], [u8]>;
pub type Lanes = BTreeMap<String, Vec<String>>;

/// [`Fixture::produce`] sets its topic.
pub fn record<'a>(partition: i32, key: &'a [u8], value: &'a [u8]) -> Record<'a> {
    BaseRecord::to("").partition(partition).key(key).payload(value)
}

impl Fixture {
    /// The caller must create the topic.
    pub async fn new(brokers: &str, topic: &str, settings: &[(&str, &str)]) -> Self {
        let server = Process::start().await;
        let admin = Client::connect(server.address()).await.unwrap().admin();
        admin.create_queue("q", settings).await.unwrap();
        Self {
            server,
            admin,
            brokers: brokers.into(),
            topic: topic.into(),
            partitions: 1,
            mock: None,
        }
    }

    /// Uses librdkafka's mock cluster, with the topic "t".
    pub async fn on_mock(partitions: i32, settings: &[(&str, &str)]) -> Self {
        let mock = MockCluster::new(1).unwrap();
        mock.create_topic("t", partitions, 1).unwrap();
        let fixture = Self::new(&mock.bootstrap_servers(), "t", settings).await;
        Self { partitions, mock: Some(mock), ..fixture }
    }

    /// Tests that share a broker need a group each.
    pub fn group(&self) -> &str {
        if self.mock.is_some() { "keylane-q" } else { &self.topic }
    }

    pub fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("message.max.bytes", "4000000");
        config
    }

    pub fn produce<'a>(&'a self, records: impl IntoIterator<Item = Record<'a>>) {
        // Without idempotence there is no half-second wait for a producer id. Order still holds.
        let producer: BaseProducer = self.config().set("max.in.flight", "1").create().unwrap();
        for record in records {
            producer.send(Record { topic: &self.topic, ..record }).unwrap();
        }
        producer.flush(WAIT_TIMEOUT).unwrap();
    }

    /// Record `n` has the key `n % keys`, and is in that key's partition.
    pub fn produce_numbers(&self, numbers: Range<i32>, keys: i32) {
        let texts: Vec<_> =
            numbers.map(|n| (n % keys, (n % keys).to_string(), n.to_string())).collect();
        self.produce(texts.iter().map(|(lane, key, value)| {
            record(lane % self.partitions, key.as_bytes(), value.as_bytes())
        }));
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = keylane();
        command.args(["source", "kafka", "q", "--server", self.server.address(), "--json"]);
        command.args(["--brokers", &self.brokers, "--report-every", "100ms"]);
        command.args(["-X", "heartbeat.interval.ms=300"]);
        if self.mock.is_some() {
            command.args(["-X", "session.timeout.ms=3000"]);
        } else {
            command.args(["--group", self.group(), "-X", "auto.commit.interval.ms=100"]);
            command.args(["-X", "topic.metadata.refresh.interval.ms=1000"]);
            // Long enough to keep a frozen source in its group.
            command.args(["-X", "session.timeout.ms=240000"]);
        }
        command.args(arguments).stdout(Stdio::piped());
        command
    }

    pub fn source(&self, arguments: &[&str]) -> Child {
        let mut command = self.command(arguments);
        command.args(["--topic", &self.topic]).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Runs a source until it has committed the whole topic, and stops it. Gives its last report.
    pub async fn copy(&self, arguments: &[&str]) -> Value {
        let mut source = self.source(arguments);
        self.caught_up().await;
        stop(&mut source).await.0
    }

    /// Waits until the group has committed the end of partition 0.
    pub async fn caught_up(&self) {
        let (observer, mut seen) = (self.observer(), LastSeen::default());
        let (_, end) = observer.fetch_watermarks(&self.topic, 0, WAIT_TIMEOUT).unwrap();
        let at_end = async || {
            (seen.note(self.committed_by(&observer, 0)) == Offset::Offset(end)).then_some(())
        };
        eventually(&format!("a commit of offset {end}"), at_end).await;
    }

    /// The payloads of each key, in order.
    pub async fn lanes(&self) -> Lanes {
        let mut lanes = Lanes::new();
        for event in self.admin.peek("q", None).all().await.unwrap() {
            let payload = String::from_utf8_lossy(&event.payload).into();
            lanes.entry(event.key).or_default().push(payload);
        }
        lanes
    }

    pub async fn pending(&self) -> u64 {
        self.admin.queue("q").await.unwrap().pending
    }

    pub fn observer(&self) -> BaseConsumer {
        self.config()
            .set("group.id", self.group())
            .set("enable.auto.commit", "false")
            .create()
            .unwrap()
    }

    pub fn committed(&self, partition: i32) -> Offset {
        self.committed_by(&self.observer(), partition)
    }

    fn committed_by(&self, observer: &BaseConsumer, partition: i32) -> Offset {
        let mut list = TopicPartitionList::new();
        list.add_partition(&self.topic, partition);
        observer.committed_offsets(list, WAIT_TIMEOUT).unwrap().elements()[0].offset()
    }

    /// Sets the group's offset of partition 0, as another program would.
    pub fn commit(&self, offset: i64) {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(&self.topic, 0, Offset::Offset(offset)).unwrap();
        self.observer().commit(&list, CommitMode::Sync).unwrap();
    }
}

/// The lanes that [`Fixture::produce_numbers`] makes of `0..count`.
pub fn numbers(count: i32, keys: i32) -> Lanes {
    let lane = |key| (key..count).step_by(keys as usize).map(|n| n.to_string()).collect();
    (0..keys).map(|key| (key.to_string(), lane(key))).collect()
}

/// The first report, from now on, that has these values.
pub async fn report(source: &mut Child, wanted: &[(&str, u64)]) -> Value {
    let mut lines = BufReader::with_capacity(1, source.stdout.as_mut().unwrap()).lines();
    let mut seen = LastSeen::default();
    let found = async {
        while let Some(line) = lines.next_line().await.unwrap() {
            let report: Value = serde_json::from_str(&seen.note(line)).unwrap();
            if wanted.iter().all(|(name, value)| report[name] == *value) {
                return Some(report);
            }
        }
        None
    };
    if let Ok(Some(report)) = tokio::time::timeout(WAIT_TIMEOUT, found).await {
        return report;
    }
    _ = source.start_kill();
    panic!("no report with {wanted:?}. The source said:\n{}", read_all(&mut source.stderr).await);
}

/// Stops it cleanly, and gives its last report and its log.
pub async fn stop(source: &mut Child) -> (Value, String) {
    signal(source, Signal::TERM);
    let (reports, log) = tokio::join!(read_all(&mut source.stdout), read_all(&mut source.stderr));
    let status = within("a clean stop", source.wait()).await.unwrap();
    assert!(status.success(), "{status}: {log}");
    (serde_json::from_str(reports.lines().last().unwrap()).unwrap(), log)
}

async fn read_all(pipe: &mut Option<impl tokio::io::AsyncReadExt + Unpin>) -> String {
    let (mut text, pipe) = (String::new(), pipe.as_mut().unwrap());
    _ = tokio::time::timeout(WAIT_TIMEOUT, pipe.read_to_string(&mut text)).await;
    text
}

pub fn signal(source: &Child, signal: Signal) {
    kill_process(Pid::from_raw(source.id().unwrap() as i32).unwrap(), signal).unwrap();
}
