//! Raft's calls to another replica, over gRPC. openraft sets no deadline on them, so each gets one here.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    Stream, StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use keylane_storage::Storage;
use openraft::{
    RaftNetworkFactory,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::{
        Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
    },
    raft::{
        AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
        TransferLeaderResponse, VoteRequest, VoteResponse,
    },
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{
    backup::read_chunks,
    connection_pool::Traffic,
    convert::{
        self, Malformed,
        pb::{self, append_response::Outcome},
    },
    network::{Client, Network, within},
    state_machine::{Snapshot, SnapshotData},
    types::{NodeId, Types, Vote},
    versions,
};

/// The deadline of a vote or a leadership transfer. It is long so that the keepalive ends a call to a dead node first:
/// a deadline resets the call's stream, and HTTP/2 closes a connection after many resets.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The deadline of a heartbeat. The next heartbeat is not sent until this one has ended.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a stream of entries may go without a response.
const APPEND_TIMEOUT: Duration = Duration::from_secs(30);

/// The client that one of Raft's tasks uses to call another replica.
pub struct Peer {
    network: Network,
    id: NodeId,
    address: String,
    /// [`Traffic::Control`] if this client's appends are only heartbeats.
    traffic: Traffic,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: NodeId, address: &String) -> Peer {
        Peer { network: self.clone(), id, address: address.clone(), traffic: Traffic::Entries }
    }

    async fn new_heartbeat_client(&mut self, id: NodeId, address: &String) -> Peer {
        Peer { traffic: Traffic::Control, ..self.new_client(id, address).await }
    }
}

impl Peer {
    fn unreachable(&self, cause: Status) -> RPCError<Types> {
        self.network.report_if_diverged(self.id, &self.address, &cause);
        Unreachable::new(&self.network.connections.failed(&self.address, cause)).into()
    }

    fn check_not_muted(&self) -> Result<(), Status> {
        match self.network.timing.lock().muted {
            true => Err(Status::unavailable("this leader hears from no majority")),
            false => Ok(()),
        }
    }

    fn recipient(&self) -> Option<pb::Recipient> {
        Some(self.network.recipient(self.id))
    }

    async fn elect(
        &self,
        request: VoteRequest<Types>,
        pre_vote: bool,
    ) -> Result<VoteResponse<Types>, Status> {
        let handed_over = request.leadership_transfer_from.is_some();
        if !handed_over {
            self.network.check_may_vote_for(request.vote.leader_id.voted_for)?;
        }
        self.network.timing.lock().postpone_campaign();
        let own_last = request.last_log_id.map(Into::into);
        let request = pb::ElectRequest {
            recipient: self.recipient(),
            vote: Some(request.vote.into()),
            last: own_last,
            pre_vote,
            handed_over,
            positions: Some(self.network.positions.lock().to_message()),
            lineage: self.network.lineage.lock().spans(),
        };
        let call = async |mut client: Client| client.elect(request).await;
        let response = self.network.call(&self.address, CALL_TIMEOUT, call).await?;
        self.network.timing.lock().record_response_without_lock();
        // A candidate votes for itself, so it must pass the same check as any other voter.
        self.network.learn_positions(response.positions);
        if response.granted {
            self.network.check_nothing_is_lost(own_last).await?;
        }
        let (vote, last) = (convert::vote(response.vote)?, response.last.map(Into::into));
        Ok(VoteResponse::new(vote, last, response.granted))
    }

    fn append_request(&self, request: AppendEntriesRequest<Types>) -> pb::AppendRequest {
        let vote = pb::Vote::from(request.vote);
        let confirmed = self.network.confirmed.lock().get(&self.id).copied();
        let follower = self.network.followers.lock().get(self.id);
        pb::AppendRequest {
            recipient: self.recipient(),
            vote: Some(vote),
            previous: request.prev_log_id.map(Into::into),
            committed: request.leader_commit.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
            confirmed: confirmed.filter(|(term, _)| *term == vote.term).map(|(_, last)| last),
            slack_millis: self.network.timing.lock().margin().as_millis() as u32,
            lagging: !follower.is_some_and(|it| it.can_lead()),
            ..Default::default()
        }
    }

    /// Records the follower's version and its last confirmed entry, and converts its response for openraft.
    fn append_result(&self, response: pb::AppendResponse) -> Result<AppendResult<Types>, Status> {
        self.network.versions.lock().announced(self.id, response.version);
        if response.version <= versions::FIRST {
            self.network.timing.lock().record_response_without_lock();
        }
        Ok(match response.outcome.ok_or(Malformed("an outcome"))? {
            Outcome::Conflict(id) => Err(AppendError::Conflict { log_id: id.into(), hint: None }),
            Outcome::HigherVote(vote) => Err(AppendError::HigherVote(vote.into())),
            Outcome::Matched(pb::Matched { last, term }) => {
                if let Some(last) = last {
                    self.record_confirmed(term, last);
                }
                Ok(last.map(Into::into))
            }
        })
    }

    /// Raft cannot cope with a follower that loses what it has confirmed, so each later request reminds the follower.
    fn record_confirmed(&self, term: u64, last: pb::LogId) {
        let mut confirmed = self.network.confirmed.lock();
        confirmed.retain(|_, (then, _)| *then >= term);
        let best = confirmed.entry(self.id).or_insert((term, last));
        if best.0 == term && best.1.index < last.index {
            best.1 = last;
        }
    }

    async fn send_heartbeat(
        &self,
        request: AppendEntriesRequest<Types>,
    ) -> Result<AppendResult<Types>, Status> {
        self.check_not_muted()?;
        let positions = Some(self.network.positions.lock().to_message());
        let append = Some(pb::AppendRequest { positions, ..self.append_request(request) });
        let request = pb::BeatRequest { append, ..Default::default() };
        let response = self.network.connections.send_heartbeat(&self.address, request);
        let response = within(HEARTBEAT_TIMEOUT, response).await?.append;
        self.append_result(response.ok_or_else(|| Status::unavailable("it refused a heartbeat"))?)
    }

