//! Binds a port and accepts connections up to a limit, with or without TLS.
//!
//! TLS handshakes run concurrently, so that a slow one delays nobody else.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{Stream, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use keylane_core::limits;
use rustix::process::{Resource, getrlimit};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use super::{
    Config, Error, Http,
    connection::{Connection, Peer, Port},
    slots::{Slot, Slots},
    tls::Tls,
    watched::Watched,
};

/// The least time between two warnings. Anybody who can reach the port can cause one.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// `flag` is the setting that `address` came from.
pub(super) async fn bind(address: &str, flag: &str) -> Result<TcpListener, Error> {
    let listener = TcpListener::bind(address).await.and_then(|listener| {
        // The default backlog is 128, and the kernel resets some of the connections that overflow it.
        SockRef::from(&listener).listen(limits::LISTEN_BACKLOG).map(|()| listener)
    });
    listener.map_err(|cause| Error::listen(address, flag, &cause))
}

pub(super) async fn bind_http(http: &Http, grpc: SocketAddr) -> Result<Option<TcpListener>, Error> {
    let beside = |port| SocketAddr::new(grpc.ip(), port).to_string();
    let listener = match http {
        Http::Off => return Ok(None),
        Http::At(address) => bind(address, "--http").await,
        // The default is far from gRPC's port, because a second server on this machine is likely to use 7421.
        Http::Auto if grpc.port() == 7420 => match bind(&beside(9420), "--http").await {
            Err(error) => {
                tracing::warn!("{error}; using a free port");
                bind(&beside(0), "--http").await
            }
            bound => bound,
        },
        Http::Auto => bind(&beside(0), "--http").await,
    };
    listener.map(Some)
}

/// The listener's address. Fails if `config` does not allow listening there.
pub(super) fn address(listener: &TcpListener, config: &Config) -> Result<SocketAddr, Error> {
    let address = listener.local_addr();
    let address = address.map_err(|cause| Error::Listen(format!("cannot listen: {cause}")))?;
    config.check_exposure(address)?;
    Ok(address)
}

/// Slots for `wanted` connections, or for fewer if storage would otherwise run out of file descriptors.
pub(super) fn api_slots(wanted: usize) -> Arc<Slots> {
    let files = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |files| files as usize);
    let affordable = files.saturating_sub(limits::RESERVED_FILES).max(files / 4);
    if affordable < wanted {
        tracing::warn!(
            "only {files} files may be open, so connections are limited to {affordable}"
        );
    }
    Slots::new(wanted.min(affordable), limits::SPARE_CONNECTIONS.min(files / 8))
}

pub(super) struct Listener {
    socket: TcpListener,
    port: Port,
    tls: Option<Arc<Watched<Tls>>>,
    slots: Arc<Slots>,
    /// Cancelling this closes every connection.
    stopped: CancellationToken,
    handshakes: FuturesUnordered<BoxFuture<'static, Result<Connection, String>>>,
    warned: Option<Instant>,
}

impl Listener {
    pub fn new(
        socket: TcpListener,
        port: Port,
        tls: Option<Arc<Watched<Tls>>>,
        slots: Arc<Slots>,
        stopped: CancellationToken,
    ) -> Self {
        Self { socket, port, tls, slots, stopped, handshakes: Default::default(), warned: None }
    }

    /// The next connection that is ready for requests. Cancel-safe.
    pub async fn next(&mut self) -> Connection {
        loop {
            tokio::select! {
                accepted = self.socket.accept() => match accepted {
                    Ok((stream, address)) => match self.slots.take(address, self.stopped.child_token()) {
                        Some(slot) => self.start_handshake(stream, address, slot),
                        None => self.warn(&format!("refused {address}: too many connections have calls open")),
                    },
                    Err(cause) => {
                        self.warn(&format!("cannot accept a connection: {cause}"));
                        // Out of file descriptors, most likely: trying again at once would spin.
                        tokio::time::sleep(Duration::from_millis(50)).await;
                    }
                },
                Some(handshake) = self.handshakes.next() => match handshake {
                    Ok(connection) => return connection,
                    Err(cause) => self.warn(&cause),
                },
            }
        }
    }

    pub fn into_stream(self) -> impl Stream<Item = std::io::Result<Connection>> + Send {
        futures_util::stream::unfold(self, |mut this| async { Some((Ok(this.next().await), this)) })
    }

    fn start_handshake(&mut self, stream: TcpStream, address: SocketAddr, slot: Slot) {
        let (port, tls) = (self.port, self.tls.as_ref().map(|tls| tls.get()));
        let mut peer = Peer::new(slot.activity.clone());
        // This fails only on a connection that has broken already, which the first read reports.
        let _ = stream.set_nodelay(true);
        self.handshakes.push(Box::pin(async move {
            let Some(tls) = tls else {
                return Ok(Connection::new(Box::new(stream), peer, port, slot));
            };
            let handshake =
                tokio::time::timeout(limits::HANDSHAKE_TIMEOUT, tls.acceptor(port).accept(stream));
            let stream = (slot.activity.closed.run_until_cancelled(handshake).await)
                .ok_or_else(|| format!("closed {address} during its TLS handshake, to make room"))?
                .unwrap_or_else(|elapsed| Err(elapsed.into()))
                .map_err(|cause| format!("the TLS handshake with {address} failed: {cause}"))?;
            let chain = stream.get_ref().1.peer_certificates();
            (peer.certified, peer.is_node) =
                (chain.is_some(), chain.is_some_and(|chain| tls.is_node(chain)));
            Ok(Connection::new(Box::new(stream), peer, port, slot))
        }));
    }

    fn warn(&mut self, message: &str) {
        if self.warned.is_none_or(|warned| warned.elapsed() >= WARNING_INTERVAL) {
            self.warned = Some(Instant::now());
            tracing::warn!("{message}");
        }
    }
}

impl axum::serve::Listener for Listener {
    type Io = Connection;
    type Addr = ();

    async fn accept(&mut self) -> (Connection, ()) {
        (self.next().await, ())
    }

    fn local_addr(&self) -> std::io::Result<()> {
        Ok(())
    }
}

// Other systems cap the backlog at 128 by default.
#[cfg(all(test, target_os = "linux"))]
mod tests;
