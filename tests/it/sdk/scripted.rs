//! The worker against a scripted server, for message orders that a real server rarely produces.

use std::collections::BTreeSet;

use keylane::proto::{
    self as pb,
    worker_service_server::{WorkerService, WorkerServiceServer},
};
use prost::Message;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming, transport::server::TcpIncoming};

use super::*;

/// The server's end of a worker's stream.
pub struct ScriptedStream {
    requests: Streaming<pb::WorkRequest>,
    responses: mpsc::UnboundedSender<Result<pb::WorkResponse, Status>>,
}

pub struct ScriptedService(pub mpsc::UnboundedSender<ScriptedStream>);

pub type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl WorkerService for ScriptedService {
    type WorkStream = UnboundedReceiverStream<Result<pb::WorkResponse, Status>>;

    async fn work(&self, request: Request<Streaming<pb::WorkRequest>>) -> Answer<Self::WorkStream> {
        let (responses, stream) = mpsc::unbounded_channel();
        let _ = self.0.send(ScriptedStream { requests: request.into_inner(), responses });
        Ok(Response::new(stream.into()))
    }

    async fn pull(&self, _: Request<pb::PullRequest>) -> Answer<pb::PullResponse> {
        unreachable!()
    }
    async fn ack(&self, _: Request<pb::AckRequest>) -> Answer<pb::AckResponse> {
        unreachable!()
    }
    async fn nack(&self, _: Request<pb::NackRequest>) -> Answer<pb::NackResponse> {
        unreachable!()
    }
    async fn renew(&self, _: Request<pb::RenewRequest>) -> Answer<pb::RenewResponse> {
        unreachable!()
    }
    async fn release(&self, _: Request<pb::ReleaseRequest>) -> Answer<pb::ReleaseResponse> {
        unreachable!()
    }
}

impl ScriptedStream {
    /// Starts a scripted server, and returns its client and the streams that are opened.
    pub fn listen() -> (Client, mpsc::UnboundedReceiver<Self>) {
        let incoming =
            TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
        let client = Client::builder(incoming.local_addr().unwrap().to_string()).connect_lazy();
        let (opened, streams) = mpsc::unbounded_channel();
        let service =
            WorkerServiceServer::new(ScriptedService(opened)).max_decoding_message_size(usize::MAX);
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
        (client.unwrap(), streams)
    }

    /// Waits for the next stream's hello, and answers it with `response`.
    pub async fn accept(
        streams: &mut mpsc::UnboundedReceiver<Self>,
        response: pb::WorkResponse,
    ) -> Self {
        let mut script = within("a stream", streams.recv()).await.unwrap();
        assert!(script.next().await.hello.is_some());
        script.send(response);
        script
    }

    /// Calls `start` with a worker to run, and waits for that worker's hello.
    pub async fn with<T>(start: impl FnOnce(Worker) -> T) -> (Self, T) {
        let (client, mut streams) = Self::listen();
        let started = start(client.worker(QUEUE));
        (Self::accept(&mut streams, Default::default()).await, started)
    }

    async fn start(concurrency: usize) -> (Self, (Calls, Running)) {
        Self::with(|worker| Calls::of(worker.concurrency(concurrency))).await
    }

    pub fn send(&self, response: pb::WorkResponse) {
        self.responses.send(Ok(response)).unwrap();
    }

    pub fn refuse(&self, status: Status) {
        self.responses.send(Err(status)).unwrap();
    }

    pub fn grant(&self, leases: impl Into<Vec<pb::Lease>>) {
        self.send(pb::WorkResponse { leases: leases.into(), ..Default::default() });
    }

    pub async fn next(&mut self) -> pb::WorkRequest {
        within("a request", self.requests.message()).await.unwrap().unwrap()
    }
}

/// A lease on events named like `a1`, where the letter is the key and the number is the id.
pub fn lease(token: u64, names: &str) -> pb::Lease {
    let event = |name: &str| pb::LeasedEvent {
        id: name[1..].parse().unwrap(),
        payload: name.to_owned().into(),
        attempt: 1,
        ..Default::default()
    };
    let (key, events) = (names[..1].into(), names.split(' ').map(event).collect());
    pb::Lease { key, token, events, ttl: ms(3_600_000).try_into().ok(), ..Default::default() }
}

