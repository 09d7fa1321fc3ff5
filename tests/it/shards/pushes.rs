//! A push that spans shards is split, and is answered as if it had not been.

use std::{collections::BTreeSet, time::Duration};

use keylane::proto::{self as pb, ErrorCode, producer_service_client::ProducerServiceClient};
use tonic::{Code, Status};

use super::{Calls, QUEUE, ack_of, event, keys_of, shard_of, sharded};
use crate::support::within;

pub(super) fn batch(
    sequence: u64,
    events: Vec<pb::Event>,
    shard: Option<(u32, u32)>,
) -> pb::PushStreamRequest {
    let batch = Some(pb::BatchNumber { producer_id: vec![7; 16].into(), sequence, seen: 0 });
    let shard = shard.map(|(index, count)| pb::ShardChoice { index, count });
    pb::PushStreamRequest { queue: QUEUE.into(), events, acks: 0, batch, shard }
}

pub(super) async fn stream(
    calls: &Calls,
    batches: Vec<pb::PushStreamRequest>,
) -> Result<Vec<pb::PushStreamResponse>, Status> {
    let mut service = ProducerServiceClient::new(calls.channel.clone());
    let mut responses = service.push_stream(tokio_stream::iter(batches)).await?.into_inner();
    let mut answers = Vec::new();
    while let Some(answer) = within("an answer", responses.message()).await? {
        answers.push(answer);
    }
    Ok(answers.split_off(1))
}

/// How many of the ids are from each shard.
fn spread(ids: impl IntoIterator<Item = u64>, shards: usize) -> Vec<usize> {
    let mut counts = vec![0; shards];
    ids.into_iter().for_each(|id| counts[id as usize % shards] += 1);
    counts
}

#[tokio::test]
async fn each_key_keeps_its_order_and_each_result_its_place() {
    let (_server, calls) = sharded(5, &[]).await;
    let keys: Vec<_> = (0..3000).map(|at| format!("k{}", at % 70)).collect();
    let ids = calls.push(&keys).await;
    assert_eq!(ids.iter().collect::<BTreeSet<_>>().len(), ids.len());
    let lanes = calls.drain().await;
    assert_eq!(lanes.len(), 70);
    for (key, events) in lanes {
        let expected = (0..keys.len())
            .filter(|at| keys[*at] == key)
            .map(|at| (ids[at], at.to_string().into()));
        assert!(events.iter().map(|it| (it.id, it.payload.clone())).eq(expected), "{key}");
        assert!(events.is_sorted_by_key(|it| it.id));
        assert!(events.iter().all(|it| it.id % 5 == u64::from(shard_of(&key, 5))));
    }
}

#[tokio::test]
async fn events_without_a_key_spread_evenly_and_still_find_their_duplicates() {
    let (_server, calls) = sharded(4, &[]).await;
    assert_eq!(spread(calls.push([""; 400]).await, 4), [100; 4]);
    let named = |at| pb::Event { dedup_id: format!("d{at}"), ..event("", at) };
    let first = calls.try_push((0..400).map(named).collect()).await.unwrap();
    assert!(spread(first.iter().map(|it| it.id), 4).iter().all(|count| (80..120).contains(count)));
    let again = calls.try_push((0..400).rev().map(named).collect()).await.unwrap();
    assert!(
        again
            .iter()
            .rev()
            .zip(&first)
            .all(|(again, first)| again.duplicate && again.id == first.id)
    );
    assert_eq!(calls.drain().await[""].len(), 800);
}

#[tokio::test]
async fn a_full_shard_refuses_only_its_own_events() {
    let (_server, calls) = sharded(2, &[("max_pending", "3")]).await;
    let (full, free) = (keys_of(0, 2).next().unwrap(), keys_of(1, 2).next().unwrap());
    calls.push([&full; 3]).await;
    let results = calls.try_push(vec![event(&full, 1), event(&free, 2)]).await.unwrap();
    let refusal = results[0].error.as_ref().unwrap();
    assert_eq!((refusal.code(), refusal.retry_after.is_some()), (ErrorCode::QueueFull, true));
    assert!(results[1].id > 0 && results[1].error.is_none());
    let alone = calls.try_push(vec![event(&full, 1)]).await.unwrap_err();
    assert_eq!(alone.code(), Code::ResourceExhausted);

    let answers =
        stream(&calls, vec![batch(1, vec![event(&free, 3), event(&full, 4)], None)]).await.unwrap();
    let codes =
        answers[0].exceptions.iter().map(|it| Some(it.result.as_ref()?.error.as_ref()?.code()));
    assert!(codes.eq([None, Some(ErrorCode::QueueFull)]));
}

#[tokio::test]
async fn an_invalid_event_keeps_the_whole_push_out() {
    let (_server, calls) = sharded(4, &[]).await;
    let mut events: Vec<_> = (0..20).map(|at| event(&format!("k{at}"), at)).collect();
    events.push(event(&"x".repeat(2000), 0));
    let unary = calls.try_push(events.clone()).await.unwrap_err();
    let streamed = stream(&calls, vec![batch(1, events, None)]).await.unwrap_err();
    for refusal in [unary, streamed, calls.try_push(Vec::new()).await.unwrap_err()] {
        assert_eq!(refusal.code(), Code::InvalidArgument);
        assert!(
            refusal.message().starts_with("event 20 ") || refusal.message().contains("no events")
        );
    }
    assert_eq!(calls.admin.queue(QUEUE).await.unwrap().pending, 0);
}