    /// Sends the newest checkpoint as a snapshot, and returns the follower's vote.
    async fn install(&self, vote: Vote, storage: Storage) -> Result<Vote, Status> {
        let failed = |error| {
            tracing::error!("cannot send a snapshot to {}: {error}", self.address);
            Status::internal("the snapshot cannot be read")
        };
        self.check_not_muted()?;
        // Check that the node is up before the costly export, because Raft retries constantly while it is down.
        if self.network.hello(&self.address).await?.node != self.id {
            return Err(Status::unavailable("another node has its address"));
        }
        let _guard = self.network.connections.snapshot_permit().await;
        let export = storage.blocking(|store| store.export()).await.flatten().map_err(failed)?;
        let export = export.ok_or_else(|| Status::internal("there is no checkpoint"))?;
        let last = convert::raft_id(export.checkpoint().last).into();
        let first = pb::InstallRequest {
            recipient: self.recipient(),
            vote: Some(vote.into()),
            last: Some(last),
            meta: export.checkpoint().meta.clone(),
            lineage: self.network.lineage.lock().spans(),
            ..Default::default()
        };
        tracing::info!("sending a snapshot to {}", self.address);
        let (chunks, requests) = mpsc::channel(2);
        let send = async move {
            let mut unsent = pin!(read_chunks(storage, export));
            while let Some(chunk) = unsent.try_next().await.map_err(failed)? {
                if chunks.send(pb::InstallRequest { chunk, ..Default::default() }).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        // Use a new connection, because a snapshot could fill a shared one for minutes.
        let mut client = Client::new(self.network.connections.dial(&self.address)?);
        let requests = stream::iter([first]).chain(ReceiverStream::new(requests));
        let (response, ()) = tokio::try_join!(client.install(requests), send)?;
        let answer = convert::vote(response.into_inner().vote)?;
        if answer == vote {
            self.record_confirmed(vote.leader_id.term, last);
        }
        Ok(answer)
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

/// Counts the requests and responses on one stream of entries.
struct StreamCounts {
    sent: AtomicU64,
    answered: AtomicU64,
}

impl StreamCounts {
    /// Returns once a request is outstanding and no response has come for [`APPEND_TIMEOUT`]. Raft then opens a new
    /// stream.
    async fn stalled(&self) {
        loop {
            let (sent, answered) = (self.sent.load(Relaxed), self.answered.load(Relaxed));
            tokio::time::sleep(APPEND_TIMEOUT).await;
            if answered < sent && answered == self.answered.load(Relaxed) {
                return;
            }
        }
    }
}

type AppendResults<'a> = BoxStream<'a, Result<AppendResult<Types>, RPCError<Types>>>;

impl NetStreamAppend<Types> for Peer {
    fn stream_append<'s, S>(
        &'s mut self,
        mut input: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<AppendResults<'s>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let this = &*self;
        Box::pin(async move {
            if this.traffic == Traffic::Control {
                let beats = input.then(move |request| this.send_heartbeat(request));
                return Ok(beats.map_err(|cause| this.unreachable(cause)).boxed());
            }
            // Raft backs off by delaying the first request, so do not connect before it arrives.
            let Some(first) = input.next().await else { return Ok(stream::empty().boxed()) };
            let (requests, rest) = mpsc::channel(1);
            let lineage = this.network.lineage.lock().spans();
            let first = pb::AppendRequest { lineage, ..this.append_request(first) };
            let body = stream::iter([first]).chain(ReceiverStream::new(rest));
            let counts = Arc::new(StreamCounts { sent: 1.into(), answered: 0.into() });
            let answered = counts.clone();
            // `input` holds one of Raft's locks while it waits, so it must be dropped together with the responses. It
            // cannot be the request body, which the connection's task would own.
            let forward_requests = async move {
                let forward = async {
                    while let Some(request) = input.next().await
                        && requests.send(this.append_request(request)).await.is_ok()
                    {
                        counts.sent.fetch_add(1, Relaxed);
                    }
                    drop(requests);
                    std::future::pending::<()>().await;
                };
                tokio::select! {
                    () = forward => {}
                    () = counts.stalled() => {}
                }
            };
            let call = async move {
                this.check_not_muted()?;
                let mut client =
                    Client::new(this.network.connections.to(&this.address, this.traffic)?);
                Ok::<_, Status>(client.append(body).await?.into_inner())
            };
            let responses = stream::once(call).try_flatten().map(move |response| {
                answered.answered.fetch_add(1, Relaxed);
                this.append_result(response?)
            });
            let responses = responses.map_err(|cause| this.unreachable(cause));
            Ok(responses.take_until(forward_requests).boxed())
        })
    }
}

impl NetSnapshot<Types> for Peer {
    type SnapshotData = SnapshotData;

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let SnapshotData::Stored(storage) = snapshot.snapshot else {
            unreachable!("the state machine gives only what it has stored");
        };
        tokio::select! {
            closed = cancel => Err(closed.into()),
            vote = self.install(vote, storage) => {
                vote.map(SnapshotResponse::new).map_err(|cause| {
                    self.network.report_if_diverged(self.id, &self.address, &cause);
                    Unreachable::new(&cause).into()
                })
            }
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
        let call = async |mut client: Client| client.hand_over(request).await;
        let response = self.network.call(&self.address, CALL_TIMEOUT, call).await;
        response.map(|_| Ok(())).map_err(|cause| self.unreachable(cause))
    }
}
