//! A cluster of real processes that a test can start, kill, partition and call.

mod namespaces;
mod relays;

use std::time::Duration;

use keylane::{
    Client,
    admin::{Cluster, Role, Shard},
    proto::{
        self as pb, cluster_service_client::ClusterServiceClient,
        producer_service_client::ProducerServiceClient, worker_service_client::WorkerServiceClient,
    },
};
use tokio::time::timeout;
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};

pub use self::{namespaces::Namespaces, relays::Relays};
use crate::support::{LastSeen, Process, eventually, keylane, within};

pub const QUEUE: &str = "q";

pub enum Network {
    Relays(Relays),
    Namespaces(Namespaces),
}

pub struct TestCluster {
    pub nodes: Vec<Process>,
    /// How the nodes and their clients reach each node.
    pub addresses: Vec<String>,
    network: Network,
}

impl TestCluster {
    /// Reserves ports and directories for `count` nodes. They are not started, and have no `--cluster` flag yet.
    pub async fn reserve(count: usize) -> Self {
        let nodes: Vec<_> = (0..count).map(|_| Process::reserve()).collect();
        let (relays, addresses) = Relays::start(&nodes).await;
        Self { nodes, addresses, network: Network::Relays(relays) }
    }

    /// As [`Self::reserve`], with each node in its own network namespace. Needs root.
    pub fn reserve_in_namespaces(count: usize) -> Self {
        let (namespaces, nodes) = Namespaces::create(count);
        let addresses = nodes.iter().map(|node| node.address().into()).collect();
        Self { nodes, addresses, network: Network::Namespaces(namespaces) }
    }

    /// Starts three nodes, and waits until they have a leader.
    pub async fn start(args: &[&str]) -> Self {
        let mut cluster = Self::reserve(3).await;
        cluster.form(3, args).await;
        cluster
    }

    /// Makes a cluster of the first `count` nodes.
    pub async fn form(&mut self, count: usize, args: &[&str]) {
        for node in 0..count {
            self.seed(node, 0..count, args);
            self.restart(node).await;
        }
        self.settled(count).await;
    }

    /// Sets a node's flags, with these nodes as its `--cluster`.
    pub fn seed(&mut self, node: usize, seeds: impl IntoIterator<Item = usize>, args: &[&str]) {
        let seeds: Vec<_> = seeds.into_iter().map(|seed| &*self.addresses[seed]).collect();
        let seeds = seeds.join(",");
        let args = ["--insecure", "--cluster", &seeds].into_iter().chain(args.iter().copied());
        self.nodes[node].args = args.map(String::from).collect();
    }

    pub async fn restart(&mut self, node: usize) {
        let process = &mut self.nodes[node];
        match &self.network {
            Network::Relays(relays) => relays.restart(node, process).await,
            Network::Namespaces(_) => process.restart().await,
        }
    }

    /// Kills a node and destroys its data.
    pub async fn wipe(&mut self, node: usize) {
        self.nodes[node].kill().await;
        std::fs::remove_dir_all(self.nodes[node].data()).unwrap();
    }

    /// Stops or resumes what `from` sends to `to`. Clients are never cut off.
    pub fn cut(&self, from: usize, to: usize, cut: bool) {
        match &self.network {
            Network::Relays(relays) => relays.cut(from, to, cut),
            Network::Namespaces(namespaces) => namespaces.cut(from, to, cut),
        }
    }

    /// Delays what the nodes send each other, on the connections that they make from now on.
    pub fn delay(&self, one_way: Duration) {
        let Network::Relays(relays) = &self.network else { panic!("only relays can delay") };
        relays.delay(one_way);
    }

    /// Cuts what a node sends, what it receives, both, or neither.
    pub fn isolate(&self, node: usize, sending: bool, receiving: bool) {
        for other in self.others(node) {
            self.cut(node, other, sending);
            self.cut(other, node, receiving);
        }
    }

    pub fn others(&self, node: usize) -> Vec<usize> {
        (0..self.nodes.len()).filter(|other| *other != node).collect()
    }

    pub fn channel(&self, node: usize) -> Channel {
        let from = matches!(self.network, Network::Relays(_)).then_some(relays::CLIENT);
        let endpoint = Endpoint::from_shared(format!("http://{}", self.addresses[node]));
        endpoint.unwrap().local_address(from).connect_lazy()
    }

    pub fn client(&self) -> Client {
        Client::builder(self.addresses.join(",")).connect_lazy().unwrap()
    }

    /// The cluster's status according to one node, if it answers within a few seconds.
    pub async fn view(&self, node: usize) -> Option<Cluster> {
        let mut service = ClusterServiceClient::new(self.channel(node));
        let answer = timeout(Duration::from_secs(3), service.get_cluster(pb::GetClusterRequest {}));
        Some(answer.await.ok()?.ok()?.into_inner())
    }

