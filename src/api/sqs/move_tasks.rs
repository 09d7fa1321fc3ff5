//! The actions on move tasks. A task's handle is its id, a colon and the name of its queue.

use super::{
    Code, Endpoint, Error, Reply, Result, checks,
    endpoint::parse_arn,
    protocol::request::{CancelMessageMoveTask, ListMessageMoveTasks, StartMessageMoveTask},
};
use crate::{
    broker::sqs::{MoveStatus, REMEMBERED_TASKS},
    wire::{self, field},
};

const MOST_PER_SECOND: u32 = 500;

impl Endpoint<'_> {
    pub(super) async fn start_move_task(&self, request: StartMessageMoveTask) -> Result<Reply> {
        let queue = parse_arn("SourceArn", &request.source_arn)?;
        let destination = Some(request.destination_arn).filter(|arn| !arn.is_empty());
        destination.iter().try_for_each(|arn| parse_arn("DestinationArn", arn).map(drop))?;
        let rate = request.max_number_of_messages_per_second;
        let rate = checks::number("MaxNumberOfMessagesPerSecond", rate, 1..=MOST_PER_SECOND)?;
        let id = self.broker.start_move_task(queue, destination, rate).await.map_err(task_error)?;
        Ok(Reply::TaskStarted { handle: handle(id, queue) })
    }

    pub(super) async fn list_move_tasks(&self, request: ListMessageMoveTasks) -> Result<Reply> {
        let queue = parse_arn("SourceArn", &request.source_arn)?;
        let count = checks::number("MaxResults", request.max_results, 1..=REMEMBERED_TASKS as u32)?;
        let tasks = self.broker.move_tasks(queue).await.map_err(task_error)?;
        let tasks = tasks.into_iter().take(count.unwrap_or(1) as usize).map(|task| {
            let handle = (task.status == MoveStatus::Running).then(|| handle(task.id, queue));
            (task, handle)
        });
        Ok(Reply::Tasks { tasks: tasks.collect(), source_arn: request.source_arn })
    }

    pub(super) async fn cancel_move_task(&self, request: CancelMessageMoveTask) -> Result<Reply> {
        let parts = request.task_handle.split_once(':').filter(|(_, it)| field::queue(it).is_ok());
        let Some((Ok(id), queue)) = parts.map(|(id, queue)| (id.parse(), queue)) else {
            return Err(Error::invalid("the TaskHandle is not one that StartMessageMoveTask gave"));
        };
        let moved = self.broker.cancel_move_task(queue, id).await.map_err(task_error)?;
        Ok(Reply::TaskCancelled { moved })
    }
}

fn handle(id: u64, queue: &str) -> String {
    format!("{id}:{queue}")
}

/// These actions have another code for a queue that does not exist.
fn task_error(error: wire::Error) -> Error {
    match Error::from(error) {
        Error { code: Code::QueueDoesNotExist, message } => Code::ResourceNotFound.because(message),
        error => error,
    }
}
