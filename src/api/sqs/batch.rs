//! What the batch actions have in common.

use super::{
    Code, Result,
    checks::{BATCH_ENTRIES, NAME_CHARS, is_name},
    protocol::quote,
};

/// Checks the ids of a batch's entries, and so their number.
pub fn check_ids(ids: &[String]) -> Result<()> {
    if ids.is_empty() {
        return Err(Code::EmptyBatchRequest.because("the batch has no entries: send at least one"));
    }
    if ids.len() > BATCH_ENTRIES {
        let message = format!("the batch has {} entries: send at most {BATCH_ENTRIES}", ids.len());
        return Err(Code::TooManyEntriesInBatchRequest.because(message));
    }
    for (position, id) in ids.iter().enumerate() {
        if !is_name(id) {
            return Err(Code::InvalidBatchEntryId.because(format!(
                "an entry has the Id {}: use 1 to {NAME_CHARS} letters, digits, - and _",
                quote(id)
            )));
        }
        if ids[..position].contains(id) {
            let message = format!("two entries have the Id {id:?}: give each its own");
            return Err(Code::BatchEntryIdsNotDistinct.because(message));
        }
    }
    Ok(())
}

/// Takes the part for the broker out of each entry that has passed its checks.
pub fn split<A, B>(entries: impl Iterator<Item = Result<(A, B)>>) -> (Vec<A>, Vec<Result<B>>) {
    let mut valid = Vec::new();
    let rest = entries.map(|entry| {
        let (part, rest) = entry?;
        valid.push(part);
        Ok(rest)
    });
    let rest = rest.collect();
    (valid, rest)
}

/// The reverse of [`split`]: gives each valid entry the next of the broker's `results`.
pub fn merge<B, R, T>(
    entries: Vec<Result<B>>,
    results: Vec<R>,
    finish: impl Fn(B, R) -> Result<T>,
) -> Vec<Result<T>> {
    let mut results = results.into_iter();
    let lost = || Code::InternalFailure.because("a shard gave no result for this entry");
    entries.into_iter().map(|entry| finish(entry?, results.next().ok_or_else(lost)?)).collect()
}