    pub fn leader_in(&self, view: &Cluster) -> Option<usize> {
        let leader = view.members.iter().find(|member| member.role() == Role::Leader)?;
        self.addresses.iter().position(|address| *address == leader.address)
    }

    /// Waits until `node` knows a leader other than `old`.
    pub async fn successor(&self, node: usize, old: usize) -> usize {
        let other = async || self.leader_in(&self.view(node).await?).filter(|new| *new != old);
        eventually("another leader", other).await
    }

    /// Waits until the cluster has `voters` voters, all in sync and agreeing on the leader. Returns the leader.
    pub async fn settled(&self, voters: usize) -> usize {
        let (mut asked, mut seen) = ((0..self.nodes.len()).cycle(), LastSeen::default());
        eventually("the cluster to settle", async || {
            let view = seen.note(self.view(asked.next()?).await?);
            let sound = view.members.iter().all(|it| it.role() != Role::Learner && it.in_sync);
            // A node that has just been wiped is still listed, under its old id.
            let before = self.leader_in(&view).filter(|_| sound && view.members.len() == voters)?;
            for member in &view.members {
                let node = self.addresses.iter().position(|address| *address == member.address)?;
                let own = self.view(node).await.filter(|own| own.term == view.term)?;
                self.leader_in(&own).filter(|leader| *leader == before)?;
                own.members
                    .iter()
                    .map(|it| &it.id)
                    .eq(view.members.iter().map(|it| &it.id))
                    .then_some(())?;
            }
            Some(before)
        })
        .await
    }

    /// Waits until every shard of the pool is on its planned nodes, with all replicas in sync.
    pub async fn placed(&self) -> Vec<Shard> {
        let (admin, mut seen) = (self.client().admin(), LastSeen::default());
        eventually("the shards to be in place", async || {
            let shards = seen.note(admin.pool().await).ok()?.shards;
            shards.iter().all(|shard| shard.settled).then_some(shards)
        })
        .await
    }

    /// Runs `keylane cluster ...` against a node. Returns its standard output, or its standard error if it fails.
    pub async fn command(&self, node: usize, args: &[&str]) -> Result<String, String> {
        let mut command = keylane();
        command.args(["cluster", "--server", &self.addresses[node]]).args(args);
        let output = within("the command", command.output()).await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    /// Pushes once, without retrying. The payload is also the `dedup_id`.
    pub async fn try_push(
        &self,
        node: usize,
        key: &str,
        payload: &str,
        acks: pb::Acks,
    ) -> Result<pb::PushResult, Status> {
        let event = pb::Event {
            key: key.into(),
            payload: payload.to_owned().into(),
            dedup_id: payload.chars().take(100).collect(),
            ..Default::default()
        };
        let request = pb::PushRequest {
            queue: QUEUE.into(),
            events: vec![event],
            acks: acks.into(),
            batch: None,
        };
        let mut service = ProducerServiceClient::new(self.channel(node));
        Ok(within("a push", service.push(request)).await?.into_inner().results.remove(0))
    }

    /// Pushes, and retries during elections.
    pub async fn push(&self, node: usize, key: &str, payload: &str) -> pb::PushResult {
        served(async || self.try_push(node, key, payload, pb::Acks::Quorum).await).await
    }

    /// Waits for a lease, and retries during elections.
    pub async fn pull(&self, node: usize) -> pb::Lease {
        let request = pb::PullRequest {
            queue: QUEUE.into(),
            max_keys: 1,
            max_events_per_key: 100,
            wait: Duration::from_secs(60).try_into().ok(),
            ..Default::default()
        };
        let mut service = WorkerServiceClient::new(self.channel(node));
        served(async || service.pull(request.clone()).await).await.into_inner().leases.remove(0)
    }

    /// Acks a whole lease, and tells whether it was still valid.
    pub async fn try_ack(&self, node: usize, lease: &pb::Lease) -> Result<bool, Status> {
        let (key, through_id) = (lease.key.clone(), lease.events.last().unwrap().id);
        let ack = pb::Ack {
            key,
            token: lease.token,
            through_id,
            state: Some("acked".into()),
            ..Default::default()
        };
        let request = pb::AckRequest { queue: QUEUE.into(), acks: vec![ack] };
        let mut service = WorkerServiceClient::new(self.channel(node));
        Ok(within("an ack", service.ack(request)).await?.get_ref().stale.is_empty())
    }
}

/// Repeats a call for as long as it is answered with UNAVAILABLE, or its connection breaks.
pub async fn served<T>(mut call: impl AsyncFnMut() -> Result<T, Status>) -> T {
    let broke = |status: &Status| std::error::Error::source(status).is_some();
    eventually("a call to be served", async || match call().await {
        Err(status) if status.code() == Code::Unavailable || broke(&status) => None,
        answer => Some(answer.unwrap()),
    })
    .await
}

pub fn payloads(lease: &pb::Lease) -> Vec<&str> {
    lease.events.iter().map(|event| str::from_utf8(&event.payload).unwrap()).collect()
}
