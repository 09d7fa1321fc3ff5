//! Checks the events that acks emit against their limits, and encodes them for the log.

use keylane_core::{
    balancer::Emitted,
    ledger::Refusal,
    shard::{EmitBuilder, NewEvent},
};

use super::{field, push::check_event, push_batch::read_event};
use crate::proto::Ack;

pub fn prepare(acks: &[Ack]) -> Result<Option<Box<Emitted>>, Refusal> {
    let bytes = acks.iter().flat_map(|ack| &ack.emit).map(|emit| emit.event.len() + 24).sum();
    if bytes == 0 {
        return Ok(None);
    }
    let mut emitted = EmitBuilder::new(field::now(), bytes);
    visit_events(acks, |ack, queue, event| emitted.add(ack, queue, event))?;
    Ok(emitted.finish())
}

/// Makes the same checks as [`prepare`].
pub fn check(acks: &[Ack]) -> Result<(), Refusal> {
    visit_events(acks, |_, _, _| {})
}

/// Decodes and checks one event at a time, and passes it on with its ack's position and its queue.
fn visit_events<'a>(
    acks: &'a [Ack],
    mut visit: impl FnMut(u32, &str, &NewEvent<'a>),
) -> Result<(), Refusal> {
    field::batch(acks.iter().map(|ack| ack.emit.len()).sum(), "emitted events")?;
    let mut event = NewEvent::default();
    for (position, ack) in (0..).zip(acks) {
        for (number, emit) in ack.emit.iter().enumerate() {
            let checked = field::queue(&emit.queue)
                .and_then(|()| read_event(&emit.event, &mut event))
                .and_then(|()| check_emitted(&event));
            checked.map_err(|cause| {
                Refusal::invalid(format!("event {number} that ack {position} emits: {cause}"))
            })?;
            visit(position, &emit.queue, &event);
        }
    }
    Ok(())
}

fn check_emitted(event: &NewEvent<'_>) -> Result<(), Refusal> {
    if event.position.is_some() || event.dead_reason.is_some() {
        return Err(Refusal::invalid(
            "it has a position or a dead_reason: leave that out, or push it",
        ));
    }
    check_event(event, false)
}
