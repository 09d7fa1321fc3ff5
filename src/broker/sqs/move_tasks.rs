//! Move tasks, which take the events of a dead-letter queue back to their source queues, or to another queue.
//!
//! A queue's tasks are a JSON list in its setting `sqs.move_tasks`, so they survive a restart. Only the controller
//! writes that setting, and `move_runner.rs` does the moving there.

use std::time::SystemTime;

use keylane_core::{
    ledger::{Code, Refusal},
    shard::Command,
};
use serde::{Deserialize, Serialize};

use super::{Settings, is_dead_letter_source, is_fifo, queue::queue_name, setting, unix_millis};
use crate::{
    broker::{Broker, SHARD_ZERO},
    cluster::LocalShard,
    history::{self, Content, Entry, Record},
    proto as pb,
    wire::{
        Error, Result, field,
        internal::{ChangeMoveTask, MoveProgress},
    },
};

/// The tasks that a queue remembers, which is as many as SQS lists.
pub const REMEMBERED_TASKS: usize = 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MoveTask {
    pub id: u64,
    pub status: MoveStatus,
    /// An ARN. Without one, each event goes back to the queue that it came from.
    pub destination: Option<String>,
    /// Events a second.
    pub rate: Option<u32>,
    pub moved: u64,
    /// The events in the queue at the start. The task moves no more, so it ends even if they fail and come back.
    pub to_move: u64,
    /// In milliseconds since the Unix epoch.
    pub started: u64,
    pub failure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MoveStatus {
    Running,
    Cancelling,
    Completed,
    Cancelled,
    Failed,
}

impl MoveStatus {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "RUNNING",
            Self::Cancelling => "CANCELLING",
            Self::Completed => "COMPLETED",
            Self::Cancelled => "CANCELLED",
            Self::Failed => "FAILED",
        }
    }

    pub(super) fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Cancelling)
    }
}

impl Broker {
    /// The queue's latest tasks, newest first.
    pub async fn move_tasks(&self, queue: &str) -> Result<Vec<MoveTask>> {
        Ok(tasks_in(&self.describe_from_all_shards(queue).await?.settings))
    }

    /// Returns the new task's id.
    pub async fn start_move_task(
        &self,
        queue: &str,
        destination: Option<String>,
        rate: Option<u32>,
    ) -> Result<u64> {
        let to_move = self.describe_from_all_shards(queue).await?.pending;
        let mut sources = Vec::new();
        for listed in self.as_server().all_queues().await? {
            if is_dead_letter_source(&listed, queue)? {
                sources.push(listed.name);
            }
        }
        if sources.is_empty() {
            return Err(Error::invalid(format!(
                "queue {queue:?} is no queue's dead-letter queue: name it in a RedrivePolicy first"
            )));
        }
        if let Some(target) = destination.as_deref().map(queue_name) {
            self.check_push(target)?;
            self.as_server().describe_sqs_queue(target).await?;
            if target == queue || is_fifo(queue) != is_fifo(target) {
                return Err(Error::invalid(format!(
                    "messages cannot move from {queue:?} to {target:?}: choose another queue of the \
                     same type, FIFO or standard"
                )));
            }
        } else {
            sources.iter().try_for_each(|source| self.check_push(source))?;
        }
        let task = MoveTask {
            id: fastrand::u64(..1 << 53),
            status: MoveStatus::Running,
            destination,
            rate,
            moved: 0,
            to_move,
            started: unix_millis(SystemTime::now()),
            failure: None,
        };
        self.change_on_controller(queue, task.id, to_json(&task)).await.map(|_| task.id)
    }

    /// Returns the number of events that the task has moved so far.
    pub async fn cancel_move_task(&self, queue: &str, id: u64) -> Result<u64> {
        self.caller.check(queue)?;
        self.change_on_controller(queue, id, String::new()).await
    }

    async fn change_on_controller(&self, queue: &str, id: u64, new_task: String) -> Result<u64> {
        let actor = self.caller.to_string();
        let request = ChangeMoveTask { queue: queue.into(), id, new_task, actor };
        let change = async |_, request| self.change_move_task(request).await;
        Ok(self.call(SHARD_ZERO, request, change).await?.moved)
    }

