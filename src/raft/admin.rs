//! The operator's calls: the cluster's status, its members, its leader and its pool.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use keylane_core::{
    ledger::{Code, Refusal, VERSION},
    limits,
};
use openraft::ChangeMembers;
use tokio::sync::watch;
use tonic::{Request, Response, Status};

use super::{
    Leader, Whereabouts,
    group::{Group, led_term},
    host::Shards,
    links::endpoint,
    service::stopped,
    steward,
    types::{Membership, NodeId},
};
use crate::proto::{self, Member, cluster_service_server::ClusterService, member::Role};
use crate::server::grpc::refused;

/// How long a client that asks where a queue is waits for one shard's leader to be found.
const LOCATE: Duration = Duration::from_millis(200);
/// For the first call to a node that is being added, which may be far away and must first be connected to.
const FIRST_HELLO: Duration = Duration::from_secs(4);

/// Among a request's extensions: refuses a queue that its caller may not use.
#[derive(Clone)]
pub struct Permit(pub Arc<QueueCheck>);
type QueueCheck = dyn Fn(&str) -> Result<(), Status> + Send + Sync;

#[derive(Clone)]
pub struct Admin {
    pub(super) group: Weak<Group>,
    pub(super) shards: Weak<Shards>,
    pub(super) status: watch::Receiver<super::Status>,
}

impl Admin {
    fn shards(&self) -> Result<Arc<Shards>, Status> {
        self.shards.upgrade().ok_or_else(|| stopped(()))
    }

    /// A member that runs can hand its shards on first, so that none is ever short of a replica.
    async fn check_drained(&self, address: &str) -> Result<(), Refusal> {
        let Some(shards) = self.shards.upgrade().filter(|it| it.has_pool()) else { return Ok(()) };
        let runs = self.group.upgrade().is_some_and(|group| {
            let members = group.metrics().membership_config;
            members.nodes().any(|(id, at)| at == address && group.answers(*id))
        });
        let holds = |shard: &&proto::Shard| {
            [&shard.planned, &shard.voters].iter().any(|nodes| nodes.iter().any(|at| at == address))
        };
        let pool = shards.list().await?.shards;
        let held: Vec<_> = pool.iter().filter(holds).collect();
        if let Some(proto::Shard { number, .. }) = held.iter().find(|shard| shard.leader.is_none())
        {
            return Err(Refusal::invalid(format!(
                "shard {number} has no majority without {address}: first start the nodes that hold it"
            )));
        }
        if runs && !held.is_empty() {
            return Err(Refusal::invalid(format!(
                "{address} still holds {} of the pool's shards: first run `keylane cluster drain {address}`",
                held.len()
            )));
        }
        Ok(())
    }

    /// Runs `change` on the leader, by itself, and to its end even if the caller hangs up.
    async fn change<T, F>(
        &self,
        change: impl FnOnce(Arc<Group>, Membership) -> F + Send + 'static,
    ) -> Result<Response<T>, Status>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Refusal>> + Send,
    {
        let group = self.group.upgrade().ok_or_else(|| stopped(()))?;
        let task = group.runtime.clone().spawn(async move {
            let _turn = group.changing.lock().await;
            let metrics = group.metrics();
            led_term(&metrics)
                .ok_or_else(|| Refusal::new(Code::Unavailable, "this node no longer leads"))?;
            change(group.clone(), metrics.membership_config.membership().clone()).await
        });
        Ok(Response::new(task.await.map_err(stopped)?.map_err(refused)?))
    }
}

fn at(members: &Membership, address: &str) -> Result<BTreeSet<NodeId>, Refusal> {
    endpoint(address, None).map_err(Refusal::invalid)?;
    let ids: BTreeSet<_> = members.nodes().filter(|it| it.1 == address).map(|it| *it.0).collect();
    if ids.is_empty() {
        let message = format!("no member has the address {address}: see `keylane cluster status`");
        return Err(Refusal::new(Code::NotFound, message));
    }
    Ok(ids)
}

