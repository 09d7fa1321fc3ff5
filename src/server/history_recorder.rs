//! Writes the shards' notes to the history and the log, and each queue's figures to the history once a minute.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use keylane_core::{limits, shard::Note};
use tokio::sync::{mpsc, watch};

use super::{
    Shared,
    rate_limit::RateLimit,
    warnings::{SUMMARY_DELAY, Warnings},
};
use crate::{
    history::{self, Content, Entry, History, Minute, Record},
    proto::{Queue, QueueCounters},
    raft,
};

const BATCH_DELAY: Duration = Duration::from_millis(20);

/// Each kind of note has its own rate limit, so that a flood of one kind does not hide the others.
pub(super) async fn notes(
    mut notes: mpsc::Receiver<Note>,
    history: Option<History>,
    status: watch::Receiver<raft::Status>,
) {
    let (mut limiters, mut warnings) = (HashMap::new(), Warnings::default());
    let mut summary_due = None;
    loop {
        let note = match summary_due {
            Some(due) if due <= tokio::time::Instant::now() => {
                warnings.log_left_out();
                summary_due = None;
                continue;
            }
            Some(due) => match tokio::time::timeout_at(due, notes.recv()).await {
                Ok(note) => note,
                Err(_) => continue,
            },
            None => next(&mut notes).await,
        };
        let Some(note) = note else { return };
        if !warnings.log(&note) {
            summary_due.get_or_insert_with(|| tokio::time::Instant::now() + SUMMARY_DELAY);
        }
        let Note { at, queue, key, worker, kind, detail } = note;
        // Damage also holds its key, and the history gets the note about that.
        let Some(history) = history.as_ref().filter(|_| kind != Note::DAMAGED) else { continue };
        if kind == Note::DROPPED {
            history.count_dropped(detail.parse().unwrap_or(1));
            continue;
        }
        let now = Instant::now();
        let limiter = limiters.entry(kind).or_insert_with(|| RateLimit::new(now));
        // When the disk is nearly full, the remaining space is kept for acks.
        if status.borrow().disk_full
            || limiter.take(now, limits::HISTORY_RATE, limits::HISTORY_BURST).is_err()
        {
            history.count_dropped(1);
            continue;
        }
        let entry = Entry { kind: kind.into(), key, worker, detail, actor: None };
        history.add(Record { at: at.as_micros(), queue, content: Content::Entry(entry) });
    }
}

/// Receives a note. After the channel was empty, it waits for more to arrive. Otherwise each note would wake two
/// threads just when its event needs the processor.
async fn next(notes: &mut mpsc::Receiver<Note>) -> Option<Note> {
    let gathers = notes.is_empty();
    let note = notes.recv().await?;
    if gathers {
        tokio::time::sleep(BATCH_DELAY).await;
    }
    Some(note)
}

pub(super) async fn minutes(shared: Shared, history: History) {
    let length = Duration::from_secs(60).as_micros() as u64;
    let mut minutes = Minutes::default();
    loop {
        let end = (history::now() / length + 1) * length;
        tokio::time::sleep(Duration::from_micros(end.saturating_sub(history::now()))).await;
        // Only the controller has figures. Another node counts from 0 when it becomes the controller.
        let queues =
            if shared.is_controller() { shared.broker.all_queues().await } else { Ok(Vec::new()) };
        let queues = queues.unwrap_or_default();
        for (queue, minute) in minutes.close(queues) {
            let disk_full = shared.status.borrow().disk_full;
            match disk_full {
                true => history.count_dropped(1),
                false => history.add(Record { at: end, queue, content: Content::Minute(minute) }),
            }
            tokio::task::coop::consume_budget().await;
        }
    }
}

/// Turns running totals into figures for each minute.
#[derive(Default)]
pub struct Minutes {
    totals: HashMap<String, QueueCounters>,
}

impl Minutes {
    /// Returns the figures since the previous call, for each queue that was not idle.
    pub fn close(&mut self, queues: Vec<Queue>) -> Vec<(String, Minute)> {
        let before = std::mem::take(&mut self.totals);
        let mut minutes = Vec::new();
        for queue in queues {
            let now = queue.counters.unwrap_or_default();
            // If the totals have fallen, the queue was deleted and created again.
            let before =
                before.get(&queue.name).filter(|c| c.pushed <= now.pushed && c.acked <= now.acked);
            let before = before.copied().unwrap_or_default();
            let minute = Minute {
                pushed: now.pushed - before.pushed,
                acked: now.acked - before.acked,
                nacked: now.nacked.saturating_sub(before.nacked),
                lost: now.lost.saturating_sub(before.lost),
                dead_lettered: now.dead_lettered.saturating_sub(before.dead_lettered),
                pending: queue.pending,
                oldest_age: queue
                    .oldest_age
                    .and_then(|age| age.try_into().ok())
                    .unwrap_or_default(),
                workers: queue.workers,
            };
            if now != before || queue.pending > 0 {
                minutes.push((queue.name.clone(), minute));
            }
            self.totals.insert(queue.name, now);
        }
        minutes
    }
}

#[cfg(test)]
mod tests;
