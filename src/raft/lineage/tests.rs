use keylane_storage::Batch;

use super::*;
use crate::raft::types::Proposal;

/// Applies a log, given as each entry's term and records. An entry without records is blank.
fn applied(mut lineage: Lineage, mut last: Option<LogId>, log: &[(u64, &'static str)]) -> Lineage {
    for &(term, records) in log {
        let batch = Batch { first_id: 0, records: records.into(), bodies: Vec::new() };
        let payload = match records {
            "" => EntryPayload::Blank,
            _ => EntryPayload::Normal(Proposal(batch)),
        };
        let log_id = convert::log_id(term, last.map_or(0, |last| last.index + 1));
        lineage.push(last.replace(log_id), &Entry { log_id, payload });
    }
    lineage
}

fn of(log: &[(u64, &'static str)]) -> Lineage {
    applied(Lineage::default(), None, log)
}

fn conflict(a: &Lineage, b: &Lineage) -> bool {
    let found = a.conflicts_with(&b.spans());
    assert_eq!(found, b.conflicts_with(&a.spans()));
    found
}

const LOG: [(u64, &str); 7] = [(1, ""), (1, "a"), (1, "b"), (3, ""), (4, ""), (4, "c"), (4, "d")];

#[test]
fn log_agrees_with_each_of_its_prefixes() {
    for end in 0..=LOG.len() {
        assert!(!conflict(&of(&LOG), &of(&LOG[..end])));
    }
}

#[test]
fn replica_that_starts_from_a_checkpoint_without_spans_agrees() {
    for start in 1..LOG.len() {
        let last = convert::log_id(LOG[start - 1].0, start as u64 - 1);
        assert!(!conflict(&of(&LOG), &applied(Lineage::default(), Some(last), &LOG[start..])));
    }
}

#[test]
fn term_that_replaces_committed_entries_conflicts() {
    assert!(conflict(&of(&LOG[..3]), &of(&[(1, ""), (1, "a"), (2, "")])));
}

#[test]
fn two_leaders_of_one_term_conflict() {
    assert!(conflict(&of(&[(1, ""), (1, "a")]), &of(&[(1, ""), (1, "x"), (1, "y"), (2, "")])));
}

#[test]
fn spans_of_a_repaired_checkpoint_are_dropped() {
    let read = |index| Lineage::from_checkpoint(of(&LOG).spans(), convert::log_id(4, index));
    assert_eq!((read(6).spans().len(), read(7).spans().len()), (3, 0));
}

#[test]
fn only_the_latest_terms_are_kept() {
    let spans = of(&(1..=1000).map(|term| (term, "")).collect::<Vec<_>>()).spans();
    assert_eq!((spans.len(), spans[MAX_TERMS - 1].term), (MAX_TERMS, 1000));
}
