//! Lists timers.

use keylane_core::ledger::{self, EventId, TimerCursor};

use super::{Scope, page};
use crate::{
    broker::Broker,
    proto::{ListTimersRequest, ListTimersResponse, StoredTimer},
    wire::{Result, field},
};

impl Broker {
    pub(super) async fn list_timers(
        &self,
        request: ListTimersRequest,
    ) -> Result<ListTimersResponse> {
        field::key(request.key())?;
        let page = self.page(&request, Scope::WholeKey(request.key()), async |shard, request| {
            let ListTimersRequest { queue, key, page_size, page_token } = request;
            let (start, size) = (cursor(&page_token)?, page::size(page_size));
            let page = shard.inspect_queue(queue, move |queue, _, _| match &key {
                Some(key) => fill_page(queue, queue.timers().of_key(key, start), size),
                None => fill_page(queue, queue.timers().by_due(start), size),
            });
            page.await
        });
        page.await
    }
}

/// Reads a page token, which is the two numbers of a cursor with a dash between them.
fn cursor(token: &str) -> Result<TimerCursor> {
    let (first, id) = token.split_once('-').unwrap_or((token, ""));
    Ok((page::position(first)?, EventId(page::position(id)?)))
}

fn fill_page<'a>(
    queue: &ledger::Queue,
    mut timers: impl Iterator<Item = (TimerCursor, &'a ledger::Timer)>,
    size: usize,
) -> ListTimersResponse {
    let page = timers.by_ref().take(size).map(|(_, timer)| StoredTimer {
        key: timer.key().to_owned(),
        name: timer.name().to_owned(),
        id: queue.external_id(timer.slot.id()),
        due_time: Some(field::timestamp(timer.slot.due())),
        bytes: timer.slot.size(),
    });
    let page = page.collect();
    let next = timers.next().map(|((first, id), _)| format!("{first}-{}", id.0));
    ListTimersResponse { timers: page, next_page_token: next.unwrap_or_default() }
}
