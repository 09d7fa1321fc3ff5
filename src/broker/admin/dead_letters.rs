//! The admin calls that concern dead letters.

use keylane_core::{
    ledger::{self, Code, EventId, Refusal},
    limits::{PAGE_SIZE, RESPONSE_BYTES},
    shard::{Command, DeadSelection},
};
use keylane_storage::BodiesBuilder;

use super::{
    Scope, audit, page,
    peek::{damaged, with_body},
};
use crate::{
    broker::Broker,
    cluster::LocalShard,
    history::Entry,
    proto::{dead_letter_selection::Which, *},
    wire::{Error, Result, field},
};

/// A dead letter, with its id on its shard.
type Found = (EventId, DeadLetter);

impl Broker {
    pub(super) async fn list_dead_letters(
        &self,
        request: ListDeadLettersRequest,
    ) -> Result<ListDeadLettersResponse> {
        let page = self.page(&request, Scope::All, async |shard, request| {
            let ListDeadLettersRequest { queue, key, page_size, page_token } = request;
            let (start, size) = (page::position(&page_token)?, page::size(page_size));
            let (found, next) = scan(&shard, queue, key, start, size, usize::MAX).await?;
            let dead_letters = found.into_iter().map(|(_, letter)| letter).collect();
            Ok(ListDeadLettersResponse { dead_letters, next_page_token: page::token(next) })
        });
        page.await
    }

    pub(super) async fn get_dead_letter(
        &self,
        request: GetDeadLetterRequest,
    ) -> Result<GetDeadLetterResponse> {
        let _permit = self.permit_to_list().await?;
        let found = self.first_response(&request, Scope::Id(request.id), async |shard, request| {
            let (own_id, letter) = find(&shard, &request.queue, request.id).await?;
            let body = shard.read_bodies(vec![own_id]).await?.remove(0);
            let body = body.map_err(|damage| damaged(letter.id, &damage))?;
            let (key, id, attempt) = (letter.key.clone(), letter.id, letter.attempts);
            let event = with_body(StoredEvent { key, id, attempt, ..Default::default() }, body)?;
            Ok(GetDeadLetterResponse { dead_letter: Some(letter), event: Some(event) })
        });
        found.await
    }

    pub(super) async fn redrive_dead_letters(
        &self,
        request: RedriveDeadLettersRequest,
    ) -> Result<RedriveDeadLettersResponse> {
        let which = selected(&request.selection)?;
        let responses = self.all_responses(&request, scope(which), async |shard, request| {
            let redriven = redrive(&shard, &request.queue, selected(&request.selection)?).await?;
            Ok(RedriveDeadLettersResponse { redriven })
        });
        let redriven = responses.await?.iter().map(|response| response.redriven).sum();
        self.audit(&request, audit_entry(which, redriven));
        Ok(RedriveDeadLettersResponse { redriven })
    }

    pub(super) async fn purge_dead_letters(
        &self,
        request: PurgeDeadLettersRequest,
    ) -> Result<PurgeDeadLettersResponse> {
        let which = selected(&request.selection)?;
        let responses = self.all_responses(&request, scope(which), async |shard, request| {
            let selection = match selected(&request.selection)? {
                Which::Id(id) => DeadSelection::Id(find(&shard, &request.queue, *id).await?.0),
                Which::Key(key) => DeadSelection::Key(key.clone()),
                Which::All(_) => DeadSelection::All,
            };
            let purged = shard.command(request.queue, Command::PurgeDead(selection)).await?;
            Ok(PurgeDeadLettersResponse { purged })
        });
        let purged = responses.await?.iter().map(|response| response.purged).sum();
        self.audit(&request, audit_entry(which, purged));
        Ok(PurgeDeadLettersResponse { purged })
    }
}

fn selected(selection: &Option<DeadLetterSelection>) -> Result<&Which> {
    match selection.as_ref().and_then(|selection| selection.which.as_ref()) {
        Some(Which::All(false)) | None => {
            Err(Error::invalid("no dead letters are selected: give an id, a key, or all"))
        }
        Some(which @ Which::Key(key)) => Ok(field::key(key).map(|()| which)?),
        Some(which) => Ok(which),
    }
}

