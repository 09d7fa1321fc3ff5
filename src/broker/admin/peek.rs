//! Reads stored events without leasing them.

use bytes::Bytes;
use keylane_core::{
    ledger::{Code, EventId, Key, LaneId, Queue, Refusal},
    limits::{RESPONSE_BYTES, SENT_EVENT_OVERHEAD},
    shard::Body,
};
use keylane_storage::Damage;

use super::{Scope, page};
use crate::{
    broker::Broker,
    cluster::LocalShard,
    proto::{PeekRequest, PeekResponse, StoredEvent},
    wire::{Error, Result, field},
};

impl Broker {
    pub(super) async fn peek(&self, request: PeekRequest) -> Result<PeekResponse> {
        self.page(&request, Scope::WholeKey(request.key()), peek_on_shard).await
    }
}

async fn peek_on_shard(shard: LocalShard, request: PeekRequest) -> Result<PeekResponse> {
    let PeekRequest { queue, key, page_size, page_token } = request;
    let (start, size) = (page::position(&page_token)?, page::size(page_size));
    let found =
        shard.inspect_queue(queue.clone(), move |it, _, _| find(it, key.as_deref(), start, size));
    let (found, next) = found.await?;
    let bodies = shard.read_bodies(found.iter().map(|(id, _)| *id).collect()).await?;
    let mut events = Vec::new();
    for ((id, event), body) in found.into_iter().zip(bodies) {
        match body {
            Ok(body) => events.push(with_body(event, body)?),
            // It may have been finished, and its file deleted, since it was found.
            Err(_) if !is_unfinished(&shard, queue.clone(), event.key.clone(), id).await? => {}
            Err(damage) => return Err(damaged(event.id, &damage)),
        }
    }
    Ok(PeekResponse { events, next_page_token: page::token(next) })
}

async fn is_unfinished(
    shard: &LocalShard,
    queue: String,
    key: String,
    id: EventId,
) -> Result<bool> {
    let found = shard.inspect_queue(queue, move |queue, _, _| {
        let lane = queue.lanes().find(Key::of(&key, id)).map(|lane| &queue.lanes()[lane]);
        lane.is_some_and(|lane| lane.events(queue.settings().order).any(|(it, _)| it.id == id))
    });
    found.await
}

/// Returns events without their bodies, each with its id on this shard, and the position to continue from. The
/// high half of a position is a lane's number, and the low half is how many of its events to skip.
fn find(
    queue: &Queue,
    key: Option<&str>,
    start: u64,
    size: usize,
) -> (Vec<(EventId, StoredEvent)>, Option<u64>) {
    let (first, bound) = ((start >> 32) as u32, queue.lanes().bound() as u32);
    let lanes = match key.filter(|key| !key.is_empty()) {
        Some(key) => queue.lanes().find(Key::Named(key)).map_or(0..0, |lane| lane.0..lane.0 + 1),
        None => first..bound.min(first.saturating_add(page::STEP as u32)),
    };
    let has_more = key.is_none_or(str::is_empty) && lanes.end < bound;
    let rest = has_more.then_some(u64::from(lanes.end) << 32);
    let (mut found, mut bytes, mut skipped) = (Vec::new(), 0, start as u32);
    for number in lanes {
        let Some(lane) = queue.lanes().get(LaneId(number)) else { continue };
        let (name, skipped) = (lane.key().as_str(), std::mem::take(&mut skipped));
        let events = lane.events(queue.settings().order).skip(skipped as usize);
        let events = events.take_while(|_| key.is_none_or(|key| key == name));
        for ((event, slot), position) in events.zip(skipped..=u32::MAX) {
            if found.len() == size || bytes >= RESPONSE_BYTES {
                return (found, Some(u64::from(number) << 32 | u64::from(position)));
            }
            bytes += slot.size() as usize + name.len() + SENT_EVENT_OVERHEAD;
            let retries = lane.retry_state().filter(|retries| retries.event == event);
            let attempt = retries.map_or(0, |retries| retries.failures).saturating_add(1);
            let (key, id) = (name.to_owned(), queue.external_id(event.id));
            found.push((event.id, StoredEvent { key, id, attempt, ..Default::default() }));
        }
    }
    (found, rest)
}

/// Fills in the fields of `event` that are stored in its body.
pub fn with_body(event: StoredEvent, bytes: Bytes) -> Result<StoredEvent> {
    let body = Body::decode(&bytes).ok_or_else(|| field::unreadable_body(EventId(event.id)))?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ok(StoredEvent {
        payload: bytes.slice_ref(body.payload),
        r#type: text(body.kind),
        headers: body.headers.map(|(name, value)| (text(name), text(value))).collect(),
        push_time: Some(field::timestamp(body.pushed)),
        dedup_id: text(body.dedup_id),
        ..event
    })
}

pub fn damaged(id: u64, damage: &Damage) -> Error {
    let message = format!("event {id} cannot be read, as {damage}: run `keylane data verify`");
    Refusal::new(Code::Damaged, message).into()
}