async fn add(group: &Group, members: &Membership, address: &str) -> Result<(), Refusal> {
    endpoint(address, None).map_err(Refusal::invalid)?;
    let hello = group.network.greet(address, 0, FIRST_HELLO).await;
    let hello = hello.map_err(|it| steward::silent(address, &it))?;
    match members.get_node(&hello.node) {
        Some(known) if known == address => return Ok(()),
        Some(_) => return Err(Refusal::invalid(format!("{address} is a member already"))),
        None if members.nodes().count() >= limits::MEMBERS => {
            let message = format!("a cluster has at most {} members: remove one", limits::MEMBERS);
            return Err(Refusal::invalid(message));
        }
        None => steward::check_newcomer(group, address, &hello)?,
    }
    // A single server does not know how others reach it, but the newcomer was told.
    if members.get_node(&group.id).is_some_and(String::is_empty) {
        let seeds = hello.seeds.iter().take(limits::MEMBERS);
        let answers = join_all(seeds.clone().map(|seed| group.network.hello(seed))).await;
        let own =
            seeds.zip(answers).find(|(_, it)| it.as_ref().is_ok_and(|it| it.node == group.id));
        let Some((own, _)) = own else {
            return Err(Refusal::invalid(format!(
                "the --cluster list of {address} has no address that leads to this server: add it"
            )));
        };
        let own = BTreeMap::from([(group.id, own.clone())]);
        steward::change(group, ChangeMembers::SetNodes(own)).await?;
    }
    steward::enrol(group, members, address, &hello).await
}

async fn remove(group: &Group, members: &Membership, address: &str) -> Result<(), Refusal> {
    let ids = at(members, address)?;
    let voters: BTreeSet<_> = members.voter_ids().filter(|id| !ids.contains(id)).collect();
    if voters.iter().filter(|id| group.answers(**id)).count() <= voters.len() / 2 {
        return Err(Refusal::invalid(format!(
            "without {address}, no majority would be running: first start, add or remove other members"
        )));
    }
    let learners: BTreeSet<_> =
        members.non_write_voter_ids().filter(|id| ids.contains(id)).collect();
    if !learners.is_empty() {
        steward::change(group, ChangeMembers::RemoveNodes(learners)).await?;
    }
    steward::change(group, ChangeMembers::ReplaceAllVoters(voters)).await?;
    tracing::info!("{address} was removed from the cluster");
    Ok(())
}

async fn transfer(group: &Group, members: &Membership, address: &str) -> Result<String, Refusal> {
    let successor = if address.is_empty() {
        let best = group.replicas.lock().successor();
        best.ok_or_else(|| Refusal::invalid("no other voter is running"))?
    } else {
        let ids = at(members, address)?;
        if ids.contains(&group.id) {
            return Ok(address.into());
        }
        let able = |id: &_| group.replicas.lock().get(*id).is_some_and(|it| it.can_lead());
        ids.into_iter().find(able).ok_or_else(|| {
            Refusal::invalid(format!("{address} is not a running voter that is in sync"))
        })?
    };
    let leader = group.hand_over(successor).await.and_then(|id| members.get_node(&id).cloned());
    leader.ok_or_else(|| {
        Refusal::new(Code::Unavailable, "the leader has resigned, and no other is elected yet")
    })
}

#[tonic::async_trait]
impl ClusterService for Admin {
    async fn get_cluster(
        &self,
        _: Request<proto::GetClusterRequest>,
    ) -> Result<Response<proto::GetClusterResponse>, Status> {
        let group = self.group.upgrade().ok_or_else(|| stopped(()))?;
        let (metrics, leader) = (group.metrics(), self.status.borrow().leader.clone());
        // Until a promotion is committed in full, the old voters are still needed for a majority. Showing it
        // sooner would tell an operator that the leader can be lost when it cannot.
        let committed = metrics.committed_membership_config.membership().get_joint_config();
        let counts = |id: &_| committed.iter().all(|voters| voters.contains(id));
        let voters: Vec<_> = metrics.membership_config.voter_ids().filter(counts).collect();
        let end = |index: Option<u64>| index.map_or(0, |index| index + 1);
        let members = metrics.membership_config.nodes().map(|(id, address)| {
            let mut member = Member { id: hex(*id), address: address.clone(), ..Member::default() };
            member.version =
                if *id == group.id { Some(VERSION) } else { group.network.versions.lock().of(*id) };
            member.set_role(if voters.contains(id) { Role::Voter } else { Role::Learner });
            if *id == group.id && leader == Leader::Here {
                member.set_role(Role::Leader);
                (member.in_sync, member.lag) = (true, Some(0));
            } else if let Some(replica) = group.replicas.lock().get(*id) {
                let lag = end(metrics.last_log_index).saturating_sub(end(replica.matched));
                (member.in_sync, member.lag) = (replica.in_sync(), replica.heard.map(|_| lag));
                member.silence = replica.heard.and_then(|at| at.elapsed().try_into().ok());
            }
            member
        });
        let mut members: Vec<_> = members.collect();
        members.sort_by(|a, b| (&a.address, a.role).cmp(&(&b.address, b.role)));
        let cluster = group.log.identity().cluster;
        Ok(Response::new(proto::GetClusterResponse {
            id: if cluster == 0 { String::new() } else { hex(cluster) },
            term: metrics.current_term,
            members,
            version: group.machine.version(),
            problem: if let Leader::Unknown(why) = leader { why.into() } else { String::new() },
        }))
    }

