//! The gRPC API as a program in another language uses it: through generated stubs, without an SDK.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use keylane::proto::admin_service_client::AdminServiceClient;
use keylane::proto::producer_service_client::ProducerServiceClient;
use keylane::proto::worker_service_client::WorkerServiceClient;
use keylane::proto::{self as pb, dead_letter_selection::Which};
use keylane_core::limits::{BATCH_EVENTS, KEY_BYTES, PAYLOAD_BYTES, STATE_BYTES};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};
use tonic_types::StatusExt;

use crate::support::calls::OpenWorker;
use crate::support::{Embedded, Process, eventually, within};

/// Stubs of the three services, with helpers for the queue "q".
struct Stubs {
    producer: ProducerServiceClient<Channel>,
    worker: WorkerServiceClient<Channel>,
    admin: AdminServiceClient<Channel>,
}

fn q() -> String {
    "q".into()
}

fn event(key: &str, payload: impl Into<Vec<u8>>) -> pb::Event {
    pb::Event { key: key.into(), payload: payload.into().into(), ..Default::default() }
}

fn seconds(seconds: i64) -> Option<prost_types::Duration> {
    Some(prost_types::Duration { seconds, nanos: 0 })
}

fn ack(lease: &pb::Lease, count: usize) -> pb::Ack {
    pb::Ack {
        key: lease.key.clone(),
        token: lease.token,
        through_id: lease.events[count - 1].id,
        ..Default::default()
    }
}

fn nack(lease: &pb::Lease) -> pb::Nack {
    let (key, reason) = (lease.key.clone(), "it broke".into());
    pb::Nack {
        key,
        token: lease.token,
        id: lease.events[0].id,
        delay: seconds(0),
        reason,
        ..Default::default()
    }
}

/// The gRPC code, the reason in the details, and whether they say to retry.
fn cause(status: &Status) -> (Code, String, bool) {
    let details = status.get_error_details();
    (status.code(), details.error_info().unwrap().reason.clone(), details.retry_info().is_some())
}

impl Stubs {
    fn new(channel: Channel) -> Self {
        let (producer, worker) = (
            ProducerServiceClient::new(channel.clone()),
            WorkerServiceClient::new(channel.clone()),
        );
        Self { producer, worker, admin: AdminServiceClient::new(channel) }
    }

    async fn with_queue(channel: Channel, settings: &[(&str, &str)]) -> Self {
        let mut stubs = Self::new(channel);
        let settings = settings.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        stubs.admin.create_queue(pb::CreateQueueRequest { queue: q(), settings }).await.unwrap();
        stubs
    }

    async fn push(&mut self, events: Vec<pb::Event>) -> Result<Vec<pb::PushResult>, Status> {
        Ok(self
            .producer
            .push(pb::PushRequest { queue: q(), events, ..Default::default() })
            .await?
            .into_inner()
            .results)
    }

    async fn pull(&mut self, max_keys: u32) -> Vec<pb::Lease> {
        self.worker
            .pull(pb::PullRequest { queue: q(), max_keys, ..Default::default() })
            .await
            .unwrap()
            .into_inner()
            .leases
    }

    async fn ack(&mut self, acks: Vec<pb::Ack>) -> Result<Vec<u32>, Status> {
        Ok(self.worker.ack(pb::AckRequest { queue: q(), acks }).await?.into_inner().stale)
    }

    async fn nack(&mut self, nacks: Vec<pb::Nack>) -> Vec<u32> {
        self.worker.nack(pb::NackRequest { queue: q(), nacks }).await.unwrap().into_inner().stale
    }

    async fn queue(&mut self) -> pb::Queue {
        self.admin
            .get_queue(pb::GetQueueRequest { queue: q(), partial: false })
            .await
            .unwrap()
            .into_inner()
            .queue
            .unwrap()
    }

