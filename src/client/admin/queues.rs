//! The methods of [`Admin`] for queues, keys, workers and dead letters.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;

use super::{Admin, Pages};
use crate::{
    Error,
    client::to_wire,
    proto::{dead_letter_selection::Which, *},
};

/// Which dead letters to redrive or purge.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum DeadLetters {
    /// The dead letter with this id.
    Id(u64),
    /// The dead letters of this key.
    Key(String),
    /// All of the queue's dead letters.
    All,
}

impl DeadLetters {
    fn into_wire(self) -> Option<DeadLetterSelection> {
        let which = match self {
            Self::Id(id) => Which::Id(id),
            Self::Key(key) => Which::Key(key),
            Self::All => Which::All(true),
        };
        Some(DeadLetterSelection { which: Some(which) })
    }
}

type Result<T> = std::result::Result<T, Error>;

impl Admin {
    /// Creates a queue. Pass the settings that differ from the defaults: `&[("lease_timeout", "10s")]`.
    pub async fn create_queue(&self, queue: &str, settings: &[(&str, &str)]) -> Result<Queue> {
        let request = CreateQueueRequest { queue: queue.into(), settings: to_map(settings) };
        Ok(self.call_once(request).await?.queue.unwrap_or_default())
    }

    /// Changes settings while the queue runs. The value `"default"` resets a setting.
    pub async fn update_queue(&self, queue: &str, settings: &[(&str, &str)]) -> Result<Queue> {
        let request = UpdateQueueRequest { queue: queue.into(), settings: to_map(settings) };
        Ok(self.call(request).await?.queue.unwrap_or_default())
    }

    /// Returns a queue's settings and statistics. Fails if one of its shards cannot be reached.
    pub async fn queue(&self, queue: &str) -> Result<Queue> {
        let request = GetQueueRequest { queue: queue.into(), partial: false };
        Ok(self.call(request).await?.queue.unwrap_or_default())
    }

    /// Like [`queue`](Self::queue), but leaves out the shards that cannot be reached.
    pub async fn partial_queue(&self, queue: &str) -> Result<Queue> {
        let request = GetQueueRequest { queue: queue.into(), partial: true };
        Ok(self.call(request).await?.queue.unwrap_or_default())
    }

    /// Lists all queues, sorted by name.
    pub fn queues(&self) -> Pages<Queue> {
        self.list(ListQueuesRequest::default())
    }

    /// Deletes a queue and everything in it.
    pub async fn delete_queue(&self, queue: &str) -> Result<()> {
        self.call_once(DeleteQueueRequest { queue: queue.into() }).await.map(drop)
    }

    /// Stops deliveries. Pushes and acks are still accepted.
    pub async fn pause_queue(&self, queue: &str) -> Result<()> {
        self.call(PauseQueueRequest { queue: queue.into() }).await.map(drop)
    }

    /// Resumes deliveries after a pause, or after a throttle of the whole queue.
    pub async fn resume_queue(&self, queue: &str) -> Result<()> {
        self.call(ResumeQueueRequest { queue: queue.into() }).await.map(drop)
    }

    /// Deletes every unfinished event and timer, and returns the number of events.
    pub async fn purge_queue(&self, queue: &str) -> Result<u64> {
        Ok(self.call_once(PurgeQueueRequest { queue: queue.into() }).await?.purged)
    }

    /// Reads unfinished events without leasing them: those of one key, or of each key in turn.
    pub fn peek(&self, queue: &str, key: Option<&str>) -> Pages<StoredEvent> {
        self.list(PeekRequest { queue: queue.into(), key: key.map(Into::into), ..<_>::default() })
    }

    /// Returns a key's status, backlog and state.
    pub async fn key(&self, queue: &str, key: &str) -> Result<Key> {
        let request = GetKeyRequest { queue: queue.into(), key: key.into() };
        Ok(self.call(request).await?.key.unwrap_or_default())
    }

    /// Lists the keys that have unfinished events, state or a ban, in no particular order.
    pub fn keys(&self, queue: &str, status: Option<KeyStatus>) -> Pages<Key> {
        self.list(list_keys(queue, status))
    }

    /// Returns the `count` keys with the most events or the oldest events. The limit is 1,000.
    pub async fn top_keys(
        &self,
        queue: &str,
        status: Option<KeyStatus>,
        order: KeyOrder,
        count: u32,
    ) -> Result<Vec<Key>> {
        let request =
            ListKeysRequest { order: order.into(), page_size: count, ..list_keys(queue, status) };
        Ok(self.call(request).await?.keys)
    }

    /// Retries a key that is held or backing off now. Returns false if it was neither.
    pub async fn resume_key(&self, queue: &str, key: &str) -> Result<bool> {
        let request = ResumeKeyRequest { queue: queue.into(), key: key.into(), all: false };
        Ok(self.call(request).await?.resumed > 0)
    }

    /// Retries every held key now, and returns their number.
    pub async fn resume_all_keys(&self, queue: &str) -> Result<u64> {
        let request = ResumeKeyRequest { queue: queue.into(), key: String::new(), all: true };
        Ok(self.call(request).await?.resumed)
    }

    /// Moves a key's first event, if it has one, to the dead letters. Returns that event's id.
    pub async fn skip_key(&self, queue: &str, key: &str) -> Result<Option<u64>> {
        let request = SkipKeyRequest { queue: queue.into(), key: key.into(), id: None };
        Ok(Some(self.call_once(request).await?.id).filter(|id| *id != 0))
    }

    /// Moves a key's first event to the dead letters only if it has this id, and returns whether it
    /// did. Unlike [`skip_key`](Self::skip_key), this is safe to call twice.
    pub async fn skip_event(&self, queue: &str, key: &str, id: u64) -> Result<bool> {
        let request = SkipKeyRequest { queue: queue.into(), key: key.into(), id: Some(id) };
        Ok(self.call_once(request).await?.id != 0)
    }

