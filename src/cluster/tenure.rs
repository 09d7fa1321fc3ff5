//! One stretch of a shard's leading: its proposals reach the log in order and without a gap.
//!
//! Raft turns a proposal away while it doubts its majority, and may take the next. So each is known
//! to be in the log before another is offered; they still share syncs and round trips.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use openraft::impls::ProgressResponder;
use tokio::sync::mpsc;

use super::{
    error::Error,
    group::Group,
    types::{LogId, Proposal, Raft},
};
use crate::storage::Batch;

const RETRY: Duration = Duration::from_millis(10);

/// Dropping it makes the shard a follower.
pub struct Tenure {
    pub term: u64,
    group: Arc<Group>,
    /// The shard bounds what it has proposed and not seen applied.
    proposals: mpsc::UnboundedSender<Batch>,
    work: BoxFuture<'static, Result<Infallible, Error>>,
}

impl Tenure {
    pub fn begin(group: Arc<Group>, term: u64) -> Self {
        let (proposals, proposed) = mpsc::unbounded_channel();
        Self { term, work: Box::pin(serve(group.clone(), term, proposed)), group, proposals }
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

impl Drop for Tenure {
    fn drop(&mut self) {
        self.group.machine.follow();
    }
}

async fn serve(
    group: Arc<Group>,
    term: u64,
    mut proposed: mpsc::UnboundedReceiver<Batch>,
) -> Result<Infallible, Error> {
    // The shard takes whatever is committed while it leads for its own, so the log is applied first.
    let last = last_entry(&group.raft).await?;
    let applied = group.raft.watch_apply_progress().wait_until_ge(&last).await;
    applied.map_err(|_| Error::Internal("Raft has stopped".into()))?;
    group.machine.lead(term);

    while let Some(batch) = proposed.recv().await {
        while offer(&group.raft, term, batch.clone()).await?.is_none() {
            tokio::time::sleep(RETRY).await;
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
