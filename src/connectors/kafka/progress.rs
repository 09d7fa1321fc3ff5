//! How far a partition has been copied. It is committed to Kafka as the offset's metadata.
//!
//! The queue's positions alone are always safe to resume from. But a shard that gets few records
//! keeps an old position, and one record for each shard cannot show where a log was truncated.
//! This spares the source from reading and storing far too much again in those two cases.

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use serde::{Deserialize, Serialize};

use super::position::{Fingerprint, Generation, ShardOffsets, Stored};

/// The encoding goes by position: any change to [`Progress`] needs a new tag.
const TAG: &str = "keylane1:";
/// With 64 shards too, this stays under half of the 4,096 bytes of metadata that Kafka allows.
const SAMPLES: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Progress {
    /// A hash of the queue, the cluster and the partition that this is about.
    pub owner: u64,
    /// The offset at which the copying began.
    pub origin: i64,
    /// No record before this offset is left to copy.
    pub next: i64,
    /// The latest generation that the queue has confirmed a record of, and how far on each shard.
    pub confirmed: Option<(Generation, ShardOffsets)>,
    /// Records before `next`, oldest first. The further back they are, the further apart.
    pub samples: Vec<Fingerprint>,
    /// Whether the positions of [`Generation::PLAIN`] are offsets of this same log.
    pub follows_plain: bool,
}

impl Progress {
    pub fn encode(&self) -> String {
        let bytes = postcard::to_stdvec(self).expect("plain numbers can be encoded");
        format!("{TAG}{}", BASE64_STANDARD_NO_PAD.encode(bytes))
    }

    /// `None` if another program committed the offset.
    pub fn decode(metadata: &str) -> Option<Self> {
        let bytes = BASE64_STANDARD_NO_PAD.decode(metadata.strip_prefix(TAG)?).ok()?;
        let progress: Self = postcard::from_bytes(&bytes).ok()?;
        let samples = progress.samples.iter().map(|sample| sample.offset);
        let mut offsets = samples.chain([progress.origin, progress.next]);
        offsets.all(|offset| (0..i64::MAX).contains(&offset)).then_some(progress)
    }

    pub fn generation(&self) -> Option<Generation> {
        self.confirmed.as_ref().map(|(generation, _)| *generation)
    }

    /// Notes that a shard has confirmed a record.
    pub fn confirm(&mut self, generation: Generation, shard: u32, offset: i64) {
        self.confirmed.take_if(|(known, _)| *known != generation);
        let (_, offsets) = self.confirmed.get_or_insert((generation, ShardOffsets::new()));
        offsets.entry(shard).and_modify(|known| *known = offset.max(*known)).or_insert(offset);
    }

    /// Moves past these records, which are the next in the partition and are all durable.
    pub fn advance(&mut self, records: impl Iterator<Item = Fingerprint>) {
        let known = self.samples.len();
        self.samples.extend(records);
        let Some(&newest) = self.samples[known..].last() else { return };
        self.next = newest.offset + 1;
        // No gap is longer than its distance from the end. So after `n` records are truncated, a
        // sample survives among the `n` before them.
        let mut kept = vec![newest];
        let mut older = self.samples.iter().rev().skip(1).peekable();
        while let Some(&sample) = older.next() {
            let newer = kept[kept.len() - 1].offset;
            if older.peek().is_none_or(|next| newer - next.offset > newest.offset - newer) {
                kept.push(sample);
            }
        }
        kept.truncate(SAMPLES);
        kept.reverse();
        self.samples = kept;
    }

    /// If the queue has lost records that it confirmed, as it does in a restore: the first offset
    /// that may be among them. `stored` is its latest generation.
    pub fn lost_from(&self, stored: Option<&Stored>) -> Option<i64> {
        let (generation, confirmed) = self.confirmed.as_ref()?;
        let Some(stored) = stored else { return Some(self.origin) };
        if stored.generation != *generation {
            return (stored.generation < *generation).then(|| stored.next());
        }
        let behind = confirmed.iter().filter(|(shard, offset)| stored.next_on(**shard) <= **offset);
        behind.map(|(shard, _)| stored.next_on(*shard)).min()
    }
}
