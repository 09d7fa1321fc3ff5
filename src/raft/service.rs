//! The gRPC service that answers other nodes' Raft calls. The server authenticates the caller before a call gets here.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use keylane_core::{ledger::VERSION, limits};
use keylane_storage::Checkpoint;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, TransferLeaderRequest, VoteRequest,
};
use tokio::time::Instant;
use tonic::{Request, Response, Status, Streaming};

use super::{
    convert::{
        self, Malformed,
        pb::{
            self,
            append_response::Outcome,
            replication_service_server::{ReplicationService, ReplicationServiceServer},
        },
    },
    error::Error,
    group::Group,
    heartbeat, identity,
    pool::{self, Groups},
    state_machine::{Snapshot, SnapshotData},
    types::{Entry, LEADER_LEASE, LogId, Types},
};

pub type ReplicationServer = ReplicationServiceServer<Replication>;

pub fn replication_server(groups: Arc<dyn Groups>) -> ReplicationServer {
    ReplicationServer::new(Replication(groups)).max_decoding_message_size(limits::REPLICATION_BYTES)
}

#[derive(Clone)]
pub struct Replication(Arc<dyn Groups>);

fn stopped<E>(_: E) -> Status {
    Status::unavailable("this node is stopping")
}

impl Replication {
    fn group(&self, shard: u32) -> Result<Arc<Group>, Status> {
        self.0.group(shard).ok_or_else(|| match shard {
            0 => stopped(()),
            _ => Status::unavailable("this node has no replica of the shard"),
        })
    }

    /// Refuses a caller from another cluster.
    fn groups(&self, cluster: u64) -> Result<Arc<dyn Groups>, Status> {
        check_cluster(&*self.group(0)?, cluster)?;
        Ok(self.0.clone())
    }

    /// Returns the replica that a request is addressed to, if its node id and cluster id match. A new replica joins the
    /// first cluster that addresses it.
    async fn addressed_group(
        &self,
        recipient: Option<pb::Recipient>,
    ) -> Result<Arc<Group>, Status> {
        let to = recipient.ok_or(Malformed("a recipient"))?;
        let group = self.group(to.shard)?;
        if group.fatal_error.get().is_some() {
            return Err(stopped(()));
        }
        if to.node != group.id {
            return Err(Status::failed_precondition("another node has this address now"));
        }
        if group.cluster_id() == 0 {
            let join = |identity: &mut pb::Identity| {
                identity.cluster =
                    if identity.cluster == 0 { to.cluster } else { identity.cluster };
            };
            group.log.update_identity(join).await.map_err(stopped)?;
        }
        check_cluster(&group, to.cluster)?;
        Ok(group)
    }

    async fn answer_heartbeat(&self, request: pb::AppendRequest) -> Option<pb::AppendResponse> {
        let shard = request.recipient?.shard;
        let request = self.check_append(request, shard).await.ok()?;
        let term = request.vote.leader_id.term;
        if !request.entries.is_empty() {
            return None;
        }
        let response = self.group(shard).ok()?.raft.append_entries(request).await.ok()?;
        Some(append_response(response, term))
    }

    fn accept_listing(&self, listing: &pb::QuietGroup) -> bool {
        let group = listing.recipient.and_then(|to| self.0.group(to.shard));
        group.is_some_and(|group| group.accept_listing(listing))
    }

