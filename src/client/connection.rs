//! [`Client`]: the list of server addresses, connecting to them, and failing over between them.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use keylane_core::limits::{KIB, LONGEST_DURATION, MIB, REQUEST_BYTES};
use tokio::{sync::Mutex, time::timeout};
use tonic::{
    Request, Status,
    client::Grpc,
    metadata::AsciiMetadataValue,
    transport::{Channel, Endpoint},
};

use super::{Error, ErrorKind, Tls, error::root_cause};
use crate::proto::{GetClusterRequest, member::Role};

/// Applies to each address, so that one that drops packets does not keep the others from being tried.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// For connecting to a leader when another node has answered already, and can be used instead.
pub(super) const REDIRECT_TIMEOUT: Duration = Duration::from_millis(500);
/// The HTTP/2 ping interval and timeout. A silent server is detected within their sum.
const KEEPALIVE: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(10));
/// Shorter, because there are other nodes to fail over to.
const CLUSTER_KEEPALIVE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(4));
/// Holds several full responses, so that HTTP/2 flow control does not limit throughput.
const WINDOW_BYTES: u32 = 8 * MIB as u32;
const FRAME_BYTES: u32 = 256 * KIB as u32;

/// A client of one Keylane server or cluster. Cheap to clone.
#[derive(Clone)]
pub struct Client(Arc<ClientInner>);

struct ClientInner {
    endpoints: Vec<(Arc<str>, Endpoint)>,
    /// The index of the endpoint to try first.
    preferred: AtomicUsize,
    /// The connection that all unary calls use.
    shared: Mutex<Option<Arc<Connection>>>,
    /// The value of the `authorization` header.
    token: Option<AsciiMetadataValue>,
    timeout: Duration,
}

/// Options for a [`Client`].
#[must_use]
pub struct ClientBuilder {
    addresses: String,
    token: Option<String>,
    tls: Option<Tls>,
    timeout: Duration,
}

/// An HTTP/2 connection to one server.
pub(super) struct Connection {
    /// The index of `address` in the client's list.
    pub index: usize,
    pub address: Arc<str>,
    channel: Channel,
    token: Option<AsciiMetadataValue>,
    retired: AtomicBool,
}

impl Connection {
    /// A gRPC client that is ready for one call.
    pub async fn grpc(&self) -> Result<Grpc<Channel>, Status> {
        // The response to a batch of refused events can exceed gRPC's default limit.
        let mut grpc = Grpc::new(self.channel.clone()).max_decoding_message_size(4 * REQUEST_BYTES);
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        Ok(grpc)
    }

    /// Wraps a message or a stream in a request that carries the client's token.
    pub fn request<T>(&self, body: T) -> Request<T> {
        let mut request = Request::new(body);
        if let Some(token) = &self.token {
            request.metadata_mut().insert("authorization", token.clone());
        }
        request
    }

    /// Keeps new streams off this connection, after a stream on it has failed or been abandoned.
    pub fn retire(&self) {
        self.retired.store(true, Relaxed);
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(Relaxed)
    }
}

impl ClientBuilder {
    /// Sends this bearer token with every call.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Connects with TLS.
    pub fn tls(self, tls: Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// How long an admin call, or the opening of a stream, may take. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(LONGEST_DURATION), ..self }
    }

    /// Connects now, and fails if no address accepts the connection.
    pub async fn connect(self) -> Result<Client, Error> {
        let client = self.connect_lazy()?;
        client.shared_connection().await?;
        Ok(client)
    }

    /// Connects on first use, so that producers and workers can start before the server.
    pub fn connect_lazy(self) -> Result<Client, Error> {
        let endpoints = (self.addresses.split(',').map(str::trim))
            .map(|address| Ok((address.into(), self.endpoint(address)?)))
            .collect::<Result<_, Error>>()?;
        Ok(Client(Arc::new(ClientInner {
            endpoints,
            preferred: AtomicUsize::new(0),
            shared: Mutex::new(None),
            token: self.token.as_deref().map(authorization).transpose()?,
            timeout: self.timeout,
        })))
    }

    fn endpoint(&self, address: &str) -> Result<Endpoint, Error> {
        let malformed = || {
            let message =
                format!("{address:?} is not an address: write HOST:PORT, as in 127.0.0.1:7420");
            Error::new(ErrorKind::Config, message)
        };
        let (host, tls) = match address.split_once("://").unwrap_or(("http", address)) {
            ("http", host) => (host, self.tls.clone()),
            ("https", host) => (host, Some(self.tls.clone().unwrap_or_default())),
            _ => return Err(malformed()),
        };
        let scheme = if tls.is_some() { "https" } else { "http" };
        let (ping_interval, ping_timeout) =
            if self.addresses.contains(',') { CLUSTER_KEEPALIVE } else { KEEPALIVE };
        let endpoint = Endpoint::from_shared(format!("{scheme}://{host}"))
            .ok()
            .filter(|endpoint| endpoint.uri().port().is_some() && endpoint.uri().path() == "/")
            .ok_or_else(malformed)?
            .http2_keep_alive_interval(ping_interval)
            .keep_alive_timeout(ping_timeout)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES);
        let Some(tls) = tls else { return Ok(endpoint) };
        endpoint.tls_config(tls.into_config()).map_err(|error| {
            let cause = root_cause(&error);
            let message =
                format!("cannot set up TLS ({cause}): check the certificates and the key");
            Error::new(ErrorKind::Config, message)
        })
    }
}

