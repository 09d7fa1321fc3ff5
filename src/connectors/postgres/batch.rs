//! The record of a batch, which is committed to PostgreSQL before the batch is pushed.

use std::collections::HashMap;

use keylane::admin::Source;
use keylane_core::routing::Route;
use serde::{Deserialize, Serialize};

use super::{Error, row::RowVersion};

/// Fields are encoded by position, so any change to [`Batch`] needs a new tag.
const TAG: &[u8] = b"keylane1:";

#[derive(Serialize, Deserialize)]
pub(super) struct Batch {
    pub producer_id: [u8; 16],
    pub sequence: u64,
    /// The row at index `n` has the offset `first_offset + n`.
    pub first_offset: u64,
    /// Each row, and the slot that names its source.
    pub rows: Vec<(RowVersion, u8)>,
}

impl Batch {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, TAG.to_vec()).expect("plain numbers can be encoded")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let batch = bytes.strip_prefix(TAG).and_then(|it| postcard::from_bytes::<Self>(it).ok());
        batch.filter(|it| it.sequence > 0 && it.first_offset < 1 << 63).ok_or_else(|| {
            Error::Database(
                "the progress table holds a batch that this version cannot read: upgrade keylane"
                    .into(),
            )
        })
    }

    pub fn versions(&self) -> Vec<RowVersion> {
        self.rows.iter().map(|(version, _)| *version).collect()
    }

    pub fn end_offset(&self) -> u64 {
        self.first_offset + self.rows.len() as u64
    }

    /// Which of the rows in `keys` the queue has stored, given its positions after the batch was fenced.
    ///
    /// A shard stores each source's events of a batch up to the first that it refuses, so its position
    /// divides the stored rows from the others. A position beyond the batch means that the database has
    /// gone back in time. Nothing is known then, and a repeat is better than a loss.
    pub fn stored(
        &self,
        prefix: &str,
        positions: &[Source],
        keys: &HashMap<RowVersion, Vec<u8>>,
    ) -> Vec<RowVersion> {
        let Some(shards) = positions.first().map(|it| it.shards.max(1)) else { return Vec::new() };
        let highest: HashMap<_, _> =
            positions.iter().map(|it| ((it.name.as_str(), it.shard), it.offset)).collect();
        let if_stored = |(offset, (version, slot)): (u64, &(RowVersion, u8))| {
            let source = source_name(prefix, *slot);
            let position = Some((source.as_bytes(), offset));
            let shard = Route { key: keys.get(version)?, position, dedup_id: b"" }.shard(shards)?;
            let highest = *highest.get(&(source.as_str(), shard))?;
            (offset..self.end_offset()).contains(&highest).then_some(*version)
        };
        (self.first_offset..).zip(&self.rows).filter_map(if_stored).collect()
    }
}

pub(super) fn source_name(prefix: &str, slot: u8) -> String {
    format!("{prefix}{slot}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_position_inside_the_batch_shows_that_a_row_was_stored() {
        let rows: Vec<_> = (0..4).map(|id| (RowVersion { id, xmin: 7 }, id as u8 % 2)).collect();
        let keys = rows.iter().map(|(version, _)| (*version, b"key".to_vec())).collect();
        let batch = Batch { producer_id: [0; 16], sequence: 2, first_offset: 100, rows };
        let batch = Batch::decode(&batch.encode()).unwrap();
        let stored = |offset| -> Vec<_> {
            let mut position = Source::default();
            (position.name, position.offset, position.shards) = ("s/0".into(), offset, 1);
            batch.stored("s/", &[position], &keys).iter().map(|row| row.id).collect()
        };
        assert_eq!([99, 100, 102, 104].map(stored), [vec![], vec![0], vec![0, 2], vec![]]);
    }
}
