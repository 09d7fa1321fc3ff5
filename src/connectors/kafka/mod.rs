//! The Kafka source. It copies topics into a queue, each record once and in its partition's order.
//!
//! Each shard of the queue remembers the highest position that it has stored from a partition, and
//! drops records at or below it. So any source process may push a record again, as long as no
//! record is pushed ahead of an earlier one that is not yet stored.
//!
//! A process that takes over a partition starts from those positions, after checking that they
//! belong to the log that Kafka has now (`resume`). It checks again whenever either side may have
//! changed.
//!
//! The source works in rounds (`copier`): it reads what has arrived, pushes it, and waits for the
//! results. Partitions change owners only between rounds, when nothing is in flight.

mod copier;
mod group;
mod monitor;
mod options;
mod partition;
mod position;
mod probe;
mod progress;
mod reader;
mod record;
mod resume;
mod selector;
mod settings;
mod sink;

use std::{fmt, sync::Arc};

use futures_util::FutureExt;
use keylane::{Client, Stop};
use parking_lot::Mutex;
use rdkafka::{
    Offset, TopicPartitionList,
    error::{KafkaError, KafkaResult},
    topic_partition_list::TopicPartitionListElem,
};
use tokio::runtime::Handle;

use self::{copier::Copier, group::Member, settings::Settings};
pub use self::{
    monitor::{Monitor, Report},
    options::Options,
};

/// Why the source cannot start or continue.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Setting(String),
    #[error("{0}")]
    Login(String),
    #[error("{0}")]
    Topic(String),
    #[error("{0}")]
    Offset(String),
    #[error("Kafka failed")]
    Kafka(#[from] KafkaError),
    #[error("cannot push to Keylane")]
    Keylane(#[from] keylane::Error),
}

/// All its methods block.
pub struct Source {
    options: Options,
    settings: Settings,
    member: Arc<Member>,
    report: Arc<Mutex<Report>>,
}

impl Source {
    /// Checks the settings.
    pub fn new(options: Options) -> Result<Self, Error> {
        let settings = Settings::new(&options)?;
        let member = Arc::new(Member::new(&settings)?);
        Ok(Self { options, settings, member, report: Arc::default() })
    }

    /// A handle with which another thread can report the source's progress.
    pub fn monitor(&self) -> Monitor {
        Monitor { member: Arc::downgrade(&self.member), report: self.report.clone() }
    }

    /// Waits for Kafka and joins the group. Copies until `stop` fires, then commits its offsets and
    /// leaves the group.
    pub fn run(self, client: &Client, runtime: &Handle, stop: &Stop) -> Result<(), Error> {
        let is_running = || stop.draining().now_or_never().is_none();
        while !self.member.try_join(&self.options)? {
            if !is_running() {
                return Ok(());
            }
        }
        let mut copier = Copier::new(&self, client, runtime)?;
        while is_running() {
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

    /// A partition list that holds only this partition.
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
