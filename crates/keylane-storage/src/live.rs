//! The set of live bodies: those that a checkpoint still needs. It is a sparse bitmap of their ids.

use std::io::{self, Read, Write};

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

const WORDS: usize = 8;
const PAGE_IDS: u64 = 64 * WORDS as u64;

type Page = [u64; WORDS];

/// How much of a file is live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct LiveSize {
    pub bodies: u64,
    pub bytes: u64,
}

impl LiveSize {
    pub fn add(&mut self, bytes: u32) {
        self.bodies += 1;
        self.bytes += u64::from(bytes);
    }
}

#[derive(Default)]
pub struct LiveSetBuilder(foldhash::HashMap<u64, Page>);

impl LiveSetBuilder {
    /// Returns whether the id is new.
    pub fn insert(&mut self, id: u64) -> bool {
        let word = &mut self.0.entry(id / PAGE_IDS).or_default()[word(id)];
        std::mem::replace(word, *word | bit(id)) & bit(id) == 0
    }

    pub fn finish(self) -> LiveSet {
        let mut pages: Vec<_> = self.0.into_iter().collect();
        pages.sort_unstable_by_key(|(number, _)| *number);
        LiveSet(pages)
    }
}

#[derive(Default)]
pub struct LiveSet(Vec<(u64, Page)>);

impl LiveSet {
    pub fn count(&self) -> u64 {
        self.0.iter().flat_map(|(_, page)| page).map(|word| u64::from(word.count_ones())).sum()
    }

    pub fn contains(&self, id: u64) -> bool {
        let page = self.0.binary_search_by_key(&(id / PAGE_IDS), |(number, _)| *number);
        page.is_ok_and(|page| self.0[page].1[word(id)] & bit(id) != 0)
    }

    /// The ids from `first` on, in order.
    pub fn from(&self, first: u64) -> impl Iterator<Item = u64> {
        let pages = &self.0[self.0.partition_point(|(number, _)| *number < first / PAGE_IDS)..];
        let words = pages.iter().flat_map(|(number, page)| {
            (0..WORDS).map(move |word| (number * PAGE_IDS + 64 * word as u64, page[word]))
        });
        words.filter(move |(base, _)| base + 63 >= first).flat_map(move |(base, word)| {
            let mut bits = word & (u64::MAX << first.saturating_sub(base));
            std::iter::from_fn(move || {
                let lowest = (bits != 0).then(|| base + u64::from(bits.trailing_zeros()));
                bits &= bits.wrapping_sub(1);
                lowest
            })
        })
    }

    pub(super) fn write(&self, out: &mut impl Write) -> io::Result<()> {
        self.0.iter().try_for_each(|(number, page)| {
            let mut bytes = [0; 8 + 8 * WORDS];
            let mut fields = &mut bytes[..];
            [*number].iter().chain(page).for_each(|word| fields.put_u64_le(*word));
            out.write_all(&bytes)
        })
    }

    pub(super) fn read(input: &mut impl Read) -> io::Result<Self> {
        let mut bytes = Vec::new();
        input.read_to_end(&mut bytes)?;
        let pages = bytes.chunks_exact(8 + 8 * WORDS).map(|mut fields| {
            let number = fields.get_u64_le().min(u64::MAX / PAGE_IDS);
            (number, std::array::from_fn(|_| fields.get_u64_le()))
        });
        Ok(Self(pages.collect()))
    }
}

fn word(id: u64) -> usize {
    (id % PAGE_IDS / 64) as usize
}

fn bit(id: u64) -> u64 {
    1 << (id % 64)
}
