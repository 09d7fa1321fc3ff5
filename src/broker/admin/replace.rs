//! The admin call that replaces the payload of a key's first event.

use keylane_core::{
    ledger::Time,
    limits::{HEADER_BYTES, HEADERS},
    shard::{Command, NewEvent},
};

use super::{Scope, audit, keys::named_key, peek::with_body};
use crate::{
    broker::Broker,
    cluster::LocalShard,
    proto::{ReplaceEventRequest, ReplaceEventResponse, StoredEvent},
    wire::{Error, Result, field, push::check_event},
};

impl Broker {
    pub(super) async fn replace_event(
        &self,
        request: ReplaceEventRequest,
    ) -> Result<ReplaceEventResponse> {
        named_key(request.key.clone())?;
        let replaced = self.first_response(&request, Scope::Key(&request.key), replace_on_shard);
        let size = audit::count(request.payload.len() as u64, "byte");
        let entry = audit::key(&request.key, format!("event {}, with {size}", request.id));
        replaced.await.inspect(|_| self.audit(&request, entry))
    }
}

async fn replace_on_shard(
    shard: LocalShard,
    request: ReplaceEventRequest,
) -> Result<ReplaceEventResponse> {
    let (pushed, kept) = kept_fields(&shard, &request).await?;
    let event = NewEvent {
        kind: &kept.r#type,
        dedup_id: &kept.dedup_id,
        headers: kept.headers.iter().map(|(name, value)| (&**name, &**value)).collect(),
        ..NewEvent::new(&request.key, &request.payload)
    };
    field::at_most("the event", request.headers.len(), HEADERS, "headers", "leave some out")?;
    // Only an SQS message can have been stored with larger headers than an event may have.
    let header_bytes: usize = event.headers.iter().map(|(name, it)| name.len() + it.len()).sum();
    check_event(&event, header_bytes > HEADER_BYTES && request.headers.is_empty())?;
    shard.command(request.queue.clone(), Command::replace(request.id, pushed, &event)).await?;
    Ok(ReplaceEventResponse {})
}

/// The time of the event's push, and the other fields that its new body takes over. If the old body is damaged, they
/// come from the request.
async fn kept_fields(
    shard: &LocalShard,
    request: &ReplaceEventRequest,
) -> Result<(Time, StoredEvent)> {
    let ReplaceEventRequest { queue, key, id, r#type, headers, .. } = request.clone();
    let slot = shard.inspect_queue(queue, move |queue, _, _| {
        let (lane, event) = queue.find_first(&key, id)?;
        Ok::<_, Error>(queue.lanes()[lane].slot(event).expect("the event is in its lane"))
    });
    let slot = slot.await??;
    let Ok(body) = shard.read_bodies(vec![slot.id()]).await?.remove(0) else {
        return Ok((slot.due(), StoredEvent { r#type, headers, ..StoredEvent::default() }));
    };
    let old = with_body(StoredEvent { id, ..StoredEvent::default() }, body)?;
    // The same values are accepted, so that the call can be repeated.
    if (!r#type.is_empty() && r#type != old.r#type)
        || (!headers.is_empty() && headers != old.headers)
    {
        return Err(Error::invalid(format!(
            "event {id} is not damaged, so it keeps its type and headers: leave them out"
        )));
    }
    Ok((field::due_time(old.push_time.unwrap_or_default())?, old))
}
