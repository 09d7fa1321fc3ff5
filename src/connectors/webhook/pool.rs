//! Sends requests, and keeps idle connections for later ones.
//!
//! The limit on idle connections covers all origins together, which hyper-util's pool cannot do.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use keylane_core::limits::{WEBHOOK_IDLE_CONNECTIONS, WEBHOOK_IDLE_TIMEOUT};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{
    connector::{Connection, Connector},
    endpoint::Origin,
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct Pool {
    connector: Connector,
    /// The connection that has been idle for longest is first.
    idle: Arc<Mutex<VecDeque<Idle>>>,
    _sweeper: AbortOnDropHandle<()>,
}

struct Idle {
    origin: Origin,
    connection: Connection,
    since: Instant,
}

impl Pool {
    pub fn new(connector: Connector) -> Self {
        let idle = Arc::<Mutex<VecDeque<Idle>>>::default();
        let sweeper = tokio::spawn(close_expired(idle.clone()));
        Self { connector, idle, _sweeper: AbortOnDropHandle::new(sweeper) }
    }

    /// Returns once the response's headers have arrived. The body is read from the connection.
    ///
    /// A receiver may close an idle connection just as a request is sent on it. That is not a
    /// failure of the event, so the request is repeated once on a new connection.
    pub async fn send(
        &self,
        origin: &Origin,
        request: impl Fn() -> Request<Full<Bytes>>,
    ) -> Result<(Response<Incoming>, Connection)> {
        let (result, connection) = 'sent: {
            if let Some(mut connection) = self.take(origin) {
                let result = connection.sender.send_request(request()).await;
                if result.as_ref().err().is_none_or(hyper::Error::is_parse) {
                    break 'sent (result, connection);
                }
            }
            // Boxed, because a handshake's state is large and most requests need none.
            let mut connection = Box::pin(self.connector.connect(origin)).await?;
            (connection.sender.send_request(request()).await, connection)
        };
        Ok((result.context("no valid response")?, connection))
    }

    /// Keeps a connection whose response has been read to its end.
    pub fn put_back(&self, origin: &Origin, connection: Connection) {
        let mut idle = self.idle.lock();
        if idle.len() == WEBHOOK_IDLE_CONNECTIONS {
            idle.pop_front();
        }
        idle.push_back(Idle { origin: origin.clone(), connection, since: Instant::now() });
    }

    fn take(&self, origin: &Origin) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let is_usable = |it: &Idle| it.origin == *origin && it.connection.sender.is_ready();
        let position = idle.iter().rposition(is_usable)?;
        idle.remove(position).map(|it| it.connection)
    }
}

async fn close_expired(idle: Arc<Mutex<VecDeque<Idle>>>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        idle.lock().retain(|it| {
            it.since.elapsed() < WEBHOOK_IDLE_TIMEOUT && !it.connection.sender.is_closed()
        });
    }
}
