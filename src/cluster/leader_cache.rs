//! Finding out who leads a shard. Nodes are asked only when the answer is needed, so an idle cluster is quiet.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use keylane_core::ledger::{Code, Refusal};
use openraft::LogIdOptionExt;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use super::Handle;
use super::{
    Leader,
    group::Group,
    host::Shards,
    wire::pb::{self, Report},
};

/// For one node's answer.
const SURVEY: Duration = Duration::from_secs(1);
/// Between two questions to one node.
const GAP: Duration = Duration::from_millis(25);

pub enum Whereabouts {
    Here(Handle),
    At(String),
}

#[derive(Default)]
pub struct Leaders {
    /// What other nodes have claimed, with the term.
    claims: watch::Sender<BTreeMap<u32, (u64, String)>>,
    /// The nodes that are being asked.
    asking: Mutex<HashSet<String>>,
}

impl Shards {
    /// Waits so long for an election.
    pub async fn find(
        self: &Arc<Self>,
        number: u32,
        patience: Duration,
    ) -> Result<Whereabouts, Refusal> {
        let mut deadline = None;
        loop {
            let view = self.view(number);
            if let Some((_, Leader::Here)) = view {
                return self.handle(number).map(Whereabouts::Here);
            }
            let mut claims = self.leaders.claims.subscribe();
            let claim = claims.borrow().get(&number).cloned();
            match (claim, view) {
                (_, Some((_, Leader::At(address)))) if number == 0 => {
                    return Ok(Whereabouts::At(address));
                }
                (Some((term, address)), view) if view.as_ref().is_none_or(|it| it.0 <= term) => {
                    return Ok(Whereabouts::At(address));
                }
                _ if number > 0 => self.ask_around(),
                _ => {}
            }
            let (now, deadline) =
                (Instant::now(), *deadline.get_or_insert(Instant::now() + patience));
            if now >= deadline {
                let message = format!(
                    "shard {number} has no leader that this node can reach: try again, or see `keylane cluster shards`"
                );
                return Err(Refusal::new(Code::Unavailable, message));
            }
            drop(timeout_at(deadline.min(now + GAP), claims.changed()).await);
        }
    }

    /// The node at this address did not serve the shard.
    pub fn doubt(&self, number: u32, address: &str) {
        self.leaders.claims.send_if_modified(|claims| {
            claims.retain(|of, (_, by)| (*of, &**by) != (number, address));
            false
        });
    }

    /// In the background, so that a node that hangs holds up nobody.
    pub(super) fn ask_around(self: &Arc<Self>) {
        for address in self.others() {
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
        let Some((network, cluster)) =
            self.home.upgrade().map(|home| (home.network.clone(), home.log.identity().cluster))
        else {
            return pb::SurveyResponse::default();
        };
        let call = async |mut client: super::network::Client| {
            client.survey(pb::SurveyRequest { cluster }).await
        };
        let answer = network.ask(address, SURVEY, call).await.unwrap_or_default();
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
    pub(super) async fn survey(&self) -> BTreeMap<u32, Report> {
        let others = self.others();
        let mut answers = join_all(others.iter().map(|address| self.survey_of(address))).await;
        answers.push(self.own_survey());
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
        let Ok(Whereabouts::At(address)) = self.find(number, 4 * GAP).await else { return None };
        self.survey_of(&address).await.reports.into_iter().find(|report| report.shard == number)
    }

    /// The replicas of the pool that this node runs, with a report from each that leads.
    pub(super) fn own_survey(&self) -> pb::SurveyResponse {
        let mut answer = pb::SurveyResponse::default();
        for status in self.held() {
            let Some(group) = self.group(status.shard) else { continue };
            answer.replicas.push(group.id);
            answer.reports.extend((status.leader == Leader::Here).then(|| report(&group)));
        }
        answer
    }
}

fn report(group: &Group) -> Report {
    let metrics = group.metrics();
    let (members, committed) = (&metrics.membership_config, &metrics.committed_membership_config);
    let at = |id| members.get_node(&id).cloned();
    let followers = members.nodes().filter(|(id, _)| **id != group.id);
    let followers: Vec<_> = followers.map(|(id, _)| group.replicas.lock().get(*id)).collect();
    let behind =
        followers.iter().map(|it| it.and_then(|it| it.matched).map_or(0, |at| at + 1)).min();
    let end = metrics.last_log_index.map_or(0, |index| index + 1);
    Report {
        shard: group.options.number,
        term: metrics.current_term,
        leader: group.address(),
        voters: members.voter_ids().filter_map(at).collect(),
        learners: members.membership().non_write_voter_ids().filter_map(at).collect(),
        nodes: members.nodes().chain(committed.nodes()).map(|(id, _)| *id).collect(),
        lag: behind.map_or(0, |behind| end.saturating_sub(behind)),
        committed: metrics.last_applied.map(Into::into),
        steady: members.log_id().index() == committed.log_id().index()
            && members.membership().get_joint_config().len() == 1
            && followers.iter().all(|it| it.is_some_and(|it| it.can_lead())),
    }
}
