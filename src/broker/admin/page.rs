//! Paging: the size of a page, page tokens, and how much of a shard's time one step of a listing may take.

use std::cmp::Reverse;

use keylane_core::{
    balancer::Balancer,
    ledger::{Lane, LaneId, Queue, Time},
    limits::{DEFAULT_PAGE_SIZE, PAGE_SIZE},
};
use prost::Message;
use tokio::sync::SemaphorePermit;

use super::{AdminCall, Scope};
use crate::{
    broker::Broker,
    cluster::LocalShard,
    wire::{Error, Paged, Result},
};

/// The most lanes or dead letters that one step visits on the shard's thread. That takes about a millisecond.
pub const STEP: usize = 16_384;
/// A client with more unread responses than this is behind with its reading.
const FEW_RESPONSES: usize = 4;

impl Broker {
    /// Waits for permission to build a response that may be megabytes long. The server's own calls need none.
    pub(super) async fn permit_to_list(&self) -> Result<Option<SemaphorePermit<'_>>> {
        let Some(connection) = &self.caller.connection else { return Ok(None) };
        let permit = self.shared.lists.acquire().await.ok();
        let budget = &self.shared.options.reply_budget;
        let (used, limit) = (budget.used(), budget.limit());
        if used > limit / 2 && connection.unread_responses() > FEW_RESPONSES {
            return Err(Error::overloaded("this connection has not read its earlier replies"));
        }
        // Deliveries stop at the limit, so what is allowed beyond it is for operators.
        if used > limit.saturating_add(limit / 2) {
            return Err(Error::overloaded("too many replies have not been read"));
        }
        Ok(permit)
    }

    /// Lists one partition after another. A page token is a partition's index and that partition's own token.
    pub(super) async fn page<C: AdminCall + Paged>(
        &self,
        request: &C,
        scope: Scope<'_>,
        handler: impl AsyncFnOnce(LocalShard, C) -> Result<C::Response> + Copy,
    ) -> Result<C::Response> {
        let _permit = self.permit_to_list().await?;
        let (targets, mut request) = (self.targets(request, scope).await?, request.clone());
        if self.pinned.is_some() {
            return self.call(targets[0], request, handler).await;
        }
        let given = std::mem::take(request.page_token());
        let (first, own) = given.split_once(':').unwrap_or(("", &given));
        let first = position(first)?;
        // The queue may have grown since the last page, and a key may have moved to a later partition.
        let partitions = (0..).zip(self.partitions(request.queue().unwrap_or_default()).await?);
        let mut left = partitions.filter(|it| first <= it.0 && targets.contains(&it.1)).peekable();
        while let Some((index, target)) = left.next() {
            *request.page_token() = if index == first { own.into() } else { String::new() };
            let mut response = self.call(target, request.clone(), handler).await?;
            let is_empty = response.encoded_len() == 0;
            let next = C::next_page_token(&mut response);
            if !next.is_empty() {
                *next = format!("{index}:{next}");
            } else if let Some((following, _)) = left.peek() {
                *next = format!("{following}:");
            }
            if !is_empty || left.peek().is_none() {
                return Ok(response);
            }
        }
        Err(unknown_token())
    }
}

pub fn size(asked: u32) -> usize {
    if asked == 0 { DEFAULT_PAGE_SIZE } else { PAGE_SIZE.min(asked as usize) }
}

/// Reads a page token that holds a position. The empty token is the start.
pub fn position(token: &str) -> Result<u64> {
    if token.is_empty() { Ok(0) } else { token.parse().map_err(|_| unknown_token()) }
}

pub fn unknown_token() -> Error {
    Error::invalid("the page_token is not one that this list gave out: start again without it")
}

pub fn token(next: Option<u64>) -> String {
    next.map(|position| position.to_string()).unwrap_or_default()
}

/// Takes `size` items from position `start` on. Also returns the next page's token.
pub fn slice<T>(items: impl Iterator<Item = T>, start: u64, size: usize) -> (Vec<T>, String) {
    let mut items = items.skip(start as usize);
    let page = items.by_ref().take(size).collect();
    (page, token(items.next().map(|_| start + size as u64)))
}

/// What one step of [`collect`] is to find.
#[derive(Clone, Copy)]
pub struct Step {
    pub start: u64,
    /// It may stop once it has this many items.
    pub wanted: usize,
    /// Only an item that beats this score is worth describing.
    pub lowest: Option<u64>,
}

/// Fills a page, one `step` on the shard's thread at a time. A step returns items with their scores, and where to
/// continue. If `ranked`, the page holds the top `size` of all items. Also returns the next page's token.
pub async fn collect<T: Send + 'static>(
    shard: &LocalShard,
    queue: &str,
    (token, size, ranked): (&str, usize, bool),
    step: impl Fn(&Queue, &Balancer, Time, Step) -> (Vec<(u64, T)>, Option<u64>) + Copy + Send + 'static,
) -> Result<(Vec<T>, String)> {
    let (mut items, mut next) = (Vec::new(), Some(position(token)?));
    while let Some(start) = next.filter(|_| ranked || items.len() < size) {
        let lowest = items.get(size - 1).map(|(score, _)| *score);
        let wanted = if ranked { usize::MAX } else { size - items.len() };
        let run = move |queue: &Queue, balancer: &Balancer, now| {
            step(queue, balancer, now, Step { start, wanted, lowest })
        };
        let (found, rest) = shard.inspect_queue(queue.to_owned(), run).await?;
        items.extend(found);
        keep_top(&mut items, size);
        next = rest;
    }
    Ok((items.into_iter().map(|(_, item)| item).collect(), self::token(next)))
}

pub fn keep_top<T>(scored: &mut Vec<(u64, T)>, count: usize) {
    scored.sort_by_key(|(score, _)| Reverse(*score));
    scored.truncate(count);
}

/// One step over a queue's lanes from `start` on. Returns what `pick` found, and where to continue.
pub fn scan_lanes<T>(
    queue: &Queue,
    start: u64,
    size: usize,
    mut pick: impl FnMut(LaneId, &Lane) -> Option<T>,
) -> (Vec<T>, Option<u64>) {
    let bound = queue.lanes().bound() as u64;
    let (mut found, mut next) = (Vec::new(), start);
    while next < bound && next - start < STEP as u64 && found.len() < size {
        let id = LaneId(next as u32);
        found.extend(queue.lanes().get(id).and_then(|lane| pick(id, lane)));
        next += 1;
    }
    (found, (next < bound).then_some(next))
}
