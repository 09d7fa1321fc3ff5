//! The watermark file, `mark`: how far the log is known to be synced and committed.
//!
//! It is rewritten after every flush, but synced only a few times a second, so it adds no latency to a commit.
//! After a power loss it may be too low, or unreadable, but it is never too high. Recovery uses it to distinguish
//! damage to the last entries from a torn write.

use bytes::{Buf, BufMut};

use super::files::{File, Files, decode_checked, encode_checked};
use super::{Damage, Result};

pub(super) const WATERMARK: &str = "mark";

/// Each field is the index of the first entry that is not known to be synced, or committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Watermark {
    pub synced: u64,
    pub committed: u64,
}

impl Watermark {
    pub fn read(files: &Files, repairable: &mut Vec<Damage>) -> Result<Self> {
        let Some(file) = files.open_optional(WATERMARK)? else { return Ok(Self::default()) };
        let bytes = file.read_all()?;
        let Some(fields) = decode_checked::<[u8; 16]>(&bytes) else {
            repairable.extend((!bytes.is_empty()).then(|| file.damage(0, "it fails its checksum")));
            return Ok(Self::default());
        };
        let mut fields = &fields[..];
        Ok(Self { synced: fields.get_u64_le(), committed: fields.get_u64_le() })
    }

    pub fn write(self, file: &File) -> Result<()> {
        let mut bytes = [0; 16];
        let mut fields = &mut bytes[..];
        fields.put_u64_le(self.synced);
        fields.put_u64_le(self.committed.min(self.synced));
        file.write(0, &[&encode_checked(&bytes)])
    }
}
