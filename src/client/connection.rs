//! Finding a server among several addresses, and calling it.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use keylane_core::limits::{KIB, LONGEST_DURATION, MIB};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};
use tonic::{
    Request, Response, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

use super::{Admin, Error, ErrorKind, Tls, backoff::Backoff, error::root_cause};
use crate::proto::{GetClusterRequest, cluster_service_client::ClusterServiceClient, member::Role};

/// For one address, so that one that swallows packets does not hide the others.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A silent server is given up after the two together.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// The same where there are other servers to go to.
const CLUSTER_PING_INTERVAL: Duration = Duration::from_secs(1);
const CLUSTER_PING_TIMEOUT: Duration = Duration::from_secs(4);
/// Room for several full responses, so that the window never sets the pace.
const WINDOW_BYTES: u32 = 8 * MIB as u32;
const FRAME_BYTES: u32 = 256 * KIB as u32;

/// A Keylane server or cluster. Cheap to clone.
#[derive(Clone)]
pub struct Client(Arc<Servers>);

struct Servers {
    endpoints: Vec<(Arc<str>, Endpoint)>,
    /// The endpoint to try first.
    preferred: AtomicUsize,
    /// The connection that unary calls share.
    shared: Mutex<Option<Link>>,
    bearer: Bearer,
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

/// A connection to one server.
pub(super) type Link = Arc<Connection>;

pub(super) struct Connection {
    /// Its server's place among the client's addresses.
    pub index: usize,
    pub address: Arc<str>,
    pub transport: Transport,
    retired: AtomicBool,
}

impl Connection {
    /// Keeps new streams off it, since one has failed or been left behind there.
    pub fn retire(&self) {
        self.retired.store(true, Relaxed);
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(Relaxed)
    }
}

pub(super) type Transport = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub(super) struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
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

    /// How long an admin call, or the opening of a stream, may take. 30 seconds by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(LONGEST_DURATION), ..self }
    }

    /// Connects now, and fails if no address accepts.
    pub async fn connect(self) -> Result<Client, Error> {
        let client = self.connect_lazy()?;
        client.shared_link().await?;
        Ok(client)
    }

    /// Connects on first use, so that producers and workers may start before the server.
    pub fn connect_lazy(self) -> Result<Client, Error> {
        let endpoints = (self.addresses.split(',').map(str::trim))
            .map(|address| {
                let mut endpoint = endpoint(address, self.tls.clone())?;
                if self.addresses.contains(',') {
                    endpoint = endpoint
                        .http2_keep_alive_interval(CLUSTER_PING_INTERVAL)
                        .keep_alive_timeout(CLUSTER_PING_TIMEOUT);
                }
                Ok((address.into(), endpoint))
            })
            .collect::<Result<_, Error>>()?;
        Ok(Client(Arc::new(Servers {
            endpoints,
            preferred: AtomicUsize::new(0),
            shared: Mutex::new(None),
            bearer: Bearer(self.token.as_deref().map(authorization).transpose()?),
            timeout: self.timeout,
        })))
    }
}

fn authorization(token: &str) -> Result<AsciiMetadataValue, Error> {
    let mut value = AsciiMetadataValue::try_from(format!("Bearer {}", token.trim()))
        .map_err(|_| Error::new(ErrorKind::Config, "the token must be one line of plain text"))?;
    value.set_sensitive(true);
    Ok(value)
}

fn endpoint(address: &str, tls: Option<Tls>) -> Result<Endpoint, Error> {
    let malformed = || {
        let message =
            format!("{address:?} is not an address: write HOST:PORT, as in 127.0.0.1:7420");
        Error::new(ErrorKind::Config, message)
    };
    let (host, tls) = match address.split_once("://") {
        None => (address, tls),
        Some(("http", host)) => (host, tls),
        Some(("https", host)) => (host, Some(tls.unwrap_or_default())),
        Some(_) => return Err(malformed()),
    };
    let scheme = if tls.is_some() { "https" } else { "http" };
    let endpoint = Endpoint::from_shared(format!("{scheme}://{host}"))
        .ok()
        .filter(|endpoint| endpoint.uri().port().is_some() && endpoint.uri().path() == "/")
        .ok_or_else(malformed)?
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(2 * WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES);
    let Some(tls) = tls else { return Ok(endpoint) };
    endpoint.tls_config(tls.into_config()).map_err(|error| {
        let cause = root_cause(&error);
        let message = format!("cannot set up TLS ({cause}): check the certificates and the key");
        Error::new(ErrorKind::Config, message)
    })
}

impl Client {
    /// Connects to `HOST:PORT`, or to a cluster's members, separated by commas.
    pub async fn connect(addresses: impl Into<String>) -> Result<Self, Error> {
        Self::builder(addresses).connect().await
    }

    /// As [`connect`](Self::connect), with options.
    pub fn builder(addresses: impl Into<String>) -> ClientBuilder {
        let timeout = Duration::from_secs(30);
        ClientBuilder { addresses: addresses.into(), token: None, tls: None, timeout }
    }

    /// Inspects and steers queues.
    pub fn admin(&self) -> Admin {
        Admin { client: self.clone() }
    }

    /// A new connection to the cluster's leader, or else to the first server that accepts one.
    pub(super) async fn dial(&self) -> Result<Link, Error> {
        let reach = |index| async move { Ok(self.towards_leader(self.link(index).await?).await) };
        self.first_to_accept(reach).await.inspect(|link| self.prefer(link))
    }

