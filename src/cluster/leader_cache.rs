//! Finds and caches the leader of each shard. Other nodes are asked only on demand, so an idle cluster sends nothing.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use keylane_core::ledger::{Code, Refusal};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use super::Shards;
use crate::{
    raft::{Groups, Leader, ShardHandle},
    wire::internal::{self as pb, Report},
};

/// How long `LocateQueue` waits for each shard to have a leader.
const LOCATE_TIMEOUT: Duration = Duration::from_millis(200);
/// The least time between two surveys of one node.
const SURVEY_INTERVAL: Duration = Duration::from_millis(25);

/// How often [`Shards::leader_change`] looks the leader up again.
const LEADER_CHECK_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, PartialEq)]
pub enum Location {
    Here,
    At(String),
}

#[derive(Default)]
pub struct LeaderCache {
    /// For each shard: the highest term in which another node has reported leading it, and that node's address.
    known: watch::Sender<BTreeMap<u32, (u64, String)>>,
    /// The addresses of the nodes that are being surveyed.
    surveying: Mutex<HashSet<String>>,
}

impl Shards {
    /// Returns where the shard's leader is. If there is none, it waits up to `timeout` for an election.
    pub async fn find_leader(
        self: &Arc<Self>,
        number: u32,
        timeout: Duration,
    ) -> Result<Location, Refusal> {
        let mut deadline = None;
        loop {
            let view = self.local_view(number);
            if let Some((_, Leader::Here)) = view {
                return Ok(Location::Here);
            }
            let mut known = self.leaders.known.subscribe();
            let cached = known.borrow().get(&number).cloned();
            match (cached, view) {
                (_, Some((_, Leader::At(address)))) if number == 0 => {
                    return Ok(Location::At(address));
                }
                (Some((term, address)), view) if view.as_ref().is_none_or(|it| it.0 <= term) => {
                    return Ok(Location::At(address));
                }
                _ if self.has_stopped() => return Err(ShardHandle::stopped()),
                _ if number > 0 => self.refresh_leaders(),
                _ => {}
            }
            let (now, deadline) =
                (Instant::now(), *deadline.get_or_insert(Instant::now() + timeout));
            if now >= deadline {
                let message = match self.local_view(number) {
                    Some((_, Leader::Unknown(why))) if number == 0 => {
                        format!("{why}: try again, or see `keylane cluster status`")
                    }
                    _ => format!(
                        "shard {number} has no leader that this node can reach: try again, or see \
                         `keylane cluster shards`"
                    ),
                };
                return Err(Refusal::new(Code::Unavailable, message));
            }
            drop(timeout_at(deadline.min(now + SURVEY_INTERVAL), known.changed()).await);
        }
    }

    /// Removes a cached leader after it has failed to serve the shard.
    pub fn forget_leader(&self, number: u32, address: &str) {
        self.leaders.known.send_if_modified(|known| {
            known.retain(|of, (_, by)| (*of, &**by) != (number, address));
            false
        });
    }

    /// Asks every other node which shards it leads. Each is asked in its own task, so one that hangs delays no caller.
    pub(super) fn refresh_leaders(self: &Arc<Self>) {
        for address in self.other_nodes() {
            if self.leaders.surveying.lock().insert(address.clone()) {
                let this = self.clone();
                tokio::spawn(async move {
                    this.survey_node(&address).await;
                    sleep(SURVEY_INTERVAL).await;
                    this.leaders.surveying.lock().remove(&address);
                });
            }
        }
    }

    /// Asks one node which shards it leads, and updates the cache.
    async fn survey_node(&self, address: &str) -> pb::SurveyResponse {
        let Ok(survey) = self.shard_zero().map(|it| it.survey(address.into())) else {
            return pb::SurveyResponse::default();
        };
        let response = survey.await;
        self.leaders.known.send_modify(|known| {
            known.retain(|_, (_, by)| by != address);
            for Report { shard, term, .. } in &response.reports {
                if known.get(shard).is_none_or(|(newest, _)| newest < term) {
                    known.insert(*shard, (*term, address.to_owned()));
                }
            }
        });
        response
    }

    /// A report from each shard's leader. Shards whose leader does not answer are left out.
    pub(super) async fn survey_all(&self) -> BTreeMap<u32, Report> {
        let others = self.other_nodes();
        let mut responses = join_all(others.iter().map(|address| self.survey_node(address))).await;
        responses.push(Groups::survey(self));
        let running: HashSet<_> = responses.iter().flat_map(|it| &it.replicas).copied().collect();
        let mut reports: Vec<_> = responses.into_iter().flat_map(|it| it.reports).collect();
        // A leader needs seconds to notice that a replica is gone. Check here too, so that an operator who has just
        // replaced one disk is not told that it is safe to replace the next.
        for report in &mut reports {
            report.steady &= report.nodes.iter().all(|id| running.contains(id));
        }
        reports.sort_by_key(|report| report.term);
        reports.into_iter().map(|report| (report.shard, report)).collect()
    }

    /// The address of the leader of each of the queue's partitions. It is empty if none is known.
    pub async fn leaders_of(self: &Arc<Self>, queue: &str) -> Vec<String> {
        let own = self.shard_zero().map(|it| it.address()).unwrap_or_default();
        let shards =
            self.catalog().queues.get(queue).map_or(vec![0], |layout| layout.shards.clone());
        // The cache may be out of date. Refreshing it now gives a client that asks again a better answer.
        if shards != [0] {
            self.refresh_leaders();
        }
        let found = join_all(shards.iter().map(|shard| self.find_leader(*shard, LOCATE_TIMEOUT)));
        let address = |found| match found {
            Ok(Location::Here) => own.clone(),
            Ok(Location::At(address)) => address,
            Err(_) => String::new(),
        };
        found.await.into_iter().map(address).collect()
    }

    /// Returns once the shard's leader has changed.
    pub async fn leader_change(self: &Arc<Self>, shard: u32) {
        let mut first = None;
        loop {
            if let Ok(found) = self.find_leader(shard, LEADER_CHECK_INTERVAL).await
                && *first.get_or_insert_with(|| found.clone()) != found
            {
                return;
            }
            sleep(LEADER_CHECK_INTERVAL).await;
            if let Some(Location::At(address)) = &first {
                self.forget_leader(shard, address);
            }
        }
    }
}
