//! Events whose payloads an operator has replaced.
//!
//! An event's id is normally also the id of its body. A replacement is a new body with an id of its own, and
//! [`Ledger::body_of`] finds it. Nothing is removed here when an event is finished, so other events pay nothing
//! for this. An entry that is left behind is harmless, because ids are never used again. Such entries are dropped
//! from checkpoints, and when their room is needed.

use std::collections::BTreeMap;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::{Code, EventId, EventRef, Key, LaneId, Ledger, Queue, QueueId, Refusal, Wait};
use crate::limits::REPLACED_EVENTS;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Replacement {
    queue: QueueId,
    key: CompactString,
    body: EventId,
}

/// The replacement of each such event, by the event's id.
#[derive(Default)]
pub(super) struct Replacements(pub(super) BTreeMap<EventId, Replacement>);

impl Replacements {
    /// The id of the body that replaces this event's, or else the event's own id.
    #[inline]
    pub fn body_of(&self, event: EventId) -> EventId {
        self.0.get(&event).map_or(event, |replacement| replacement.body)
    }
}

impl Ledger {
    /// A copy without the entries of events that are gone.
    pub(super) fn live_replacements(&self) -> Replacements {
        let live = self.replacements.0.iter().filter(|(id, Replacement { queue, key, .. })| {
            self.queue(*queue).is_some_and(|queue| {
                let lane = queue.lanes.find(Key::Named(key));
                lane.is_some_and(|lane| queue.lanes[lane].contains(**id))
                    || queue.dead.get(**id).is_some()
            })
        });
        Replacements(live.map(|(id, replacement)| (*id, replacement.clone())).collect())
    }

    /// Gives a key's first event the body with this id and size, and all of its attempts.
    ///
    /// The queue's limits on size do not apply, because a held key is often full.
    pub(super) fn replace_body(
        &mut self,
        queue_id: QueueId,
        (key, id): (&str, EventId),
        (body, size): (EventId, u32),
        touched: &mut Vec<LaneId>,
    ) -> Result<(), Refusal> {
        if self.replacements.0.len() >= REPLACED_EVENTS {
            self.replacements = self.live_replacements();
        }
        let has_room =
            self.replacements.0.len() < REPLACED_EVENTS || self.replacements.0.contains_key(&id);
        let queue = self.existing(queue_id)?;
        // The lane waits for this record even if it is refused.
        touched.extend(queue.lanes.find(Key::Named(key)));
        let (lane, event) = queue.find_first(key, queue.external_id(id))?;
        if !has_room {
            let message = format!(
                "this shard has {REPLACED_EVENTS} replaced events, which is its limit: let workers finish some, or \
                 purge those among the dead letters"
            );
            return Err(Refusal { retry_after: None, ..Refusal::new(Code::ServerFull, message) });
        }
        queue.lanes.edit(lane, |lane| {
            lane.resize_first(event.priority, size);
            lane.edit(|extra| {
                if let Some(retry) = &mut extra.retry_state {
                    (retry.own_failures, retry.shared_losses, retry.wait) = (0, 0, Wait::None);
                }
            });
        });
        self.replacements.0.insert(id, Replacement { queue: queue_id, key: key.into(), body });
        Ok(())
    }
}

impl Queue {
    /// Finds a key's first event, which must have this external id.
    pub fn find_first(&self, key: &str, external_id: u64) -> Result<(LaneId, EventRef), Refusal> {
        let lane = self.lanes.find(Key::Named(key));
        let first = lane
            .and_then(|lane| Some((lane, self.lanes[lane].events(self.settings.order).next()?.0)));
        let id_of = |event: EventRef| self.external_id(event.id);
        let instead = match first {
            Some((lane, event)) if id_of(event) == external_id => return Ok((lane, event)),
            Some((_, event)) => format!("whose first is event {}", id_of(event)),
            None => "which has no unfinished events".into(),
        };
        let message = format!(
            "event {external_id} is not the first event of key {key:?}, {instead}: see `keylane key show`"
        );
        Err(Refusal::new(Code::NotFound, message))
    }
}
