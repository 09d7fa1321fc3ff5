//! Connections to the other nodes.

use std::{collections::HashMap, sync::Arc, time::Duration};

use openraft::RaftNetworkFactory;
use parking_lot::Mutex;
use tonic::{
    Status,
    transport::{Channel, ClientTlsConfig, Endpoint},
};

use super::{
    log::Log,
    peer::Peer,
    types::{NodeId, Types},
    wire::pb::{self, replication_service_client::ReplicationServiceClient},
};
use crate::limits::{self, MIB};

/// Makes a channel to a `HOST:PORT`, which connects when it is first used.
pub type Dialer = Arc<dyn Fn(&str) -> Result<Channel, String> + Send + Sync>;

pub type Client = ReplicationServiceClient<Channel>;

const HELLO: Duration = Duration::from_secs(1);

/// The settings of a connection between nodes. Its keepalive is what ends a call to a dead one.
pub fn endpoint(address: &str, tls: Option<ClientTlsConfig>) -> Result<Endpoint, String> {
    let malformed = || format!("{address:?} is not a HOST:PORT");
    let authority: http::uri::Authority = address.parse().map_err(|_| malformed())?;
    if authority.port_u16().is_none_or(|port| port == 0) || address.contains('@') {
        return Err(malformed());
    }
    let scheme = if tls.is_some() { "https" } else { "http" };
    let endpoint = Endpoint::from_shared(format!("{scheme}://{authority}"))
        .map_err(|_| malformed())?
        .connect_timeout(Duration::from_secs(1))
        .http2_keep_alive_interval(Duration::from_secs(1))
        .keep_alive_timeout(Duration::from_secs(3))
        .initial_stream_window_size(4 * MIB as u32)
        .initial_connection_window_size(16 * MIB as u32)
        .max_frame_size(limits::FRAME_BYTES);
    let Some(tls) = tls else { return Ok(endpoint) };
    endpoint.tls_config(tls).map_err(|cause| format!("cannot set up TLS for {address}: {cause}"))
}

#[derive(Clone)]
pub struct Network {
    pub log: Log,
    dialer: Dialer,
    /// A connection to each address for small calls, so that none waits behind entries.
    control: Arc<Mutex<HashMap<String, Client>>>,
    /// What each node has confirmed, to a leader of which term.
    pub confirmed: Arc<Mutex<HashMap<NodeId, (u64, pb::LogId)>>>,
}

impl Network {
    /// More than a cluster has members: beyond it, old ones are forgotten.
    const REMEMBERED: usize = 64;

    pub fn new(log: Log, dialer: Dialer) -> Self {
        Self { log, dialer, control: Arc::default(), confirmed: Arc::default() }
    }

    pub async fn hello(&self, address: &str) -> Result<pb::HelloResponse, Status> {
        let mut client = self.control(address)?;
        let answer = tokio::time::timeout(HELLO, client.hello(pb::HelloRequest {})).await;
        let answer = answer.map_err(|_| Status::unavailable("it does not answer"))?;
        Ok(answer.map_err(|status| self.failed(address, status))?.into_inner())
    }

    pub fn dial(&self, address: &str) -> Result<Client, Status> {
        (self.dialer)(address).map(Client::new).map_err(Status::invalid_argument)
    }

    pub fn control(&self, address: &str) -> Result<Client, Status> {
        let mut control = self.control.lock();
        if !control.contains_key(address) {
            if control.len() >= Self::REMEMBERED {
                control.clear();
            }
            control.insert(address.into(), self.dial(address)?);
        }
        Ok(control[address].clone())
    }

    /// The next call dials anew, with whatever certificates there are by then.
    pub fn failed(&self, address: &str, status: Status) -> Status {
        if std::error::Error::source(&status).is_some() {
            self.control.lock().remove(address);
        }
        status
    }

    fn peer(&self, id: NodeId, address: &str, bulk: bool) -> Peer {
        Peer { network: self.clone(), id, address: address.into(), bulk }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: NodeId, address: &String) -> Peer {
        self.peer(id, address, true)
    }

    async fn new_heartbeat_client(&mut self, id: NodeId, address: &String) -> Peer {
        self.peer(id, address, false)
    }
}