/// Each release's token, and whether it says `unstarted`.
fn releases(request: &pb::WorkRequest) -> Vec<(u64, bool)> {
    request.releases.iter().map(|it| (it.token, it.unstarted)).collect()
}

fn extension(token: u64, follows_id: u64, names: &str) -> pb::Lease {
    pb::Lease { follows_id, ..lease(token, names) }
}

#[tokio::test]
async fn leases_take_turns_event_by_event_but_for_one_that_must_keep_running() {
    let (script, (mut calls, _worker)) = ScriptedStream::start(1).await;
    let deep = pb::Lease { keep_running: true, ..lease(3, "c1 c2") };
    script.grant([lease(1, "a1 a2 a3"), lease(2, "b1 b2"), deep]);
    for name in "c1 c2 a1 b1 a2 b2 a3".split(' ') {
        let call = calls.expect(name).await;
        // A faster handler would stay on one key for its time slice.
        tokio::time::sleep(ms(1)).await;
        call.ack();
    }
}

#[tokio::test]
async fn extension_that_crosses_the_last_ack_goes_on_with_the_current_state() {
    let (mut script, (mut calls, _worker)) = ScriptedStream::start(1).await;
    script.grant([pb::Lease { state: "old".into(), ..lease(1, "a1") }]);
    let call = calls.expect("a1").await;
    call.given.set_state("new").unwrap();
    call.ack();
    let confirmed = script.next().await.sequence;

    script.send(pb::WorkResponse {
        leases: vec![extension(1, 1, "a2")],
        confirmed,
        ..Default::default()
    });
    let call = calls.expect("a2").await;
    assert_eq!(call.given.state(), "new");
    call.ack();
    let ack = script.next().await.acks.remove(0);
    assert_eq!((ack.token, ack.through_id, ack.state), (1, 2, None));
}

#[tokio::test]
async fn extension_that_crosses_a_nack_or_release_is_dropped_without_an_answer() {
    for failure in [Failure::new("no"), Failure::postpone(ms(1))] {
        let (mut script, (mut calls, _worker)) = ScriptedStream::start(1).await;
        script.grant([lease(1, "a1")]);
        calls.expect("a1").await.fail(failure);
        let request = script.next().await;
        assert_eq!(request.nacks.len() + request.releases.len(), 1);

        script.grant([extension(1, 1, "a2"), lease(2, "b1")]);
        calls.expect("b1").await.ack();
        let request = script.next().await;
        assert_eq!((request.acks.len(), request.acks[0].token, request.releases.len()), (1, 2, 0));
    }
}

#[tokio::test]
async fn recall_releases_a_running_lease_when_its_handler_returns() {
    let (mut script, (mut calls, _worker)) = ScriptedStream::start(1).await;
    script.grant([lease(1, "a1 a2"), lease(2, "b1")]);
    let call = calls.expect("a1").await;
    script.send(pb::WorkResponse { recalled: vec![1, 2, 99], ..Default::default() });
    assert_eq!(releases(&script.next().await), [(2, true)]);
    call.ack();
    let request = script.next().await;
    assert_eq!((request.acks[0].through_id, releases(&request)), (1, vec![(1, true)]));
    assert!(calls.0.is_empty());
}

#[tokio::test]
async fn lost_lease_is_released_once_and_its_key_waits_for_the_old_handler() {
    let (mut script, (mut calls, _worker)) = ScriptedStream::start(4).await;
    script.grant([lease(1, "a1 a2")]);
    let old = calls.expect("a1").await;
    let leases = vec![lease(2, "a1"), lease(3, "b1")];
    script.send(pb::WorkResponse { leases, lost: vec![1], ..Default::default() });
    assert!(script.next().await.releases.is_empty());
    let _other = calls.expect("b1").await;
    assert!(old.given.is_lost());
    old.ack();
    let request = script.next().await;
    assert_eq!((request.acks.len(), releases(&request)), (0, vec![(1, false)]));

    let confirmed = request.sequence;
    script.send(pb::WorkResponse { lost: vec![1], confirmed, ..Default::default() });
    assert!(script.next().await.releases.is_empty());
    calls.expect("a1").await.ack();
    let acked: Vec<_> = script.next().await.acks.iter().map(|ack| ack.token).collect();
    assert_eq!(acked, [2]);
}

