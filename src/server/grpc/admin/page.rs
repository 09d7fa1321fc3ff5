//! Paging: how large a page is, and how much of the shard's time one look may take.

use keylane_core::ledger::{Lane, LaneId, Queue, Refusal};
use keylane_core::limits::{DEFAULT_PAGE_SIZE, PAGE_SIZE};

/// The lanes or dead letters that one look goes over at most: about a millisecond.
pub const LOOK: usize = 16_384;

pub fn size(asked: u32) -> usize {
    if asked == 0 { DEFAULT_PAGE_SIZE } else { PAGE_SIZE.min(asked as usize) }
}

/// A token is a position. The empty one is the start.
pub fn position(token: &str) -> Result<u64, Refusal> {
    let position = if token.is_empty() { Ok(0) } else { token.parse() };
    position.map_err(|_| {
        Refusal::invalid(
            "the page_token is not one that this list gave out: start again without it",
        )
    })
}

pub fn token(next: Option<u64>) -> String {
    next.map(|position| position.to_string()).unwrap_or_default()
}

/// What `pick` makes of a queue's lanes from `start` on, and where to go on.
pub fn of_lanes<T>(
    queue: &Queue,
    start: u64,
    size: usize,
    mut pick: impl FnMut(LaneId, &Lane) -> Option<T>,
) -> (Vec<T>, Option<u64>) {
    let bound = queue.lanes().bound() as u64;
    let (mut found, mut next) = (Vec::new(), start);
    while next < bound && next - start < LOOK as u64 && found.len() < size {
        let id = LaneId(next as u32);
        found.extend(queue.lanes().get(id).and_then(|lane| pick(id, lane)));
        next += 1;
    }
    (found, (next < bound).then_some(next))
}