#[tokio::test]
async fn split_batches_that_are_sent_again_are_stored_once() {
    let (mut server, calls) = sharded(4, &[]).await;
    // Most batches have nothing for most shards.
    let batches: Vec<_> = (1..=10)
        .map(|at| batch(at, vec![event(&format!("k{at}"), at), event("", at)], None))
        .collect();
    let first = stream(&calls, batches.clone()).await.unwrap();
    server.restart().await;
    let calls = Calls::to(server.address()).await;
    assert_eq!(stream(&calls, batches).await.unwrap(), first);
    let told = first.iter().flat_map(|it| &it.exceptions).map(|it| it.result.as_ref().unwrap().id);
    let delivered: BTreeSet<_> =
        calls.drain().await.into_values().flatten().map(|it| it.id).collect();
    assert_eq!((delivered.len(), delivered), (20, told.collect()));
}

#[tokio::test]
async fn no_client_can_put_a_key_on_a_second_shard() {
    let (_server, calls) = sharded(3, &[]).await;
    let events: Vec<_> = keys_of(2, 3).take(3).map(|key| event(&key, 0)).collect();
    for (shard, code) in [
        ((1, 3), Code::InvalidArgument),
        ((3, 3), Code::InvalidArgument),
        ((2, 4), Code::FailedPrecondition),
        ((0, 0), Code::FailedPrecondition),
    ] {
        let refusal =
            stream(&calls, vec![batch(1, events.clone(), Some(shard))]).await.unwrap_err();
        assert_eq!(refusal.code(), code, "{shard:?}");
    }
    let answer = &stream(&calls, vec![batch(1, events, Some((2, 3)))]).await.unwrap()[0];
    let ids: BTreeSet<_> = calls.drain().await.into_values().flatten().map(|it| it.id).collect();
    assert_eq!(ids, (0..3).map(|at| answer.first_id + at * u64::from(answer.id_step)).collect());
}

#[tokio::test]
async fn a_stream_cannot_reach_a_later_queue_by_the_routes_of_an_earlier() {
    let (_server, calls) = sharded(2, &[]).await;
    let (batches, unsent) = tokio::sync::mpsc::unbounded_channel();
    let mut service = ProducerServiceClient::new(calls.channel.clone());
    let unsent = tokio_stream::wrappers::UnboundedReceiverStream::new(unsent);
    let mut answers = service.push_stream(unsent).await.unwrap().into_inner();
    batches.send(batch(1, vec![event("a", 1)], None)).unwrap();
    while answers.message().await.unwrap().unwrap().sequence == 0 {}
    calls.admin.delete_queue(QUEUE).await.unwrap();
    calls.create(3, &[]).await;
    batches
        .send(pb::PushStreamRequest {
            ..batch(1, (0..9).map(|at| event(&at.to_string(), at)).collect(), None)
        })
        .unwrap();
    assert_eq!(answers.message().await.unwrap_err().code(), Code::FailedPrecondition);
    assert_eq!(calls.admin.queue(QUEUE).await.unwrap().pending, 0);
}

#[tokio::test]
async fn ids_and_tokens_rise_when_a_queue_is_made_again_with_other_shards() {
    let (mut server, mut calls) = sharded(1, &[]).await;
    let (mut highest_id, mut highest_token) = (0, 0);
    for (round, shards) in [7, 2, 1, 1, 5, 1, 7].into_iter().enumerate() {
        let ids = calls.push((0..200).map(|at| at % 40)).await;
        let leases = calls.pull(40, Duration::ZERO).await;
        let tokens: BTreeSet<_> = leases.iter().map(|lease| lease.token).collect();
        assert!(
            *ids.iter().min().unwrap() > highest_id && *tokens.first().unwrap() > highest_token
        );
        assert_eq!(tokens.len(), 40);
        (highest_id, highest_token) = (*ids.iter().max().unwrap(), *tokens.last().unwrap());
        calls.admin.delete_queue(QUEUE).await.unwrap();
        if round % 3 == 1 {
            server.restart().await;
            calls = Calls::to(server.address()).await;
        }
        calls.create(shards, &[]).await;
        assert_eq!(calls.ack(leases.iter().map(ack_of).collect()).await, Vec::from_iter(0..40));
    }
    assert!(highest_id < 10_000 && highest_token < 1 << 32, "{highest_id} {highest_token}");
}

#[tokio::test]
async fn the_streams_to_a_queues_shards_divide_their_credit() {
    for (shards, credit) in [(1, 16), (2, 8), (4, 4), (9, 4)] {
        let (_server, calls) = sharded(shards, &[]).await;
        let key = keys_of(0, shards).next().unwrap();
        let sorted = batch(1, vec![event(&key, "")], Some((0, shards)));
        assert_eq!(stream(&calls, vec![sorted]).await.unwrap()[0].credit, credit);
    }
}

#[tokio::test]
async fn the_sdk_gives_each_result_its_place_across_shards_and_batches() {
    let (server, calls) = sharded(5, &[]).await;
    let client = keylane::Client::connect(server.address()).await.unwrap();
    let producer = client.producer(QUEUE).batch_events(3).build();
    let events = (0..600).map(|at| keylane::Event::new(format!("k{}", at % 70), at.to_string()));
    let results = within("the results", producer.send_batch(events).await.unwrap()).await;
    let stored: Vec<_> = calls.drain().await.into_values().flatten().collect();
    assert_eq!((results.len(), stored.len()), (600, 600));
    for event in stored {
        let at: usize = str::from_utf8(&event.payload).unwrap().parse().unwrap();
        assert_eq!(results[at].as_ref().unwrap().id, event.id);
    }
}
