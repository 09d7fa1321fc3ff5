//! Looks at a partition without disturbing the reader: its range, and single records.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use rdkafka::{
    ClientConfig, ClientContext, Offset,
    admin::{AdminClient, AdminOptions, ResourceSpecifier},
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
};
use tokio::runtime::Handle;

use super::{
    Error, PartitionId,
    position::Fingerprint,
    settings::{ANSWER_WAIT, Settings},
};

/// Fetch one batch, and do not wait for more.
const OWN_SETTINGS: [(&str, &str); 6] = [
    ("auto.offset.reset", "error"),
    ("enable.partition.eof", "true"),
    ("fetch.wait.max.ms", "10"),
    ("max.partition.fetch.bytes", "65536"),
    ("queued.min.messages", "1"),
    ("fetch.queue.backoff.ms", "10"),
];

pub(super) struct Probe {
    consumer: BaseConsumer<Quiet>,
    config: ClientConfig,
    runtime: Handle,
}

/// The other clients say all that this one would.
struct Quiet;

impl Probe {
    pub fn new(settings: &Settings, runtime: Handle) -> Result<Self, Error> {
        let consumer = settings.consumer(&OWN_SETTINGS, RDKafkaLogLevel::Error, Quiet)?;
        Ok(Self { consumer, config: settings.config.clone(), runtime })
    }

    /// Takes librdkafka's next event, so that they do not pile up between looks.
    pub fn poll(&self) {
        self.consumer.poll(Duration::ZERO);
    }

    /// From the first offset to the one that the next record gets.
    pub fn range(&self, id: &PartitionId) -> KafkaResult<Range<i64>> {
        // This fails at once for a partition that has no leader, and refreshes the cluster's id.
        let metadata = self.consumer.fetch_metadata(Some(&id.topic), ANSWER_WAIT)?;
        let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
        if !partitions.any(|it| it.id() == id.number && it.leader() >= 0) {
            return Err(KafkaError::MetadataFetch(Code::LeaderNotAvailable));
        }
        let (first, end) = self.consumer.fetch_watermarks(&id.topic, id.number, ANSWER_WAIT)?;
        Ok(first..end)
    }

    /// The cluster's id. It is empty if the brokers have none.
    pub fn cluster(&self) -> String {
        self.consumer.client().fetch_cluster_id(ANSWER_WAIT).unwrap_or_default()
    }

    /// The record at an offset within the range, if there is one.
    pub fn read(&self, id: &PartitionId, offset: i64) -> KafkaResult<Option<Fingerprint>> {
        self.consumer.assign(&id.list(Offset::Offset(offset))?)?;
        let deadline = Instant::now() + ANSWER_WAIT;
        let found = loop {
            let wait = deadline.saturating_duration_since(Instant::now());
            match self.consumer.poll(wait) {
                Some(Ok(message)) => break Ok(Some(Fingerprint::of(&message))),
                Some(Err(KafkaError::PartitionEOF(_))) => break Ok(None),
                Some(Err(error)) if wait.is_zero() || ends_read(&error) => break Err(error),
                None if wait.is_zero() => break Err(KafkaError::Global(Code::OperationTimedOut)),
                Some(Err(_)) | None => {}
            }
        };
        self.consumer.unassign()?;
        Ok(found?.filter(|found| found.offset == offset))
    }

    /// False also if Kafka does not say.
    pub fn is_compacted(&self, topic: &str) -> bool {
        let mut config = self.config.clone();
        config.set_log_level(RDKafkaLogLevel::Error);
        let admin: KafkaResult<AdminClient<Quiet>> = config.create_with_context(Quiet);
        let Ok(admin) = admin else { return false };
        let options = AdminOptions::new().request_timeout(Some(ANSWER_WAIT));
        let resources = [ResourceSpecifier::Topic(topic)];
        let answer = self.runtime.block_on(admin.describe_configs(&resources, &options));
        answer.into_iter().flatten().flatten().any(|topic| {
            let policy = topic.get("cleanup.policy").and_then(|entry| entry.value.as_ref());
            policy.is_some_and(|policy| policy.contains("compact"))
        })
    }
}

fn ends_read(error: &KafkaError) -> bool {
    super::settings::is_final(error) || error.rdkafka_error_code() == Some(Code::AutoOffsetReset)
}

impl ClientContext for Quiet {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, _: KafkaError, _: &str) {}
}

impl ConsumerContext for Quiet {}