    /// Checks an append, records the contact with the leader, and converts the request for openraft.
    async fn check_append(
        &self,
        request: pb::AppendRequest,
        shard: u32,
    ) -> Result<AppendEntriesRequest<Types>, Status> {
        let group = self.addressed_group(request.recipient.filter(|to| to.shard == shard)).await?;
        let vote = convert::vote(request.vote)?;
        let entries: Vec<Entry> =
            request.entries.into_iter().map(Entry::try_from).collect::<Result<_, _>>()?;
        let first = request.previous.map_or(0, |previous| previous.index.saturating_add(1));
        if !vote.committed || !entries.iter().zip(first..).all(|(it, at)| it.log_id.index == at) {
            return Err(Malformed("an append").into());
        }
        let ids = request.previous.into_iter().chain(entries.iter().map(|it| it.log_id.into()));
        if group.has_diverged_from(vote, &request.lineage, ids) {
            return Err(group.stop_diverged().await);
        }
        // Read the log before the vote. A newer leader's vote is saved before that leader truncates the log, so a
        // truncation is never mistaken for lost data.
        let has_lost_entries = request.confirmed.is_some_and(|it| group.log.lacks(it));
        if group.log.identity().vote.is_none_or(|own| own.term <= vote.leader_id.term) {
            if has_lost_entries {
                return Err(stop_with_new_id(&group).await);
            }
            *group.last_contact.lock() = Some(Instant::now());
            let committed = request.committed.filter(|it| it.term == vote.leader_id.term);
            group.catch_up.lock().record(committed.map(Into::into), !request.lagging);
            lock_vote(&group, vote.into(), request.slack_millis).await?;
        }
        group.network.learn_positions(request.positions);
        Ok(AppendEntriesRequest {
            vote,
            prev_log_id: request.previous.map(Into::into),
            leader_commit: request.committed.map(Into::into),
            entries,
        })
    }
}

fn check_cluster(group: &Group, cluster: u64) -> Result<(), Status> {
    let same = cluster != 0 && cluster == group.cluster_id();
    same.then_some(())
        .ok_or_else(|| Status::failed_precondition("this node belongs to another cluster"))
}

fn append_response(result: AppendResult<Types>, term: u64) -> pb::AppendResponse {
    let outcome = match result {
        Ok(last) => Outcome::Matched(pb::Matched { last: last.map(Into::into), term }),
        Err(AppendError::Conflict { log_id, hint: _ }) => Outcome::Conflict(log_id.into()),
        Err(AppendError::HigherVote(vote)) => Outcome::HigherVote(vote.into()),
    };
    pb::AppendResponse { outcome: Some(outcome), version: VERSION }
}

/// Locks this replica's vote, as a distant leader requests. The largest margin of the leader's term is saved, so that
/// the lock survives a restart.
async fn lock_vote(group: &Group, leader: pb::Vote, slack_millis: u32) -> Result<(), Status> {
    let outdated = |stored: &pb::Identity| match leader.term.cmp(&stored.slack_term) {
        std::cmp::Ordering::Less => false,
        std::cmp::Ordering::Equal => slack_millis > stored.slack_millis,
        std::cmp::Ordering::Greater => slack_millis > 0 || stored.slack_millis > 0,
    };
    if outdated(&group.log.identity()) {
        let store = |identity: &mut pb::Identity| {
            if outdated(identity) {
                (identity.slack_millis, identity.slack_term) = (slack_millis, leader.term);
            }
        };
        group.log.update_identity(store).await.map_err(stopped)?;
    }
    group.network.timing.lock().lock_vote(leader.node, slack_millis);
    Ok(())
}

/// Stops a replica that has lost entries which it had confirmed. It gets a new id, because it must not vote under the
/// old one again.
async fn stop_with_new_id(group: &Group) -> Status {
    let renamed = group.log.update_identity(|identity| identity.node = identity::new_id()).await;
    group.fatal_error.set(renamed.err().unwrap_or(Error::Refused(
        "the data directory lacks entries that this node had confirmed, as an old copy would: start \
         the server again, and it rejoins the cluster as a new member"
            .into(),
    )));
    Status::data_loss("this node has lost confirmed entries")
}

#[tonic::async_trait]
impl ReplicationService for Replication {
    type AppendStream = BoxStream<'static, Result<pb::AppendResponse, Status>>;
    type BeatStream = BoxStream<'static, Result<pb::BeatResponse, Status>>;

