//! Opens a worker's stream.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    task::{Poll, ready},
    time::Duration,
};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::{Broker, worker_session};
use crate::{
    cluster::LEADER_WAIT,
    proto::{WorkRequest, WorkResponse},
    wire::{
        self, Responses, Result, WithLeases,
        internal::{AttendRequest, AttendResponse, Parting, Target},
    },
};

impl Broker {
    pub async fn work(
        self,
        mut requests: impl Stream<Item = Result<WorkRequest>> + Send + Unpin + 'static,
    ) -> Result<Responses<WithLeases<WorkResponse>>> {
        let mut first = requests.try_next().await?.unwrap_or_default();
        let (queue, hello) = wire::work::hello(first.hello.clone())?;
        self.caller.check(&queue)?;
        self.check_emits(&first.acks)?;
        let broker = self.clone();
        let requests = requests.map(move |request| {
            request.and_then(|request| broker.check_emits(&request.acks).map(|()| request))
        });
        for hello in first.hello.iter_mut().filter(|hello| hello.worker.is_empty()) {
            hello.worker = made_up_name();
        }
        let partitions = self.partitions(&queue).await?;
        let grown = Box::pin(self.growth_beyond(&queue, partitions.len()));
        let [only] = partitions[..] else {
            return Ok(worker_session::start(
                self,
                partitions,
                &hello,
                first,
                requests.boxed(),
                grown,
            ));
        };

        // With one partition there is nothing to split or merge, so messages pass through as they are.
        let (failure, mut failed) = mpsc::channel(1);
        let mut requests = requests.take_until(grown);
        let rest = stream::poll_fn(move |context| {
            let (error, parting) = match ready!(requests.poll_next_unpin(context)) {
                Some(Ok(request)) => return Poll::Ready(Some(request.into())),
                Some(Err(error)) => (error, Parting::Broken),
                None => match requests.take_result() {
                    Some(grown) => (grown, Parting::Cut),
                    None => return Poll::Ready(None),
                },
            };
            _ = failure.try_send(error);
            Poll::Ready(Some(parting.into()))
        });
        let responses = self.join(only, LEADER_WAIT, first.into(), rest).await?;
        let responses =
            responses.map_ok(|it| WithLeases::new(it.leases, it.news.unwrap_or_default()));
        let failure = stream::iter(std::iter::from_fn(move || failed.try_recv().ok().map(Err)));
        Ok(responses.chain(failure).boxed())
    }

    /// Joins a worker to one partition. Waits up to `timeout` for the partition's shard to have a leader.
    pub(super) async fn join(
        self,
        target: Target,
        timeout: Duration,
        first: AttendRequest,
        rest: impl Stream<Item = AttendRequest> + Send + Unpin + 'static,
    ) -> Result<Responses<AttendResponse>> {
        let first = AttendRequest { target: Some(target), ..first };
        let responses = self.client(target, timeout).await?.work(first, rest).await?;
        let budget = self.shared.options.reply_budget.clone();
        let count =
            move |it: AttendResponse| AttendResponse { leases: budget.hold(it.leases), ..it };
        Ok(responses.map_ok(count).boxed())
    }
}

/// The random part keeps it apart from the names that other nodes make up.
fn made_up_name() -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    format!("worker-{}-{:04x}", NEXT.fetch_add(1, Relaxed), fastrand::u16(..))
}
