//! Inspecting and steering queues: [`Admin`], and the types that it answers with.

use std::{collections::BTreeMap, time::Duration};

use keylane_core::limits::PAGE_SIZE;

use super::{Client, Error, ErrorKind, to_wire};
pub use super::{history::HistoryFilter, pages::Pages};
use crate::proto::{
    self as pb, admin_service_client::AdminServiceClient, dead_letter_selection::Which,
};
pub use crate::proto::{
    Assignment, DeadLetter, GetClusterResponse as Cluster, HistoryEntry, Key, KeyLease, KeyOrder,
    KeyStatus, ListShardsResponse as Pool, Member, Minute, Queue, QueueCounters, Shard, ShardMove,
    Source, StoredEvent, Worker, WorkerStatus, member::Role,
};

/// The operator's calls. Made by [`Client::admin`], and cheap to clone.
///
/// A call that is safe to repeat is repeated at the next server when one is unavailable. One that is
/// not, such as a purge or a skip, is sent once: see [`Error::fate_unknown`].
#[derive(Clone, Debug)]
pub struct Admin {
    pub(super) client: Client,
}

/// Which dead letters to redrive or purge.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum DeadLetters {
    /// The one with this id.
    Id(u64),
    /// Those of this key.
    Key(String),
    /// All of the queue's.
    All,
}

/// Sends a request, for as many times as it takes.
macro_rules! call {
    ($admin:expr, $method:ident, $request:expr) => {{
        let request = $request;
        let call = |transport| {
            let request = request.clone();
            async move { AdminServiceClient::new(transport).$method(request).await }
        };
        $admin.client.call(call).await
    }};
}

/// Sends a request that would do harm, or fail, if it took effect twice.
macro_rules! call_once {
    ($admin:expr, $method:ident, $request:expr) => {{
        let request = $request;
        $admin.find_server(&request.queue).await?;
        let call = |transport| async { AdminServiceClient::new(transport).$method(request).await };
        let answer = $admin.client.call_once(call).await?;
        answer.map_err(|error| if error.is_outage() { error.with_unknown_fate() } else { error })
    }};
}

/// Lists the `$items` of a request's pages.
macro_rules! pages {
    ($admin:expr, $method:ident, $items:ident, $request:ident { $($field:ident: $value:expr),* }) => {{
        let admin = $admin.clone();
        let first =
            pb::$request { $($field: $value,)* page_size: PAGE_SIZE as u32, page_token: String::new() };
        Pages::new(move |page_token| {
            let (admin, request) = (admin.clone(), pb::$request { page_token, ..first.clone() });
            async move {
                let page = call!(admin, $method, request)?;
                Ok((page.$items, page.next_page_token))
            }
        })
    }};
}

impl Admin {
    /// Creates a queue with the settings that differ from the defaults: `&[("lease_timeout", "10s")]`.
    pub async fn create_queue(
        &self,
        queue: &str,
        settings: &[(&str, &str)],
    ) -> Result<Queue, Error> {
        let request = pb::CreateQueueRequest { queue: queue.into(), settings: owned(settings) };
        Ok(call_once!(self, create_queue, request)?.queue.unwrap_or_default())
    }

    /// Changes settings while the queue runs. The value `"default"` resets one.
    pub async fn update_queue(
        &self,
        queue: &str,
        settings: &[(&str, &str)],
    ) -> Result<Queue, Error> {
        let request = pb::UpdateQueueRequest { queue: queue.into(), settings: owned(settings) };
        Ok(call!(self, update_queue, request)?.queue.unwrap_or_default())
    }

    /// A queue's settings and figures. It fails if one of its shards cannot be reached.
    pub async fn queue(&self, queue: &str) -> Result<Queue, Error> {
        self.get_queue(queue, false).await
    }

    /// Like [`queue`](Self::queue), but leaves out the shards that cannot be reached.
    pub async fn partial_queue(&self, queue: &str) -> Result<Queue, Error> {
        self.get_queue(queue, true).await
    }

    async fn get_queue(&self, queue: &str, partial: bool) -> Result<Queue, Error> {
        let request = pb::GetQueueRequest { queue: queue.into(), partial };
        Ok(call!(self, get_queue, request)?.queue.unwrap_or_default())
    }

    /// Every queue, by name.
    pub fn queues(&self) -> Pages<Queue> {
        pages!(self, list_queues, queues, ListQueuesRequest {})
    }

    /// Destroys a queue and all that is in it.
    pub async fn delete_queue(&self, queue: &str) -> Result<(), Error> {
        call_once!(self, delete_queue, pb::DeleteQueueRequest { queue: queue.into() }).map(drop)
    }

