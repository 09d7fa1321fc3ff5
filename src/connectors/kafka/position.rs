//! The source names and positions under which a queue stores a partition's records.
//!
//! Kafka reuses offsets in another cluster, in a recreated topic and after a truncation. So a
//! source name stands for one *generation* of a partition. Within a generation, an offset always
//! means the same record, and that record always goes to the same shard. A position also holds its
//! record's checksum, so that the source can check later whether Kafka still has that record.

use std::collections::BTreeMap;

use keylane::admin::Source;
use rdkafka::Message;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

const CHECKSUM_BITS: u32 = 20;
/// The highest offset that leaves room for the checksum.
pub(super) const HIGHEST_OFFSET: i64 = (1 << (u64::BITS - CHECKSUM_BITS)) - 1;
/// How many bytes of `GROUP/TOPIC/` a source name keeps. The rest of it takes at most 80.
const PREFIX_BYTES: usize = 170;

/// Identifies one record by its offset and a checksum of its content.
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

/// A range of a partition that is stored under one source name. Later generations compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Generation {
    pub number: u32,
    /// The offset at which it began.
    pub start: i64,
    /// A hash of `--key-from`, which decides each record's shard.
    pub key_from: u32,
}

impl Generation {
    /// The generation with the name `GROUP/TOPIC/PARTITION`. The first release stored positions
    /// under that name, as offsets without checksums.
    pub const LEGACY: Self = Self { number: 0, start: 0, key_from: 0 };
}

/// The highest stored offset on each shard that has one.
pub(super) type ShardOffsets = BTreeMap<u32, i64>;

/// The positions that a queue has stored for one generation.
#[derive(Debug)]
pub(super) struct StoredPositions {
    pub generation: Generation,
    pub shards: u32,
    pub offsets: ShardOffsets,
    /// The records at those offsets. Unknown for [`Generation::LEGACY`].
    pub fingerprints: Vec<Fingerprint>,
}

impl StoredPositions {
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
pub(super) struct SourceNames {
    /// `GROUP/TOPIC/PARTITION`. It includes the group so that, as in Kafka, a new group reads it
    /// all.
    pub legacy: String,
    /// The prefix of this partition's other names, in any Kafka cluster.
    any_cluster: String,
    /// The prefix of those names in the current Kafka cluster.
    pub this_cluster: String,
}

/// The prefix that all source names of a topic share.
pub(super) fn prefix(group: &str, topic: &str) -> String {
    let mut prefix = format!("{group}/{topic}/");
    prefix.truncate(prefix.floor_char_boundary(PREFIX_BYTES));
    prefix
}

impl SourceNames {
    pub fn new(group: &str, topic: &str, partition: i32, cluster: &str) -> Self {
        let (whole, mut prefix) = (format!("{group}/{topic}/"), prefix(group, topic));
        if prefix != whole {
            prefix += &format!("{:016x}/", xxh3_64(whole.as_bytes()));
        }
        let any_cluster = format!("{prefix}{partition}@");
        let this_cluster = format!("{any_cluster}{:016x}-", xxh3_64(cluster.as_bytes()));
        Self { legacy: format!("{whole}{partition}"), any_cluster, this_cluster }
    }

    pub fn of(&self, Generation { number, start, key_from }: Generation) -> String {
        format!("{}{number}-{start}-{key_from:08x}", self.this_cluster)
    }

    fn generation(&self, name: &str) -> Option<Generation> {
        if name == self.legacy {
            return Some(Generation::LEGACY);
        }
        let (number, rest) = name.strip_prefix(&self.this_cluster)?.split_once('-')?;
        let (start, key_from) = rest.split_once('-')?;
        let key_from = u32::from_str_radix(key_from, 16).ok()?;
        Some(Generation { number: number.parse().ok()?, start: start.parse().ok()?, key_from })
    }

    /// This partition's positions among the queue's `sources`, by generation.
    pub fn stored(&self, sources: &[Source]) -> BTreeMap<Generation, StoredPositions> {
        let mut all = BTreeMap::new();
        for source in sources {
            let Some(generation) = self.generation(&source.name) else { continue };
            let stored = all.entry(generation).or_insert_with(|| StoredPositions {
                generation,
                shards: source.shards.max(1),
                offsets: ShardOffsets::new(),
                fingerprints: Vec::new(),
            });
            let offset = if generation == Generation::LEGACY {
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
