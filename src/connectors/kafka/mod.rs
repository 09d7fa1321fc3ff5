//! The Kafka source: copies topics into a queue, each record once and in its partition's order.
//!
//! Two rules give that. Each shard of the queue remembers a partition's highest position and drops
//! what is at or below it, so a record may be pushed any number of times, by any copy of the source,
//! as long as none is pushed ahead of an earlier one that is not stored. And whoever takes up a
//! partition starts from those positions, once it has checked that they belong to the log that Kafka
//! has now (`resume`). It does so again whenever Kafka's log or the queue may have changed under it.
//!
//! The source works in rounds (`copier`): read what has arrived, push it, and wait for the results.
//! Nothing is in flight between rounds, which is when partitions change hands.

mod copier;
mod group;
mod monitor;
mod partition;
mod position;
mod probe;
mod progress;
mod reader;
mod record;
mod resume;
mod settings;
mod sink;

use std::{fmt, sync::Arc};

use futures_util::FutureExt;
use keylane::{Client, Stop};
use rdkafka::{
    Offset, TopicPartitionList,
    error::{KafkaError, KafkaResult},
    topic_partition_list::TopicPartitionListElem,
};
use tokio::runtime::Handle;

use self::{copier::Copier, group::Member, monitor::Counters, settings::Settings};
pub use self::{
    monitor::{Monitor, Report},
    record::{Mapping, Origin},
};

/// What to copy, and how.
#[derive(Clone)]
pub struct Options {
    pub brokers: String,
    pub group: String,
    pub topics: Vec<String>,
    /// librdkafka's own settings. Of two with one name, the later wins.
    pub settings: Vec<(String, String)>,
    pub queue: String,
    pub mapping: Mapping,
    /// Whether the records of a full or banned key go to the dead letters, instead of waiting.
    pub dead_letter_refused: bool,
    /// Whether a record that Keylane cannot hold becomes an empty dead letter, instead of waiting.
    pub skip_oversize: bool,
}

/// Why the source cannot start, or cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Setting(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Topic(String),
    #[error("{0}")]
    Offset(String),
    #[error("Kafka failed")]
    Kafka(#[from] KafkaError),
    #[error("cannot push to Keylane")]
    Keylane(#[from] keylane::Error),
}

/// A member of the consumer group. Its calls block.
pub struct Source {
    options: Options,
    settings: Settings,
    member: Arc<Member>,
    counters: Arc<Counters>,
}

impl Source {
    /// Checks the settings, the brokers and the topics, and joins the group.
    pub fn connect(options: Options) -> Result<Self, Error> {
        let settings = Settings::new(&options)?;
        let member = Arc::new(Member::join(&options, &settings)?);
        Ok(Self { options, settings, member, counters: Arc::default() })
    }

    /// Tells another thread how the source is doing.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(&self.member, self.counters.clone())
    }

    /// Copies until `stop` says so, then commits and leaves the group.
    pub fn run(self, client: &Client, runtime: &Handle, stop: &Stop) -> Result<(), Error> {
        let mut copier = Copier::new(&self, client, runtime)?;
        while stop.draining().now_or_never().is_none() {
            copier.round()?;
        }
        self.member.commit();
        Ok(())
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct PartitionId {
    topic: String,
    number: i32,
}

impl PartitionId {
    fn of(element: &TopicPartitionListElem<'_>) -> Self {
        Self { topic: element.topic().into(), number: element.partition() }
    }

    /// A list of this partition alone.
    fn list(&self, offset: Offset) -> KafkaResult<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(&self.topic, self.number, offset).map(|()| list)
    }
}

impl fmt::Display for PartitionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "partition {} of {:?}", self.number, self.topic)
    }
}