    /// Stops deliveries. Pushes and acks go on.
    pub async fn pause_queue(&self, queue: &str) -> Result<(), Error> {
        call!(self, pause_queue, pb::PauseQueueRequest { queue: queue.into() }).map(drop)
    }

    /// Lets deliveries go on.
    pub async fn resume_queue(&self, queue: &str) -> Result<(), Error> {
        call!(self, resume_queue, pb::ResumeQueueRequest { queue: queue.into() }).map(drop)
    }

    /// Destroys every unfinished event, and says how many there were.
    pub async fn purge_queue(&self, queue: &str) -> Result<u64, Error> {
        Ok(call_once!(self, purge_queue, pb::PurgeQueueRequest { queue: queue.into() })?.purged)
    }

    /// Reads unfinished events without leasing them: one key's, or lane after lane.
    pub fn peek(&self, queue: &str, key: Option<&str>) -> Pages<StoredEvent> {
        pages!(self, peek, events, PeekRequest { queue: queue.into(), key: key.map(Into::into) })
    }

    /// What a key is waiting for, and its state.
    pub async fn key(&self, queue: &str, key: &str) -> Result<Key, Error> {
        let request = pb::GetKeyRequest { queue: queue.into(), key: key.into() };
        Ok(call!(self, get_key, request)?.key.unwrap_or_default())
    }

    /// Keys with unfinished events, state or a ban, in no particular order.
    pub fn keys(&self, queue: &str, status: Option<KeyStatus>) -> Pages<Key> {
        let status = status.unwrap_or_default().into();
        pages!(
            self,
            list_keys,
            keys,
            ListKeysRequest { queue: queue.into(), status: status, order: 0 }
        )
    }

    /// The `count` deepest or oldest keys, up to 1,000.
    pub async fn top_keys(
        &self,
        queue: &str,
        status: Option<KeyStatus>,
        order: KeyOrder,
        count: u32,
    ) -> Result<Vec<Key>, Error> {
        let request = pb::ListKeysRequest {
            queue: queue.into(),
            status: status.unwrap_or_default().into(),
            order: order.into(),
            page_size: count,
            page_token: String::new(),
        };
        Ok(call!(self, list_keys, request)?.keys)
    }

    /// Tries a key that is held or backing off again now, and says whether it was either.
    pub async fn resume_key(&self, queue: &str, key: &str) -> Result<bool, Error> {
        let request = pb::ResumeKeyRequest { queue: queue.into(), key: key.into(), all: false };
        Ok(call!(self, resume_key, request)?.resumed > 0)
    }

    /// Tries every held key again now, and says how many there were.
    pub async fn resume_all_keys(&self, queue: &str) -> Result<u64, Error> {
        let request = pb::ResumeKeyRequest { queue: queue.into(), key: String::new(), all: true };
        Ok(call!(self, resume_key, request)?.resumed)
    }

    /// Sends a key's first event, if it has one, to the dead letters, and gives its id.
    pub async fn skip_key(&self, queue: &str, key: &str) -> Result<Option<u64>, Error> {
        let request = pb::SkipKeyRequest { queue: queue.into(), key: key.into(), id: None };
        let id = call_once!(self, skip_key, request)?.id;
        Ok((id != 0).then_some(id))
    }

    /// Sends a key's first event to the dead letters only if it has this id, and says whether it
    /// did. Unlike [`skip_key`](Self::skip_key), it does no harm when it is called twice.
    pub async fn skip_event(&self, queue: &str, key: &str, id: u64) -> Result<bool, Error> {
        let request = pb::SkipKeyRequest { queue: queue.into(), key: key.into(), id: Some(id) };
        Ok(call_once!(self, skip_key, request)?.id != 0)
    }

    /// Destroys a key's unfinished events, and says how many there were.
    pub async fn purge_key(&self, queue: &str, key: &str) -> Result<u64, Error> {
        let request = pb::PurgeKeyRequest { queue: queue.into(), key: key.into() };
        Ok(call_once!(self, purge_key, request)?.purged)
    }

    /// Refuses a key's pushes for a time, or until it is unbanned.
    pub async fn ban_key(
        &self,
        queue: &str,
        key: &str,
        duration: Option<Duration>,
    ) -> Result<(), Error> {
        let duration = duration.map(to_wire);
        let request = pb::BanKeyRequest { queue: queue.into(), key: key.into(), duration };
        call!(self, ban_key, request).map(drop)
    }

    /// Accepts a key's pushes again.
    pub async fn unban_key(&self, queue: &str, key: &str) -> Result<(), Error> {
        let request = pb::UnbanKeyRequest { queue: queue.into(), key: key.into() };
        call!(self, unban_key, request).map(drop)
    }

