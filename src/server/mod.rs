//! The server, to embed in a program or a test. `keylane serve` only reads its flags and starts this.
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

mod api_port;
mod config;
mod connect;
mod connection;
mod console;
mod error;
mod exchange;
mod history_recorder;
mod hosts;
mod http_api;
mod http_port;
mod layers;
mod listener;
mod memory;
mod metrics;
mod rate_limit;
mod shared;
mod slots;
mod sqs;
mod test_server;
mod tls;
mod tokens;
mod warnings;
mod watched;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use keylane_core::limits;
use tokio::{net::TcpListener, sync::mpsc};
use tokio_stream::{Stream, StreamExt, wrappers::WatchStream};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

pub use self::{
    config::{Config, Http},
    error::Error,
    layers::metrics::CALL_SPANS,
    test_server::TestServer,
    tokens::{SqsCredentials, create_sqs_credentials, create_token},
};
use self::{
    connection::Port,
    hosts::Hosts,
    layers::{access::Access, admission::Admission, metrics::CallMetrics, replies::Replies},
    listener::Listener,
    shared::Shared,
    slots::Slots,
    tls::Tls,
};
pub use crate::broker::Grant;
use crate::{
    broker::{self, Broker},
    cluster::Node,
    history::{self, History},
};

/// How long clients get to read their last answers, before their connections are cut.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// A running server. Dropping it stops it at once, which loses nothing that was confirmed.
pub struct Server {
    address: SocketAddr,
    http_address: Option<SocketAddr>,
    node: Node,
    /// Dropping this closes the connections and ends the tasks.
    stopped: DropGuard,
    tasks: TaskTracker,
    shared: Shared,
    history: Option<history::Thread>,
}

impl Server {
    /// Binds the ports, recovers the data, and returns once requests can be answered. A node of a
    /// cluster does not wait for the others.
    pub async fn start(config: Config) -> Result<Self, Error> {
        let listener = listener::bind(&config.listen, "--listen").await?;
        Self::start_on(config, listener).await
    }

