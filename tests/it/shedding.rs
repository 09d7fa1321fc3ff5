//! The server's own limits: what is beyond them is refused, and work under way can still finish.

use std::num::NonZeroU32;

use futures_util::FutureExt;
use keylane::proto::{
    self as pb, producer_service_client::ProducerServiceClient,
    worker_service_client::WorkerServiceClient,
};
use keylane_core::limits;
use tokio_stream::StreamExt;
use tonic::{Code, Status, transport::Channel};
use tonic_types::StatusExt;

use crate::support::{
    Embedded,
    calls::{pull, push, push_of},
    eventually, within,
};

fn assert_shed(status: &Status, naming: &str) {
    assert_eq!(status.code(), Code::ResourceExhausted, "{status}");
    assert!(
        status.message().contains(naming) && status.get_details_retry_info().is_some(),
        "{status}"
    );
}

async fn ack(channel: &Channel, lease: pb::Lease) {
    let ack = pb::Ack {
        key: lease.key,
        token: lease.token,
        through_id: lease.events[0].id,
        ..Default::default()
    };
    let request = pb::AckRequest { queue: "q".into(), acks: vec![ack] };
    assert!(
        WorkerServiceClient::new(channel.clone())
            .ack(request)
            .await
            .unwrap()
            .into_inner()
            .stale
            .is_empty()
    );
}

#[tokio::test]
async fn calls_beyond_the_rate_are_refused_but_acks_are_not() {
    let mut server = Embedded::start().await;
    push(&server.channel().await, "q", &["a"]).await.unwrap();
    server.config.max_call_rate = NonZeroU32::new(1);
    server.restart().await;
    let channel = server.channel().await;
    let lease = pull(&channel, "q", "").await;

    let refusal = eventually("a refusal", async || push(&channel, "q", &["b"]).await.err()).await;
    assert_shed(&refusal, "--max-call-rate");
    ack(&channel, lease).await;
    eventually("the next turn", async || push(&channel, "q", &["b"]).await.ok()).await;
}

#[tokio::test]
async fn calls_beyond_those_waiting_are_refused_but_acks_are_not() {
    let server = Embedded::start_with(|config| config.max_calls = 1).await;
    let channel = server.channel().await;
    push(&channel, "q", &["a"]).await.unwrap();
    let lease = pull(&channel, "q", "").await;

    // Of two pulls that would wait, one is let in.
    let wait = Some(prost_types::Duration { seconds: 120, nanos: 0 });
    let request = pb::PullRequest { queue: "q".into(), wait, ..Default::default() };
    let pulls = [(); 2].map(|()| {
        async { WorkerServiceClient::new(channel.clone()).pull(request.clone()).await }.boxed()
    });
    let (refused, _, waiting) = within("a refusal", futures_util::future::select_all(pulls)).await;
    assert_shed(&refused.unwrap_err(), "--max-calls");
    ack(&channel, lease).await;

    drop(waiting);
    eventually("room for a call", async || push(&channel, "q", &["a"]).await.ok()).await;
}

#[tokio::test]
async fn large_requests_are_shed_while_their_memory_is_used_up() {
    let server = Embedded::start().await;
    let channel = server.channel().await;
    let event = pb::Event { payload: vec![0; limits::PAYLOAD_BYTES].into(), ..Default::default() };
    let large =
        |events| pb::PushRequest { events: vec![event.clone(); events], ..push_of("q", &[]) };

    // Uploads that stall just before their end, together more than the memory for requests.
    let mut stalled = tokio::task::JoinSet::new();
    for _ in 0..=limits::WAITING_REQUEST_BYTES / (15 * limits::MIB) {
        let mut grpc = tonic::client::Grpc::new(server.channel().await);
        let messages = tokio_stream::once(large(15)).chain(tokio_stream::pending());
        stalled.spawn(async move {
            grpc.ready().await.unwrap();
            let path = "/keylane.v1.ProducerService/Push".parse().unwrap();
            let codec = tonic_prost::ProstCodec::<_, pb::PushResponse>::default();
            grpc.client_streaming(tonic::Request::new(messages), path, codec).await
        });
    }
    let first_to_end = within("a refusal", stalled.join_next()).await.unwrap().unwrap();
    assert_shed(&first_to_end.unwrap_err(), "large requests");
    push(&channel, "q", &["small"]).await.unwrap();

    drop(stalled);
    let mut producer = ProducerServiceClient::new(channel);
    eventually("the memory to come back", async || producer.push(large(2)).await.ok()).await;
}
