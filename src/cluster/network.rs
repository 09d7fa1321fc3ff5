//! Raft's calls to other nodes, over gRPC.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{
    Stream, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use openraft::{
    RaftNetworkFactory,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::{
        Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
    },
    raft::{
        AppendEntriesRequest, SnapshotResponse, StreamAppendError, StreamAppendResult,
        TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
    },
};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    Status,
    transport::{Channel, ClientTlsConfig, Endpoint},
};

use super::{
    log::Log,
    machine::Image,
    types::{NodeId, Snapshot, Types, Vote},
    wire::{
        self, Malformed,
        pb::{
            self, append_response::Outcome, replication_service_client::ReplicationServiceClient,
        },
    },
};
use crate::{
    limits::{self, MIB},
    storage::Storage,
};

/// Makes a channel to a `HOST:PORT`, which connects when it is first used.
pub type Dialer = Arc<dyn Fn(&str) -> Result<Channel, String> + Send + Sync>;

type Client = ReplicationServiceClient<Channel>;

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
    log: Log,
    dialer: Dialer,
    /// A connection to each address for small calls, so that none waits behind entries.
    control: Arc<Mutex<HashMap<String, Client>>>,
    /// What each node has confirmed, to a leader of which term.
    confirmed: Arc<Mutex<HashMap<NodeId, (u64, pb::LogId)>>>,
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

    fn dial(&self, address: &str) -> Result<Client, Status> {
        (self.dialer)(address).map(Client::new).map_err(Status::invalid_argument)
    }

    fn control(&self, address: &str) -> Result<Client, Status> {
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
    fn failed(&self, address: &str, status: Status) -> Status {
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

/// Another node, as one of Raft's tasks sees it.
pub struct Peer {
    network: Network,
    id: NodeId,
    address: String,
    /// Each of its streams has a connection of its own.
    bulk: bool,
}

impl Peer {
    fn unreachable(&self, cause: Status) -> RPCError<Types> {
        RPCError::Unreachable(Unreachable::new(&self.network.failed(&self.address, cause)))
    }

    fn recipient(&self) -> Option<pb::Recipient> {
        Some(pb::Recipient { cluster: self.network.log.identity().cluster, node: self.id })
    }

    fn control(&self) -> Result<Client, Status> {
        self.network.control(&self.address)
    }

    fn bulk(&self) -> Result<Client, Status> {
        if self.bulk { self.network.dial(&self.address) } else { self.control() }
    }

    async fn elect(
        &self,
        request: VoteRequest<Types>,
        pre_vote: bool,
    ) -> Result<VoteResponse<Types>, Status> {
        let request = pb::ElectRequest {
            recipient: self.recipient(),
            vote: Some(request.vote.into()),
            last: request.last_log_id.map(Into::into),
            pre_vote,
            handed_over: request.leadership_transfer,
        };
        let answer = self.control()?.elect(request).await?.into_inner();
        Ok(VoteResponse::new(wire::vote(answer.vote)?, answer.last.map(Into::into), answer.granted))
    }

    fn append_request(&self, request: AppendEntriesRequest<Types>) -> pb::AppendRequest {
        let vote = pb::Vote::from(request.vote);
        let confirmed = self.network.confirmed.lock().get(&self.id).copied();
        pb::AppendRequest {
            recipient: self.recipient(),
            vote: Some(vote),
            previous: request.prev_log_id.map(Into::into),
            committed: request.leader_commit.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
            confirmed: confirmed.filter(|(term, _)| *term == vote.term).map(|(_, last)| last),
        }
    }

    fn append_result(
        &self,
        answer: pb::AppendResponse,
    ) -> Result<StreamAppendResult<Types>, Status> {
        Ok(match answer.outcome.ok_or(Malformed("an outcome"))? {
            Outcome::Conflict(id) => Err(StreamAppendError::Conflict(id.into())),
            Outcome::HigherVote(vote) => Err(StreamAppendError::HigherVote(vote.into())),
            Outcome::Matched(pb::Matched { last, term }) => {
                if let Some(last) = last {
                    let mut confirmed = self.network.confirmed.lock();
                    confirmed.retain(|_, (then, _)| *then >= term);
                    let best = confirmed.entry(self.id).or_insert((term, last));
                    if best.0 == term && best.1.index < last.index {
                        best.1 = last;
                    }
                }
                Ok(last.map(Into::into))
            }
        })
    }

    async fn install(&self, vote: Vote, storage: Storage) -> Result<Vote, Status> {
        let failed = |error| {
            tracing::error!("cannot send a snapshot to {}: {error}", self.address);
            Status::internal("the snapshot cannot be read")
        };
        // Raft asks again and again while the node is down, and an export is not free.
        if self.network.hello(&self.address).await?.node != self.id {
            return Err(Status::unavailable("another node has its address"));
        }
        let export = storage.blocking(|store| store.export()).await.flatten().map_err(failed)?;
        let mut export = export.ok_or_else(|| Status::internal("there is no checkpoint"))?;
        let first = pb::InstallRequest {
            recipient: self.recipient(),
            vote: Some(vote.into()),
            last: Some(super::types::LogId::from(export.checkpoint().last).into()),
            meta: export.checkpoint().meta.clone(),
            ..Default::default()
        };
        tracing::info!("sending a snapshot to {}", self.address);
        let (chunks, requests) = mpsc::channel(2);
        let send = async move {
            loop {
                let read = storage.blocking(move |_| (export.next().transpose(), export));
                let (chunk, rest) = read.await.map_err(failed)?;
                let Some(chunk) = chunk.map_err(failed)? else { return Ok(()) };
                if chunks.send(pb::InstallRequest { chunk, ..Default::default() }).await.is_err() {
                    return Ok(());
                }
                export = rest;
            }
        };
        let mut client = self.bulk()?;
        let requests = stream::iter([first]).chain(ReceiverStream::new(requests));
        let (answer, ()) = tokio::try_join!(client.install(requests), send)?;
        Ok(wire::vote(answer.into_inner().vote)?)
    }
}

impl NetBackoff<Types> for Peer {
    fn backoff(&self) -> Option<Backoff> {
        None
    }
}

impl NetVote<Types> for Peer {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.elect(request, false).await.map_err(|cause| self.unreachable(cause))
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.elect(request, true).await.map_err(|cause| self.unreachable(cause))
    }
}

type Answers<'a> = BoxStream<'a, Result<StreamAppendResult<Types>, RPCError<Types>>>;

impl NetStreamAppend<Types> for Peer {
    fn stream_append<'s, S>(
        &'s mut self,
        mut input: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<Answers<'s>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let this = &*self;
        let (requests, body) = mpsc::channel(1);
        // `input` holds a lock of Raft's while it waits, so it must end with the answers, and cannot
        // be left to the connection's task.
        let feed = async move {
            while let Some(request) = input.next().await {
                if requests.send(this.append_request(request)).await.is_err() {
                    break;
                }
            }
        };
        let call = async move {
            let answers = this.bulk()?.append(ReceiverStream::new(body)).await?.into_inner();
            Ok::<_, Status>(answers)
        };
        let answers = futures_util::TryStreamExt::try_flatten(stream::once(call))
            .map(|answer| this.append_result(answer?))
            .map(|result| result.map_err(|cause| this.unreachable(cause)));
        let feeding = async {
            feed.await;
            std::future::pending::<()>().await;
        };
        Box::pin(async { Ok(answers.take_until(feeding).boxed()) })
    }
}

impl NetSnapshot<Types> for Peer {
    type SnapshotData = Image;

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let Image::Stored(storage) = snapshot.snapshot else {
            unreachable!("the state machine gives only what it has stored");
        };
        tokio::select! {
            closed = cancel => Err(closed.into()),
            vote = self.install(vote, storage) => match vote {
                Ok(vote) => Ok(SnapshotResponse::new(vote)),
                Err(cause) => Err(Unreachable::new(&cause).into()),
            },
        }
    }
}

impl NetTransferLeader<Types> for Peer {
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let request = pb::HandOverRequest {
            recipient: self.recipient(),
            vote: Some((*request.from_leader()).into()),
            successor: *request.to_node_id(),
            last: request.last_log_id().map(|last| (*last).into()),
        };
        let told = async { self.control()?.hand_over(request).await };
        told.await.map_err(|cause| self.unreachable(cause))?;
        Ok(Ok(()))
    }
}
