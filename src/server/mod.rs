//! The server, to embed in a program or a test. `keylane serve` is a thin shell around it.
//!
//! ```no_run
//! use keylane::server::{Config, Server};
//!
//! # async fn example() -> Result<(), keylane::server::Error> {
//! let server = Server::start(Config::new("/var/lib/keylane")).await?;
//! server.run_until(async { tokio::signal::ctrl_c().await.unwrap() }).await
//! # }
//! ```
//!
//! For tests there is [`TestServer`].

mod access;
mod admission;
#[doc(hidden)]
pub mod chronicle;
mod config;
mod connection;
mod error;
mod forward;
#[doc(hidden)]
pub mod gateway;
#[doc(hidden)]
pub mod grpc;
mod history_service;
mod listener;
#[doc(hidden)]
pub mod machine;
mod meter;
mod method;
pub(crate) mod metrics;
mod operator;
mod pace;
mod parts;
mod replies;
mod routes;
mod shape;
mod slots;
mod test_server;
mod tls;
mod tokens;
mod trace;
mod upload;
mod warnings;
mod watched;
#[doc(hidden)]
pub mod web;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use keylane_core::limits;
use tokio::{net::TcpListener, sync::mpsc};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use self::{
    access::Access,
    admission::Admission,
    gateway::Gateway,
    history_service::Historian,
    listener::{Listener, Port},
    metrics::Metrics,
    parts::Parts,
    replies::Replies,
    slots::Slots,
    tls::Tls,
};
pub use self::{
    config::{Config, Http},
    error::Error,
    metrics::CALL_SPANS,
    test_server::TestServer,
    tokens::{Grant, create_token},
};
use crate::{
    cluster::Host,
    history::{self, History},
};

/// How long clients get to read their last answers, before their connections are cut.
const GRACE: Duration = Duration::from_millis(500);
const SWEEP: Duration = Duration::from_secs(5);

/// A running server. Dropping it stops it at once, which loses nothing that was confirmed.
pub struct Server {
    address: SocketAddr,
    http_address: Option<SocketAddr>,
    host: Host,
    /// Cuts the connections and ends the tasks.
    stopped: DropGuard,
    tasks: TaskTracker,
    parts: Parts,
    history: Option<history::Thread>,
}

impl Server {
    /// Binds the ports, recovers the data, and returns once requests can be answered. A node of a
    /// cluster does not wait for the others.
    pub async fn start(config: Config) -> Result<Self, Error> {
        let listener = listener::bind(&config.listen, "--listen").await?;
        Self::start_on(config, listener).await
    }

    /// Like [`start`](Self::start), with gRPC on `listener` instead of [`Config::listen`].
    pub async fn start_on(config: Config, listener: TcpListener) -> Result<Self, Error> {
        config.check()?;
        let (tls, access) = (Tls::watch(&config)?, Access::new(&config)?);
        let address = listener::address(&listener, &config)?;
        let http = listener::bind_http(&config.http, address).await?;
        let http_address =
            http.as_ref().map(|http| listener::address(http, &config)).transpose()?;

        let (note_sender, notes) = mpsc::channel(limits::HISTORY_BACKLOG);
        let mut options = config.node_options();
        options.notes = Some(note_sender);
        let reply_budget = options.shard.replies.clone();
        if let Some(tls) = tls.clone().filter(|_| config.tls_cluster_ca.is_some()) {
            options.dialer = Arc::new(move |address| tls.get().dial(address));
        }
        let host = Host::open(options).await?;
        // Only now is the directory this server's own.
        let (history, history_thread) = (config.history_options().map(History::start).transpose())
            .map_err(|cause| Error::Data(format!("cannot start the history's thread: {cause}")))?
            .unzip();

        let stopped = CancellationToken::new();
        let slots = listener::affordable(config.max_connections);
        let replies = Arc::new(Replies::new(reply_budget, slots.clone()));
        let (stopping, historian) = (stopped.child_token(), Historian(history.clone()));
        let parts = Parts {
            gateway: Gateway::new(
                host.shards(),
                &config,
                historian,
                replies.clone(),
                stopping.clone(),
            ),
            shards: host.shards(),
            status: host.home().status(),
            replication: host.replication(),
            members: host.admin(),
            history,
            access,
            admission: Arc::new(Admission::new(&config)),
            metrics: Arc::new(Metrics::new()),
            slots,
            replies,
            stopping,
            draining: stopped.child_token(),
        };

        let tasks = TaskTracker::new();
        let port =
            |socket, port, slots| Listener::new(socket, port, tls.clone(), slots, stopped.clone());
        let hosts = config.tokens.is_none().then(|| web::Hosts::new(&config, tls.clone()));
        tasks.spawn(routes::serve(
            config,
            parts.clone(),
            port(listener, Port::Grpc, parts.slots.clone()),
        ));
        if let Some(http) = http {
            let slots = Slots::new(limits::HTTP_CONNECTIONS, 0);
            tasks.spawn(web::serve(
                parts.clone(),
                port(http, Port::Http, slots.clone()),
                slots,
                hosts,
            ));
        }
        let server = Self {
            address,
            http_address,
            stopped: stopped.drop_guard(),
            tasks,
            parts,
            history: history_thread,
            host,
        };
        server.keep_running(sweep(server.parts.clone()));
        server.keep_running(server.parts.gateway.clone().tidy());
        if let Some(tls) = tls {
            server.keep_running(tls.follow());
        }
        if let Some(tokens) = server.parts.access.tokens.clone() {
            server.keep_running(tokens.follow());
        }
        server.keep_running(server.parts.replies.clone().disconnect_stalled());
        let (history, status) = (server.parts.history.clone(), server.parts.status.clone());
        server.keep_running(chronicle::notes(notes, history, status));
        if let Some(history) = &server.parts.history {
            server.keep_running(chronicle::minutes(server.parts.clone(), history.clone()));
        }
        // A node of a cluster may have to wait for the others, who may be waiting for its start.
        if server.host.home().is_single() {
            server.host.ready().await?;
        }
        Ok(server)
    }

    /// Where gRPC is served.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where HTTP is served, if it is.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http_address
    }

    /// Serves until `shutdown`, then stops. Ends early, with an error, if the disk fails.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let failure = tokio::select! {
            () = shutdown => None,
            failure = self.host.home().failed() => Some(failure),
        };
        let stopped = self.stop().await;
        failure.map_or(stopped, |failure| Err(failure.into()))
    }

    /// Stops cleanly, without waiting for clients, and frees the ports and the directory.
    pub async fn stop(self) -> Result<(), Error> {
        self.parts.stopping.cancel();
        // The shards go first: they must not take the end of their workers' streams for their death.
        let result = self.host.stop().await;
        self.parts.draining.cancel();
        self.tasks.close();
        let _ = tokio::time::timeout(GRACE, self.tasks.wait()).await;
        drop(self.stopped);
        self.tasks.wait().await;
        let history = self.history;
        let _ = tokio::task::spawn_blocking(|| drop(history)).await;
        Ok(result?)
    }

    /// Runs `task` for as long as the shard does.
    fn keep_running(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.parts.draining.clone().run_until_cancelled_owned(task));
    }
}

/// Turns the data directory of a stopped cluster node into that of a single server. Use it only
/// when the cluster's majority is lost for good.
pub async fn recover_cluster(data: &std::path::Path) -> Result<(), Error> {
    Ok(crate::cluster::recover(data).await?)
}

async fn sweep(parts: Parts) {
    loop {
        tokio::time::sleep(SWEEP).await;
        parts.admission.sweep();
        parts.metrics.sweep();
    }
}