    async fn add_member(
        &self,
        request: Request<proto::AddMemberRequest>,
    ) -> Result<Response<proto::AddMemberResponse>, Status> {
        let address = request.into_inner().address;
        if let Some(shards) = self.shards.upgrade().filter(|it| it.has_pool()) {
            shards.welcome(&address).await.map_err(refused)?;
        }
        let add = async move |group: Arc<_>, members| add(&group, &members, &address).await;
        Ok(self.change(add).await?.map(|()| proto::AddMemberResponse {}))
    }

    async fn remove_member(
        &self,
        request: Request<proto::RemoveMemberRequest>,
    ) -> Result<Response<proto::RemoveMemberResponse>, Status> {
        let address = request.into_inner().address;
        self.check_drained(&address).await.map_err(refused)?;
        let remove = async move |group: Arc<_>, members| remove(&group, &members, &address).await;
        Ok(self.change(remove).await?.map(|()| proto::RemoveMemberResponse {}))
    }

    async fn transfer_leadership(
        &self,
        request: Request<proto::TransferLeadershipRequest>,
    ) -> Result<Response<proto::TransferLeadershipResponse>, Status> {
        let address = request.into_inner().address;
        let transfer =
            async move |group: Arc<_>, members| transfer(&group, &members, &address).await;
        Ok(self.change(transfer).await?.map(|leader| proto::TransferLeadershipResponse { leader }))
    }

    async fn locate_queue(
        &self,
        request: Request<proto::LocateQueueRequest>,
    ) -> Result<Response<proto::LocateQueueResponse>, Status> {
        if let Some(may_use) = request.extensions().get::<Permit>() {
            may_use.0(&request.get_ref().queue)?;
        }
        let shards = self.shards()?;
        let own = self.group.upgrade().map(|group| group.address()).unwrap_or_default();
        let layout = shards.map().queues.get(&*request.get_ref().queue).cloned();
        let numbers = layout.map_or(vec![0], |layout| layout.shards.clone());
        // What is remembered may be old, and a client that asks again should learn more.
        if numbers != [0] {
            shards.ask_around();
        }
        let found = join_all(numbers.iter().map(|number| shards.find(*number, LOCATE))).await;
        let leaders = found.into_iter().map(|found| match found {
            Ok(Whereabouts::Here(_)) => own.clone(),
            Ok(Whereabouts::At(address)) => address,
            Err(_) => String::new(),
        });
        Ok(Response::new(proto::LocateQueueResponse { leaders: leaders.collect() }))
    }

    async fn list_shards(
        &self,
        _: Request<proto::ListShardsRequest>,
    ) -> Result<Response<proto::ListShardsResponse>, Status> {
        Ok(Response::new(self.shards()?.list().await.map_err(refused)?))
    }

    async fn rebalance(
        &self,
        request: Request<proto::RebalanceRequest>,
    ) -> Result<Response<proto::RebalanceResponse>, Status> {
        let moves = self.shards()?.rebalance(request.into_inner()).await.map_err(refused)?;
        Ok(Response::new(proto::RebalanceResponse { moves }))
    }
}

fn hex(id: u64) -> String {
    format!("{id:016x}")
}
