//! An accepted connection. The server can close it at any time, even while calls are open on it.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll, ready},
};

use keylane_core::limits;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::Sleep,
};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tonic::transport::server::Connected;

use super::{
    slots::{Activity, Slot},
    tokens::Token,
};
use crate::{broker, raft::ConnectionPool};

/// The length of the preface that an HTTP/2 client sends first. Once it has arrived, keepalive pings detect a silent
/// client. HTTP/1.1 has a timeout of its own, for each request's headers.
const HTTP2_PREFACE: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Port {
    /// `--listen`
    Api,
    /// `--http`
    Http,
}

/// The other end of a connection. Every request has an `Arc<Peer>` among its extensions.
pub(crate) struct Peer {
    pub activity: Arc<Activity>,
    /// It showed a certificate that the client authority signed.
    pub certified: bool,
    /// It showed a certificate that the cluster's authority signed.
    pub is_node: bool,
    upstream: OnceLock<ConnectionPool>,
    /// The tokens that have been used on the connection.
    tokens: Mutex<Vec<Arc<Token>>>,
}

impl Peer {
    pub fn new(activity: Arc<Activity>) -> Self {
        Self {
            activity,
            certified: false,
            is_node: false,
            upstream: OnceLock::new(),
            tokens: Mutex::default(),
        }
    }

    /// Closes the connection when the token is revoked. A stream is checked only when it opens, so it would otherwise
    /// keep its rights.
    pub fn close_when_revoked(&self, token: &Arc<Token>) {
        let mut tokens = self.tokens.lock();
        if !tokens.iter().any(|used| Arc::ptr_eq(used, token)) {
            tokens.push(token.clone());
            let (closed, revoked) = (self.activity.closed.clone(), token.revoked.clone());
            tokio::spawn(async move {
                closed.run_until_cancelled(revoked.cancelled()).await;
                closed.cancel();
            });
        }
    }
}

impl broker::Connection for Peer {
    fn upstream(&self, shared: &ConnectionPool) -> ConnectionPool {
        self.upstream.get_or_init(|| shared.with_own_connections()).clone()
    }

    fn unread_responses(&self) -> usize {
        self.activity.unwritten.lock().len()
    }
}

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub(super) struct Connection {
    socket: Box<dyn Socket>,
    peer: Arc<Peer>,
    cut: Pin<Box<WaitForCancellationFutureOwned>>,
    /// If this many bytes have not arrived by `deadline`, the connection is closed, so that a silent client does not
    /// keep its slot. On the HTTP port a connection carries one request, so there the deadline always applies.
    awaited_bytes: usize,
    deadline: Pin<Box<Sleep>>,
    _slot: Slot,
}

impl Connection {
    pub fn new(socket: Box<dyn Socket>, peer: Peer, port: Port, slot: Slot) -> Self {
        Self {
            socket,
            cut: Box::pin(peer.activity.closed.clone().cancelled_owned()),
            awaited_bytes: if port == Port::Api { HTTP2_PREFACE } else { usize::MAX },
            deadline: Box::pin(tokio::time::sleep(limits::HANDSHAKE_TIMEOUT)),
            _slot: slot,
            peer: Arc::new(peer),
        }
    }

    /// The socket, unless the connection has been cut.
    fn socket(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut Box<dyn Socket>>> {
        let overdue = self.awaited_bytes > 0 && self.deadline.as_mut().poll(cx).is_ready();
        if overdue || self.cut.as_mut().poll(cx).is_ready() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(Pin::new(&mut self.socket))
    }
}

impl Connected for Connection {
    type ConnectInfo = Arc<Peer>;

    fn connect_info(&self) -> Arc<Peer> {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(self.socket(cx)?.poll_read(cx, buffer))?;
        self.awaited_bytes = self.awaited_bytes.saturating_sub(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.socket(cx)?.poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.socket(cx)?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket(cx)?.poll_shutdown(cx)
    }
}
