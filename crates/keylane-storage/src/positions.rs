//! The `positions` file: how far the other members' logs are known to reach. The store only keeps its bytes.
//!
//! It is never synced, so it costs the log nothing. After a power loss it may be out of date or unreadable, which is
//! as harmless as not having it.

use super::files::{decode_checked, encode_checked};
use super::{Error, Result, Store};

const POSITIONS: &str = "positions";

impl Store {
    pub fn read_positions(&self) -> Option<Vec<u8>> {
        decode_checked(&self.0.files.open_optional(POSITIONS).ok()??.read_all().ok()?)
    }

    pub fn write_positions(&self, positions: &[u8]) -> Result<()> {
        let (files, bytes) = (&self.0.files, encode_checked(&positions));
        // The file is overwritten in place, because replacing it makes some file systems flush it.
        let file = match files.open_optional(POSITIONS)? {
            Some(file) => file,
            None if self.is_full() => return Ok(()),
            None => files.create(POSITIONS)?,
        };
        file.try_write(0, &bytes).map_err(|cause| Error::io(files.disk.path(POSITIONS), cause))?;
        let size = bytes.len() as u64;
        if file.size()? > size { file.truncate(size) } else { Ok(()) }
    }
}
