//! A worker's stream to one shard, whether it comes from the worker itself or from a gateway.

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use keylane_core::balancer::{Allowance, CreditRequest, StreamEnd, Token};
use keylane_core::ledger::Refusal;
use keylane_core::shard::{Outbox, Outgoing, Request, SessionId};
use tokio::sync::oneshot;
use tonic::Status;

use super::worker::{hello, settlement};
use super::{WithLeases, Worker, field, leases, status};
use crate::cluster::pb::{self, AttendRequest, AttendResponse, Target};
use crate::proto::{WorkRequest, WorkResponse};
use crate::server::grpc::refused;

impl Worker {
    /// For a worker whose queue has only this part.
    pub fn serve(
        self,
        part: Target,
        first: WorkRequest,
        rest: impl Stream<Item = Result<WorkRequest, Status>> + Send + Unpin + 'static,
    ) -> Result<BoxStream<'static, Result<WithLeases<WorkResponse>, Status>>, Status> {
        let request = move |report| AttendRequest {
            target: Some(part),
            report: Some(report),
            ..<_>::default()
        };
        Ok(self.attend(request(first), rest.map_ok(request))?.map_ok(work_response).boxed())
    }

    pub fn attend(
        self,
        mut first: AttendRequest,
        rest: impl Stream<Item = Result<AttendRequest, Status>> + Send + Unpin + 'static,
    ) -> Result<BoxStream<'static, Result<AttendResponse, Status>>, Status> {
        let Target { generation, count, .. } = first.target.unwrap_or_default();
        let (queue, mut hello) =
            hello(first.report.as_mut().and_then(|report| report.hello.take())).map_err(refused)?;
        hello.resume.iter_mut().for_each(|resume| resume.stream.attempt = first.attempt);
        let resumes = hello.resume.is_some();
        let ((outbox, mut mailbox), (failure, mut failed)) = (Outbox::new(), oneshot::channel());
        // On a task of its own, since this call can be dropped at any await and the shard must hear the end.
        tokio::spawn(async move {
            let session = self.shard.new_session();
            self.shard.send(Request::Join { session, queue, generation, hello, outbox }).await;
            self.read(session, stream::iter([Ok(first)]).chain(rest), failure).await;
        });
        let responses = stream::poll_fn(move |context| {
            mailbox.poll_next(context).map(|message| match message {
                Some(message) => {
                    Some(message.and_then(|it| response(it, count > 1, resumes)).map_err(refused))
                }
                None => failed.try_recv().ok().map(Err),
            })
        });
        Ok(responses.boxed())
    }

    /// Hands a stream's requests to the shard until it ends, or `failure` is no longer listened to.
    async fn read(
        self,
        session: SessionId,
        mut requests: impl Stream<Item = Result<AttendRequest, Status>> + Unpin,
        mut failure: oneshot::Sender<Status>,
    ) {
        let outcome = loop {
            let request = tokio::select! {
                biased;
                request = requests.next() => request,
                () = failure.closed() => break Ok(StreamEnd::Broken),
            };
            let request = match request {
                Some(Ok(request)) => request,
                Some(Err(error)) => break Err(status::unreadable(error)),
                None => break Ok(StreamEnd::Closed),
            };
            match request.parting() {
                pb::Parting::Unspecified => {}
                pb::Parting::Broken => break Ok(StreamEnd::Broken),
                pb::Parting::Cut => break Ok(StreamEnd::ByServer),
            }
            let AttendRequest { allowance, report, sequence, .. } = request;
            if let Some(allowance) = allowance {
                let sequence = if report.is_some() { 0 } else { sequence };
                self.shard.send(Request::Allow(session, allowance.into(), sequence)).await;
            }
            let Some(report) = report else { continue };
            let (sequence, drain) = (sequence.max(report.sequence), report.drain);
            match settlement(report) {
                Ok(settlement) => {
                    self.shard.send(Request::Report { session, sequence, settlement, drain }).await
                }
                Err(refusal) => break Err(refused(refusal)),
            }
        };
        let parting = outcome.unwrap_or_else(|status| {
            _ = failure.send(status);
            StreamEnd::Broken
        });
        self.shard.send(Request::Leave(session, parting)).await;
    }
}

/// `shared` is whether a gateway keeps track of the worker's inbox.
fn response(outgoing: Outgoing, shared: bool, resumes: bool) -> Result<AttendResponse, Refusal> {
    let Outgoing { deliveries, lost, recalled, confirmed, drain, credit_request: appetite, grace } =
        outgoing;
    let mut runs = Vec::with_capacity(if shared { 3 * deliveries.len() } else { 0 });
    for run in deliveries.iter().map(|delivery| &delivery.run).take_while(|_| shared) {
        runs.extend([run.token.0, run.events.len() as u64]);
        runs.extend(run.events.iter().map(|id| id.0));
    }
    let numbers = |tokens: Vec<Token>| tokens.into_iter().map(|token| token.0).collect();
    let (lost, recalled) = (numbers(lost), numbers(recalled));
    let grace = grace.filter(|_| resumes).map(field::wire_duration);
    let confirmed_by_shard =
        Vec::from_iter((resumes && !shared && confirmed > 0).then_some(confirmed));
    let leases = Vec::new();
    Ok(AttendResponse {
        news: Some(WorkResponse {
            leases,
            lost,
            recalled,
            confirmed,
            drain,
            grace,
            confirmed_by_shard,
        }),
        appetite: appetite.map(Into::into),
        leases: leases::encode(&deliveries)?,
        runs,
    })
}

pub fn work_response(response: AttendResponse) -> WithLeases<WorkResponse> {
    WithLeases::encoded(response.leases, response.news.unwrap_or_default())
}

impl From<pb::Allowance> for Allowance {
    fn from(pb::Allowance { handlers, prefetch, credit, alone }: pb::Allowance) -> Self {
        let [handlers, prefetch, credit] =
            [handlers, prefetch, credit].map(|it| it.min(keylane_core::limits::INBOX_EVENTS));
        Self { handlers, prefetch, credit, alone }
    }
}

impl From<Allowance> for pb::Allowance {
    fn from(Allowance { handlers, prefetch, credit, alone }: Allowance) -> Self {
        Self { handlers, prefetch, credit, alone }
    }
}

impl From<pb::Appetite> for CreditRequest {
    fn from(pb::Appetite { waiting, alone, inbox_target }: pb::Appetite) -> Self {
        let inbox_target = inbox_target.and_then(|it| it.try_into().ok()).unwrap_or_default();
        Self { waiting, alone, inbox_target }
    }
}

impl From<CreditRequest> for pb::Appetite {
    fn from(CreditRequest { waiting, alone, inbox_target }: CreditRequest) -> Self {
        Self { waiting, alone, inbox_target: Some(field::wire_duration(inbox_target)) }
    }
}