fn scope(which: &Which) -> Scope<'_> {
    match which {
        Which::Id(id) => Scope::Id(*id),
        // A dead letter stays where it was when its queue grew, and one that another queue has refused stays on the
        // shard of the key that emitted it.
        Which::Key(_) | Which::All(_) => Scope::All,
    }
}

fn audit_entry(which: &Which, events: u64) -> Entry {
    match which {
        Which::Id(id) => audit::detail(format!("event {id}")),
        Which::Key(key) => audit::key(key, audit::count(events, "event")),
        Which::All(_) => audit::detail(audit::count(events, "event")),
    }
}

/// Puts dead letters back in their lanes, a page at a time, and returns how many.
async fn redrive(shard: &LocalShard, queue: &str, which: &Which) -> Result<u64> {
    let key = match which {
        Which::Id(id) => {
            return redrive_page(shard, queue, vec![find(shard, queue, *id).await?]).await;
        }
        Which::Key(key) => Some(key),
        Which::All(_) => None,
    };
    // An event that fails again meanwhile has a new id beyond this one, so it is not redriven twice.
    let end = shard.inspect(|view| Ok(view.ledger.next_id().0)).await?;
    let (mut redriven, mut next) = (0, Some(0));
    while let Some(start) = next.filter(|start| *start < end) {
        let page = scan(shard, queue.into(), key.cloned(), start, PAGE_SIZE, RESPONSE_BYTES);
        let (mut found, rest) = page.await?;
        found.retain(|(id, _)| id.0 < end);
        redriven += redrive_page(shard, queue, found).await?;
        next = rest;
    }
    Ok(redriven)
}

async fn redrive_page(shard: &LocalShard, queue: &str, found: Vec<Found>) -> Result<u64> {
    let ids: Vec<_> = found.iter().map(|(id, _)| *id).collect();
    if ids.is_empty() {
        return Ok(0);
    }
    let mut bodies = BodiesBuilder::default();
    for ((_, letter), body) in found.iter().zip(shard.read_bodies(ids.clone()).await?) {
        let body = body.map_err(|damage| damaged(letter.id, &damage))?;
        bodies.push(|copy| copy.extend_from_slice(&body));
    }
    shard.command(queue.into(), Command::Redrive(ids, bodies.finish())).await
}

async fn find(shard: &LocalShard, name: &str, id: u64) -> Result<Found> {
    let found = shard.inspect_queue(name.into(), move |queue, _, _| {
        queue.dead().get(queue.dead_letter_id(id)).map(|letter| describe(queue, letter))
    });
    found.await?.ok_or_else(|| {
        let message = format!("queue {name:?} has no dead letter {id}: see `keylane dead list`");
        Refusal::new(Code::NotFound, message).into()
    })
}

/// Collects dead letters from the id `start` on, until there are `size` or their bodies reach `most_bytes`. Also
/// returns the id to continue from.
async fn scan(
    shard: &LocalShard,
    queue: String,
    key: Option<String>,
    start: u64,
    size: usize,
    most_bytes: usize,
) -> Result<(Vec<Found>, Option<u64>)> {
    let page = shard.inspect_queue(queue, move |queue, _, _| {
        let (mut found, mut bytes) = (Vec::new(), 0);
        for (visited, (id, letter)) in queue.dead().starting_at(EventId(start)).enumerate() {
            if found.len() == size || bytes >= most_bytes || visited == page::STEP {
                return (found, Some(id.0));
            }
            if key.as_deref().is_none_or(|key| letter.key == key) {
                bytes += letter.slot.size() as usize;
                found.push(describe(queue, letter));
            }
        }
        (found, None)
    });
    page.await
}

fn describe(queue: &ledger::Queue, letter: &ledger::DeadLetter) -> Found {
    let described = DeadLetter {
        key: letter.key.to_string(),
        id: queue.external_id(letter.slot.id()),
        attempts: letter.attempts,
        reason: letter.reason.to_string(),
        dead_time: Some(field::timestamp(letter.died)),
        bytes: letter.slot.size(),
    };
    (letter.slot.id(), described)
}
