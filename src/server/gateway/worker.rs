//! `WorkerService`: a lease's token says which part it is from.

use std::time::Duration;

use futures_util::{
    Stream, StreamExt, TryStreamExt,
    future::join_all,
    stream::{self, BoxStream},
};
use tonic::{Request, Response, Status, Streaming};

use super::{ELECTION, Gateway, Way, calls::Call, index_of, relay};
use crate::server::grpc::refused;
use crate::{
    cluster::{
        Traffic,
        pb::{AttendRequest, AttendResponse, Parting, Target},
    },
    proto as pb,
    server::{
        access::Caller,
        grpc::{self, WithLeases, field, hot::worker_service_server::WorkerService},
    },
};

pub(super) type News = BoxStream<'static, Result<AttendResponse, Status>>;

impl Gateway {
    /// Joins a worker to one part.
    pub(super) async fn join(
        self,
        part: Target,
        patience: Duration,
        (first, attempt): (pb::WorkRequest, u64),
        rest: impl Stream<Item = AttendRequest> + Send + Unpin + 'static,
    ) -> Result<News, Status> {
        let first = AttendRequest {
            target: Some(part),
            report: Some(first),
            attempt,
            ..Default::default()
        };
        let news = match self.way(part.shard, patience).await? {
            Way::Here(shard) => grpc::Worker::new(shard).attend(first, rest.map(Ok))?,
            Way::There(remote) => {
                let news = remote
                    .client(Traffic::Workers)?
                    .attend(stream::iter([first]).chain(rest))
                    .await;
                let news = news.map_err(|status| remote.failed(status))?.into_inner();
                news.map_err(move |status| remote.failed(status)).boxed()
            }
        };
        let budget = self.replies().budget.clone();
        Ok(news
            .map_ok(move |news| AttendResponse { leases: budget.hold(news.leases), ..news })
            .boxed())
    }

    /// Returns the positions of the stale entries.
    async fn settle<Entry: Send, C: Call>(
        &self,
        queue: &str,
        entries: Vec<Entry>,
        token: fn(&Entry) -> u64,
        request: fn(String, Vec<Entry>) -> C,
        stale: fn(C::Answer) -> Vec<u32>,
    ) -> Result<Vec<u32>, Status> {
        let parts = self.parts(queue).await?;
        if parts.len() == 1 || entries.is_empty() {
            return self.call(parts[0], request(queue.into(), entries)).await.map(stale);
        }
        field::batch(entries.len(), "entries").map_err(refused)?;
        let mut portions: Vec<(Vec<u32>, Vec<Entry>)> =
            parts.iter().map(|_| Default::default()).collect();
        for (position, entry) in (0..).zip(entries) {
            portions[index_of(token(&entry), parts.len())].extend([(position, entry)]);
        }
        let portions =
            portions.into_iter().zip(parts).filter(|((positions, _), _)| !positions.is_empty());
        let calls = portions.map(|((positions, entries), part)| {
            let answer = self.call(part, request(queue.into(), entries));
            async move {
                let stale = stale(answer.await?).into_iter();
                Ok::<Vec<_>, Status>(
                    stale.filter_map(|at| positions.get(at as usize).copied()).collect(),
                )
            }
        });
        // Each part is left to finish, whatever becomes of the others.
        let answers = join_all(calls.collect::<Vec<_>>()).await;
        let mut stale = answers.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
        stale.sort_unstable();
        Ok(stale)
    }
}

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl WorkerService for Gateway {
    async fn pull(
        &self,
        request: Request<pb::PullRequest>,
    ) -> Answer<WithLeases<pb::PullResponse>> {
        Caller::of(&request).check(&request.get_ref().queue)?;
        let leases = self.serving(&request).lease(request.into_inner()).await?;
        Ok(WithLeases::encoded(leases.encoded, pb::PullResponse::default()).into())
    }

    async fn ack(&self, request: Request<pb::AckRequest>) -> Answer<pb::AckResponse> {
        Caller::of(&request).check(&request.get_ref().queue)?;
        let (this, pb::AckRequest { queue, acks }) = (self.serving(&request), request.into_inner());
        let request = |queue, acks| pb::AckRequest { queue, acks };
        let stale = this.settle(&queue, acks, |it| it.token, request, |it| it.stale).await?;
        Ok(pb::AckResponse { stale }.into())
    }

    async fn nack(&self, request: Request<pb::NackRequest>) -> Answer<pb::NackResponse> {
        Caller::of(&request).check(&request.get_ref().queue)?;
        let (this, pb::NackRequest { queue, nacks }) =
            (self.serving(&request), request.into_inner());
        let request = |queue, nacks| pb::NackRequest { queue, nacks };
        let stale = this.settle(&queue, nacks, |it| it.token, request, |it| it.stale).await?;
        Ok(pb::NackResponse { stale }.into())
    }

    async fn renew(&self, request: Request<pb::RenewRequest>) -> Answer<pb::RenewResponse> {
        Caller::of(&request).check(&request.get_ref().queue)?;
        let (this, pb::RenewRequest { queue, leases }) =
            (self.serving(&request), request.into_inner());
        let request = |queue, leases| pb::RenewRequest { queue, leases };
        let stale = this.settle(&queue, leases, |it| it.token, request, |it| it.stale).await?;
        Ok(pb::RenewResponse { stale }.into())
    }

    async fn release(&self, request: Request<pb::ReleaseRequest>) -> Answer<pb::ReleaseResponse> {
        Caller::of(&request).check(&request.get_ref().queue)?;
        let (this, pb::ReleaseRequest { queue, leases }) =
            (self.serving(&request), request.into_inner());
        let request = |queue, leases| pb::ReleaseRequest { queue, leases };
        let stale = this.settle(&queue, leases, |it| it.token, request, |it| it.stale).await?;
        Ok(pb::ReleaseResponse { stale }.into())
    }

    type WorkStream = BoxStream<'static, Result<WithLeases<pb::WorkResponse>, Status>>;

    async fn work(&self, request: Request<Streaming<pb::WorkRequest>>) -> Answer<Self::WorkStream> {
        let (this, caller) = (self.serving(&request), Caller::of(&request));
        let mut requests = request.into_inner();
        let first = grpc::greeting(&caller, &mut requests).await?;
        let hello = first.hello.clone().unwrap_or_default();
        let parts = this.parts(&hello.queue).await?;
        let [only] = parts[..] else {
            return Ok(relay::start(this, parts, first, requests).into());
        };
        if let Way::Here(shard) = this.way(only.shard, ELECTION).await? {
            return Ok(grpc::Worker::new(shard).serve(only, first, requests)?.into());
        }
        let rest = requests.map(|request| match request {
            Ok(report) => AttendRequest { report: Some(report), ..Default::default() },
            Err(_) => AttendRequest { parting: Parting::Broken.into(), ..Default::default() },
        });
        let news = this.join(only, ELECTION, (first, 0), rest).await?;
        Ok(news.map_ok(grpc::work_response).boxed().into())
    }
}
