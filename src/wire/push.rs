//! Checks a push against its limits, encodes it for the log, and converts the shard's receipt to a response.

use keylane_core::{
    ledger::{BatchNumber, NotStored, Receipt, Refusal},
    limits::{
        EXPLAINED_REFUSALS, HEADER_BYTES, MIN_STREAM_CREDIT, NAME_BYTES, PAYLOAD_BYTES, SEND_BYTES,
        STREAM_CREDIT, UNSEEN_BATCHES,
    },
    routing::Route,
    shard::{Acks, NewEvent, PreparedPush, PushBuilder},
};

use super::{
    DedupScope, PushBatch,
    field::{self, at_most},
    push_batch::read_event,
};
use crate::proto::{self as pb, PushException, PushResult, PushStreamResponse, ShardChoice};

/// Checks a batch and encodes it for the log. With a `choice`, every event must belong to that partition.
pub fn prepare(
    batch: &PushBatch,
    choice: Option<ShardChoice>,
    may_be_empty: bool,
) -> Result<PreparedPush, Refusal> {
    let (acks, number) = check_head(&batch.request, batch.count().max(may_be_empty.into()))?;
    let mut push = PushBuilder::new(field::now(), batch.count(), batch.body_bytes());
    visit_events(batch, |event| {
        choice.iter().try_for_each(|choice| check_partition(event, choice))?;
        push.add(event);
        Ok(())
    })?;
    Ok(push.finish(&batch.request.queue, number, acks).creating_queue(batch.messages.is_none()))
}

/// Makes the same checks as [`prepare`], and passes the route of each event to `visit`.
pub fn check(
    batch: &PushBatch,
    choice: Option<ShardChoice>,
    mut visit: impl FnMut(Route<'_>),
) -> Result<(), Refusal> {
    check_head(&batch.request, batch.count())?;
    visit_events(batch, |event| {
        choice.iter().try_for_each(|choice| check_partition(event, choice))?;
        visit(route(event));
        Ok(())
    })
}

pub fn has_timers(batch: &PushBatch) -> Result<bool, Refusal> {
    let mut found = false;
    visit_events(batch, |event| {
        found |= event.timer.is_some();
        Ok(())
    })?;
    Ok(found)
}

/// Decodes and checks one event at a time. An error names the event's position.
#[inline]
fn visit_events<'a>(
    batch: &'a PushBatch,
    mut visit: impl FnMut(&NewEvent<'a>) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let mut event = NewEvent::default();
    for (position, encoded) in batch.encoded_events().enumerate() {
        let invalid = |cause| Refusal::invalid(format!("event {position} of the push: {cause}"));
        read_event(encoded, &mut event).map_err(invalid)?;
        event.dedup_across_keys = batch.messages == Some(DedupScope::Queue);
        check_event(&event, batch.messages.is_some()).map_err(invalid)?;
        visit(&event).map_err(invalid)?;
    }
    Ok(())
}

fn route<'a>(event: &NewEvent<'a>) -> Route<'a> {
    let position = event.position.map(|(source, offset)| (source.as_bytes(), offset));
    Route { key: event.key.as_bytes(), dedup_id: event.dedup_id.as_bytes(), position }
}

fn check_head(
    request: &pb::PushStreamRequest,
    events: usize,
) -> Result<(Acks, Option<BatchNumber>), Refusal> {
    field::queue(&request.queue)?;
    field::batch(events, "events")?;
    if events == 0 {
        return Err(Refusal::invalid("the push has no events: send at least one"));
    }
    let acks = match pb::Acks::try_from(request.acks) {
        Ok(pb::Acks::None) => Acks::None,
        Ok(pb::Acks::Leader) => Acks::Leader,
        Ok(pb::Acks::Unspecified | pb::Acks::Quorum) => Acks::Quorum,
        Ok(pb::Acks::All) => Acks::All,
        Err(_) => {
            let acks = request.acks;
            let message = format!("acks is {acks}: use one of the values of keylane.v1.Acks");
            return Err(Refusal::invalid(message));
        }
    };
    Ok((acks, request.batch.as_ref().map(batch_number).transpose()?))
}

/// A client that routes by itself must not be able to put a key on a second shard.
fn check_partition(event: &NewEvent<'_>, choice: &ShardChoice) -> Result<(), Refusal> {
    match route(event).shard(choice.count.max(1)) {
        Some(index) if index != choice.index => Err(Refusal::invalid(format!(
            "it belongs to shard {index}, not {}: see docs/shards.md, or leave `shard` out",
            choice.index
        ))),
        _ => Ok(()),
    }
}