    async fn hello(
        &self,
        request: Request<pb::HelloRequest>,
    ) -> Result<Response<pb::HelloResponse>, Status> {
        let pb::HelloRequest { shard, invited_by } = request.into_inner();
        let group = match invited_by {
            0 => self.group(shard)?,
            cluster => {
                let admitted = self.groups(cluster)?.open_or_create(shard).await;
                admitted.map_err(|error| Status::unavailable(error.to_string()))?
            }
        };
        Ok(Response::new(pb::HelloResponse {
            node: group.id,
            cluster: group.cluster_id(),
            seeds: group.options.seeds.clone(),
            version: VERSION,
            last: group.log.last().map(Into::into),
            lineage: group.machine.lineage.lock().spans(),
        }))
    }

    async fn append(
        &self,
        requests: Request<Streaming<pb::AppendRequest>>,
    ) -> Result<Response<Self::AppendStream>, Status> {
        // A stream belongs to one leader. A refused request ends it, after the earlier requests have been answered.
        let term = Arc::new(AtomicU64::new(0));
        let (refuse, refusal) = tokio::sync::oneshot::channel();
        let mut requests = requests.into_inner();
        let first = requests.message().await?.ok_or(Malformed("an append"))?;
        let shard = first.recipient.ok_or(Malformed("a recipient"))?.shard;
        let state = (self.clone(), stream::iter([Ok(first)]).chain(requests), term.clone(), refuse);
        let requests =
            stream::unfold(state, move |(this, mut requests, term, refuse)| async move {
                match this.check_append(requests.next().await?.ok()?, shard).await {
                    Ok(request) => {
                        term.store(request.vote.leader_id.term, Ordering::Relaxed);
                        Some((request, (this, requests, term, refuse)))
                    }
                    Err(status) => {
                        let _ = refuse.send(status);
                        None
                    }
                }
            });
        let responses = self.group(shard)?.raft.stream_append(requests).map(move |result| {
            Ok(append_response(result.map_err(stopped)?, term.load(Ordering::Relaxed)))
        });
        let refusal =
            stream::iter([refusal]).filter_map(async |mut it| it.try_recv().ok().map(Err));
        Ok(Response::new(responses.chain(refusal).boxed()))
    }

    async fn beat(
        &self,
        requests: Request<Streaming<pb::BeatRequest>>,
    ) -> Result<Response<Self::BeatStream>, Status> {
        let this = self.clone();
        let responses = requests.into_inner().map(move |request| {
            let this = this.clone();
            async move {
                let pb::BeatRequest { number, append, quiet } = request?;
                let accepted = quiet.iter().map(|listing| this.accept_listing(listing)).collect();
                // The timeout keeps a group that is stuck from filling the stream's buffer and blocking other groups.
                let response = this.answer_heartbeat(append.unwrap_or_default());
                let response = tokio::time::timeout(LEADER_LEASE, response);
                let append = response.await.ok().flatten();
                Ok(pb::BeatResponse { number, append, accepted, version: VERSION })
            }
        });
        Ok(Response::new(responses.buffer_unordered(heartbeat::MAX_PENDING).boxed()))
    }

    async fn elect(
        &self,
        request: Request<pb::ElectRequest>,
    ) -> Result<Response<pb::ElectResponse>, Status> {
        let request = request.into_inner();
        let group = self.addressed_group(request.recipient).await?;
        let vote = convert::vote(request.vote)?;
        if group.conflicts_with(&request.lineage) {
            return Err(Status::failed_precondition("the candidate's log has diverged"));
        }
        group.network.learn_positions(request.positions);
        group.network.check_nothing_is_lost(request.last).await?;
        // After a leadership transfer, the candidate's term directly follows that of the leader which this replica
        // voted for. Each term has one leader, so that vote identifies who transferred.
        let predecessor = group.log.identity().vote.filter(|own| {
            request.handed_over && own.term.checked_add(1) == Some(vote.leader_id.term)
        });
        let ballot = VoteRequest {
            vote,
            last_log_id: request.last.map(Into::into),
            leadership_transfer_from: predecessor.map(|it| pb::Vote { won: true, ..it }.into()),
        };
        let check_vote_lock = || match predecessor {
            Some(_) => Ok(()),
            None => group.network.check_may_vote_for(vote.leader_id.voted_for),
        };
        check_vote_lock()?;
        let response = match request.pre_vote {
            true => group.raft.pre_vote(ballot).await,
            false => group.raft.vote(ballot).await,
        };
        let response = response.map_err(stopped)?;
        if response.vote_granted {
            // Check again, because the vote may have been locked while Raft handled the request.
            check_vote_lock()?;
            group.network.timing.lock().postpone_campaign();
        }
        Ok(Response::new(pb::ElectResponse {
            vote: Some(response.vote.into()),
            last: response.last_log_id.map(Into::into),
            granted: response.vote_granted,
            positions: Some(group.network.positions.lock().to_message()),
        }))
    }

