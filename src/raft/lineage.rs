//! Summarizes which leader wrote each part of the committed log, so that two replicas can tell whether their logs have
//! diverged. The summary is kept in checkpoints, so it outlasts the entries.
//!
//! Raft never lets committed logs diverge, unless a voter has forgotten entries or a vote: see `rollback.rs`.

use openraft::EntryPayload;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    convert::{self, pb::TermSpan},
    types::{Entry, LogId},
};

/// How many terms are remembered.
const MAX_TERMS: usize = 256;

/// The latest terms of the applied log, oldest first.
#[derive(Clone, Default)]
pub struct Lineage(Vec<TermSpan>);

impl Lineage {
    /// Reads the spans of a checkpoint that ends at `last`. A repair moves that end, and so invalidates them.
    pub fn from_checkpoint(spans: Vec<TermSpan>, last: LogId) -> Self {
        let end = spans.last().map(|span| convert::log_id(span.term, span.last));
        Self(if end == Some(last) { spans } else { Vec::new() })
    }

    pub fn spans(&self) -> Vec<TermSpan> {
        self.0.clone()
    }

    /// Adds the entry that follows `previous`. A term whose start was not seen gets no span.
    pub fn push(&mut self, previous: Option<LogId>, entry: &Entry) {
        let (term, index) = (convert::term_of(entry.log_id), entry.log_id.index);
        if previous.map(convert::term_of) != Some(term) {
            self.0.drain(..(self.0.len() + 1).saturating_sub(MAX_TERMS));
            self.0.push(TermSpan { term, first: index, last: index, fingerprint: 0 });
        }
        let Some(span) = self.0.last_mut() else { return };
        span.last = index;
        if let (0, EntryPayload::Normal(proposal)) = (span.fingerprint, &entry.payload) {
            // A batch starts with its leader's time, so two leaders never write the same one.
            span.fingerprint = xxh3_64(&proposal.0.records).max(1);
        }
    }

    /// Whether the two logs have different entries at some index.
    pub fn conflicts_with(&self, other: &[TermSpan]) -> bool {
        let conflict = |a: &TermSpan, b: &TermSpan| match a.term == b.term {
            true => a.fingerprint != b.fingerprint && a.fingerprint != 0 && b.fingerprint != 0,
            false => a.first.max(b.first) <= a.last.min(b.last),
        };
        other.iter().take(MAX_TERMS).any(|b| self.0.iter().any(|a| conflict(a, b)))
    }
}

#[cfg(test)]
mod tests;
