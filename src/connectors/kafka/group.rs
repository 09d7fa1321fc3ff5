//! The source's membership of its consumer group: its assigned partitions and their commits.
//!
//! This consumer reads no records. librdkafka would start each partition at the group's offset, but
//! the right starting point is known only after asking Keylane. `reader` does the reading.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rdkafka::{
    ClientContext, Offset, TopicPartitionList,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
};
use tracing::{debug, warn};

use super::{
    Error, Options, PartitionId,
    settings::{ClientLog, REQUEST_TIMEOUT, Settings, is_fatal},
};

pub(super) struct Member(BaseConsumer<Context>);

pub(super) enum Change {
    Assigned(PartitionId),
    Revoked(PartitionId),
}

pub(super) struct Commit {
    pub offset: i64,
    pub metadata: String,
}

struct Context {
    log: Arc<ClientLog>,
    changes: Mutex<Vec<Change>>,
    uncommitted: Mutex<BTreeMap<PartitionId, Commit>>,
}

impl Member {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let log = settings.log.clone();
        let context = Context { log, changes: Mutex::default(), uncommitted: Mutex::default() };
        let overrides = [("auto.offset.reset", "latest")];
        settings.consumer(&overrides, settings.config.log_level, context).map(Self)
    }

    /// Checks the topics, and joins the group. Returns false if Kafka does not answer.
    pub fn try_join(&self, options: &Options) -> Result<bool, Error> {
        for topic in &options.topics {
            let metadata = match self.0.fetch_metadata(Some(topic), REQUEST_TIMEOUT) {
                Ok(metadata) => metadata,
                Err(error) => return self.report_outage(&error, &options.brokers).map(|()| false),
            };
            match metadata.topics().iter().find_map(|topic| topic.error()).map(Code::from) {
                None | Some(Code::LeaderNotAvailable) => {}
                Some(code) => {
                    return Err(Error::Topic(format!("cannot read the topic {topic:?}: {code}")));
                }
            }
        }
        self.0.subscribe(&options.topics.iter().map(String::as_str).collect::<Vec<_>>())?;
        Ok(true)
    }

    /// Logs why Kafka has not answered. Fails if that is a refused password or certificate.
    fn report_outage(&self, error: &KafkaError, brokers: &str) -> Result<(), Error> {
        let mut is_refused = false;
        while let Some(event) = self.0.poll(Duration::from_millis(10)) {
            let code = event.err().and_then(|error| error.rdkafka_error_code());
            is_refused |= matches!(code, Some(Code::Authentication | Code::SSL));
        }
        let message = format!(
            "cannot reach Kafka at {brokers:?} ({error}): check the address, and the TLS and SASL \
             settings"
        );
        if is_refused {
            return Err(Error::Login(message));
        }
        warn!("{message}; trying again");
        Ok(())
    }

    /// Handles a pending rebalance, and returns the changes to this member's partitions.
    pub fn poll(&self) -> KafkaResult<Vec<Change>> {
        // With a zero timeout, a poll takes one event, and a rebalance could wait behind log lines.
        match self.0.poll(Duration::from_millis(1)) {
            Some(Err(error)) if is_fatal(&error) => return Err(error),
            Some(Err(error)) => debug!("{error}"),
            Some(Ok(_)) | None => {}
        }
        Ok(std::mem::take(&mut self.0.context().changes.lock()))
    }

    /// The group's committed offsets, for those of the partitions that have one.
    pub fn committed(&self, ids: &[PartitionId]) -> KafkaResult<BTreeMap<PartitionId, Commit>> {
        let mut list = TopicPartitionList::new();
        for id in ids {
            list.add_partition(&id.topic, id.number);
        }
        let mut commits = BTreeMap::new();
        for element in self.0.committed_offsets(list, REQUEST_TIMEOUT)?.elements() {
            element.error()?;
            if let Offset::Offset(offset) = element.offset() {
                let metadata = element.metadata().into();
                commits.insert(PartitionId::of(&element), Commit { offset, metadata });
            }
        }
        Ok(commits)
    }

    /// Sets the offset that the next commit sends for a partition. `None` leaves the partition out.
    pub fn store(&self, id: &PartitionId, commit: Option<Commit>) {
        let mut uncommitted = self.0.context().uncommitted.lock();
        match commit {
            Some(commit) => uncommitted.insert(id.clone(), commit),
            None => uncommitted.remove(id),
        };
    }

    pub fn commit(&self) {
        self.0.context().commit(&self.0);
    }

    /// How many partitions this member has, and how many of their offsets are not committed.
    pub fn lag(&self) -> KafkaResult<(usize, u64)> {
        let assigned = self.0.assignment()?;
        if assigned.count() == 0 {
            // A source that still waits for Kafka must not seem to have caught up.
            let has_joined = self.0.subscription()?.count() > 0;
            return has_joined.then_some((0, 0)).ok_or(KafkaError::Global(Code::AllBrokersDown));
        }
        let edge = |which| {
            let mut list = assigned.clone();
            list.set_all_offsets(which)?;
            self.0.offsets_for_times(list, REQUEST_TIMEOUT)
        };
        let committed = self.0.committed_offsets(assigned.clone(), REQUEST_TIMEOUT)?;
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

impl Context {
    /// Commits the stored offsets. If that fails, they are kept for the next try.
    fn commit(&self, consumer: &BaseConsumer<Self>) {
        let mut uncommitted = self.uncommitted.lock();
        if uncommitted.is_empty() {
            return;
        }
        let mut list = TopicPartitionList::new();
        let listed = uncommitted.iter().try_for_each(|(id, commit)| {
            let mut element = list.add_partition(&id.topic, id.number);
            element.set_metadata(&commit.metadata);
            element.set_offset(Offset::Offset(commit.offset))
        });
        match listed.and_then(|()| consumer.commit(&list, CommitMode::Sync)) {
            Ok(()) => uncommitted.clear(),
            Err(error) => self.log.error(&error, &format!("{error}; no record is lost by it")),
        }
    }
}

impl ClientContext for Context {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.log.line(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.log.error(&error, reason);
    }
}

impl ConsumerContext for Context {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Revoke(list) = rebalance else { return };
        if !consumer.assignment_lost() {
            self.commit(consumer);
        }
        for id in list.elements().iter().map(PartitionId::of) {
            self.uncommitted.lock().remove(&id);
            self.changes.lock().push(Change::Revoked(id));
        }
    }

    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Assign(list) = rebalance else { return };
        if let Err(error) = consumer.pause(list) {
            debug!("{error}");
        }
        self.changes
            .lock()
            .extend(list.elements().iter().map(PartitionId::of).map(Change::Assigned));
    }
}
