//! The source names and positions under which a queue stores a partition's records.
//!
//! Kafka reuses offsets: in another cluster, in a topic that was made again, and after a log is
//! truncated. So a name stands for one *generation* of a partition, within which an offset always
//! means the same record, and the record always goes to the same shard. A position also holds a
//! checksum of its record, by which the source can later tell whether Kafka still has that record.

use std::collections::BTreeMap;

use keylane::admin::Source;
use rdkafka::Message;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

const CHECKSUM_BITS: u32 = 20;
/// The highest offset that leaves room for the checksum.
pub(super) const HIGHEST_OFFSET: i64 = (1 << (u64::BITS - CHECKSUM_BITS)) - 1;
/// How much of `GROUP/TOPIC/` a name keeps. The rest of a name takes at most 80 bytes.
const PREFIX_BYTES: usize = 170;

/// Identifies one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    pub offset: i64,
    checksum: u32,
}

impl Fingerprint {
    pub fn of(message: &impl Message) -> Self {
        let time = message.timestamp().to_millis().unwrap_or_default().cast_unsigned();
        let key = xxh3_64_with_seed(message.key().unwrap_or_default(), time);
        let hash = xxh3_64_with_seed(message.payload().unwrap_or_default(), key);
        Self { offset: message.offset(), checksum: (hash >> (u64::BITS - CHECKSUM_BITS)) as u32 }
    }

    /// The offset is in the high bits, so positions rise as offsets do.
    pub fn position(self) -> u64 {
        self.offset.cast_unsigned() << CHECKSUM_BITS | u64::from(self.checksum)
    }

    fn from_position(position: u64) -> Self {
        let checksum = (position % (1 << CHECKSUM_BITS)) as u32;
        Self { offset: (position >> CHECKSUM_BITS).cast_signed(), checksum }
    }
}

/// A stretch of a partition that is stored under one source name. Later ones compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Generation {
    pub number: u32,
    /// The offset at which it began.
    pub start: i64,
    /// A hash of `--key-from`, which decides each record's shard.
    pub key_from: u32,
}

impl Generation {
    /// Stands for the name `GROUP/TOPIC/PARTITION`, whose positions are plain offsets.
    pub const PLAIN: Self = Self { number: 0, start: 0, key_from: 0 };
}

/// The highest stored offset on each shard that has one.
pub(super) type ShardOffsets = BTreeMap<u32, i64>;

/// What a queue holds of one generation.
#[derive(Debug)]
pub(super) struct Stored {
    pub generation: Generation,
    pub shards: u32,
    pub offsets: ShardOffsets,
    /// The records at those offsets. Unknown for [`Generation::PLAIN`].
    pub fingerprints: Vec<Fingerprint>,
}

impl Stored {
    /// The first offset that this shard may lack.
    pub fn next_on(&self, shard: u32) -> i64 {
        self.offsets.get(&shard).map_or(self.generation.start, |offset| offset + 1)
    }

    /// The first offset that any shard may lack.
    pub fn next(&self) -> i64 {
        (0..self.shards).map(|shard| self.next_on(shard)).min().unwrap_or(self.generation.start)
    }

    pub fn highest(&self) -> i64 {
        self.offsets.values().copied().max().unwrap_or(-1)
    }
}

/// The source names of one partition of one cluster.
#[derive(Clone)]
pub(super) struct Names {
    /// `GROUP/TOPIC/PARTITION`. The group is in it since, as in Kafka, a new group reads everything.
    pub plain: String,
    /// The start of this partition's other names, in any cluster.
    any_cluster: String,
    /// The same, in this cluster.
    pub this_cluster: String,
}

/// What all the source names of a topic begin with.
pub(super) fn prefix(group: &str, topic: &str) -> String {
    let mut prefix = format!("{group}/{topic}/");
    prefix.truncate(prefix.floor_char_boundary(PREFIX_BYTES));
    prefix
}

impl Names {
    pub fn new(group: &str, topic: &str, partition: i32, cluster: &str) -> Self {
        let (whole, mut prefix) = (format!("{group}/{topic}/"), prefix(group, topic));
        if prefix != whole {
            prefix += &format!("{:016x}/", xxh3_64(whole.as_bytes()));
        }
        let any_cluster = format!("{prefix}{partition}@");
        let this_cluster = format!("{any_cluster}{:016x}-", xxh3_64(cluster.as_bytes()));
        Self { plain: format!("{whole}{partition}"), any_cluster, this_cluster }
    }

    pub fn of(&self, Generation { number, start, key_from }: Generation) -> String {
        format!("{}{number}-{start}-{key_from:08x}", self.this_cluster)
    }

    fn generation(&self, name: &str) -> Option<Generation> {
        if name == self.plain {
            return Some(Generation::PLAIN);
        }
        let (number, rest) = name.strip_prefix(&self.this_cluster)?.split_once('-')?;
        let (start, key_from) = rest.split_once('-')?;
        let key_from = u32::from_str_radix(key_from, 16).ok()?;
        Some(Generation { number: number.parse().ok()?, start: start.parse().ok()?, key_from })
    }

    /// What `sources` say of this partition, by generation.
    pub fn stored(&self, sources: &[Source]) -> BTreeMap<Generation, Stored> {
        let mut all = BTreeMap::new();
        for source in sources {
            let Some(generation) = self.generation(&source.name) else { continue };
            let stored = all.entry(generation).or_insert_with(|| Stored {
                generation,
                shards: source.shards.max(1),
                offsets: ShardOffsets::new(),
                fingerprints: Vec::new(),
            });
            let offset = if generation == Generation::PLAIN {
                source.offset.min(HIGHEST_OFFSET.cast_unsigned()).cast_signed()
            } else {
                let fingerprint = Fingerprint::from_position(source.offset);
                stored.fingerprints.push(fingerprint);
                fingerprint.offset
            };
            stored.offsets.insert(source.shard, offset);
        }
        all
    }

    /// Whether the queue has records of a partition of this name in another cluster.
    pub fn is_in_another_cluster(&self, sources: &[Source]) -> bool {
        let mut names = sources.iter().map(|source| &source.name);
        names.any(|it| it.starts_with(&self.any_cluster) && !it.starts_with(&self.this_cluster))
    }
}
