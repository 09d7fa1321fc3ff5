//! Connections to the other nodes. All Raft groups on this node share them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use keylane_core::limits::{self, MIB};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, mpsc, oneshot},
    time::Instant,
};
use tonic::{
    Status,
    transport::{Channel, ClientTlsConfig, Endpoint},
};

use super::{
    convert::pb,
    heartbeat::{self, Heartbeat},
    timing::RoundTrip,
};

/// Makes a channel to a `HOST:PORT`, which connects when it is first used.
pub type Dialer = Arc<dyn Fn(&str) -> Result<Channel, String> + Send + Sync>;

/// The settings of a connection between nodes. Its keepalive fails the calls to a node that has died.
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

/// Each kind of traffic has its own connection, so that a heartbeat never waits behind log entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Traffic {
    /// Heartbeats, votes and other small calls.
    Control,
    Entries,
    /// Clients' calls that are forwarded to a shard's leader.
    Calls,
    /// Workers' streams. There can be enough of them to reach a connection's limit on streams.
    Workers,
}

#[derive(Clone)]
pub struct ConnectionPool(Arc<Shared>);

struct Shared {
    dialer: Dialer,
    /// The server's runtime. A connection must outlive the shard that first used it.
    runtime: Handle,
    channels: Mutex<HashMap<(String, Traffic), Channel>>,
    heartbeats: Mutex<HashMap<String, mpsc::Sender<Heartbeat>>>,
    round_trips: Mutex<HashMap<String, RoundTrip>>,
    snapshots: Semaphore,
}

impl ConnectionPool {
    /// More entries than any cluster needs. A map that reaches this size is cleared.
    const MAX_ENTRIES: usize = 128;

    pub fn new(dialer: Dialer) -> Self {
        let (runtime, snapshots) = (Handle::current(), Semaphore::new(limits::SNAPSHOTS));
        let (channels, heartbeats, round_trips) = Default::default();
        Self(Arc::new(Shared { dialer, runtime, channels, heartbeats, round_trips, snapshots }))
    }

    /// A new pool that connects in the same way, but shares no connection with this one.
    pub fn with_own_connections(&self) -> Self {
        Self::new(self.0.dialer.clone())
    }

    /// A connection that is not shared.
    pub fn dial(&self, address: &str) -> Result<Channel, Status> {
        let _runtime = self.0.runtime.enter();
        (self.0.dialer)(address).map_err(Status::invalid_argument)
    }

    pub fn to(&self, address: &str, traffic: Traffic) -> Result<Channel, Status> {
        let (mut channels, key) = (self.0.channels.lock(), (address.to_owned(), traffic));
        if let Some(channel) = channels.get(&key) {
            return Ok(channel.clone());
        }
        if channels.len() >= Self::MAX_ENTRIES {
            channels.clear();
        }
        Ok(channels.entry(key).insert_entry(self.dial(address)?).get().clone())
    }

    /// Returns `status`. After a transport error, it drops the connections to `address`, so that the next call connects
    /// with the current certificates.
    pub fn failed(&self, address: &str, status: Status) -> Status {
        if std::error::Error::source(&status).is_some() {
            self.0.channels.lock().retain(|(to, _), _| to != address);
        }
        status
    }

    /// Records the round trip of a small request that was sent at `sent` and has just been answered.
    pub(super) fn record_round_trip(&self, address: &str, sent: Instant) {
        let mut round_trips = self.0.round_trips.lock();
        if let Some(round_trip) = round_trips.get_mut(address) {
            return round_trip.record(sent.elapsed());
        }
        if round_trips.len() >= Self::MAX_ENTRIES {
            round_trips.clear();
        }
        round_trips.insert(address.into(), RoundTrip::new(sent.elapsed()));
    }

    /// The shortest recent round trip to this node.
    pub(super) fn round_trip(&self, address: &str) -> Option<Duration> {
        self.0.round_trips.lock().get(address).map(RoundTrip::shortest)
    }

    /// The latency margin for this node: see `timing.rs`.
    pub(super) fn margin(&self, address: &str) -> Duration {
        self.0.round_trips.lock().get(address).map_or(Duration::ZERO, RoundTrip::margin)
    }

    /// Sends a heartbeat on the stream that all groups share for this address.
    pub(super) async fn send_heartbeat(
        &self,
        address: &str,
        request: pb::BeatRequest,
    ) -> Result<pb::BeatResponse, Status> {
        let ((reply, response), sent) = (oneshot::channel(), Instant::now());
        {
            let mut heartbeats = self.0.heartbeats.lock();
            heartbeats.retain(|_, heartbeat| !heartbeat.is_closed());
            let heartbeat = heartbeats.entry(address.into()).or_insert_with(|| {
                let (heartbeat, pending) = mpsc::channel(heartbeat::MAX_PENDING);
                self.0.runtime.spawn(self.clone().run_heartbeats(address.into(), pending));
                heartbeat
            });
            _ = heartbeat.try_send((request, reply));
        }
        let response = response.await.map_err(|_| Status::unavailable("it does not answer"))?;
        self.record_round_trip(address, sent);
        Ok(response)
    }

    async fn run_heartbeats(self, address: String, mut pending: mpsc::Receiver<Heartbeat>) {
        if let Ok(channel) = self.to(&address, Traffic::Control)
            && let Err(status) = heartbeat::run(channel, &mut pending).await
        {
            self.failed(&address, status);
        }
    }

    /// Limits how many snapshots this node sends at once. Hold the result while sending.
    pub(super) async fn snapshot_permit(&self) -> impl Sized {
        self.0.snapshots.acquire().await
    }
}
