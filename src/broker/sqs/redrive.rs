//! SQS's `RedrivePolicy`: an event that has been received too often moves to another queue.
//!
//! As in SQS, the receive that goes over the limit moves the event. It sends the event before it deletes it, with a
//! dedup id, so a crash in between loses nothing, and the next receive's send is dropped as a duplicate.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use keylane_core::limits::HEADERS;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{Kind, Settings, SqsQueue, is_fifo, queue::queue_name, setting, unix_millis};
use crate::{
    broker::{Broker, ClaimAction, ClaimChange, DedupScope, Receive, Received, Right},
    proto as pb,
    wire::{Error, Result, field},
};

/// The header of a moved event that holds its [`Trail`], as JSON.
pub(super) const TRAIL_HEADER: &str = "sqs:trail";
/// How long a receive that does not wait goes on, while all that it finds are events to move.
const SHORT_POLL: Duration = Duration::from_millis(500);
/// The longest that a move waits for a shard to have a leader again, and the pause between its tries.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// What a message keeps when it moves to a dead-letter queue. Times are in milliseconds since the Unix epoch.
#[derive(Serialize, Deserialize)]
pub struct Trail {
    pub message_id: String,
    pub sent: u64,
    pub first_receive: u64,
    /// In all queues together.
    pub receives: u32,
    /// The queue that it was moved from.
    pub source: Option<String>,
}

impl SqsQueue {
    pub fn trail(&self, received: &Received) -> Trail {
        let event = &received.event;
        let pushed = event.push_time.and_then(|time| SystemTime::try_from(time).ok());
        let sent = pushed.map_or(0, unix_millis);
        match event.headers.get(TRAIL_HEADER).map(|json| serde_json::from_str::<Trail>(json)) {
            Some(Ok(earlier)) => Trail {
                // SQS resets this time in a FIFO queue only.
                sent: if self.kind == Kind::Fifo { sent } else { earlier.sent },
                receives: earlier.receives.saturating_add(event.attempt),
                ..earlier
            },
            _ => Trail {
                message_id: self.message_id(event.id),
                sent,
                first_receive: unix_millis(received.first_receive),
                receives: event.attempt,
                source: None,
            },
        }
    }

    /// The event to send to another queue in place of `received`, without its trail.
    pub(super) fn copy(&self, received: &Received) -> pb::Event {
        let mut headers = received.event.headers.clone();
        headers.remove(TRAIL_HEADER);
        pb::Event {
            key: received.key.clone(),
            payload: received.event.payload.clone(),
            r#type: received.event.r#type.clone(),
            headers,
            // Not the trail's id: a message that comes this way again must not be dropped as its own duplicate.
            dedup_id: self.message_id(received.event.id),
            ..pb::Event::default()
        }
    }

    fn dead_letter(&self, received: &Received) -> pb::Event {
        let (mut event, trail) = (self.copy(received), self.trail(received));
        // No consumer sees the receive that moves it.
        let receives = trail.receives.saturating_sub(1);
        let trail = Trail { receives, source: Some(self.name.clone()), ..trail };
        if event.headers.len() < HEADERS {
            let json = serde_json::to_string(&trail).expect("JSON holds any string");
            event.headers.insert(TRAIL_HEADER.into(), json);
        }
        event
    }
}

impl Broker {
    /// Like [`Self::receive`], but moves the events that are over the queue's limit, and does not return them.
    ///
    /// An event that cannot be moved is returned. Were it held back, its key's later events would overtake it.
    pub async fn receive_with_redrive(
        &self,
        queue: &Arc<SqsQueue>,
        request: Receive,
    ) -> Result<Vec<Received>> {
        if queue.dead_letter_queue.is_none() {
            return self.receive(request).await;
        }
        let (started, visibility) = (Instant::now(), request.visibility);
        loop {
            let wait = request.wait.saturating_sub(started.elapsed());
            let (name, attempt_id) = (request.queue.clone(), request.attempt_id.clone());
            let again = Receive { queue: name, attempt_id, wait, ..request };
            let mut received = self.receive(again).await?;
            // The policy may have changed during the wait.
            let queue = self.sqs_queue(&queue.name).await.unwrap_or_else(|_| queue.clone());
            let over = received.iter().filter(|it| it.event.attempt > queue.max_receives);
            let moves = over.map(|it| (it.change(ClaimAction::DeleteMoved), queue.dead_letter(it)));
            let moves = Vec::from_iter(moves);
            let target = queue.dead_letter_queue.as_deref().map(queue_name);
            let Some(target) = target.filter(|_| !moves.is_empty()) else { return Ok(received) };
            let (server, from, to) = (self.as_server(), queue.name.clone(), target.to_owned());
            // In a task of its own, so that a consumer that hangs up does not leave an event in both queues.
            let moving =
                tokio::spawn(
                    async move { server.move_events(&from, &to, moves, visibility).await },
                );
            let (moved, _failure) = moving.await?;
            received.retain(|it| !moved.contains(&it.event.id));
            if !received.is_empty() || started.elapsed() >= request.wait.max(SHORT_POLL) {
                return Ok(received);
            }
        }
    }

