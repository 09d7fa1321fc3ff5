//! The mark: how far the log is known to be synced, and to be committed.
//!
//! It is rewritten after every flush and synced a few times a second, so it costs a commit nothing.
//! It may say too little, or be unreadable after a power loss. It never says too much, and that is
//! what lets recovery tell damage to the last entries from a write that never finished.

use bytes::{Buf, BufMut};

use super::files::{File, Files, decode_checked, encode_checked};
use super::{Damage, Result};

pub(super) const WATERMARK: &str = "mark";

/// Each is the index of the first entry of which it is not known.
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
