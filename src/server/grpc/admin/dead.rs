//! Looking at dead letters, and putting them back.

use keylane_core::ledger::{Code, DeadLetter, EventId, Queue, Refusal};
use keylane_core::limits::{PAGE_SIZE, RESPONSE_BYTES};
use keylane_core::shard::{Command, DeadSelection};
use keylane_storage::BodiesBuilder;

use super::super::field;
use super::events::{Found, damaged, stored_event};
use super::{Admin, page};
use crate::proto::{self, dead_letter_selection::Which};

impl Admin {
    pub(super) async fn dead_letters(
        &self,
        request: proto::ListDeadLettersRequest,
    ) -> Result<proto::ListDeadLettersResponse, Refusal> {
        let proto::ListDeadLettersRequest { queue, key, page_size, page_token } = request;
        let (start, size) = (page::position(&page_token)?, page::size(page_size));
        let page = self.look(queue, move |queue, _, _| {
            Ok(find(queue, key.as_deref(), start, size, usize::MAX))
        });
        let (letters, next) = page.await?;
        let dead_letters = letters.into_iter().map(|(_, letter)| letter).collect();
        Ok(proto::ListDeadLettersResponse { dead_letters, next_page_token: page::token(next) })
    }

    pub(super) async fn dead_letter(
        &self,
        queue: String,
        external_id: u64,
    ) -> Result<proto::GetDeadLetterResponse, Refusal> {
        let (id, letter) = self.find_dead_letter(queue, external_id).await?;
        let body =
            self.read(vec![id]).await?.remove(0).map_err(|damage| damaged(external_id, &damage))?;
        let found = Found { key: letter.key.clone(), id, external_id, attempt: letter.attempts };
        let event = stored_event(found, body)?;
        Ok(proto::GetDeadLetterResponse { dead_letter: Some(letter), event: Some(event) })
    }

    pub(super) async fn redrive(
        &self,
        queue: String,
        selection: Option<proto::DeadLetterSelection>,
    ) -> Result<u64, Refusal> {
        let key = match which(selection)? {
            Which::Id(id) => {
                let letter = self.find_dead_letter(queue.clone(), id).await?;
                return self.redrive_some(&queue, vec![letter]).await;
            }
            Which::Key(key) => Some(key),
            Which::All(_) => None,
        };
        // One that dies again meanwhile has a new id, beyond this, so it is not redriven twice.
        let end = self.shard.inspect(|view| Ok(view.ledger.next_id().0)).await?;
        let (mut redriven, mut next) = (0, Some(0));
        while let Some(start) = next.filter(|start| *start < end) {
            let key = key.clone();
            let page = self.look(queue.clone(), move |queue, _, _| {
                Ok(find(queue, key.as_deref(), start, PAGE_SIZE, RESPONSE_BYTES))
            });
            let (mut letters, rest) = page.await?;
            letters.retain(|(id, _)| id.0 < end);
            redriven += self.redrive_some(&queue, letters).await?;
            next = rest;
        }
        Ok(redriven)
    }

    pub(super) async fn purge_dead(
        &self,
        queue: String,
        selection: Option<proto::DeadLetterSelection>,
    ) -> Result<u64, Refusal> {
        let selection = match which(selection)? {
            Which::Id(id) => DeadSelection::Id(self.find_dead_letter(queue.clone(), id).await?.0),
            Which::Key(key) => DeadSelection::Key(key),
            Which::All(_) => DeadSelection::All,
        };
        self.command(queue, Command::PurgeDead(selection)).await
    }

    async fn redrive_some(&self, queue: &str, letters: Vec<Letter>) -> Result<u64, Refusal> {
        let ids: Vec<_> = letters.iter().map(|(id, _)| *id).collect();
        if ids.is_empty() {
            return Ok(0);
        }
        let mut bodies = BodiesBuilder::default();
        for ((_, letter), body) in letters.iter().zip(self.read(ids.clone()).await?) {
            let body = body.map_err(|damage| damaged(letter.id, &damage))?;
            bodies.push(|copy| copy.extend_from_slice(&body));
        }
        self.command(queue.to_owned(), Command::Redrive(ids, bodies.finish())).await
    }

    async fn find_dead_letter(&self, queue: String, id: u64) -> Result<Letter, Refusal> {
        self.look(queue, move |queue, _, _| {
            let letter =
                queue.dead().get(queue.partition().local_id(id)).map(|it| describe(queue, it));
            letter.ok_or_else(|| {
                let name = queue.name();
                let message =
                    format!("queue {name:?} has no dead letter {id}: see `keylane dead list`");
                Refusal::new(Code::NotFound, message)
            })
        })
        .await
    }
}

/// With its id on this shard.
type Letter = (EventId, proto::DeadLetter);

fn which(selection: Option<proto::DeadLetterSelection>) -> Result<Which, Refusal> {
    match selection.and_then(|selection| selection.which) {
        Some(Which::Key(key)) => field::key(&key).map(|()| Which::Key(key)),
        Some(Which::All(false)) | None => {
            Err(Refusal::invalid("no dead letters are selected: give an id, a key, or all"))
        }
        Some(which) => Ok(which),
    }
}

/// Dead letters from the id `start` on, until there are `size` or their bodies reach `most_bytes`; and where to go on.
fn find(
    queue: &Queue,
    key: Option<&str>,
    start: u64,
    size: usize,
    most_bytes: usize,
) -> (Vec<Letter>, Option<u64>) {
    let (mut found, mut bytes) = (Vec::new(), 0);
    for (looked_at, (id, letter)) in queue.dead().starting_at(EventId(start)).enumerate() {
        if found.len() == size || bytes >= most_bytes || looked_at == page::LOOK {
            return (found, Some(id.0));
        }
        if key.is_none_or(|key| letter.key == key) {
            bytes += letter.slot.size() as usize;
            found.push(describe(queue, letter));
        }
    }
    (found, None)
}

fn describe(queue: &Queue, letter: &DeadLetter) -> Letter {
    let described = proto::DeadLetter {
        key: letter.key.to_string(),
        id: queue.partition().external_id(letter.slot.id()),
        attempts: letter.attempts,
        reason: letter.reason.to_string(),
        dead_time: Some(field::timestamp(letter.died)),
        bytes: letter.slot.size(),
    };
    (letter.slot.id(), described)
}
