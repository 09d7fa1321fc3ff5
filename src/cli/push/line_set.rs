//! The set of lines that were stored after a refused row. A resumed push leaves them out.
//!
//! The set is saved as the text file that `--except` reads, with a range such as `17-240` on each
//! line.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use anyhow::Result;
use keylane_core::limits::MIB;

use crate::cli::exit::Exit;

/// Far more than the rows that can be in flight would need.
const MAX_FILE_BYTES: usize = 64 * MIB;

/// Maps each range's first line to its last. Ranges do not overlap.
#[derive(Clone, Default)]
pub struct LineSet(BTreeMap<u64, u64>);

impl LineSet {
    pub fn load(path: &Path) -> Result<Self> {
        let range = |line: io::Result<String>| {
            let line = line?;
            let range = line.split_once('-').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
            range.ok_or_else(|| io::Error::other("it was not written by a push that stopped"))
        };
        let ranges = |file: File| {
            BufReader::new(file.take(MAX_FILE_BYTES as u64)).lines().map(range).collect()
        };
        let ranges: io::Result<_> = File::open(path).and_then(ranges);
        ranges
            .map(Self)
            .map_err(|error| Exit::Invalid.error(format!("cannot use --except {path:?}: {error}")))
    }

    /// Writes the set to a new temporary file, and returns its path.
    pub fn save(&self) -> io::Result<PathBuf> {
        let text: String = self.0.iter().map(|(first, last)| format!("{first}-{last}\n")).collect();
        let mut file = tempfile::Builder::new().prefix("keylane-pushed-").tempfile()?;
        file.write_all(text.as_bytes())?;
        Ok(file.keep()?.1)
    }

    pub fn add(&mut self, lines: RangeInclusive<u64>) {
        let (first, last) = lines.into_inner();
        match self.0.range_mut(..first).next_back() {
            Some((_, end)) if *end == first - 1 => *end = last,
            _ => _ = self.0.insert(first, last),
        }
    }

    pub fn contains(&self, line: u64) -> bool {
        self.0.range(..=line).next_back().is_some_and(|(_, &last)| line <= last)
    }
}