    /// Like [`start`](Self::start), with the APIs on `listener` instead of [`Config::listen`].
    pub async fn start_on(config: Config, listener: TcpListener) -> Result<Self, Error> {
        config.check()?;
        let (tls, access) = (Tls::watch(&config)?, Access::new(&config)?);
        let address = listener::address(&listener, &config)?;
        let http = listener::bind_http(&config.http, address).await?;
        let http_address =
            http.as_ref().map(|http| listener::address(http, &config)).transpose()?;

        let (note_sender, notes) = mpsc::channel(limits::HISTORY_BACKLOG);
        let mut options = config.node_options();
        let (envelope_sender, envelopes) = mpsc::channel(limits::PEER_MESSAGES);
        (options.notes, options.envelopes) = (Some(note_sender), Some(envelope_sender));
        let (freight_sender, freight) = mpsc::unbounded_channel();
        options.freight = Some(freight_sender);
        let reply_budget = options.shard.replies.clone();
        if let Some(tls) = tls.clone().filter(|_| config.tls_cluster_ca.is_some()) {
            options.dialer = Arc::new(move |address| tls.get().dial(address));
        }
        let node = Node::open(options).await?;
        // The history starts only after the node has locked the data directory.
        let (history, history_thread) = (config.history_options().map(History::start).transpose())
            .map_err(|cause| Error::Data(format!("cannot start the history's thread: {cause}")))?
            .unzip();

        let stopped = CancellationToken::new();
        let slots = listener::api_slots(config.max_connections);
        let replies = Arc::new(Replies::new(reply_budget.clone(), slots.clone()));
        let stopping = stopped.child_token();
        let options = broker::Options {
            shard_pool: config.shard_pool,
            create_on_push: config.create_on_push,
            history: history.clone(),
            reply_budget,
            stopping: stopping.clone(),
        };
        let shared = Shared {
            broker: Broker::new(node.shards(), options),
            status: node.shard_zero().status.clone(),
            history,
            access,
            hosts: config.tokens.is_none().then(|| Arc::new(Hosts::new(&config, tls.clone()))),
            admission: Arc::new(Admission::new(&config)),
            calls: Arc::new(CallMetrics::new()),
            slots,
            replies,
            stopping,
            draining: stopped.child_token(),
        };

        let tasks = TaskTracker::new();
        let port =
            |socket, port, slots| Listener::new(socket, port, tls.clone(), slots, stopped.clone());
        tasks.spawn(api_port::serve(
            config,
            shared.clone(),
            port(listener, Port::Api, shared.slots.clone()),
        ));
        if let Some(http) = http {
            let slots = Slots::new(limits::HTTP_CONNECTIONS, 0);
            tasks.spawn(http_port::serve(
                shared.clone(),
                port(http, Port::Http, slots.clone()),
                slots,
            ));
        }
        let server = Self {
            address,
            http_address,
            stopped: stopped.drop_guard(),
            tasks,
            shared,
            history: history_thread,
            node,
        };
        server.keep_running(sweep(server.shared.clone()));
        server.keep_running(server.shared.broker.clone().clean_up());
        server.keep_running(server.shared.broker.clone().run_move_tasks());
        server.keep_running(server.shared.broker.clone().carry_envelopes(envelopes));
        server.keep_running(server.shared.broker.clone().carry_freight(freight));
        server.keep_running(server.shared.broker.clone().run_growths());
        if let Some(tls) = tls {
            server.keep_running(tls.follow());
        }
        if let Some(tokens) = server.shared.access.tokens.clone() {
            server.keep_running(tokens.follow());
        }
        server.keep_running(server.shared.replies.clone().disconnect_stalled());
        let (history, status) = (server.shared.history.clone(), server.shared.status.clone());
        server.keep_running(history_recorder::notes(notes, history, status));
        if let Some(history) = &server.shared.history {
            server.keep_running(history_recorder::minutes(server.shared.clone(), history.clone()));
        }
        // A node of a cluster must not wait here, because the other nodes may be waiting for it to start.
        if server.node.shard_zero().is_single() {
            server.node.ready().await?;
        }
        Ok(server)
    }

    /// Where the gRPC and HTTP APIs are served.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where metrics, health routes and the web page are served, if they are.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http_address
    }

    /// Says whether any queue is getting more shards, now and after each change.
    pub fn growing(&self) -> impl Stream<Item = bool> + use<> {
        let catalog = WatchStream::new(self.shared.broker.shards().catalog_changes());
        catalog.map(|catalog| !catalog.growths.is_empty())
    }

    /// Serves until `shutdown`, then stops. Ends early, with an error, if the disk fails.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let failure = tokio::select! {
            () = shutdown => None,
            failure = self.node.shard_zero().failed() => Some(failure),
        };
        let stopped = self.stop().await;
        failure.map_or(stopped, |failure| Err(failure.into()))
    }

    /// Stops cleanly, without waiting for clients, and frees the ports and the directory.
    pub async fn stop(self) -> Result<(), Error> {
        self.shared.stopping.cancel();
        // The shards stop first. Otherwise they would see the streams close, and conclude that their workers had
        // died.
        let result = self.node.stop().await;
        self.shared.draining.cancel();
        self.tasks.close();
        let _ = tokio::time::timeout(SHUTDOWN_GRACE, self.tasks.wait()).await;
        drop(self.stopped);
        self.tasks.wait().await;
        let history = self.history;
        let _ = tokio::task::spawn_blocking(|| drop(history)).await;
        Ok(result?)
    }

    /// Runs `task` until the shards have stopped.
    fn keep_running(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.shared.draining.clone().run_until_cancelled_owned(task));
    }
}

/// Turns the data directory of a stopped cluster node into that of a single server. Use it only
/// when the cluster's majority is lost for good.
pub async fn recover_cluster(data: &std::path::Path) -> Result<(), Error> {
    Ok(crate::raft::recover(data).await?)
}

async fn sweep(shared: Shared) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        shared.admission.sweep();
        shared.calls.sweep();
    }
}