    /// Assigns a key to a worker. A lease that is out runs to its end first.
    pub async fn move_key(&self, queue: &str, key: &str, worker: &str) -> Result<(), Error> {
        let request =
            pb::MoveKeyRequest { queue: queue.into(), key: key.into(), worker: worker.into() };
        call!(self, move_key, request).map(drop)
    }

    /// Clears a key's state, ending its lease if it has one.
    pub async fn clear_key_state(&self, queue: &str, key: &str) -> Result<(), Error> {
        let request = pb::ClearKeyStateRequest { queue: queue.into(), key: key.into() };
        call_once!(self, clear_key_state, request).map(drop)
    }

    /// Which worker each key belongs to: all, or only one worker's or one key's.
    pub fn assignments(
        &self,
        queue: &str,
        worker: Option<&str>,
        key: Option<&str>,
    ) -> Pages<Assignment> {
        let (worker, key) = (worker.unwrap_or_default(), key.unwrap_or_default());
        pages!(
            self,
            list_assignments,
            assignments,
            ListAssignmentsRequest { queue: queue.into(), worker: worker.into(), key: key.into() }
        )
    }

    /// A queue's workers.
    pub fn workers(&self, queue: &str) -> Pages<Worker> {
        pages!(self, list_workers, workers, ListWorkersRequest { queue: queue.into() })
    }

    /// Asks every worker of this name to finish what it has started and leave.
    pub async fn drain_worker(&self, queue: &str, worker: &str) -> Result<(), Error> {
        let request = pb::DrainWorkerRequest { queue: queue.into(), worker: worker.into() };
        call_once!(self, drain_worker, request).map(drop)
    }

    /// Disconnects every worker of this name, and ends its leases now.
    pub async fn evict_worker(&self, queue: &str, worker: &str) -> Result<(), Error> {
        let request = pb::EvictWorkerRequest { queue: queue.into(), worker: worker.into() };
        call_once!(self, evict_worker, request).map(drop)
    }

    /// Dead letters by id, without payloads: all, or one key's.
    pub fn dead_letters(&self, queue: &str, key: Option<&str>) -> Pages<DeadLetter> {
        pages!(
            self,
            list_dead_letters,
            dead_letters,
            ListDeadLettersRequest { queue: queue.into(), key: key.map(Into::into) }
        )
    }

    /// One dead letter, with its event.
    pub async fn dead_letter(
        &self,
        queue: &str,
        id: u64,
    ) -> Result<(DeadLetter, StoredEvent), Error> {
        let request = pb::GetDeadLetterRequest { queue: queue.into(), id };
        let found = call!(self, get_dead_letter, request)?;
        Ok((found.dead_letter.unwrap_or_default(), found.event.unwrap_or_default()))
    }

    /// Puts dead letters back at the tails of their lanes, and says how many.
    pub async fn redrive_dead_letters(
        &self,
        queue: &str,
        which: DeadLetters,
    ) -> Result<u64, Error> {
        let request =
            pb::RedriveDeadLettersRequest { queue: queue.into(), selection: select(which) };
        Ok(call_once!(self, redrive_dead_letters, request)?.redriven)
    }

    /// Destroys dead letters, and says how many.
    pub async fn purge_dead_letters(&self, queue: &str, which: DeadLetters) -> Result<u64, Error> {
        let request = pb::PurgeDeadLettersRequest { queue: queue.into(), selection: select(which) };
        Ok(call_once!(self, purge_dead_letters, request)?.purged)
    }

    /// The highest [position](crate::Event::position) that each shard has stored of each source whose
    /// name begins with `prefix`. A copier can go on after the lowest, if every shard has one.
    pub fn sources(&self, queue: &str, prefix: &str) -> Pages<Source> {
        pages!(
            self,
            list_sources,
            sources,
            ListSourcesRequest { queue: queue.into(), prefix: prefix.into() }
        )
    }

    /// Moves to a server that serves, by way of a read. Any answer will do, even a refusal.
    async fn find_server(&self, queue: &str) -> Result<(), Error> {
        match self.queue(queue).await {
            Err(error) if error.is_outage() || error.kind() == ErrorKind::Unauthenticated => {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

fn owned(settings: &[(&str, &str)]) -> BTreeMap<String, String> {
    settings.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

fn select(which: DeadLetters) -> Option<pb::DeadLetterSelection> {
    let which = match which {
        DeadLetters::Id(id) => Which::Id(id),
        DeadLetters::Key(key) => Which::Key(key),
        DeadLetters::All => Which::All(true),
    };
    Some(pb::DeadLetterSelection { which: Some(which) })
}
