//! One stretch of a shard's leading: its proposals reach the log in order and without a gap.
//!
//! Raft turns a proposal away while it doubts its majority, and may take the next. So each is known
//! to be in the log before another is offered; they still share syncs and round trips.

use std::{collections::VecDeque, convert::Infallible, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use keylane_core::shard::Progress;
use keylane_storage::Batch;
use openraft::impls::ProgressResponder;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{
    error::Error,
    group::Group,
    types::{LogId, Proposal, Raft},
};

const RETRY: Duration = Duration::from_millis(10);

/// Dropping it makes the shard a follower.
pub struct Proposer {
    pub term: u64,
    group: Arc<Group>,
    /// The shard bounds what it has proposed and not seen applied.
    proposals: mpsc::UnboundedSender<Batch>,
    placed: Arc<Mutex<Placed>>,
    work: BoxFuture<'static, Result<Infallible, Error>>,
}

/// Where in the log the proposals are.
#[derive(Default)]
struct Placed {
    /// How many were on every node in sync, and so are not in `indexes`.
    passed: u64,
    indexes: VecDeque<u64>,
}

impl Placed {
    /// How many are at or before `index`.
    fn through(&self, index: Option<u64>) -> u64 {
        self.passed + self.indexes.partition_point(|at| Some(*at) <= index) as u64
    }
}

impl Proposer {
    pub fn begin(group: Arc<Group>, term: u64) -> Self {
        let (proposals, proposed) = mpsc::unbounded_channel();
        let placed = Arc::<Mutex<Placed>>::default();
        let work = Box::pin(serve(group.clone(), term, proposed, placed.clone()));
        Self { term, group, proposals, placed, work }
    }

    /// How far the proposals have come, when the log is on the leader's disk through `synced`.
    pub fn progress(&self, synced: Option<u64>) -> Progress {
        let (others, everywhere) = self.group.followers.lock().in_sync(synced);
        let mut placed = self.placed.lock();
        let (on_leader, on_all) = (placed.through(synced), placed.through(everywhere));
        let newly = on_all - std::mem::replace(&mut placed.passed, on_all);
        placed.indexes.drain(..newly as usize);
        Progress {
            // With nobody to wait for, applying takes no longer, and gives ids.
            on_leader: if others == 0 { 0 } else { on_leader },
            on_all,
            in_sync: others + 1,
            min_in_sync: self.group.options.min_in_sync,
        }
    }

    pub fn propose(&self, batch: Batch) {
        let _ = self.proposals.send(batch);
    }

    /// Does the work, and returns only if Raft has stopped. Cancel-safe.
    pub async fn run(&mut self) -> Error {
        let Err(error) = self.work.as_mut().await;
        error
    }
}

impl Drop for Proposer {
    fn drop(&mut self) {
        self.group.machine.follow();
    }
}

async fn serve(
    group: Arc<Group>,
    term: u64,
    mut proposed: mpsc::UnboundedReceiver<Batch>,
    placed: Arc<Mutex<Placed>>,
) -> Result<Infallible, Error> {
    // The shard takes whatever is committed while it leads for its own, so the log is applied first.
    let last = last_entry(&group.raft).await?;
    let applied = group.raft.watch_apply_progress().wait_until_ge(&last).await;
    applied.map_err(|_| Error::Internal("Raft has stopped".into()))?;
    group.machine.lead(term);

    while let Some(batch) = proposed.recv().await {
        loop {
            match offer(&group.raft, term, batch.clone()).await? {
                Some(entry) => break placed.lock().indexes.push_back(entry.index),
                None => tokio::time::sleep(RETRY).await,
            }
        }
    }
    std::future::pending().await
}

/// If the batch is in the log, an entry at or after it.
async fn offer(raft: &Raft, term: u64, batch: Batch) -> Result<Option<LogId>, Error> {
    let (responder, mut outcome) = ProgressResponder::complete_only();
    raft.write(Proposal(batch)).with_leader(term).responder(responder).await?;
    let last = last_entry(raft).await?;
    Ok(match outcome.try_recv() {
        Ok(Err(_)) => None,
        _ => last,
    })
}

/// Raft answers in order, so this also waits until it has judged every earlier proposal.
async fn last_entry(raft: &Raft) -> Result<Option<LogId>, Error> {
    Ok(raft.with_raft_state(|state| state.log_ids.last().copied()).await?)
}
