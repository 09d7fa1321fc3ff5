//! Connections to the other nodes, which all of a node's groups share.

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

use super::{convert::pb, heartbeat, timing::RoundTrip};

/// Makes a channel to a `HOST:PORT`, which connects when it is first used.
pub type Dialer = Arc<dyn Fn(&str) -> Result<Channel, String> + Send + Sync>;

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

/// Each has a connection of its own, so that a heartbeat never waits behind entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Traffic {
    Control,
    Entries,
    Calls,
    /// Workers' streams, which could use up all that a connection may have open.
    Workers,
}

#[derive(Clone)]
pub struct ConnectionPool(Arc<Shared>);

struct Shared {
    dialer: Dialer,
    /// Runs the connections, which must outlive the shard that first uses one.
    runtime: Handle,
    channels: Mutex<HashMap<(String, Traffic), Channel>>,
    heartbeats: Mutex<HashMap<String, mpsc::Sender<heartbeat::Beat>>>,
    round_trips: Mutex<HashMap<String, RoundTrip>>,
    snapshots: Semaphore,
}

impl ConnectionPool {
    /// More than a cluster needs: beyond it, old ones are forgotten.
    const REMEMBERED: usize = 128;

    pub fn new(dialer: Dialer) -> Self {
        let (runtime, snapshots) = (Handle::current(), Semaphore::new(limits::SNAPSHOTS));
        let (channels, heartbeats, round_trips) = Default::default();
        Self(Arc::new(Shared { dialer, runtime, channels, heartbeats, round_trips, snapshots }))
    }

    /// The same way of connecting, with connections of its own.
    pub fn apart(&self) -> Self {
        Self::new(self.0.dialer.clone())
    }

    /// A connection that is not shared.
    pub fn dial(&self, address: &str) -> Result<Channel, Status> {
        let _inside = self.0.runtime.enter();
        (self.0.dialer)(address).map_err(Status::invalid_argument)
    }

    pub fn to(&self, address: &str, traffic: Traffic) -> Result<Channel, Status> {
        let (mut channels, key) = (self.0.channels.lock(), (address.to_owned(), traffic));
        if let Some(channel) = channels.get(&key) {
            return Ok(channel.clone());
        }
        if channels.len() >= Self::REMEMBERED {
            channels.clear();
        }
        Ok(channels.entry(key).insert_entry(self.dial(address)?).get().clone())
    }

    /// If the connection is to blame, the next call dials anew, with whatever certificates there are by then.
    pub fn failed(&self, address: &str, status: Status) -> Status {
        if std::error::Error::source(&status).is_some() {
            self.0.channels.lock().retain(|(to, _), _| to != address);
        }
        status
    }

    /// Notes that a small request, sent at `sent`, has just been answered.
    pub(super) fn answered(&self, address: &str, sent: Instant) {
        let mut round_trips = self.0.round_trips.lock();
        if let Some(round_trip) = round_trips.get_mut(address) {
            return round_trip.record(sent.elapsed());
        }
        if round_trips.len() >= Self::REMEMBERED {
            round_trips.clear();
        }
        round_trips.insert(address.into(), RoundTrip::new(sent.elapsed()));
    }

    /// How much longer to wait for this node than for one that is close.
    pub(super) fn slack(&self, address: &str) -> Duration {
        self.0.round_trips.lock().get(address).map_or(Duration::ZERO, RoundTrip::slack)
    }

    /// Sends a heartbeat.
    pub(super) async fn beat(
        &self,
        address: &str,
        request: pb::AppendRequest,
    ) -> Result<pb::AppendResponse, Status> {
        let ((reply, answer), sent) = (oneshot::channel(), Instant::now());
        {
            let mut heartbeats = self.0.heartbeats.lock();
            heartbeats.retain(|_, heartbeat| !heartbeat.is_closed());
            let heartbeat = heartbeats.entry(address.into()).or_insert_with(|| {
                let (heartbeat, beats) = mpsc::channel(heartbeat::BEATS);
                self.0.runtime.spawn(heartbeat::run(self.clone(), address.into(), beats));
                heartbeat
            });
            _ = heartbeat.try_send((request, reply));
        }
        let answer = answer.await.map_err(|_| Status::unavailable("it does not answer"))?;
        self.answered(address, sent);
        Ok(answer)
    }

    /// Waits for a turn to send a snapshot.
    pub(super) async fn snapshot_turn(&self) -> impl Sized {
        self.0.snapshots.acquire().await
    }
}