fn authorization(token: &str) -> Result<AsciiMetadataValue, Error> {
    let mut value = AsciiMetadataValue::try_from(format!("Bearer {}", token.trim()))
        .map_err(|_| Error::new(ErrorKind::Config, "the token must be one line of plain text"))?;
    value.set_sensitive(true);
    Ok(value)
}

impl Client {
    /// Connects to `HOST:PORT`, or to a comma-separated list of a cluster's members.
    pub async fn connect(addresses: impl Into<String>) -> Result<Self, Error> {
        Self::builder(addresses).connect().await
    }

    /// Like [`connect`](Self::connect), with options.
    pub fn builder(addresses: impl Into<String>) -> ClientBuilder {
        let timeout = Duration::from_secs(30);
        ClientBuilder { addresses: addresses.into(), token: None, tls: None, timeout }
    }

    pub(super) fn timeout(&self) -> Duration {
        self.0.timeout
    }

    pub(super) fn address_count(&self) -> usize {
        self.0.endpoints.len()
    }

    /// The index of a cluster member's address in the client's list.
    pub(super) fn index_of(&self, member: &str) -> Option<usize> {
        let is_member = |to: &Endpoint| to.uri().authority().is_some_and(|at| *at == *member);
        self.0.endpoints.iter().position(|(_, endpoint)| is_member(endpoint))
    }

    /// Makes this connection's address the first one to try.
    pub(super) fn prefer(&self, connection: &Connection) {
        self.0.preferred.store(connection.index, Relaxed);
    }

    /// Calls `connect` with the index of each address in turn, until one succeeds.
    pub(super) async fn try_addresses<T, F>(&self, connect: impl Fn(usize) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, String>>,
    {
        let first = self.0.preferred.load(Relaxed);
        let mut failures = Vec::new();
        for index in (first..self.address_count()).chain(0..first) {
            let cause = match timeout(CONNECT_TIMEOUT, connect(index)).await {
                Ok(Ok(connected)) => return Ok(connected),
                Ok(Err(cause)) => cause,
                Err(_) => format!("no answer in {CONNECT_TIMEOUT:?}"),
            };
            failures.push(format!("{} ({cause})", self.0.endpoints[index].0));
        }
        let message = format!(
            "cannot connect to {}: check the address, and that `keylane serve` runs there",
            failures.join(" or ")
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// Opens a new connection to the address at `index`.
    pub(super) async fn connect_to(&self, index: usize) -> Result<Arc<Connection>, String> {
        let (address, endpoint) = self.0.endpoints[index].clone();
        let channel = endpoint.connect().await.map_err(|error| root_cause(&error))?;
        let token = self.0.token.clone();
        Ok(Arc::new(Connection { index, address, channel, token, retired: false.into() }))
    }

    /// Opens a new connection to the cluster's leader, or else to the first server that accepts one.
    /// Any node would forward calls, but that adds a hop and one more node that can fail.
    pub(super) async fn connect_to_leader(&self) -> Result<Arc<Connection>, Error> {
        let connect = |index| async move {
            let connection = self.connect_to(index).await?;
            Ok(self.redirect_to_leader(&connection).await.unwrap_or(connection))
        };
        self.try_addresses(connect).await.inspect(|connection| self.prefer(connection))
    }

    async fn redirect_to_leader(&self, from: &Connection) -> Option<Arc<Connection>> {
        if self.address_count() == 1 {
            return None;
        }
        let members = from.unary(GetClusterRequest {}).await.ok()?.members;
        let leader = members.into_iter().find(|member| member.role() == Role::Leader)?;
        let index = self.index_of(&leader.address).filter(|index| *index != from.index)?;
        timeout(REDIRECT_TIMEOUT, self.connect_to(index)).await.ok()?.ok()
    }

    pub(super) async fn shared_connection(&self) -> Result<Arc<Connection>, Error> {
        let mut shared = self.0.shared.lock().await;
        match &*shared {
            Some(connection) => Ok(connection.clone()),
            None => Ok(shared.insert(self.connect_to_leader().await?).clone()),
        }
    }

    pub(super) async fn drop_shared_connection(&self) {
        self.0.shared.lock().await.take();
    }

    /// Converts the status of a failed call. If the server is unavailable, it also fails over.
    pub(super) fn handle_status(&self, connection: &Connection, status: &Status) -> Error {
        let error = Error::from_status(status, &connection.address);
        if error.kind() == ErrorKind::Unavailable {
            self.fail_over(connection);
        }
        error
    }

    fn fail_over(&self, from: &Connection) {
        from.retire();
        let next = (from.index + 1) % self.address_count();
        // When several calls fail together, only the first one advances the address.
        let _ = self.0.preferred.compare_exchange(from.index, next, Relaxed, Relaxed);
    }

    /// Awaits a call on `connection` with the client's timeout, and fails over if it times out.
    pub(super) async fn await_response<T>(
        &self,
        connection: &Connection,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Error> {
        let Ok(response) = timeout(self.timeout(), call).await else {
            self.fail_over(connection);
            let message = format!("{} did not answer in {:?}", connection.address, self.timeout());
            return Err(Error::new(ErrorKind::TimedOut, message));
        };
        response.map_err(|status| self.handle_status(connection, &status))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.0.endpoints.iter().map(|(address, _)| address).collect();
        f.debug_tuple("Client").field(&addresses).finish()
    }
}
