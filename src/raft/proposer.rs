//! Submits the leader's proposals to Raft, in order and without gaps, for one term.
//!
//! Raft may reject one proposal while it is unsure of its majority, and accept the next. Each proposal is therefore
//! known to be in the log before the next is submitted. They still share syncs and round trips.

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
    state_machine::Raft,
    types::{LogId, Proposal},
};

const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Dropping it makes the shard a follower.
pub struct Proposer {
    pub term: u64,
    group: Arc<Group>,
    /// Needs no bound, because the shard limits the proposals that it has not seen applied.
    proposals: mpsc::UnboundedSender<Batch>,
    positions: Arc<Mutex<LogPositions>>,
    work: BoxFuture<'static, Result<Infallible, Error>>,
}

/// The log indexes of this term's proposals.
#[derive(Default)]
struct LogPositions {
    /// The number of proposals that every in-sync replica has. They have been removed from `indexes`.
    replicated: u64,
    indexes: VecDeque<u64>,
}

impl LogPositions {
    /// The number of proposals at or before `index`.
    fn through(&self, index: Option<u64>) -> u64 {
        self.replicated + self.indexes.partition_point(|at| Some(*at) <= index) as u64
    }
}

impl Proposer {
    pub fn start(group: Arc<Group>, term: u64) -> Self {
        let (proposals, proposed) = mpsc::unbounded_channel();
        let positions = Arc::<Mutex<LogPositions>>::default();
        let work = Box::pin(submit_all(group.clone(), term, proposed, positions.clone()));
        Self { term, group, proposals, positions, work }
    }

    /// How many proposals have reached the leader's disk, and all in-sync replicas. The leader has synced up to
    /// `synced`.
    pub fn progress(&self, synced: Option<u64>) -> Progress {
        let (others, everywhere) = self.group.followers.lock().in_sync(synced);
        let mut positions = self.positions.lock();
        let (on_leader, on_all) = (positions.through(synced), positions.through(everywhere));
        let newly = on_all - std::mem::replace(&mut positions.replicated, on_all);
        positions.indexes.drain(..newly as usize);
        Progress {
            // Without followers, waiting until a push is applied takes no longer, and its response then has the event
            // ids.
            on_leader: if others == 0 { 0 } else { on_leader },
            on_all,
            in_sync: others + 1,
            min_in_sync: self.group.options.min_in_sync,
        }
    }

    pub fn propose(&self, batch: Batch) {
        let _ = self.proposals.send(batch);
    }

    /// Submits proposals. Returns only if Raft has stopped. Cancel-safe.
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

async fn submit_all(
    group: Arc<Group>,
    term: u64,
    mut proposed: mpsc::UnboundedReceiver<Batch>,
    positions: Arc<Mutex<LogPositions>>,
) -> Result<Infallible, Error> {
    // A leading shard assumes that every committed batch is its own proposal, so apply the existing log first.
    let last = last_entry(&group.raft).await?;
    let applied = group.raft.watch_apply_progress().wait_until_ge(&last).await;
    applied.map_err(|_| Error::Internal("Raft has stopped".into()))?;
    group.machine.lead(term);

    while let Some(batch) = proposed.recv().await {
        loop {
            match submit(&group.raft, term, batch.clone()).await? {
                Some(entry) => break positions.lock().indexes.push_back(entry.index),
                None if group.renew_raft_lease().await => {}
                None => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        }
    }
    std::future::pending().await
}

/// Returns the id of an entry at or after the batch's, or `None` if Raft rejected the batch.
async fn submit(raft: &Raft, term: u64, batch: Batch) -> Result<Option<LogId>, Error> {
    let (responder, mut outcome) = ProgressResponder::complete_only();
    raft.write(Proposal(batch)).with_leader(term).responder(responder).await?;
    let last = last_entry(raft).await?;
    Ok(match outcome.try_recv() {
        Ok(Err(_)) => None,
        _ => last,
    })
}

/// The last entry of the log. Raft handles messages in order, so it has by then accepted or rejected every proposal.
async fn last_entry(raft: &Raft) -> Result<Option<LogId>, Error> {
    Ok(raft.with_raft_state(|state| state.log_ids.last().copied()).await?)
}
