//! Opens the file that a command reads, where `-` means standard input.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::Result;
use keylane_core::limits::PAYLOAD_BYTES;

use super::exit::Exit;
use crate::text;

pub struct InputFile {
    /// What messages call it.
    pub name: String,
    /// Its size in bytes. `None` for a pipe.
    pub size: Option<u64>,
    pub reader: Box<dyn Read + Send>,
}

impl InputFile {
    pub fn open(path: &Path) -> Result<Self> {
        if path == "-" {
            let name = "standard input".into();
            return Ok(Self { name, size: None, reader: Box::new(io::stdin()) });
        }
        let name = path.display().to_string();
        let file = File::open(path)
            .map_err(|error| Exit::BadInput.error(format!("cannot open {name}: {error}")))?;
        let size = file.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
        Ok(Self { name, size, reader: Box::new(file) })
    }
}

/// Reads a whole file as one payload.
pub fn read_payload(path: &Path) -> Result<Vec<u8>> {
    let InputFile { name, reader, .. } = InputFile::open(path)?;
    let mut payload = Vec::new();
    let read = reader.take(PAYLOAD_BYTES as u64 + 1).read_to_end(&mut payload);
    read.map_err(|error| Exit::BadInput.error(format!("cannot read {name}: {error}")))?;
    if payload.len() > PAYLOAD_BYTES {
        return Err(Exit::Invalid.error(format!(
            "{name} is larger than a payload may be ({}): store it elsewhere, and push its address",
            text::size(PAYLOAD_BYTES as u64)
        )));
    }
    Ok(payload)
}
