//! The watermark file, `mark`: how far the log is known to be synced and committed.
//!
//! It is rewritten after every flush, but synced only a few times a second, so a commit waits for no second sync.
//! After a power loss it may be too low, or unreadable, but it is never too high. Recovery uses it to distinguish
//! damage to the last entries from a torn write.

use serde::{Deserialize, Serialize};

use super::files::{File, Files, decode_checked, encode_checked};
use super::{Damage, Result};

pub(super) const WATERMARK: &str = "mark";

/// Each field is the index of the first entry that is not known to be synced, or committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Watermark {
    #[serde(with = "postcard::fixint::le")]
    pub synced: u64,
    #[serde(with = "postcard::fixint::le")]
    pub committed: u64,
}

impl Watermark {
    pub fn read(files: &Files, repairable: &mut Vec<Damage>) -> Result<Self> {
        let Some(file) = files.open_optional(WATERMARK)? else { return Ok(Self::default()) };
        let bytes = file.read_all()?;
        let watermark = decode_checked(&bytes);
        if watermark.is_none() && !bytes.is_empty() {
            repairable.push(file.damage(0, "it fails its checksum"));
        }
        Ok(watermark.unwrap_or_default())
    }

    pub fn write(self, file: &File) -> Result<()> {
        let watermark = Self { committed: self.committed.min(self.synced), ..self };
        file.write(0, &[&encode_checked(&watermark)])
    }
}
