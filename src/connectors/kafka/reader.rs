//! Reads partitions from given offsets, and reports when a partition's log may have changed.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use rdkafka::{
    ClientContext, Offset,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
    message::BorrowedMessage,
};
use tracing::debug;

use super::{
    Error, PartitionId,
    settings::{ClientLog, Settings, is_fatal},
};

/// When a topic is recreated, librdkafka continues at the old offset in the new topic. It reports
/// that only in a debug line with this text, which it queues ahead of the new topic's records.
const NEW_TOPIC_ID: &str = " changed id from ";
/// The same debug line, when librdkafka learns a topic's id for the first time.
const FIRST_TOPIC_ID: &str = " changed id from AAAAAAAAAAAAAAAAAAAAAA";

pub(super) struct Reader(BaseConsumer<Context>);

pub(super) enum Polled<'a> {
    Record(BorrowedMessage<'a>),
    /// An offset is out of range, a log was truncated, or a topic was recreated. librdkafka does
    /// not say in which partition, so all of them must be restarted.
    LogChanged,
    Nothing,
}

struct Context {
    log: Arc<ClientLog>,
    topic_replaced: AtomicBool,
}

impl Reader {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let debug = settings.config.get("debug").map_or("topic".into(), |it| format!("{it},topic"));
        let overrides = [("auto.offset.reset", "error"), ("debug", debug.as_str())];
        let context = Context { log: settings.log.clone(), topic_replaced: AtomicBool::new(false) };
        settings.consumer(&overrides, RDKafkaLogLevel::Debug, context).map(Self)
    }

    pub fn start(&self, id: &PartitionId, offset: i64) -> KafkaResult<()> {
        self.0.incremental_assign(&id.list(Offset::Offset(offset))?)
    }

    pub fn stop(&self, id: &PartitionId) -> KafkaResult<()> {
        // Resume first, or the partition would still be paused when it is next assigned.
        self.set_paused(id, false)?;
        self.0.incremental_unassign(&id.list(Offset::Invalid)?)
    }

    pub fn set_paused(&self, id: &PartitionId, paused: bool) -> KafkaResult<()> {
        let list = id.list(Offset::Invalid)?;
        if paused { self.0.pause(&list) } else { self.0.resume(&list) }
    }

    pub fn poll(&self, wait: Duration) -> KafkaResult<Polled<'_>> {
        let polled = self.0.poll(wait);
        if self.0.context().topic_replaced.swap(false, Relaxed) {
            return Ok(Polled::LogChanged);
        }
        match polled {
            Some(Ok(message)) => Ok(Polled::Record(message)),
            Some(Err(KafkaError::MessageConsumption(
                Code::AutoOffsetReset | Code::LogTruncation,
            ))) => Ok(Polled::LogChanged),
            Some(Err(error)) if is_fatal(&error) => Err(error),
            Some(Err(error)) => {
                debug!("{error}");
                Ok(Polled::Nothing)
            }
            None => Ok(Polled::Nothing),
        }
    }

    /// Each partition's offset after everything polled so far, including transaction markers.
    pub fn positions(&self) -> KafkaResult<BTreeMap<PartitionId, i64>> {
        let list = self.0.position()?;
        let known = list.elements().into_iter().filter_map(|element| match element.offset() {
            Offset::Offset(offset) => Some((PartitionId::of(&element), offset)),
            _ => None,
        });
        Ok(known.collect())
    }
}

impl ClientContext for Context {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        if message.contains(NEW_TOPIC_ID) && !message.contains(FIRST_TOPIC_ID) {
            self.topic_replaced.store(true, Relaxed);
        }
        self.log.line(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.log.error(&error, reason);
    }
}

impl ConsumerContext for Context {}