    async fn install(
        &self,
        requests: Request<Streaming<pb::InstallRequest>>,
    ) -> Result<Response<pb::InstallResponse>, Status> {
        let mut requests = requests.into_inner();
        let first = requests.message().await?.ok_or(Malformed("a snapshot"))?;
        let group = self.addressed_group(first.recipient).await?;
        let vote = convert::vote(first.vote)?;
        let last = LogId::from(first.last.ok_or(Malformed("a snapshot"))?);
        // openraft panics on a snapshot that is newer than its sender.
        if !vote.committed || convert::term_of(last) > vote.leader_id.term {
            return Err(Malformed("a snapshot").into());
        }
        if group.has_diverged_from(vote, &first.lineage, first.last.into_iter()) {
            return Err(group.stop_diverged().await);
        }
        let checkpoint = Checkpoint { last: convert::stored_id(last), meta: first.meta };
        let meta = convert::snapshot_meta(checkpoint)?;
        let failed = |error| {
            tracing::warn!("cannot receive a snapshot: {error}");
            Status::aborted("the snapshot cannot be stored")
        };
        let storage = &group.storage;
        let mut import =
            storage.blocking(|store| store.import()).await.flatten().map_err(failed)?;
        while let Some(pb::InstallRequest { chunk, .. }) = requests.message().await? {
            let pushed = storage.blocking(move |_| import.push(chunk).map(|()| import));
            import = pushed.await.flatten().map_err(failed)?;
        }
        // A cancelled stream looks like a finished one, and Raft cannot undo the installation of a snapshot.
        if !import.is_complete() {
            return Err(Status::aborted("the snapshot was cut short"));
        }
        let snapshot = Snapshot { meta, snapshot: SnapshotData::Received(Box::new(import)) };
        let response = group.raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)?;
        Ok(Response::new(pb::InstallResponse { vote: Some(response.vote.into()) }))
    }

    async fn hand_over(
        &self,
        request: Request<pb::HandOverRequest>,
    ) -> Result<Response<pb::HandOverResponse>, Status> {
        let pb::HandOverRequest { recipient, vote, successor, last } = request.into_inner();
        let group = self.addressed_group(recipient).await?;
        let request =
            TransferLeaderRequest::new(convert::vote(vote)?, successor, last.map(Into::into));
        match group.raft.handle_transfer_leader(request).await.map_err(stopped)? {
            Ok(()) => Ok(Response::new(pb::HandOverResponse {})),
            Err(cause) => Err(Status::failed_precondition(cause.to_string())),
        }
    }

    async fn found(
        &self,
        request: Request<pb::FoundRequest>,
    ) -> Result<Response<pb::FoundResponse>, Status> {
        let pb::FoundRequest { cluster, shard, nodes } = request.into_inner();
        if nodes.len() > limits::MEMBERS {
            return Err(Malformed("a shard's nodes").into());
        }
        let result = pool::bootstrap(self.groups(cluster)?, shard, &nodes).await;
        result.map_err(crate::wire::Error::from)?;
        Ok(Response::new(pb::FoundResponse {}))
    }

    async fn survey(
        &self,
        request: Request<pb::SurveyRequest>,
    ) -> Result<Response<pb::SurveyResponse>, Status> {
        Ok(Response::new(self.groups(request.get_ref().cluster)?.survey()))
    }
}
