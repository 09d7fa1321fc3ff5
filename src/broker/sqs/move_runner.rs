//! Runs the move tasks, on the controller.
//!
//! A task is a consumer of the dead-letter queue. It receives a batch, sends it with dedup ids, deletes it, and records
//! its progress. A new controller goes on from that record.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

use super::{MoveStatus, MoveTask, SqsQueue, move_tasks::tasks_in, queue::queue_name, unix_millis};
use crate::{
    broker::{Broker, ClaimAction, Receive, Received},
    proto::ErrorCode,
    raft::Leader,
    wire::{Result, field},
};

/// The most events that a task moves at once.
const BATCH: u64 = 500;
/// How long a batch stays hidden if the controller fails while it moves it.
const VISIBILITY: Duration = Duration::from_secs(10);
/// The pause after a failure, and the longest that a task waits for events before it looks for a cancellation.
const PAUSE: Duration = Duration::from_secs(1);
/// SQS gives a task the same time.
const TASK_TIMEOUT: Duration = Duration::from_secs(36 * 3600);

// Failure reasons. The first two are SQS's.
const NO_DESTINATION: &str = "AWS.SimpleQueueService.NonExistentQueue";
const NO_SOURCE: &str = "CouldNotDetermineMessageSource";
const REFUSED: &str = "the destination refuses a message as invalid";
const TIMED_OUT: &str = "the task did not end within 36 hours";

/// The tasks that wait to be run, each as its queue and its id.
#[derive(Default)]
pub struct NewTasks {
    tasks: Mutex<Vec<(String, u64)>>,
    added: Notify,
}

impl NewTasks {
    pub fn add(&self, queue: &str, id: u64) {
        self.tasks.lock().push((queue.to_owned(), id));
        self.added.notify_one();
    }
}

/// Where a task stands after a batch.
#[derive(Default)]
struct Progress {
    /// Since the task's start, so that recording it twice does no harm.
    moved: u64,
    is_queue_empty: bool,
    is_destination_full: bool,
    failure: Option<&'static str>,
}

impl Broker {
    /// Runs the move tasks whenever this node is the controller. Returns when the node stops.
    pub async fn run_move_tasks(self) {
        let mut status = self.shards().status();
        while status.wait_for(|it| it.ready && it.leader == Leader::Here).await.is_ok() {
            tokio::select! {
                _ = futures_util::future::join(self.find_move_tasks(), self.run_new_tasks()) => {}
                _ = status.wait_for(|status| status.leader != Leader::Here) => {}
            }
        }
    }

    /// Finds the tasks that an earlier controller left unfinished.
    async fn find_move_tasks(&self) {
        loop {
            if let Ok(queues) = self.all_queues().await {
                for queue in &queues {
                    let tasks = tasks_in(&queue.settings).into_iter();
                    for task in tasks.filter(|task| task.status.is_active()) {
                        self.shared.sqs.new_tasks.add(&queue.name, task.id);
                    }
                }
                if queues.iter().all(|queue| queue.unavailable_shards == 0) {
                    return;
                }
            }
            sleep(5 * PAUSE).await;
        }
    }

    async fn run_new_tasks(&self) -> Infallible {
        let new_tasks = &self.shared.sqs.new_tasks;
        let (mut running, mut ids) = (FuturesUnordered::new(), Vec::new());
        loop {
            let new = std::mem::take(&mut *new_tasks.tasks.lock());
            for (queue, id) in new {
                if !ids.contains(&id) {
                    ids.push(id);
                    running.push(async move {
                        self.run_move_task(&queue, id).await;
                        id
                    });
                }
            }
            tokio::select! {
                () = new_tasks.added.notified() => {}
                Some(ended) = running.next() => ids.retain(|id| *id != ended),
            }
        }
    }

    async fn run_move_task(&self, queue: &str, id: u64) {
        let (mut progress, mut next_batch) = (Progress::default(), Instant::now());
        loop {
            let task = match self.update_move_tasks(queue, |it| Ok(progress.record(it, id))).await {
                Ok(Some(task)) => task,
                Err(error) if error.code() != tonic::Code::NotFound => {
                    sleep(PAUSE).await;
                    continue;
                }
                _ => return,
            };
            progress = Progress { moved: task.moved, ..Progress::default() };
            if Instant::now() < next_batch {
                // The task may be cancelled in the meantime, so it is read again afterwards.
                sleep_until(next_batch).await;
                continue;
            }
            let began = Instant::now();
            next_batch = match (self.move_batch(queue, &task, &mut progress).await, task.rate) {
                (Err(_), _) => Instant::now() + PAUSE,
                _ if progress.is_destination_full => Instant::now() + PAUSE,
                (Ok(()), None) => began,
                (Ok(()), Some(rate)) => {
                    began + Duration::from_secs(progress.moved - task.moved) / rate.max(1)
                }
            };
        }
    }