    /// Replaces the payload of a key's first event, which must have this id, and resumes the key.
    /// The event keeps its id, its place, its type and its headers. Fails while the key is in a
    /// handler.
    ///
    /// ```no_run
    /// # async fn example(admin: keylane::Admin) -> Result<(), keylane::Error> {
    /// let held = admin.key("orders", "acme").await?;
    /// admin.replace_event("orders", "acme", held.first_id, r#"{"total": 42}"#).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn replace_event(
        &self,
        queue: &str,
        key: &str,
        id: u64,
        payload: impl Into<Bytes>,
    ) -> Result<()> {
        let (queue, key, payload) = (queue.into(), key.into(), payload.into());
        self.call(ReplaceEventRequest { queue, key, id, payload, ..<_>::default() }).await.map(drop)
    }

    /// Deletes a key's unfinished events and timers, and returns the number of events.
    pub async fn purge_key(&self, queue: &str, key: &str) -> Result<u64> {
        Ok(self.call_once(PurgeKeyRequest { queue: queue.into(), key: key.into() }).await?.purged)
    }

    /// Refuses a key's pushes for `duration`, or with `None` until it is unbanned.
    pub async fn ban_key(&self, queue: &str, key: &str, duration: Option<Duration>) -> Result<()> {
        let duration = duration.map(to_wire);
        self.call(BanKeyRequest { queue: queue.into(), key: key.into(), duration }).await.map(drop)
    }

    /// Accepts a key's pushes again.
    pub async fn unban_key(&self, queue: &str, key: &str) -> Result<()> {
        self.call(UnbanKeyRequest { queue: queue.into(), key: key.into() }).await.map(drop)
    }

    /// Assigns a key to a worker. If the key is leased, it moves when that lease ends.
    pub async fn move_key(&self, queue: &str, key: &str, worker: &str) -> Result<()> {
        let (queue, key, worker) = (queue.into(), key.into(), worker.into());
        self.call(MoveKeyRequest { queue, key, worker }).await.map(drop)
    }

    /// Clears a key's state, and ends its lease if it has one.
    pub async fn clear_key_state(&self, queue: &str, key: &str) -> Result<()> {
        let request = ClearKeyStateRequest { queue: queue.into(), key: key.into() };
        self.call_once(request).await.map(drop)
    }

    /// Lists which worker each key is assigned to, optionally for only one worker or one key.
    pub fn assignments(
        &self,
        queue: &str,
        worker: Option<&str>,
        key: Option<&str>,
    ) -> Pages<Assignment> {
        let (worker, key) = (worker.unwrap_or_default().into(), key.unwrap_or_default().into());
        self.list(ListAssignmentsRequest { queue: queue.into(), worker, key, ..<_>::default() })
    }

    /// Lists a queue's workers.
    pub fn workers(&self, queue: &str) -> Pages<Worker> {
        self.list(ListWorkersRequest { queue: queue.into(), ..<_>::default() })
    }

    /// Asks every worker with this name to finish the events that it has started, and then leave.
    pub async fn drain_worker(&self, queue: &str, worker: &str) -> Result<()> {
        let request = DrainWorkerRequest { queue: queue.into(), worker: worker.into() };
        self.call_once(request).await.map(drop)
    }

    /// Disconnects every worker with this name, and ends its leases now.
    pub async fn evict_worker(&self, queue: &str, worker: &str) -> Result<()> {
        let request = EvictWorkerRequest { queue: queue.into(), worker: worker.into() };
        self.call_once(request).await.map(drop)
    }

    /// Lists dead letters without their payloads, optionally for only one key.
    pub fn dead_letters(&self, queue: &str, key: Option<&str>) -> Pages<DeadLetter> {
        let key = key.map(Into::into);
        self.list(ListDeadLettersRequest { queue: queue.into(), key, ..<_>::default() })
    }

    /// Returns one dead letter and its event.
    pub async fn dead_letter(&self, queue: &str, id: u64) -> Result<(DeadLetter, StoredEvent)> {
        let found = self.call(GetDeadLetterRequest { queue: queue.into(), id }).await?;
        Ok((found.dead_letter.unwrap_or_default(), found.event.unwrap_or_default()))
    }

    /// Puts dead letters back at the tails of their lanes, and returns their number.
    pub async fn redrive_dead_letters(&self, queue: &str, which: DeadLetters) -> Result<u64> {
        let (queue, selection) = (queue.into(), which.into_wire());
        Ok(self.call_once(RedriveDeadLettersRequest { queue, selection }).await?.redriven)
    }

    /// Deletes dead letters, and returns their number.
    pub async fn purge_dead_letters(&self, queue: &str, which: DeadLetters) -> Result<u64> {
        let (queue, selection) = (queue.into(), which.into_wire());
        Ok(self.call_once(PurgeDeadLettersRequest { queue, selection }).await?.purged)
    }

    /// Lists each shard's highest stored [position](crate::Event::position) for the sources whose
    /// names start with `prefix`. If every shard has one, a connector can resume after the lowest.
    pub fn sources(&self, queue: &str, prefix: &str) -> Pages<Source> {
        let (queue, prefix) = (queue.into(), prefix.into());
        self.list(ListSourcesRequest { queue, prefix, ..<_>::default() })
    }
}

pub(super) fn to_map(settings: &[(&str, &str)]) -> BTreeMap<String, String> {
    settings.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

fn list_keys(queue: &str, status: Option<KeyStatus>) -> ListKeysRequest {
    let status = status.unwrap_or_default().into();
    ListKeysRequest { queue: queue.into(), status, ..<_>::default() }
}
