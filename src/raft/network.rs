//! One group's way to its other nodes.

use std::{collections::HashMap, sync::Arc, time::Duration};

use openraft::RaftNetworkFactory;
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Status, transport::Channel};

use super::{
    connection_pool::{ConnectionPool, Traffic},
    convert::pb::{self, replication_service_client::ReplicationServiceClient},
    log::Log,
    peer::Peer,
    timing::Timing,
    types::{NodeId, Types},
    versions::Versions,
};

pub type Client = ReplicationServiceClient<Channel>;

const HELLO: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Network {
    pub log: Log,
    pub shard: u32,
    pub connections: ConnectionPool,
    /// What each node has confirmed, to a leader of which term.
    pub confirmed: Arc<Mutex<HashMap<NodeId, (u64, pb::LogId)>>>,
    pub timing: Arc<Mutex<Timing>>,
    pub versions: Arc<Mutex<Versions>>,
}

impl Network {
    pub fn new(log: Log, shard: u32, connections: ConnectionPool) -> Self {
        let (mut timing, identity) = (Timing::default(), log.identity());
        // The leader that it followed before a restart may still count on it.
        if let Some(vote) = identity.vote {
            timing.promise(vote.node, identity.slack_millis);
        }
        let (timing, (confirmed, versions)) = (Arc::new(Mutex::new(timing)), Default::default());
        Self { log, shard, connections, confirmed, timing, versions }
    }

    pub async fn hello(&self, address: &str) -> Result<pb::HelloResponse, Status> {
        self.greet(address, 0, HELLO).await
    }

    /// Has a node of `cluster` make room for this shard, if it has not, and asks who it is there.
    pub async fn invite(&self, address: &str, cluster: u64) -> Result<pb::HelloResponse, Status> {
        self.greet(address, cluster, HELLO).await
    }

    /// `invited_by` is 0 for no invitation.
    pub async fn greet(
        &self,
        address: &str,
        invited_by: u64,
        patience: Duration,
    ) -> Result<pb::HelloResponse, Status> {
        let request = pb::HelloRequest { shard: self.shard, invited_by };
        let hello =
            self.ask(address, patience, async |mut client| client.hello(request).await).await?;
        self.versions.lock().announced(hello.node, hello.version);
        Ok(hello)
    }

    /// Makes a small call. A distant node gets more time than `patience`.
    pub async fn ask<T, F>(
        &self,
        address: &str,
        patience: Duration,
        call: impl FnOnce(Client) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        let (sent, patience) = (Instant::now(), patience + self.connections.slack(address));
        let answer = tokio::time::timeout(patience, call(self.to(address, Traffic::Control)?));
        let answer = answer.await.map_err(|_| Status::unavailable("it does not answer"))?;
        let answer = answer.map_err(|status| self.connections.failed(address, status))?;
        self.connections.answered(address, sent);
        Ok(answer.into_inner())
    }

    pub fn to(&self, address: &str, traffic: Traffic) -> Result<Client, Status> {
        self.connections.to(address, traffic).map(Client::new)
    }

    fn peer(&self, id: NodeId, address: &str, traffic: Traffic) -> Peer {
        Peer { network: self.clone(), id, address: address.into(), traffic }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: NodeId, address: &String) -> Peer {
        self.peer(id, address, Traffic::Entries)
    }

    async fn new_heartbeat_client(&mut self, id: NodeId, address: &String) -> Peer {
        self.peer(id, address, Traffic::Control)
    }
}