    async fn key(&mut self, key: &str) -> pb::Key {
        self.admin
            .get_key(pb::GetKeyRequest { queue: q(), key: key.into() })
            .await
            .unwrap()
            .into_inner()
            .key
            .unwrap()
    }
}

#[tokio::test]
async fn push_pull_and_ack_need_only_their_required_fields() {
    let server = Embedded::start().await;
    let mut stubs = Stubs::new(server.channel().await);
    let absent =
        stubs.worker.pull(pb::PullRequest { queue: q(), ..Default::default() }).await.unwrap_err();
    assert_eq!(cause(&absent), (Code::NotFound, "QUEUE_NOT_FOUND".into(), false));

    let headers = [("h".to_owned(), "v".to_owned())].into();
    let full = pb::Event { r#type: "t".into(), headers, dedup_id: "d".into(), ..event("a", "1") };
    let results = stubs
        .push(vec![full.clone(), full.clone(), event("a", ""), pb::Event::default()])
        .await
        .unwrap();
    assert_eq!(
        results.iter().map(|it| (it.id, it.duplicate)).collect::<Vec<_>>(),
        [(1, false), (1, true), (3, false), (4, false)]
    );

    let [lease] = stubs.pull(0).await.try_into().unwrap();
    let got = &lease.events[0];
    assert_eq!(
        (lease.ttl, lease.events.len(), got.attempt, got.push_time.is_some()),
        (seconds(30), 2, 1, true)
    );
    assert_eq!(
        (&got.payload, &got.r#type, &got.headers, &got.dedup_id),
        (&full.payload, &full.r#type, &full.headers, &full.dedup_id)
    );
    let wrong = pb::Ack { token: lease.token + 1, ..ack(&lease, 1) };
    assert_eq!(stubs.ack(vec![wrong, ack(&lease, 2), ack(&lease, 2)]).await.unwrap(), [0, 2]);
    assert_eq!(stubs.queue().await.pending, 1);
}

#[tokio::test]
async fn request_over_a_limit_is_refused_whole_and_names_the_limit() {
    let server = Embedded::start().await;
    let mut stubs = Stubs::with_queue(server.channel().await, &[]).await;
    let long = "x".repeat(257);
    for (bad, expected) in [
        (event(&"k".repeat(KEY_BYTES + 1), ""), "the key has 1025 bytes, and the limit is 1024"),
        (event("a", vec![0; PAYLOAD_BYTES + 1]), "the payload has 1048577 bytes"),
        (pb::Event { r#type: long.clone(), ..event("a", "") }, "the type has 257 bytes"),
        (pb::Event { dedup_id: long, ..event("a", "") }, "the dedup_id has 257 bytes"),
        (
            pb::Event {
                headers: (0..65).map(|n| (n.to_string(), String::new())).collect(),
                ..event("a", "")
            },
            "65 headers",
        ),
        (pb::Event { delay: seconds(-1), ..event("a", "") }, "the delay is out of range"),
        (pb::Event { delay: seconds(i64::MAX), ..event("a", "") }, "the delay is out of range"),
    ] {
        let status = stubs.push(vec![event("fine", ""), bad]).await.unwrap_err();
        assert_eq!(cause(&status), (Code::InvalidArgument, "INVALID".into(), false));
        assert!(
            status.message().starts_with("event 1 of the push")
                && status.message().contains(expected),
            "{status}"
        );
    }
    for events in [Vec::new(), vec![pb::Event::default(); BATCH_EVENTS + 1]] {
        assert_eq!(stubs.push(events).await.unwrap_err().code(), Code::InvalidArgument);
    }
    for queue in ["", "../etc", "a b", "-flag", "ü", &"q".repeat(129)] {
        let push = pb::PushRequest {
            queue: queue.into(),
            events: vec![event("a", "")],
            ..Default::default()
        };
        assert_eq!(
            stubs.producer.push(push).await.unwrap_err().code(),
            Code::InvalidArgument,
            "{queue}"
        );
    }
    assert_eq!(stubs.queue().await.pending, 0);

    stubs.push(vec![event("a", "1")]).await.unwrap();
    let lease = stubs.pull(1).await.remove(0);
    let oversized = pb::Ack { state: Some(vec![0; STATE_BYTES + 1].into()), ..ack(&lease, 1) };
    assert_eq!(stubs.ack(vec![oversized]).await.unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(
        stubs.nack(vec![pb::Nack { reason: "é".repeat(1000), ..nack(&lease) }]).await,
        [0; 0]
    );
    assert_eq!(stubs.key("a").await.last_failure, "é".repeat(512));
}

#[tokio::test]
async fn refusals_have_a_code_and_say_whether_to_retry() {
    let server = Embedded::start().await;
    let mut stubs = Stubs::with_queue(
        server.channel().await,
        &[("max_pending", "4"), ("max_pending_per_key", "1")],
    )
    .await;
    stubs
        .admin
        .ban_key(pb::BanKeyRequest { queue: q(), key: "banned".into(), duration: None })
        .await
        .unwrap();
    let results =
        stubs.push(["a", "a", "a", "banned"].map(|key| event(key, "")).into()).await.unwrap();
    let errors: Vec<_> = results
        .iter()
        .map(|it| it.error.as_ref().map(|error| (error.code(), error.retry_after.is_some())))
        .collect();
    use pb::ErrorCode::{BehindRefused, KeyBanned, KeyFull};
    assert_eq!(
        errors,
        [None, Some((KeyFull, true)), Some((BehindRefused, true)), Some((KeyBanned, false))]
    );
    let full = stubs.push(["b", "c", "d", "e"].map(|key| event(key, "")).into()).await.unwrap_err();
    assert_eq!(cause(&full), (Code::ResourceExhausted, "QUEUE_FULL".into(), true));
}

#[tokio::test]
async fn push_whose_events_are_nearly_all_refused_gets_its_answer() {
    let server = Embedded::start().await;
    let mut stubs =
        Stubs::with_queue(server.channel().await, &[("max_pending_per_key", "1")]).await;
    let results = stubs.push(vec![event("a", ""); BATCH_EVENTS]).await.unwrap();
    assert_eq!(results.iter().filter(|it| it.error.is_some()).count(), BATCH_EVENTS - 1);
}

#[tokio::test]
async fn answers_fit_a_client_with_default_limits() {
    let server = Embedded::start().await;
    let mut stubs = Stubs::with_queue(server.channel().await, &[]).await;
    stubs
        .push((0..12).map(|n| event(&format!("k{}", n % 4), vec![n; PAYLOAD_BYTES])).collect())
        .await
        .unwrap();
    let peeked = stubs
        .admin
        .peek(pb::PeekRequest { queue: q(), ..Default::default() })
        .await
        .unwrap()
        .into_inner();
    assert!(!peeked.events.is_empty() && !peeked.next_page_token.is_empty());
    let mut seen = BTreeSet::new();
    while seen.len() < 12 {
        let leases = stubs.pull(100).await;
        seen.extend(leases.iter().flat_map(|lease| &lease.events).map(|event| event.payload[0]));
        assert!(!leases.is_empty());
        stubs
            .ack(leases.iter().map(|lease| ack(lease, lease.events.len())).collect())
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn lists_go_through_everything_page_by_page() {
    let server = Embedded::start().await;
    let mut stubs = Stubs::with_queue(server.channel().await, &[("on_exhausted", "skip")]).await;
    let events = (1..=9).flat_map(|depth| (0..depth).map(move |_| event(&format!("k{depth}"), "")));
    stubs.push(events.collect()).await.unwrap();
    let pull =
        pb::PullRequest { queue: q(), worker: "w".into(), max_keys: 9, ..Default::default() };
    let leases = stubs.worker.pull(pull).await.unwrap().into_inner().leases;
    stubs
        .nack(leases.iter().map(|lease| pb::Nack { no_retry: true, ..nack(lease) }).collect())
        .await;

    macro_rules! count {
        ($call:ident, $request:ident, $list:ident) => {{
            let (mut all, mut page_token) = (BTreeSet::new(), String::new());
            loop {
                let request =
                    pb::$request { queue: q(), page_size: 2, page_token, ..Default::default() };
                let page = stubs.admin.$call(request).await.unwrap().into_inner();
                assert!(
                    page.$list.len() <= 2
                        && page.$list.iter().all(|it| all.insert(format!("{it:?}")))
                );
                page_token = page.next_page_token;
                if page_token.is_empty() {
                    break all.len();
                }
            }
        }};
    }
    assert_eq!(count!(peek, PeekRequest, events), 36);
    assert_eq!(count!(list_keys, ListKeysRequest, keys), 8);
    assert_eq!(count!(list_assignments, ListAssignmentsRequest, assignments), 9);
    assert_eq!(count!(list_dead_letters, ListDeadLettersRequest, dead_letters), 9);

    let deepest = pb::ListKeysRequest {
        queue: q(),
        order: pb::KeyOrder::Depth.into(),
        page_size: 2,
        ..Default::default()
    };
    let deepest = stubs.admin.list_keys(deepest).await.unwrap().into_inner().keys;
    assert_eq!(deepest.iter().map(|key| key.key.as_str()).collect::<Vec<_>>(), ["k9", "k8"]);
    for page_token in [u64::MAX.to_string(), u32::MAX.to_string()] {
        stubs
            .admin
            .peek(pb::PeekRequest {
                queue: q(),
                page_token: page_token.clone(),
                ..Default::default()
            })
            .await
            .unwrap();
        stubs
            .admin
            .list_workers(pb::ListWorkersRequest { queue: q(), page_token, page_size: 0 })
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn stream_that_is_dropped_loses_its_keys_with_no_operators_help() {
    let server = Embedded::start().await;
    let mut stubs = Stubs::with_queue(server.channel().await, &[("lease_timeout", "1h")]).await;
    stubs.push(vec![event("a", "1")]).await.unwrap();
    drop(OpenWorker::with_lease(server.channel().await, "q", None).await);
    let lease = eventually("the key to move", async || stubs.pull(1).await.pop()).await;
    assert_eq!(lease.events[0].attempt, 2);
}

#[tokio::test]
async fn push_stream_ends_at_a_refused_batch_and_stores_nothing_after_it() {
    let server = Embedded::start().await;
    let mut stubs = Stubs::with_queue(server.channel().await, &[]).await;
    let batch = |sequence, key: &str| pb::PushStreamRequest {
        shard: None,
        queue: q(),
        events: vec![event(key, "")],
        batch: Some(pb::BatchNumber { producer_id: vec![1; 16].into(), sequence, seen: 0 }),
        ..Default::default()
    };
    let batches =
        [batch(1, "a"), batch(1, "a"), batch(2, &"k".repeat(KEY_BYTES + 1)), batch(3, "a")];
    let mut answers =
        stubs.producer.push_stream(tokio_stream::iter(batches)).await.unwrap().into_inner();
    let mut seen = Vec::new();
    let status = loop {
        match within("an answer", answers.message()).await {
            Ok(answer) => {
                seen.push(answer.map(|it| (it.sequence, it.first_id, it.credit > 0)).unwrap())
            }
            Err(status) => break status,
        }
    };
    assert_eq!(
        (seen, status.code()),
        (vec![(0, 0, true), (1, 1, true), (1, 1, true)], Code::InvalidArgument)
    );
    assert_eq!(stubs.queue().await.pending, 1);
}

#[tokio::test]
async fn restart_keeps_acks_attempts_due_times_holds_dead_letters_and_settings() {
    for clean in [true, false] {
        let mut server = Process::start().await;
        let mut stubs = Stubs::with_queue(server.channel().await, &[("hold_retry", "off")]).await;
        let keys = ["acked", "backoff", "held", "dead", "leased"];
        let delayed = pb::Event { delay: seconds(3600), ..event("delayed", "") };
        stubs
            .push(keys.map(|key| event(key, key)).into_iter().chain([delayed]).collect())
            .await
            .unwrap();
        let [acked, backoff, held, dead, leased] = stubs.pull(9).await.try_into().unwrap();
        stubs.ack(vec![pb::Ack { state: Some("state".into()), ..ack(&acked, 1) }]).await.unwrap();
        stubs
            .nack(vec![
                pb::Nack { delay: seconds(3600), ..nack(&backoff) },
                pb::Nack { no_retry: true, ..nack(&held) },
                pb::Nack { no_retry: true, ..nack(&dead) },
            ])
            .await;
        stubs
            .admin
            .skip_key(pb::SkipKeyRequest { queue: q(), key: "dead".into(), id: None })
            .await
            .unwrap();

        if clean {
            assert!(server.terminate().await.success());
        }
        server.restart().await;
        let mut stubs = Stubs::new(server.channel().await);
        use pb::KeyStatus::{Backoff, Delayed, Empty, Held};
        for (key, status, failures) in [
            ("acked", Empty, 0),
            ("backoff", Backoff, 1),
            ("held", Held, 1),
            ("delayed", Delayed, 0),
        ] {
            let key = stubs.key(key).await;
            assert_eq!((key.status(), key.failures), (status, failures), "{key:?}");
            assert!(key.wait.is_none_or(|wait| (3000..=3600).contains(&wait.seconds)));
        }
        assert_eq!(
            (stubs.key("acked").await.state, stubs.queue().await.settings["hold_retry"].as_str()),
            ("state".into(), "off")
        );
        // A pulled lease outlasts the restart.
        assert!(stubs.ack(vec![ack(&leased, 1)]).await.unwrap().is_empty());

        let selection = Some(pb::DeadLetterSelection { which: Some(Which::All(true)) });
        stubs
            .admin
            .redrive_dead_letters(pb::RedriveDeadLettersRequest { queue: q(), selection })
            .await
            .unwrap();
        let again = stubs.pull(9).await;
        assert_eq!(
            again.iter().map(|lease| &lease.events[0].payload).collect::<Vec<_>>(),
            ["dead"]
        );
        assert!(again[0].token > leased.token && again[0].events[0].attempt == 1);
        assert_eq!(stubs.queue().await.counters.unwrap().sweep_wakes, 0);
    }
}

/// A `Work` stream whose hello asks for no option.
struct BasicWorker {
    requests: mpsc::UnboundedSender<pb::WorkRequest>,
    responses: Streaming<pb::WorkResponse>,
    grace: Duration,
}

impl BasicWorker {
    async fn join(stubs: &mut Stubs, concurrency: u32) -> Self {
        let (requests, outgoing) = mpsc::unbounded_channel();
        let hello = Some(pb::Hello { queue: q(), concurrency, ..Default::default() });
        requests.send(pb::WorkRequest { hello, ..Default::default() }).unwrap();
        let stream = stubs.worker.work(UnboundedReceiverStream::new(outgoing)).await.unwrap();
        let mut worker = Self { requests, responses: stream.into_inner(), grace: Duration::ZERO };
        let first = worker.next().await;
        assert_eq!(first.leases, []);
        worker.grace = first.grace.unwrap().try_into().unwrap();
        worker
    }

    async fn next(&mut self) -> pb::WorkResponse {
        within("a response", self.responses.message()).await.unwrap().unwrap()
    }
}

#[tokio::test]
async fn worker_without_options_gets_one_event_for_each_free_handler_and_nothing_else() {
    for shards in ["1", "4"] {
        let server = Embedded::start().await;

        let settings = [("shards", shards), ("lease_timeout", "1h")];
        let mut stubs = Stubs::with_queue(server.channel().await, &settings).await;
        let keys = (0..20).map(|key| format!("k{key}")).chain(vec!["hot".into(); 100]);
        stubs.push(keys.map(|key| event(&key, "")).collect()).await.unwrap();

        let mut worker = BasicWorker::join(&mut stubs, 3).await;
        assert_eq!(worker.grace, Duration::from_secs(5));
        // It keeps its first two leases to the end. The other keys must not wait behind them.
        let (mut held, mut received) = (Vec::new(), 0);
        while received < 15 {
            let response = worker.next().await;
            assert!(response.recalled.is_empty() && response.lost.is_empty(), "{response:?}");
            held.extend(response.leases);
            assert!(held.len() <= 3, "{held:?}");
            if held.len() == 3 {
                let acks = vec![ack(&held.pop().unwrap(), 1)];
                worker.requests.send(pb::WorkRequest { acks, ..Default::default() }).unwrap();
                received += 1;
            }
        }
        // A pause recalls every lease of a worker that prefetches.
        stubs.admin.pause_queue(pb::PauseQueueRequest { queue: q() }).await.unwrap();
        stubs.admin.resume_queue(pb::ResumeQueueRequest { queue: q() }).await.unwrap();
        loop {
            for lease in &held {
                assert_eq!(
                    (lease.events.len(), lease.follows_id, lease.keep_running),
                    (1, 0, false)
                );
            }
            received += held.len();
            let acks = held.iter().map(|lease| ack(lease, 1)).collect();
            worker.requests.send(pb::WorkRequest { acks, ..Default::default() }).unwrap();
            if received == 120 {
                break;
            }
            let response = worker.next().await;
            assert!(response.recalled.is_empty() && response.leases.len() <= 3, "{response:?}");
            held = response.leases;
        }
    }
}

#[tokio::test]
async fn key_waits_for_the_grace_after_the_last_confirmed_heartbeat_even_if_its_lease_expired() {
    for shards in ["1", "4"] {
        let server = Embedded::start().await;
        let settings = [("shards", shards), ("lease_timeout", "1s")];
        let mut stubs = Stubs::with_queue(server.channel().await, &settings).await;
        stubs.push(vec![event("a", "")]).await.unwrap();
        let joined = Instant::now();
        let mut worker = BasicWorker::join(&mut stubs, 1).await;
        assert_eq!(worker.grace, Duration::from_secs(1));

        // These heartbeats renew nothing, like those of a worker whose lease is still on its way.
        let (mut confirmed_at, mut sequence, mut sent) = (joined, 0, VecDeque::new());
        loop {
            if sent.is_empty() {
                tokio::time::sleep(Duration::from_millis(50)).await;
                sequence += 1;
                sent.push_back(Instant::now());
                worker.requests.send(pb::WorkRequest { sequence, ..Default::default() }).unwrap();
            }
            let response = worker.next().await;
            if !response.lost.is_empty() {
                break;
            } else if response.confirmed == sequence {
                confirmed_at = sent.pop_front().unwrap();
            }
        }
        let grace = worker.grace;
        drop(worker);
        eventually("the key to move", async || stubs.pull(1).await.pop()).await;
        assert!(confirmed_at.elapsed() >= grace - Duration::from_millis(5));
    }
}

#[tokio::test]
async fn hello_with_a_batch_size_and_no_max_inbox_is_refused() {
    let server = Embedded::start().await;
    let mut stubs = Stubs::with_queue(server.channel().await, &[]).await;
    let batch = Some(pb::BatchSize { events: 10, keys: 10 });
    let hello = Some(pb::Hello { queue: q(), batch, ..Default::default() });
    let requests = tokio_stream::iter([pb::WorkRequest { hello, ..Default::default() }]);
    let status = stubs.worker.work(requests).await.unwrap_err();
    assert_eq!(status.code(), Code::InvalidArgument);
    assert!(status.message().contains("max_inbox"), "{status}");
}