    /// Sends events to the queue `to`, and deletes those that it stored from the queue `from`. Returns the ids that
    /// these had, and why the others were not stored. `visibility` is the timeout with which they were received.
    pub(super) async fn move_events(
        &self,
        from: &str,
        to: &str,
        moves: Vec<(ClaimChange, pb::Event)>,
        visibility: Duration,
    ) -> (Vec<u64>, Option<pb::Error>) {
        // Most of that time must be left for the consumer of the events that stay.
        let deadline = Instant::now() + RETRY_TIMEOUT.min(visibility / 4);
        let (deletions, events): (Vec<_>, Vec<_>) = moves.into_iter().unzip();
        let results = match retry(deadline, || self.send(to, events.clone(), DedupScope::Key)).await
        {
            Ok(results) => results,
            Err(error) => return (Vec::new(), Some(error.for_event())),
        };
        let stored = deletions.into_iter().zip(&results).filter(|(_, it)| it.error.is_none());
        let stored = Vec::from_iter(stored.map(|(deletion, _)| deletion));
        let delete = || async {
            let outcomes = self.change_claims(from, stored.clone()).await?;
            outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
        };
        // If this fails, the events are received and moved again.
        drop(retry(deadline, delete).await);
        (stored.iter().map(|it| it.id).collect(), results.into_iter().find_map(|it| it.error))
    }

    /// Checks the settings through which one queue writes to another. Every API's changes of settings come here.
    pub(in crate::broker) async fn check_sqs_settings(
        &self,
        queue: &str,
        settings: &Settings,
    ) -> Result<()> {
        let value =
            |name| settings.get(name).map(|it| it.trim()).filter(|it| *it != setting::DEFAULT);
        let is_admin_of_all =
            self.caller.grant.as_ref().is_none_or(|it| it.allows(Right::Admin, ""));
        if value(setting::MOVE_TASKS).is_some() && !is_admin_of_all {
            return Err(self.caller.forbidden("\"*\""));
        }
        let Some(target) = value(setting::DEAD_LETTER_QUEUE).map(queue_name) else { return Ok(()) };
        field::queue(target)?;
        self.check_push(target)?;
        let fault = match self.as_server().describe_sqs_queue(target).await {
            _ if target == queue => "it is the same queue: choose another",
            Err(error) if error.code() == tonic::Code::NotFound => {
                "it does not exist: create it first"
            }
            Err(error) => return Err(error),
            Ok(_) if is_fifo(queue) != is_fifo(target) => "both or neither must be FIFO queues",
            Ok(found) if !SqsQueue::new(target, &found.settings).takes_dead_letters_of(queue) => {
                "its RedriveAllowPolicy does not allow that"
            }
            Ok(_) => return Ok(()),
        };
        Err(Error::invalid(format!(
            "the RedrivePolicy of {queue:?} cannot name {target:?}: {fault}"
        )))
    }
}

/// Whether the dead letters of `listed`, which is from a list of queues, go to the queue `target`.
pub fn is_dead_letter_source(listed: &pb::Queue, target: &str) -> Result<bool> {
    if listed.unavailable_shards > 0 && listed.settings.is_empty() {
        return Err(Error::unavailable(
            "a queue's shards do not answer, so its RedrivePolicy is unknown: try again",
        ));
    }
    Ok(SqsQueue::new(&listed.name, &listed.settings).dead_letters_go_to(target))
}

/// Repeats a call while its shard is unavailable.
async fn retry<T, F: Future<Output = Result<T>>>(
    deadline: Instant,
    call: impl Fn() -> F,
) -> Result<T> {
    loop {
        match call().await {
            Err(error) if error.is_unavailable() && Instant::now() < deadline => {}
            result => return result,
        }
        sleep(RETRY_INTERVAL).await;
    }
}
