//! How far a partition has been copied. It is committed to Kafka as the offset's metadata.
//!
//! It is always safe to resume from the queue's positions alone, but that can repeat a lot of work.
//! A shard that gets few records keeps an old position, and one position for each shard cannot show
//! where a log was truncated. The progress gives a closer starting point in both cases.

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use serde::{Deserialize, Serialize};

use super::position::{Fingerprint, Generation, ShardOffsets, StoredPositions};

/// Fields are encoded by position, so any change to [`Progress`] needs a new tag.
const TAG: &str = "keylane1:";
/// The most samples kept. With 64 shards, the metadata stays under half of Kafka's 4,096 bytes.
const SAMPLES: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Progress {
    /// A hash of the queue, the Kafka cluster and the partition to which this progress belongs.
    pub owner: u64,
    /// The offset at which the copying began.
    pub first_offset: i64,
    /// No record before this offset is left to copy.
    pub next: i64,
    /// The latest generation in which the queue confirmed a record, with each shard's highest
    /// offset.
    pub confirmed: Option<(Generation, ShardOffsets)>,
    /// A sample of the records before `next`, oldest first. Older samples are further apart.
    pub samples: Vec<Fingerprint>,
    /// Whether the positions of [`Generation::LEGACY`] are offsets in this same log.
    pub follows_legacy: bool,
}

impl Progress {
    pub fn encode(&self) -> String {
        let bytes = postcard::to_stdvec(self).expect("plain numbers can be encoded");
        format!("{TAG}{}", BASE64_STANDARD_NO_PAD.encode(bytes))
    }

    /// Returns `None` if another program committed the offset.
    pub fn decode(metadata: &str) -> Option<Self> {
        let bytes = BASE64_STANDARD_NO_PAD.decode(metadata.strip_prefix(TAG)?).ok()?;
        let progress: Self = postcard::from_bytes(&bytes).ok()?;
        let samples = progress.samples.iter().map(|sample| sample.offset);
        let mut offsets = samples.chain([progress.first_offset, progress.next]);
        offsets.all(|offset| (0..i64::MAX).contains(&offset)).then_some(progress)
    }

    pub fn generation(&self) -> Option<Generation> {
        self.confirmed.as_ref().map(|(generation, _)| *generation)
    }

    /// Records that a shard has confirmed the record at `offset`.
    pub fn confirm(&mut self, generation: Generation, shard: u32, offset: i64) {
        self.confirmed.take_if(|(known, _)| *known != generation);
        let (_, offsets) = self.confirmed.get_or_insert((generation, ShardOffsets::new()));
        offsets.entry(shard).and_modify(|known| *known = offset.max(*known)).or_insert(offset);
    }

    /// Moves past these records, which must be the partition's next ones and already stored.
    pub fn advance(&mut self, records: impl Iterator<Item = Fingerprint>) {
        let known = self.samples.len();
        self.samples.extend(records);
        let Some(&newest) = self.samples[known..].last() else { return };
        self.next = newest.offset + 1;
        // Thin out the samples, so that no gap is longer than its distance from the end. After `n`
        // records are truncated, a sample then survives among the `n` records before them.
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

    /// Returns the first offset that may be missing, if the queue has lost confirmed records, as it
    /// does in a restore. `stored` is the queue's latest generation.
    pub fn lost_from(&self, stored: Option<&StoredPositions>) -> Option<i64> {
        let (generation, confirmed) = self.confirmed.as_ref()?;
        let Some(stored) = stored else { return Some(self.first_offset) };
        if stored.generation != *generation {
            return (stored.generation < *generation).then(|| stored.next());
        }
        let behind = confirmed.iter().filter(|(shard, offset)| stored.next_on(**shard) <= **offset);
        behind.map(|(shard, _)| stored.next_on(*shard)).min()
    }
}
