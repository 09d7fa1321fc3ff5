//! One replica's calls to the other replicas of its group. `peer.rs` builds Raft's own calls on it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Status, transport::Channel};

use super::{
    connection_pool::{ConnectionPool, Traffic},
    convert::pb::{self, replication_service_client::ReplicationServiceClient},
    followers::Followers,
    lineage::Lineage,
    log::Log,
    options::ReplicaOptions,
    positions::Positions,
    timing::Timing,
    types::NodeId,
    versions::Versions,
};

pub type Client = ReplicationServiceClient<Channel>;

const HELLO_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Network {
    pub log: Log,
    pub shard: u32,
    pub connections: ConnectionPool,
    /// For each follower: a term in which this replica led, and the last entry that the follower confirmed in that
    /// term.
    pub confirmed: Arc<Mutex<HashMap<NodeId, (u64, pb::LogId)>>>,
    pub followers: Arc<Mutex<Followers>>,
    pub lineage: Arc<Mutex<Lineage>>,
    pub positions: Arc<Mutex<Positions>>,
    pub timing: Arc<Mutex<Timing>>,
    pub versions: Arc<Mutex<Versions>>,
}

impl Network {
    pub fn new(
        log: Log,
        lineage: Arc<Mutex<Lineage>>,
        options: &ReplicaOptions,
        connections: ConnectionPool,
    ) -> Self {
        let (mut timing, identity) = (Timing::default(), log.identity());
        // The leader from before the restart may still rely on this replica's vote lock.
        if let Some(vote) = identity.vote {
            timing.lock_vote(vote.node, identity.slack_millis);
        }
        let (timing, (confirmed, positions, versions)) =
            (Arc::new(Mutex::new(timing)), Default::default());
        let followers = Arc::new(Mutex::new(Followers::new(options.replica_lag_max)));
        Self {
            log,
            shard: options.number,
            connections,
            confirmed,
            followers,
            lineage,
            positions,
            timing,
            versions,
        }
    }

    /// Identifies a replica of this group in a request.
    pub fn recipient(&self, node: NodeId) -> pb::Recipient {
        pb::Recipient { cluster: self.log.identity().cluster, node, shard: self.shard }
    }

    /// Asks for the ids and the version of the replica at `address`.
    pub async fn hello(&self, address: &str) -> Result<pb::HelloResponse, Status> {
        self.send_hello(address, 0, HELLO_TIMEOUT).await
    }

    /// As [`Self::hello`], but a node of `cluster` first creates an empty replica of this shard if it has none.
    pub async fn invite(&self, address: &str, cluster: u64) -> Result<pb::HelloResponse, Status> {
        self.send_hello(address, cluster, HELLO_TIMEOUT).await
    }

    /// `invited_by` is the cluster's id for an invitation, and otherwise 0.
    pub async fn send_hello(
        &self,
        address: &str,
        invited_by: u64,
        timeout: Duration,
    ) -> Result<pb::HelloResponse, Status> {
        let request = pb::HelloRequest { shard: self.shard, invited_by };
        let hello =
            self.call(address, timeout, async |mut client| client.hello(request).await).await?;
        self.versions.lock().announced(hello.node, hello.version);
        Ok(hello)
    }

    /// Makes a small unary call and records its round trip. The node's latency margin is added to `timeout`.
    pub async fn call<T, F>(
        &self,
        address: &str,
        timeout: Duration,
        call: impl FnOnce(Client) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        let (sent, timeout) = (Instant::now(), timeout + self.connections.margin(address));
        let client = Client::new(self.connections.to(address, Traffic::Control)?);
        let response = within(timeout, call(client)).await;
        let response = response.map_err(|status| self.connections.failed(address, status))?;
        self.connections.record_round_trip(address, sent);
        Ok(response.into_inner())
    }

    /// Refuses a vote that would break this replica's vote lock.
    pub fn check_may_vote_for(&self, candidate: NodeId) -> Result<(), Status> {
        let allowed = self.timing.lock().may_vote_for(candidate);
        allowed.then_some(()).ok_or_else(|| Status::unavailable("this node still backs its leader"))
    }
}

/// Fails if `call` takes longer than `timeout`.
pub async fn within<T>(
    timeout: Duration,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    let response = tokio::time::timeout(timeout, call).await;
    response.map_err(|_| Status::unavailable("it does not answer"))?
}