    async fn move_batch(&self, name: &str, task: &MoveTask, progress: &mut Progress) -> Result<()> {
        let found = self.describe_from_all_shards(name).await?;
        if found.pending == 0 {
            progress.is_queue_empty = true;
            return Ok(());
        }
        let queue = SqsQueue::new(name, &found.settings);
        // A task with a rate moves ten small batches a second.
        let batch = task.rate.map_or(BATCH, |rate| u64::from(rate / 10).clamp(1, BATCH));
        let receive = Receive {
            queue: name.to_owned(),
            max_events: batch.min(task.to_move - task.moved) as u32,
            wait: PAUSE,
            visibility: VISIBILITY,
            attempt_id: String::new(),
        };
        let mut received = self.receive(receive).await?;
        let result = self.move_received(&queue, task, &mut received, progress).await;
        if !received.is_empty() {
            let releases = received.iter().map(|it| it.change(ClaimAction::Release));
            self.change_claims(name, releases.collect()).await?;
            progress.is_destination_full = true;
        }
        result
    }

    /// Leaves in `received` the events that it did not move.
    async fn move_received(
        &self,
        queue: &SqsQueue,
        task: &MoveTask,
        received: &mut Vec<Received>,
        progress: &mut Progress,
    ) -> Result<()> {
        let mut by_destination = BTreeMap::<_, Vec<_>>::new();
        for it in received.iter() {
            let named = task.destination.as_deref().map(|arn| queue_name(arn).to_owned());
            let destination = named.or_else(|| queue.trail(it).source);
            let moves = by_destination.entry(destination).or_default();
            moves.push((it.change(ClaimAction::DeleteMoved), queue.copy(it)));
        }
        for (destination, moves) in by_destination {
            let Some(destination) = destination.filter(|name| field::queue(name).is_ok()) else {
                progress.failure = Some(NO_SOURCE);
                continue;
            };
            // Any producer can write a trail, so it must not lead to a queue that has nothing to do with this one.
            let is_source = |found: &SqsQueue| found.dead_letters_go_to(&queue.name);
            progress.failure = match self.sqs_queue(&destination).await {
                Err(error) if error.code() == tonic::Code::NotFound => Some(NO_DESTINATION),
                Err(error) => return Err(error),
                Ok(found) if task.destination.is_none() && !is_source(&found) => Some(NO_SOURCE),
                Ok(_) => {
                    let (moved, error) =
                        self.move_events(&queue.name, &destination, moves, VISIBILITY).await;
                    progress.moved += moved.len() as u64;
                    received.retain(|it| !moved.contains(&it.event.id));
                    match error.map(|error| error.code()) {
                        Some(ErrorCode::QueueNotFound) => Some(NO_DESTINATION),
                        Some(ErrorCode::Invalid) => Some(REFUSED),
                        _ => progress.failure,
                    }
                }
            };
        }
        Ok(())
    }
}

impl Progress {
    /// Records this in the task `id`, and ends the task if it is done. Returns the task if it goes on.
    fn record(&self, tasks: &mut [MoveTask], id: u64) -> Option<MoveTask> {
        let task = tasks.iter_mut().find(|task| task.id == id && task.status.is_active())?;
        let age = unix_millis(SystemTime::now()).saturating_sub(task.started);
        let timed_out = (Duration::from_millis(age) > TASK_TIMEOUT).then_some(TIMED_OUT);
        task.moved = task.moved.max(self.moved);
        if task.status == MoveStatus::Cancelling {
            task.status = MoveStatus::Cancelled;
        } else if self.is_queue_empty || task.moved >= task.to_move {
            task.status = MoveStatus::Completed;
        } else if let Some(failure) = self.failure.or(timed_out) {
            (task.status, task.failure) = (MoveStatus::Failed, Some(failure.into()));
        }
        task.status.is_active().then(|| task.clone())
    }
}
