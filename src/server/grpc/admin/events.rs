//! Reading stored events without leasing them.

use bytes::Bytes;
use keylane_core::ledger::{Code, EventId, Key, LaneId, Queue, Refusal};
use keylane_core::limits::{RESPONSE_BYTES, SENT_EVENT_OVERHEAD};
use keylane_core::shard::{Body, Request};
use keylane_storage::Damage;

use super::super::field;
use super::{Admin, page};
use crate::proto;

/// An event whose body is still to be read.
pub(super) struct Found {
    pub key: String,
    pub id: EventId,
    /// Its id as users see it.
    pub external_id: u64,
    pub attempt: u32,
}

impl Admin {
    pub(super) async fn peek_events(
        &self,
        request: proto::PeekRequest,
    ) -> Result<proto::PeekResponse, Refusal> {
        let proto::PeekRequest { queue, key, page_size, page_token } = request;
        let (start, size) = (page::position(&page_token)?, page::size(page_size));
        let (found, next) = self
            .look(queue.clone(), move |queue, _, _| Ok(find(queue, key.as_deref(), start, size)))
            .await?;
        let bodies = self.read(found.iter().map(|event| event.id).collect()).await?;
        let mut events = Vec::new();
        for (event, body) in found.into_iter().zip(bodies) {
            match body {
                Ok(body) => events.push(stored_event(event, body)?),
                // It may have been finished, and its file deleted, since it was found.
                Err(_) if !self.is_unfinished(&queue, &event).await? => {}
                Err(damage) => return Err(damaged(event.external_id, &damage)),
            }
        }
        Ok(proto::PeekResponse { events, next_page_token: page::token(next) })
    }

    pub(super) async fn read(
        &self,
        ids: Vec<EventId>,
    ) -> Result<Vec<Result<Bytes, Damage>>, Refusal> {
        if ids.is_empty() {
            Ok(Vec::new())
        } else {
            self.shard.call(|reply| Request::Read(ids, reply)).await
        }
    }

    async fn is_unfinished(&self, queue: &str, event: &Found) -> Result<bool, Refusal> {
        let (key, id) = (event.key.clone(), event.id);
        self.look(queue.to_owned(), move |queue, _, _| {
            let lane = queue.lanes().find(Key::of(&key, id)).map(|lane| &queue.lanes()[lane]);
            Ok(lane.is_some_and(|lane| {
                lane.events(queue.settings().order).any(|(event, _)| event.id == id)
            }))
        })
        .await
    }
}

/// A position is a lane's number in the high half, and how many of its events to pass in the low.
fn find(queue: &Queue, key: Option<&str>, start: u64, size: usize) -> (Vec<Found>, Option<u64>) {
    let (first, bound) = ((start >> 32) as u32, queue.lanes().bound() as u32);
    let lanes = match key.filter(|key| !key.is_empty()) {
        Some(key) => queue.lanes().find(Key::Named(key)).map_or(0..0, |lane| lane.0..lane.0 + 1),
        None => first..bound.min(first.saturating_add(page::LOOK as u32)),
    };
    let rest = Some(u64::from(lanes.end) << 32)
        .filter(|_| key.is_none_or(str::is_empty) && lanes.end < bound);
    let (mut found, mut bytes, mut passed) = (Vec::new(), 0, start as u32);
    for (number, lane) in
        lanes.filter_map(|number| Some((number, queue.lanes().get(LaneId(number))?)))
    {
        let passed = std::mem::take(&mut passed);
        let name = lane.key().as_str();
        let events = lane
            .events(queue.settings().order)
            .skip(passed as usize)
            .take_while(|_| key.is_none_or(|key| key == name));
        for ((event, slot), position) in events.zip(passed..=u32::MAX) {
            if found.len() == size || bytes >= RESPONSE_BYTES {
                return (found, Some(u64::from(number) << 32 | u64::from(position)));
            }
            bytes += slot.size() as usize + name.len() + SENT_EVENT_OVERHEAD;
            let failures = lane
                .retry_state()
                .filter(|trouble| trouble.event == event)
                .map_or(0, |trouble| trouble.failures);
            found.push(Found {
                key: name.to_owned(),
                id: event.id,
                external_id: queue.partition().external_id(event.id),
                attempt: failures.saturating_add(1),
            });
        }
    }
    (found, rest)
}

pub(super) fn stored_event(event: Found, body: Bytes) -> Result<proto::StoredEvent, Refusal> {
    let (
        Body { pushed, kind, dedup_id, headers, payload },
        Found { key, external_id: id, attempt, .. },
    ) = (field::body(EventId(event.external_id), body)?, event);
    Ok(proto::StoredEvent {
        key,
        id,
        payload,
        r#type: kind,
        headers,
        attempt,
        push_time: Some(field::timestamp(pushed)),
        dedup_id,
    })
}

pub(super) fn damaged(id: u64, damage: &Damage) -> Refusal {
    Refusal::new(
        Code::Damaged,
        format!("event {id} cannot be read, as {damage}: run `keylane data verify`"),
    )
}