    pub(super) fn prefer(&self, link: &Link) {
        self.0.preferred.store(link.index, Relaxed);
    }

    pub(super) fn address_count(&self) -> usize {
        self.0.endpoints.len()
    }

    /// The place of a member's address among the client's.
    pub(super) fn index_of(&self, member: &str) -> Option<usize> {
        let is_member = |to: &Endpoint| to.uri().authority().is_some_and(|at| *at == *member);
        self.0.endpoints.iter().position(|(_, endpoint)| is_member(endpoint))
    }

    /// Tries one address after another, by their places.
    pub(super) async fn first_to_accept<T, F>(&self, reach: impl Fn(usize) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, String>>,
    {
        let Servers { endpoints, preferred, .. } = &*self.0;
        let first = preferred.load(Relaxed);
        let mut failures = Vec::new();
        for index in (first..endpoints.len()).chain(0..first) {
            let address = &endpoints[index].0;
            match timeout(CONNECT_TIMEOUT, reach(index))
                .await
                .unwrap_or_else(|_| Err(format!("no answer in {CONNECT_TIMEOUT:?}")))
            {
                Ok(reached) => return Ok(reached),
                Err(cause) => failures.push(format!("{address} ({cause})")),
            }
        }
        let message = format!(
            "cannot connect to {}: check the address, and that `keylane serve` runs there",
            failures.join(" or ")
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    pub(super) async fn link(&self, index: usize) -> Result<Link, String> {
        let (address, endpoint) = &self.0.endpoints[index];
        let channel = endpoint.connect().await.map_err(|error| root_cause(&error))?;
        let transport = InterceptedService::new(channel, self.0.bearer.clone());
        Ok(Arc::new(Connection {
            index,
            address: address.clone(),
            transport,
            retired: false.into(),
        }))
    }

    /// Any node would pass calls on to the leader, but at the cost of a hop and of one more node
    /// that can fail.
    async fn towards_leader(&self, link: Link) -> Link {
        if self.0.endpoints.len() == 1 {
            return link;
        }
        let closer = async {
            let mut service = ClusterServiceClient::new(link.transport.clone());
            let members =
                service.get_cluster(GetClusterRequest {}).await.ok()?.into_inner().members;
            let leader = members.into_iter().find(|member| member.role() == Role::Leader)?.address;
            let index = self.index_of(&leader).filter(|index| *index != link.index)?;
            timeout(CONNECT_TIMEOUT / 6, self.link(index)).await.ok()?.ok()
        };
        closer.await.unwrap_or(link)
    }

    async fn shared_link(&self) -> Result<Link, Error> {
        let mut shared = self.0.shared.lock().await;
        match &*shared {
            Some(link) => Ok(link.clone()),
            None => Ok(shared.insert(self.dial().await?).clone()),
        }
    }

    /// Reads the status that a call on `link` ended with, and moves on if that server cannot serve.
    pub(super) fn failed(&self, link: &Link, status: &Status) -> Error {
        let error = Error::from_status(status, &link.address);
        if error.kind() == ErrorKind::Unavailable {
            self.pass_over(link);
        }
        error
    }

    fn pass_over(&self, link: &Link) {
        link.retire();
        let next = (link.index + 1) % self.0.endpoints.len();
        // Of several calls that fail together, only the first moves on.
        let _ = self.0.preferred.compare_exchange(link.index, next, Relaxed, Relaxed);
    }

    /// Waits for the answer to a call on `link`, for as long as the client's timeout allows.
    pub(super) async fn answer<T>(
        &self,
        link: &Link,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Error> {
        let Ok(answer) = timeout(self.0.timeout, call).await else {
            self.pass_over(link);
            let message = format!("{} did not answer in {:?}", link.address, self.0.timeout);
            return Err(Error::new(ErrorKind::TimedOut, message));
        };
        answer.map_err(|status| self.failed(link, &status))
    }

    /// Makes a unary call once. The outer error means that it was never sent.
    pub(super) async fn call_once<T, F>(
        &self,
        call: impl FnOnce(Transport) -> F,
    ) -> Result<Result<T, Error>, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let link = self.shared_link().await?;
        let answer = self.answer(&link, call(link.transport.clone())).await;
        if answer.as_ref().is_err_and(Error::is_outage) {
            self.0.shared.lock().await.take();
        }
        Ok(answer.map(Response::into_inner))
    }

    /// Makes a call that is safe to repeat, at one server after another. It waits out an election,
    /// but not servers that cannot be reached at all.
    pub(super) async fn call<T, F>(&self, call: impl Fn(Transport) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let deadline = Instant::now() + self.0.timeout;
        let mut backoff = Backoff::default();
        // One more than there are servers, since the shared connection may merely have been old.
        let mut breaks_left = self.0.endpoints.len() + 1;
        loop {
            let error = match self.call_once(&call).await? {
                Err(error) if error.kind() == ErrorKind::Unavailable => error,
                answer => return answer,
            };
            breaks_left -= usize::from(!error.is_from_server());
            if breaks_left == 0 || Instant::now() >= deadline {
                return Err(error);
            }
            sleep(backoff.next()).await;
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.0.endpoints.iter().map(|(address, _)| address).collect();
        f.debug_tuple("Client").field(&addresses).finish()
    }
}