    /// Starts or cancels a task. This runs on the controller, after the caller's rights have been checked.
    pub(in crate::broker) async fn change_move_task(
        &self,
        request: ChangeMoveTask,
    ) -> Result<MoveProgress> {
        let (server, ChangeMoveTask { queue, id, new_task, actor }) = (self.as_server(), request);
        // In a task of its own, so that a task that is stored is also run, even if the caller hangs up.
        let change = tokio::spawn(async move {
            let (kind, moved) = if new_task.is_empty() {
                ("cancel-move-task", server.update_move_tasks(&queue, |it| cancel(it, id)).await?)
            } else {
                let task =
                    serde_json::from_str(&new_task).map_err(|it| Error::invalid(it.to_string()))?;
                let added = server.update_move_tasks(&queue, |tasks| add(tasks, task)).await;
                // A write that failed may still have been stored.
                server.shared.sqs.new_tasks.add(&queue, id);
                ("start-move-task", added.map(|()| 0)?)
            };
            tracing::info!(queue, actor, "{kind}");
            if let Some(history) = &server.shared.options.history {
                let entry = Entry { kind: kind.into(), actor: Some(actor), ..Entry::default() };
                history.add(Record { at: history::now(), queue, content: Content::Entry(entry) });
            }
            Ok(MoveProgress { moved })
        });
        change.await?
    }

    /// Reads the queue's tasks, and stores them again if `change` succeeds and has changed them.
    pub(super) async fn update_move_tasks<T>(
        &self,
        queue: &str,
        change: impl FnOnce(&mut Vec<MoveTask>) -> Result<T>,
    ) -> Result<T> {
        let _lock = self.shared.sqs.move_tasks_lock.lock().await;
        let before = self.move_tasks(queue).await?;
        let mut tasks = before.clone();
        let result = change(&mut tasks)?;
        if tasks != before {
            // Not through `update_queue`, which would record each step in the history.
            let settings = Settings::from([(setting::MOVE_TASKS.into(), to_json(&tasks))]);
            let request = pb::UpdateQueueRequest { queue: queue.into(), settings };
            let update = async |shard: LocalShard, request: pb::UpdateQueueRequest| {
                let settings = field::settings(&request.settings)?;
                shard.command(request.queue, Command::Configure(settings)).await?;
                Ok(pb::UpdateQueueResponse::default())
            };
            let responses = self.call_each(&self.partitions(queue).await?, &request, update).await;
            responses.into_iter().try_for_each(|response| response.map(drop))?;
        }
        Ok(result)
    }

    /// Fails unless all of the queue's shards answer.
    pub(super) async fn describe_from_all_shards(&self, queue: &str) -> Result<pb::Queue> {
        match self.describe_sqs_queue(queue).await? {
            found if found.unavailable_shards == 0 => Ok(found),
            _ => {
                Err(Error::unavailable(format!("a shard of {queue:?} does not answer: try again")))
            }
        }
    }
}

pub(super) fn tasks_in(settings: &Settings) -> Vec<MoveTask> {
    let json = settings.get(setting::MOVE_TASKS);
    json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

fn add(tasks: &mut Vec<MoveTask>, task: MoveTask) -> Result<()> {
    if tasks.iter().any(|task| task.status.is_active()) {
        return Err(Error::invalid(
            "the queue already has a move task running: wait for it to end, or cancel it",
        ));
    }
    tasks.insert(0, task);
    tasks.truncate(REMEMBERED_TASKS);
    Ok(())
}

fn cancel(tasks: &mut [MoveTask], id: u64) -> Result<u64> {
    let task = tasks.iter_mut().find(|task| task.id == id && task.status.is_active());
    let task = task.ok_or_else(|| Refusal::new(Code::NotFound, "no such move task is running"))?;
    task.status = MoveStatus::Cancelling;
    Ok(task.moved)
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("JSON holds any task")
}
