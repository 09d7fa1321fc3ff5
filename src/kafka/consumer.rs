//! librdkafka's consumer, set up so that it commits only the offsets that it is given.

use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::{
    ClientConfig, ClientContext, Offset, TopicPartitionList,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, Consumer as _, ConsumerContext, Rebalance},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
    message::BorrowedMessage,
};
use tracing::{debug, warn};

use super::{Error, Options};

/// For a question to the brokers.
const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// Those that a user may change.
const DEFAULTS: [(&str, &str); 4] = [
    ("client.id", "keylane"),
    ("auto.offset.reset", "earliest"),
    ("auto.commit.interval.ms", "1000"),
    // After its prefetch buffer has been full, librdkafka would otherwise idle for a second.
    ("fetch.queue.backoff.ms", "10"),
];

pub(super) struct Consumer(BaseConsumer<Context>);

#[derive(Default)]
struct Context {
    revoked: Mutex<Vec<(String, i32)>>,
    /// What librdkafka last complained of, so that it is not said again and again.
    complaint: Mutex<String>,
}

impl Consumer {
    pub fn subscribe(options: &Options) -> Result<Self, Error> {
        let consumer: BaseConsumer<Context> = config(options)?
            .create_with_context(Context::default())
            .map_err(|error| match error {
                // Without the value, which may be a password.
                KafkaError::ClientConfig(_, why, name, _) => {
                    Error::Setting(format!("librdkafka refuses the setting {name:?}: {why}"))
                }
                other => Error::Setting(format!("librdkafka refuses its settings: {other}")),
            })?;
        let consumer = Self(consumer);
        options.topics.iter().try_for_each(|topic| consumer.check(topic, &options.brokers))?;
        consumer.0.subscribe(&options.topics.iter().map(String::as_str).collect::<Vec<_>>())?;
        Ok(consumer)
    }

    fn check(&self, topic: &str, brokers: &str) -> Result<(), Error> {
        let metadata = self.0.fetch_metadata(Some(topic), ANSWER_WAIT).map_err(|error| {
            // The cause, such as a refused password, is waiting to be logged.
            while self.0.poll(Duration::from_millis(10)).is_some() {}
            Error::Unreachable(format!(
                "cannot reach Kafka at {brokers:?} ({error}): check the address, and the TLS and \
                 SASL settings"
            ))
        })?;
        match metadata.topics().iter().find_map(|topic| topic.error()).map(Code::from) {
            None | Some(Code::LeaderNotAvailable) => Ok(()),
            Some(code) => Err(Error::Topic(format!("cannot read the topic {topic:?}: {code}"))),
        }
    }

    pub fn poll(&self, wait: Duration) -> KafkaResult<Option<BorrowedMessage<'_>>> {
        match self.0.poll(wait).transpose() {
            Err(KafkaError::PartitionEOF(_)) => Ok(None),
            Err(error) if !is_final(&error) => {
                debug!("{error}");
                Ok(None)
            }
            other => other,
        }
    }

    /// The partitions that have been taken away since the last call.
    pub fn take_revoked(&self) -> Vec<(String, i32)> {
        std::mem::take(&mut self.0.context().revoked.lock())
    }

    /// Lets the next commit, which comes by the clock, at a rebalance or at the end, pass `offset`.
    pub fn durable_through(&self, topic: &str, partition: i32, offset: i64) {
        let mut list = TopicPartitionList::new();
        let added = list.add_partition_offset(topic, partition, Offset::Offset(offset + 1));
        // If the partition has been lost meanwhile, its next reader replays a little more.
        if let Err(error) = added.and_then(|()| self.0.store_offsets(&list)) {
            debug!("{error}");
        }
    }

    pub fn set_paused(&self, topic: &str, partition: i32, paused: bool) -> KafkaResult<()> {
        let mut list = TopicPartitionList::new();
        list.add_partition(topic, partition);
        if paused { self.0.pause(&list) } else { self.0.resume(&list) }
    }

    /// How many partitions this member has, and how many of their offsets are not committed.
    /// It asks the brokers, since librdkafka's own figure stands still while a partition is paused.
    pub fn lag(&self) -> KafkaResult<(usize, u64)> {
        let assigned = self.0.assignment()?;
        if assigned.count() == 0 {
            return Ok((0, 0));
        }
        let edge = |which| {
            let mut list = assigned.clone();
            list.set_all_offsets(which)?;
            self.0.offsets_for_times(list, ANSWER_WAIT)
        };
        let committed = self.0.committed_offsets(assigned.clone(), ANSWER_WAIT)?;
        let (first, end) = (edge(Offset::Beginning)?, edge(Offset::End)?);
        let lag = assigned.elements().into_iter().map(|partition| {
            let of = |list: &TopicPartitionList| {
                let found = list.find_partition(partition.topic(), partition.partition());
                found.and_then(|found| found.offset().to_raw()).unwrap_or(0).max(0).unsigned_abs()
            };
            of(&end).saturating_sub(of(&committed).max(of(&first)))
        });
        Ok((assigned.count(), lag.sum()))
    }
}

fn config(options: &Options) -> Result<ClientConfig, Error> {
    let fixed = [
        ("bootstrap.servers", options.brokers.as_str()),
        ("group.id", options.group.as_str()),
        ("enable.auto.commit", "true"),
        ("enable.auto.offset.store", "false"),
    ];
    let mut config = ClientConfig::new();
    for (name, value) in DEFAULTS.into_iter().chain(fixed) {
        config.set(name, value);
    }
    for (name, value) in &options.settings {
        if name == "metadata.broker.list" || fixed.iter().any(|(fixed, _)| fixed == name) {
            return Err(Error::Setting(format!("the source sets {name} itself: leave it out")));
        }
        config.set(name, value);
    }
    let debugs = config.get("debug").is_some();
    config.set_log_level(if debugs { RDKafkaLogLevel::Debug } else { RDKafkaLogLevel::Warning });
    Ok(config)
}

/// librdkafka gets over most errors by itself. After these it would stand still or, worse, go on
/// behind records that it could not decode.
fn is_final(error: &KafkaError) -> bool {
    let KafkaError::MessageConsumption(code) = error else { return true };
    matches!(
        code,
        Code::BadMessage
            | Code::BadCompression
            | Code::NotImplemented
            | Code::AutoOffsetReset
            | Code::GroupAuthorizationFailed
            | Code::TopicAuthorizationFailed
            | Code::Fatal
    )
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        // A failed connection comes to `error` as well.
        if facility != "FAIL" {
            warn!("Kafka: {message:?}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let error = error.to_string();
        if std::mem::replace(&mut *self.complaint.lock(), error.clone()) != error {
            warn!("Kafka: {reason:?}");
        }
    }
}

impl ConsumerContext for Context {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        if let Rebalance::Revoke(list) = rebalance {
            let names = list.elements().into_iter().map(|it| (it.topic().into(), it.partition()));
            self.revoked.lock().extend(names);
            // A pause outlasts the assignment, and would hold a partition that comes back.
            if let Err(error) = consumer.resume(list) {
                warn!("Kafka: {error}");
            }
        }
    }

    fn commit_callback(&self, result: KafkaResult<()>, _: &TopicPartitionList) {
        match result {
            Ok(()) | Err(KafkaError::ConsumerCommit(Code::NoOffset)) => {}
            Err(error) => self.error(error.clone(), &format!("{error}; no record is lost by it")),
        }
    }
}
