//! Looking at dead letters, and putting them back.

use super::super::field;
use super::events::{Found, damaged, stored_event};
use super::{Admin, page};
use crate::ledger::{Code, DeadLetter, EventId, Queue, Refusal};
use crate::limits::{PAGE_SIZE, RESPONSE_BYTES};
use crate::proto::{self, dead_letter_selection::Which};
use crate::shard::{Command, DeadSelection};
use crate::storage::BodiesBuilder;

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
        let (dead_letters, next) = page.await?;
        Ok(proto::ListDeadLettersResponse { dead_letters, next_page_token: page::token(next) })
    }

    pub(super) async fn dead_letter(
        &self,
        queue: String,
        id: EventId,
    ) -> Result<proto::GetDeadLetterResponse, Refusal> {
        let letter = self.find_dead_letter(queue, id).await?;
        let body = self.read(vec![id]).await?.remove(0).map_err(|damage| damaged(id, &damage))?;
        let event =
            stored_event(Found { key: letter.key.clone(), id, attempt: letter.attempts }, body)?;
        Ok(proto::GetDeadLetterResponse { dead_letter: Some(letter), event: Some(event) })
    }

    pub(super) async fn redrive(
        &self,
        queue: String,
        selection: DeadSelection,
    ) -> Result<u64, Refusal> {
        let key = match selection {
            DeadSelection::Id(id) => {
                return self
                    .redrive_some(&queue, vec![self.find_dead_letter(queue.clone(), id).await?])
                    .await;
            }
            DeadSelection::Key(key) => Some(key),
            DeadSelection::All => None,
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
            letters.retain(|letter| letter.id < end);
            redriven += self.redrive_some(&queue, letters).await?;
            next = rest;
        }
        Ok(redriven)
    }

    pub(super) async fn purge_dead(
        &self,
        queue: String,
        selection: DeadSelection,
    ) -> Result<u64, Refusal> {
        if let DeadSelection::Id(id) = selection {
            self.find_dead_letter(queue.clone(), id).await?;
        }
        self.command(queue, Command::PurgeDead(selection)).await
    }

    async fn redrive_some(
        &self,
        queue: &str,
        letters: Vec<proto::DeadLetter>,
    ) -> Result<u64, Refusal> {
        let ids: Vec<_> = letters.iter().map(|letter| EventId(letter.id)).collect();
        if ids.is_empty() {
            return Ok(0);
        }
        let mut bodies = BodiesBuilder::default();
        for (id, body) in ids.iter().zip(self.read(ids.clone()).await?) {
            let body = body.map_err(|damage| damaged(*id, &damage))?;
            bodies.push(|copy| copy.extend_from_slice(&body));
        }
        self.command(queue.to_owned(), Command::Redrive(ids, bodies.finish())).await
    }

    async fn find_dead_letter(
        &self,
        queue: String,
        id: EventId,
    ) -> Result<proto::DeadLetter, Refusal> {
        self.look(queue, move |queue, _, _| {
            let message = || {
                format!(
                    "queue {:?} has no dead letter {}: see `keylane dead list`",
                    queue.name(),
                    id.0
                )
            };
            queue
                .dead()
                .get(id)
                .map(describe)
                .ok_or_else(|| Refusal::new(Code::NotFound, message()))
        })
        .await
    }
}

pub(super) fn selection(
    selection: Option<proto::DeadLetterSelection>,
) -> Result<DeadSelection, Refusal> {
    match selection.and_then(|selection| selection.which) {
        Some(Which::Id(id)) => Ok(DeadSelection::Id(EventId(id))),
        Some(Which::Key(key)) => field::key(&key).map(|()| DeadSelection::Key(key)),
        Some(Which::All(true)) => Ok(DeadSelection::All),
        Some(Which::All(false)) | None => {
            Err(Refusal::invalid("no dead letters are selected: give an id, a key, or all"))
        }
    }
}

/// Dead letters from the id `start` on, until there are `size` or their bodies reach `most_bytes`; and where to go on.
fn find(
    queue: &Queue,
    key: Option<&str>,
    start: u64,
    size: usize,
    most_bytes: usize,
) -> (Vec<proto::DeadLetter>, Option<u64>) {
    let (mut found, mut bytes) = (Vec::new(), 0);
    for (looked_at, (id, letter)) in queue.dead().starting_at(EventId(start)).enumerate() {
        if found.len() == size || bytes >= most_bytes || looked_at == page::LOOK {
            return (found, Some(id.0));
        }
        if key.is_none_or(|key| letter.key == key) {
            bytes += letter.slot.size() as usize;
            found.push(describe(letter));
        }
    }
    (found, None)
}

fn describe(letter: &DeadLetter) -> proto::DeadLetter {
    proto::DeadLetter {
        key: letter.key.to_string(),
        id: letter.slot.id().0,
        attempts: letter.attempts,
        reason: letter.reason.to_string(),
        dead_time: Some(field::timestamp(letter.died)),
        bytes: letter.slot.size(),
    }
}
