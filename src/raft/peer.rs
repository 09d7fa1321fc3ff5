//! Raft's calls to another node, over gRPC. Raft waits for each as long as it takes, so each has a deadline here.

use std::{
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
    connection_pool::Traffic,
    convert::{
        self, Malformed,
        pb::{self, append_response::Outcome},
    },
    machine::Image,
    network::{Client, Network},
    types::{NodeId, Snapshot, Types, Vote},
    versions,
};

/// For a vote or a handover. The keepalive ends a call to a dead node sooner, without the reset that a deadline
/// sends: HTTP/2 closes a connection on which many calls are reset.
const CALL: Duration = Duration::from_secs(10);
/// For a heartbeat. The next one is not sent until it has ended.
const BEAT: Duration = Duration::from_secs(3);
/// For any answer on a stream of entries.
const ENTRIES: Duration = Duration::from_secs(30);

/// Another node, as one of Raft's tasks sees it.
pub struct Peer {
    pub network: Network,
    pub id: NodeId,
    pub address: String,
    /// What its appends count as: [`Traffic::Control`] if they are only heartbeats.
    pub traffic: Traffic,
}

impl Peer {
    fn unreachable(&self, cause: Status) -> RPCError<Types> {
        RPCError::Unreachable(Unreachable::new(
            &self.network.connections.failed(&self.address, cause),
        ))
    }

    fn check_not_quiet(&self) -> Result<(), Status> {
        match self.network.timing.lock().quiet {
            true => Err(Status::unavailable("this leader hears from no majority")),
            false => Ok(()),
        }
    }

    fn recipient(&self) -> Option<pb::Recipient> {
        let (cluster, shard) = (self.network.log.identity().cluster, self.network.shard);
        Some(pb::Recipient { cluster, node: self.id, shard })
    }

    async fn elect(
        &self,
        request: VoteRequest<Types>,
        pre_vote: bool,
    ) -> Result<VoteResponse<Types>, Status> {
        {
            let mut timing = self.network.timing.lock();
            let handed_over = request.leadership_transfer_from.is_some();
            if !handed_over && !timing.may_elect(request.vote.leader_id.voted_for) {
                return Err(Status::unavailable("this node still backs its leader"));
            }
            timing.postpone_campaign();
        }
        let request = pb::ElectRequest {
            recipient: self.recipient(),
            vote: Some(request.vote.into()),
            last: request.last_log_id.map(Into::into),
            pre_vote,
            handed_over: request.leadership_transfer_from.is_some(),
        };
        let call = async |mut client: Client| client.elect(request).await;
        let answer = self.network.ask(&self.address, CALL, call).await?;
        self.network.timing.lock().answered_without_promise();
        Ok(VoteResponse::new(
            convert::vote(answer.vote)?,
            answer.last.map(Into::into),
            answer.granted,
        ))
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
            slack_millis: self.network.timing.lock().slack().as_millis() as u32,
        }
    }

    fn append_result(&self, answer: pb::AppendResponse) -> Result<AppendResult<Types>, Status> {
        self.network.versions.lock().announced(self.id, answer.version);
        if answer.version <= versions::FIRST {
            self.network.timing.lock().answered_without_promise();
        }
        Ok(match answer.outcome.ok_or(Malformed("an outcome"))? {
            Outcome::Conflict(id) => Err(AppendError::Conflict { log_id: id.into(), hint: None }),
            Outcome::HigherVote(vote) => Err(AppendError::HigherVote(vote.into())),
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
        self.check_not_quiet()?;
        // Raft asks again and again while the node is down, and an export is not free.
        if self.network.hello(&self.address).await?.node != self.id {
            return Err(Status::unavailable("another node has its address"));
        }
        let _turn = self.network.connections.snapshot_turn().await;
        let export = storage.blocking(|store| store.export()).await.flatten().map_err(failed)?;
        let mut export = export.ok_or_else(|| Status::internal("there is no checkpoint"))?;
        let first = pb::InstallRequest {
            recipient: self.recipient(),
            vote: Some(vote.into()),
            last: Some(convert::raft_id(export.checkpoint().last).into()),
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
        // On a connection of its own, since it would fill a shared one for minutes.
        let mut client = Client::new(self.network.connections.dial(&self.address)?);
        let requests = stream::iter([first]).chain(ReceiverStream::new(requests));
        let (answer, ()) = tokio::try_join!(client.install(requests), send)?;
        Ok(convert::vote(answer.into_inner().vote)?)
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

/// The requests on one stream of entries.
struct Counts {
    sent: AtomicU64,
    answered: AtomicU64,
}

impl Counts {
    /// Returns once a request has waited for [`ENTRIES`] with no answer to any. Raft then opens another stream.
    async fn stalled(&self) {
        loop {
            let (sent, answered) = (self.sent.load(Relaxed), self.answered.load(Relaxed));
            tokio::time::sleep(ENTRIES).await;
            if answered < sent && answered == self.answered.load(Relaxed) {
                return;
            }
        }
    }
}

type Answers<'a> = BoxStream<'a, Result<AppendResult<Types>, RPCError<Types>>>;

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
        Box::pin(async move {
            if this.traffic == Traffic::Control {
                let beats = input.then(move |request| async move {
                    this.check_not_quiet()?;
                    let beat =
                        this.network.connections.beat(&this.address, this.append_request(request));
                    let answer = tokio::time::timeout(BEAT, beat).await;
                    this.append_result(
                        answer.map_err(|_| Status::unavailable("it does not answer"))??,
                    )
                });
                return Ok(beats.map_err(|cause| this.unreachable(cause)).boxed());
            }
            // Raft backs off by holding the first request back, so nothing is dialled before it.
            let Some(first) = input.next().await else { return Ok(stream::empty().boxed()) };
            let (requests, rest) = mpsc::channel(1);
            let body = stream::iter([this.append_request(first)]).chain(ReceiverStream::new(rest));
            let counts = Arc::new(Counts { sent: 1.into(), answered: 0.into() });
            let answered = counts.clone();
            // `input` holds a lock of Raft's while it waits, so it must end with the answers, and
            // cannot be left to the connection's task.
            let feeding = async move {
                let feed = async {
                    while let Some(request) = input.next().await
                        && requests.send(this.append_request(request)).await.is_ok()
                    {
                        counts.sent.fetch_add(1, Relaxed);
                    }
                    drop(requests);
                    std::future::pending::<()>().await;
                };
                tokio::select! {
                    () = feed => {}
                    () = counts.stalled() => {}
                }
            };
            let call = async move {
                this.check_not_quiet()?;
                let mut client = this.network.to(&this.address, this.traffic)?;
                Ok::<_, Status>(client.append(body).await?.into_inner())
            };
            let answers = stream::once(call).try_flatten().map(move |answer| {
                answered.answered.fetch_add(1, Relaxed);
                this.append_result(answer?)
            });
            let answers = answers.map_err(|cause| this.unreachable(cause));
            Ok(answers.take_until(feeding).boxed())
        })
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
        let call = async |mut client: Client| client.hand_over(request).await;
        self.network
            .ask(&self.address, CALL, call)
            .await
            .map_err(|cause| self.unreachable(cause))?;
        Ok(Ok(()))
    }
}
