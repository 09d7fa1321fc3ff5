//! A separate consumer that reads a partition's offset range and single records, for planning.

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
    settings::{REQUEST_TIMEOUT, Settings},
};

/// Settings that fetch one batch and do not wait for more.
const OVERRIDES: [(&str, &str); 6] = [
    ("auto.offset.reset", "error"),
    ("enable.partition.eof", "true"),
    ("fetch.wait.max.ms", "10"),
    ("max.partition.fetch.bytes", "65536"),
    ("queued.min.messages", "1"),
    ("fetch.queue.backoff.ms", "10"),
];

pub(super) struct Probe {
    consumer: BaseConsumer<SilentContext>,
    config: ClientConfig,
    runtime: Handle,
}

/// Logs nothing, because the source's other Kafka clients report the same problems.
struct SilentContext;

impl Probe {
    pub fn new(settings: &Settings, runtime: Handle) -> Result<Self, Error> {
        let consumer = settings.consumer(&OVERRIDES, RDKafkaLogLevel::Error, SilentContext)?;
        Ok(Self { consumer, config: settings.config.clone(), runtime })
    }

    /// Discards librdkafka's next event, so that events do not pile up while the probe is unused.
    pub fn poll(&self) {
        self.consumer.poll(Duration::ZERO);
    }

    /// The partition's offsets, from the oldest record to the one that will be written next.
    pub fn range(&self, id: &PartitionId) -> KafkaResult<Range<i64>> {
        // This fails at once for a partition that has no leader, and refreshes the cluster's id.
        let metadata = self.consumer.fetch_metadata(Some(&id.topic), REQUEST_TIMEOUT)?;
        let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
        if !partitions.any(|it| it.id() == id.number && it.leader() >= 0) {
            return Err(KafkaError::MetadataFetch(Code::LeaderNotAvailable));
        }
        let (first, end) = self.consumer.fetch_watermarks(&id.topic, id.number, REQUEST_TIMEOUT)?;
        Ok(first..end)
    }

    /// The cluster's id. It is empty if the brokers have none.
    pub fn cluster(&self) -> String {
        self.consumer.client().fetch_cluster_id(REQUEST_TIMEOUT).unwrap_or_default()
    }

    /// The record at an offset within the range, if there is one.
    pub fn read(&self, id: &PartitionId, offset: i64) -> KafkaResult<Option<Fingerprint>> {
        self.consumer.assign(&id.list(Offset::Offset(offset))?)?;
        let deadline = Instant::now() + REQUEST_TIMEOUT;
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

    /// Whether the topic is compacted. It is false if Kafka does not answer.
    pub fn is_compacted(&self, topic: &str) -> bool {
        let mut config = self.config.clone();
        config.set_log_level(RDKafkaLogLevel::Error);
        let admin: KafkaResult<AdminClient<SilentContext>> =
            config.create_with_context(SilentContext);
        let Ok(admin) = admin else { return false };
        let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT));
        let resources = [ResourceSpecifier::Topic(topic)];
        let answer = self.runtime.block_on(admin.describe_configs(&resources, &options));
        answer.into_iter().flatten().flatten().any(|topic| {
            let policy = topic.get("cleanup.policy").and_then(|entry| entry.value.as_ref());
            policy.is_some_and(|policy| policy.contains("compact"))
        })
    }
}

fn ends_read(error: &KafkaError) -> bool {
    super::settings::is_fatal(error) || error.rdkafka_error_code() == Some(Code::AutoOffsetReset)
}

impl ClientContext for SilentContext {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, _: KafkaError, _: &str) {}
}

impl ConsumerContext for SilentContext {}
