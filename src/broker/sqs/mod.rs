//! The queue logic that only the SQS API needs: a queue's SQS settings, dead-letter queues and move tasks.

mod cache;
mod move_runner;
mod move_tasks;
mod queue;
mod redrive;

use std::time::SystemTime;

pub use self::{
    move_tasks::{MoveStatus, MoveTask, REMEMBERED_TASKS},
    queue::{
        FIFO_SUFFIX, Kind, Settings, Sources, SqsQueue, initial_settings, is_fifo, queue_in_arn,
        setting,
    },
    redrive::{Trail, is_dead_letter_source},
};
use super::{Broker, Caller, Right};
use crate::wire::Result;

/// What a node keeps in memory for the SQS API.
#[derive(Default)]
pub(super) struct State {
    pub cache: cache::Cache,
    /// Held on the controller while it reads and rewrites a queue's list of move tasks.
    move_tasks_lock: tokio::sync::Mutex<()>,
    new_tasks: move_runner::NewTasks,
}

impl Broker {
    /// A broker for the calls that follow from a queue's settings, which were checked when they were set.
    fn as_server(&self) -> Self {
        self.on_behalf_of(Caller::default())
    }

    /// Checks a right other than the one that the call itself needs.
    fn check_push(&self, queue: &str) -> Result<()> {
        Caller { rights: &[Right::Push], ..self.caller.clone() }.check(queue)
    }
}

/// Formats 122 of these bits as a version 4 UUID.
pub fn uuid(high: u64, low: u64) -> String {
    let (a, b, c) = (high >> 32, high >> 16 & 0xffff, high & 0xfff);
    let (d, e) = (low >> 48 & 0x3fff | 0x8000, low & 0xffff_ffff_ffff);
    format!("{a:08x}-{b:04x}-4{c:03x}-{d:04x}-{e:012x}")
}

pub fn unix_millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}