#[inline]
pub fn check_event(event: &NewEvent<'_>, is_message: bool) -> Result<(), Refusal> {
    let NewEvent { key, payload, kind, headers, dedup_id, position, .. } = event;
    field::key(key)?;
    let remedy = "store it elsewhere and push a reference";
    at_most("the payload", payload.len(), PAYLOAD_BYTES, "bytes", remedy)?;
    at_most("the type", kind.len(), NAME_BYTES, "bytes", "shorten it")?;
    let remedy = "use a shorter one, such as its hash";
    at_most("the dedup_id", dedup_id.len(), NAME_BYTES, "bytes", remedy)?;
    if !headers.is_empty() {
        let bytes = headers.iter().map(|(name, value)| name.len() + value.len()).sum();
        let limit = if is_message { SEND_BYTES - payload.len() } else { HEADER_BYTES };
        at_most("it", bytes, limit, "bytes of headers", "move some into the payload")?;
    }
    if let Some((source, _)) = position {
        at_most("the source", source.len(), NAME_BYTES, "bytes", "shorten it")?;
    }
    event.timer.map_or(Ok(()), |timer| check_timer(event, timer.name))
}

fn check_timer(event: &NewEvent<'_>, name: &str) -> Result<(), Refusal> {
    field::timer_name(name)?;
    Err(Refusal::invalid(match () {
        () if !event.delay.is_zero() => {
            "it has a timer and a delay: use the timer, unless the key's later events must wait"
        }
        () if event.dead_reason.is_some() => "it has a timer and a dead_reason: leave one out",
        () if event.key.is_empty() && !name.is_empty() => {
            "its timer has a name, but it has no key: give it a key, or leave the name out"
        }
        () => return Ok(()),
    }))
}

fn batch_number(batch: &pb::BatchNumber) -> Result<BatchNumber, Refusal> {
    let pb::BatchNumber { ref producer_id, sequence, seen } = *batch;
    let producer = producer_id[..]
        .try_into()
        .map_err(|_| Refusal::invalid("producer_id must be 16 random bytes"))?;
    if seen >= sequence || sequence - seen > UNSEEN_BATCHES {
        return Err(Refusal::invalid(format!(
            "batch {sequence} has seen {seen}: that must be 1 to {UNSEEN_BATCHES} below it"
        )));
    }
    Ok(BatchNumber { producer, sequence, seen })
}

/// The short form of a batch's results: the first id, and the events that were not simply stored.
pub fn response(sequence: u64, partitions: u32, receipt: Receipt) -> PushStreamResponse {
    let exception =
        |(position, exception)| PushException { position, result: Some(result(exception)) };
    let mut exceptions: Vec<_> = receipt.not_stored.into_iter().map(exception).collect();
    shorten_errors(exceptions.iter_mut().filter_map(|exception| exception.result.as_mut()));
    PushStreamResponse {
        sequence,
        first_id: receipt.first_id.0,
        exceptions,
        // A producer has a stream to each shard. With full credit on all, its pushes would crowd out the workers.
        credit: (STREAM_CREDIT / partitions.max(1)).max(MIN_STREAM_CREDIT),
        id_step: if receipt.partitions == 0 { partitions } else { receipt.partitions },
    }
}

fn result(exception: NotStored) -> PushResult {
    match exception {
        NotStored::Duplicate(original) => {
            PushResult { id: original.unwrap_or_default().0, duplicate: true, error: None }
        }
        refused => PushResult { id: 0, duplicate: false, error: refused.refusal().map(Into::into) },
    }
}

/// Keeps a response small: only the first few refused events get a full message.
pub fn shorten_errors<'a>(results: impl Iterator<Item = &'a mut PushResult>) {
    let errors = results.filter_map(|result| result.error.as_mut());
    errors.skip(EXPLAINED_REFUSALS).for_each(|error| error.message = "refused".into());
}

/// Expands the short form to one result for each of `events`.
pub fn each_result(response: PushStreamResponse, events: usize) -> Vec<PushResult> {
    let PushStreamResponse { first_id, id_step, exceptions, .. } = response;
    let id =
        |position| if first_id == 0 { 0 } else { first_id + position * u64::from(id_step.max(1)) };
    let stored = |position| PushResult { id: id(position), ..PushResult::default() };
    let mut results: Vec<_> = (0..events as u64).map(stored).collect();
    for PushException { position, result } in exceptions {
        // A faulty producer may have sent a shorter batch under the number of an earlier one.
        if let Some(place) = results.get_mut(position as usize) {
            *place = result.unwrap_or_default();
        }
    }
    results
}