#[tokio::test]
async fn lease_that_counts_from_long_ago_starts_once_its_own_shard_confirms_a_renewal() {
    let (mut script, (mut calls, _worker)) = ScriptedStream::start(2).await;
    let by_shard = |shards: [u64; 2]| pb::WorkResponse {
        confirmed_by_shard: shards.into(),
        ..Default::default()
    };
    script.send(pb::WorkResponse { grace: ms(4000).try_into().ok(), ..by_shard([1, 1]) });
    // The hello becomes older than half of the grace.
    tokio::time::sleep(ms(2100)).await;
    script.grant([lease(2, "a1"), lease(3, "b1")]);
    let (mut renewed, mut sequence) = (BTreeSet::new(), 0);
    while renewed.len() < 2 {
        let request = script.next().await;
        renewed.extend(request.renewals.iter().map(|it| it.token));
        sequence = request.sequence;
    }
    assert!(calls.0.is_empty());
    script.send(by_shard([1, sequence]));
    calls.expect("b1").await.ack();
    while script.next().await.acks.is_empty() {}
    assert!(calls.0.is_empty());
}

#[tokio::test]
async fn started_and_unstarted_leases_last_while_renewals_are_confirmed_and_no_longer() {
    let (mut script, (mut calls, _worker)) = ScriptedStream::start(1).await;
    let ttl = ms(3000).try_into().ok();
    script.grant([pb::Lease { ttl, ..lease(1, "a1") }, pb::Lease { ttl, ..lease(2, "b1") }]);
    let call = calls.expect("a1").await;
    // A renewal comes at each fifth of the ttl, so these outlast it.
    for _ in 0..6 {
        let request = script.next().await;
        assert_eq!(BTreeSet::from_iter(request.renewals.iter().map(|it| it.token)), [1, 2].into());
        script.send(pb::WorkResponse { confirmed: request.sequence, ..Default::default() });
    }
    assert!(!call.given.is_lost());

    within("the ttl to pass", call.given.lost()).await;
    call.ack();
    let mut released = BTreeSet::new();
    while released.len() < 2 {
        let request = script.next().await;
        assert!(request.acks.is_empty());
        released.extend(request.releases.iter().map(|it| it.token));
    }
    assert!(calls.0.is_empty());
}

#[tokio::test]
async fn lease_that_crosses_a_drain_is_released_before_the_goodbye() {
    let (mut script, (calls, worker)) = ScriptedStream::start(1).await;
    worker.stop.drain();
    let drain = script.next().await;
    assert!(drain.drain);
    let leases = vec![lease(1, "a1")];
    script.send(pb::WorkResponse { leases, confirmed: drain.sequence, ..Default::default() });
    let release = script.next().await;
    assert_eq!(release.releases[0].token, 1);
    script.send(pb::WorkResponse { confirmed: release.sequence, ..Default::default() });
    assert!(within("the goodbye", script.requests.message()).await.unwrap().is_none());
    drop(script);
    worker.ended().await.unwrap();
    assert!(calls.0.is_empty());
}

#[tokio::test]
async fn acks_with_large_states_are_split_to_fit_the_servers_limit() {
    let handler = async |events: Vec<Delivery>| {
        let state = keylane::Bytes::from(vec![0; keylane_core::limits::STATE_BYTES]);
        Ok(events.iter().try_for_each(|event| event.set_state(state.clone()))?)
    };
    let (mut script, _worker) =
        ScriptedStream::with(|worker| Running::start(worker, |it| it.run_batches(2000, handler)))
            .await;
    script.grant(Vec::from_iter(
        (1..=1100).map(|n| pb::Lease { key: n.to_string(), ..lease(n, "a1") }),
    ));
    let mut acks = 0;
    while acks < 1100 {
        let request = script.next().await;
        assert!(request.encoded_len() <= keylane_core::limits::REQUEST_BYTES);
        acks += request.acks.len();
    }
    assert_eq!(acks, 1100);
}
