//! The acks that carry emitted events, as a scripted server sees them.

use keylane::{Bytes, ErrorKind, proto as pb};
use keylane_core::limits::{
    BATCH_EVENTS, EMITS, PAYLOAD_BYTES, REQUEST_BYTES, UNCONFIRMED_EMIT_BYTES,
};
use prost::Message;
use tonic::Status;

use super::{
    scripted::{ScriptedStream, lease},
    *,
};

fn emitted(ack: &pb::Ack) -> Vec<String> {
    ack.emit.iter().map(|emit| text(&pb::Event::decode(&*emit.event).unwrap().payload)).collect()
}

/// A lease on the events 1 to `count` of the key `a`.
fn long_lease(count: usize) -> pb::Lease {
    lease(1, &Vec::from_iter((1..=count).map(|id| format!("a{id}"))).join(" "))
}

async fn batch_worker() -> (ScriptedStream, Calls<Vec<Delivery>>, Running) {
    let (calls, handler) = Calls::new();
    let (script, worker) =
        ScriptedStream::with(|it| Running::start(it, |it| it.run_batches(1000, handler))).await;
    (script, calls, worker)
}

#[tokio::test]
async fn batch_has_one_ack_with_what_its_acked_events_emit_in_their_order() {
    let (mut script, mut calls, _worker) = batch_worker().await;
    script.grant([lease(1, "a1 a2 a3 a4")]);
    let call = calls.next().await;
    for event in call.given.iter().rev() {
        event.emit("next", "k", event.payload().clone()).unwrap();
    }
    call.given[2].fail("bad row");
    call.ack();
    let request = script.next().await;
    assert_eq!((request.acks.len(), request.acks[0].through_id, request.nacks[0].id), (1, 2, 3));
    assert_eq!(emitted(&request.acks[0]), ["a1", "a2"]);
}

#[tokio::test]
async fn acks_that_emit_are_repeated_on_a_new_stream_as_they_were() {
    let (client, mut streams) = ScriptedStream::listen();
    let (mut calls, _worker) = Calls::of(client.worker(QUEUE));
    let first_response =
        pb::WorkResponse { grace: ms(600_000).try_into().ok(), ..Default::default() };
    let mut script = ScriptedStream::accept(&mut streams, first_response.clone()).await;
    script.grant([lease(1, "a1 a2 a3 a4 a5")]);
    let mut sent = Vec::new();
    for name in ["a1", "a2", "a3"] {
        let call = calls.expect(name).await;
        call.given.emit("next", "k", name).unwrap();
        call.given.set_state(name).unwrap();
        call.ack();
        sent.push(script.next().await);
    }
    script.send(pb::WorkResponse { confirmed: sent[0].sequence, ..Default::default() });
    let running = calls.expect("a4").await;
    drop(script);

    let mut script = ScriptedStream::accept(&mut streams, first_response).await;
    let repeated = script.next().await.acks;
    assert_eq!(repeated, [sent[1].acks[0].clone(), sent[2].acks[0].clone()]);
    assert_eq!(repeated.iter().map(emitted).collect::<Vec<_>>(), [["a2"], ["a3"]]);
    running.given.emit("next", "k", "a4").unwrap();
    running.ack();
    assert_eq!(emitted(&script.next().await.acks[0]), ["a4"]);
}

#[tokio::test]
async fn large_batch_is_split_with_each_state_and_cancel_in_its_own_ack_and_the_nack_last() {
    let (mut script, mut calls, _worker) = batch_worker().await;
    script.grant([long_lease(21)]);
    let (call, payload) = (calls.next().await, Bytes::from(vec![0; PAYLOAD_BYTES]));
    for event in &call.given {
        event.emit("next", "k", payload.clone()).unwrap();
        event.set_state(event.id().to_string()).unwrap();
        event.cancel_timer(event.id().to_string()).unwrap();
    }
    call.given[20].fail("bad row");
    call.ack();
    let mut acks = Vec::new();
    loop {
        let request = script.next().await;
        assert!(request.encoded_len() <= REQUEST_BYTES);
        acks.extend(request.acks);
        if !request.nacks.is_empty() {
            break;
        }
    }
    assert_eq!(acks.len(), 20);
    for (id, ack) in (1..).zip(acks) {
        assert_eq!((ack.through_id, ack.emit.len()), (id, 1));
        assert_eq!(text(&ack.state.unwrap()), id.to_string());
        assert_eq!(ack.cancel_timers, [id.to_string()]);
    }
}

#[tokio::test]
async fn no_request_emits_more_events_than_the_server_allows() {
    let (mut script, mut calls, _worker) = batch_worker().await;
    let events = BATCH_EVENTS / EMITS + 1;
    script.grant([long_lease(events)]);
    let call = calls.next().await;
    for event in &call.given {
        (0..EMITS).for_each(|_| event.emit("n", "", "").unwrap());
    }
    call.ack();
    let mut total = 0;
    while total < events * EMITS {
        let count: usize = script.next().await.acks.iter().map(|ack| ack.emit.len()).sum();
        assert!(count <= BATCH_EVENTS);
        total += count;
    }
    assert_eq!(total, events * EMITS);
}

#[tokio::test]
async fn no_handler_starts_while_too_much_is_unconfirmed() {
    for is_lost in [false, true] {
        let (mut script, (mut calls, _worker)) = ScriptedStream::with(Calls::of).await;
        script.grant([long_lease(UNCONFIRMED_EMIT_BYTES / PAYLOAD_BYTES)]);
        let mut confirmed = 0;
        for _ in 0..UNCONFIRMED_EMIT_BYTES / PAYLOAD_BYTES {
            let call = calls.next().await;
            call.given.emit("next", "k", vec![0; PAYLOAD_BYTES]).unwrap();
            call.ack();
            confirmed = script.next().await.sequence;
        }
        script.grant([lease(2, "b1")]);
        // The worker answers a lost token, which shows that it has read the lease.
        script.send(pb::WorkResponse { lost: vec![99], ..Default::default() });
        script.next().await;
        assert!(calls.0.is_empty());

        script.send(match is_lost {
            true => pb::WorkResponse { lost: vec![1], ..Default::default() },
            false => pb::WorkResponse { confirmed, ..Default::default() },
        });
        calls.expect("b1").await.ack();
    }
}

#[tokio::test]
async fn refused_ack_stops_the_worker_with_the_servers_error_even_in_a_drain() {
    for (status, kind, drains) in [
        (Status::permission_denied("no right to push"), ErrorKind::Forbidden, false),
        (Status::permission_denied("no right to push"), ErrorKind::Forbidden, true),
        (Status::invalid_argument("a bad event"), ErrorKind::Invalid, false),
    ] {
        let (mut script, (mut calls, worker)) = ScriptedStream::with(Calls::of).await;
        script.grant([lease(1, "a1")]);
        let call = calls.expect("a1").await;
        if drains {
            worker.stop.drain();
            assert!(script.next().await.drain);
        }
        call.given.emit("next", "k", "").unwrap();
        call.ack();
        assert_eq!(script.next().await.acks[0].emit.len(), 1);
        script.refuse(status.clone());
        let error = worker.ended().await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(status.message()), "{error:?}");
    }
}
