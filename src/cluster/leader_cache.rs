//! Finding out who leads a shard. Nodes are asked only when the answer is needed, so an idle cluster is quiet.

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
    raft::{Groups, Leader},
    wire::internal::{self as pb, Report},
};

/// How long a client that asks where a queue is waits for each shard to have a leader.
const LOCATE_TIMEOUT: Duration = Duration::from_millis(200);
/// Between two questions to one node.
const GAP: Duration = Duration::from_millis(25);

/// How often a leader is looked up again while a change is awaited.
const LEADER_CHECK: Duration = Duration::from_millis(200);

#[derive(Clone, PartialEq)]
pub enum Location {
    Here,
    At(String),
}

#[derive(Default)]
pub struct LeaderCache {
    /// What other nodes have claimed, with the term.
    claims: watch::Sender<BTreeMap<u32, (u64, String)>>,
    /// The nodes that are being asked.
    asking: Mutex<HashSet<String>>,
}

impl Shards {
    /// Waits so long for an election.
    pub async fn find_leader(
        self: &Arc<Self>,
        number: u32,
        patience: Duration,
    ) -> Result<Location, Refusal> {
        let mut deadline = None;
        loop {
            let view = self.view(number);
            if let Some((_, Leader::Here)) = view {
                return Ok(Location::Here);
            }
            let mut claims = self.leaders.claims.subscribe();
            let claim = claims.borrow().get(&number).cloned();
            match (claim, view) {
                (_, Some((_, Leader::At(address)))) if number == 0 => {
                    return Ok(Location::At(address));
                }
                (Some((term, address)), view) if view.as_ref().is_none_or(|it| it.0 <= term) => {
                    return Ok(Location::At(address));
                }
                _ if number > 0 => self.ask_around(),
                _ => {}
            }
            let (now, deadline) =
                (Instant::now(), *deadline.get_or_insert(Instant::now() + patience));
            if now >= deadline {
                let message = match self.view(number) {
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
            drop(timeout_at(deadline.min(now + GAP), claims.changed()).await);
        }
    }

    /// The node at this address did not serve the shard.
    pub fn forget_leader(&self, number: u32, address: &str) {
        self.leaders.claims.send_if_modified(|claims| {
            claims.retain(|of, (_, by)| (*of, &**by) != (number, address));
            false
        });
    }

    /// In the background, so that a node that hangs holds up nobody.
    pub(super) fn ask_around(self: &Arc<Self>) {
        for address in self.other_nodes() {
            if self.leaders.asking.lock().insert(address.clone()) {
                let this = self.clone();
                tokio::spawn(async move {
                    this.survey_of(&address).await;
                    sleep(GAP).await;
                    this.leaders.asking.lock().remove(&address);
                });
            }
        }
    }

    async fn survey_of(&self, address: &str) -> pb::SurveyResponse {
        let Ok(survey) = self.home().map(|home| home.survey(address.into())) else {
            return pb::SurveyResponse::default();
        };
        let answer = survey.await;
        self.leaders.claims.send_modify(|claims| {
            claims.retain(|_, (_, by)| by != address);
            for Report { shard, term, .. } in &answer.reports {
                if claims.get(shard).is_none_or(|(known, _)| known < term) {
                    claims.insert(*shard, (*term, address.to_owned()));
                }
            }
        });
        answer
    }

    /// What each shard's leader says of it, for those whose leader answers.
    pub(super) async fn survey_all(&self) -> BTreeMap<u32, Report> {
        let others = self.other_nodes();
        let mut answers = join_all(others.iter().map(|address| self.survey_of(address))).await;
        answers.push(Groups::survey(self));
        let running: HashSet<_> = answers.iter().flat_map(|it| &it.replicas).copied().collect();
        let mut reports: Vec<_> = answers.into_iter().flat_map(|it| it.reports).collect();
        // A leader takes seconds to miss a replica, and an operator may go on to the next disk sooner.
        for report in &mut reports {
            report.steady &= report.nodes.iter().all(|id| running.contains(id));
        }
        reports.sort_by_key(|report| report.term);
        reports.into_iter().map(|report| (report.shard, report)).collect()
    }

    pub(super) async fn report_on(self: &Arc<Self>, number: u32) -> Option<Report> {
        let Ok(Location::At(address)) = self.find_leader(number, 4 * GAP).await else {
            return None;
        };
        self.survey_of(&address).await.reports.into_iter().find(|report| report.shard == number)
    }

    /// The address of the leader of each of the queue's partitions. It is empty if none is known.
    pub async fn leaders_of(self: &Arc<Self>, queue: &str) -> Vec<String> {
        let own = self.home().map(|home| home.address()).unwrap_or_default();
        let shards =
            self.catalog().queues.get(queue).map_or(vec![0], |layout| layout.shards.clone());
        // The cache may be out of date. Refreshing it now gives a client that asks again a better answer.
        if shards != [0] {
            self.ask_around();
        }
        let found = join_all(shards.iter().map(|shard| self.find_leader(*shard, LOCATE_TIMEOUT)));
        let address = |found| match found {
            Ok(Location::Here) => own.clone(),
            Ok(Location::At(address)) => address,
            Err(_) => String::new(),
        };
        found.await.into_iter().map(address).collect()
    }

    /// Returns once the shard has another leader than it has now.
    pub async fn leader_change(self: &Arc<Self>, shard: u32) {
        let mut first = None;
        loop {
            if let Ok(found) = self.find_leader(shard, LEADER_CHECK).await
                && *first.get_or_insert_with(|| found.clone()) != found
            {
                return;
            }
            sleep(LEADER_CHECK).await;
            if let Some(Location::At(address)) = &first {
                self.forget_leader(shard, address);
            }
        }
    }
}
