//! Sending timers, cancelling them from producers and handlers, and schedules.

use std::time::{SystemTime, UNIX_EPOCH};

use keylane::{ErrorKind, Timer, admin::Schedule, proto as pb};

use super::{
    relay::Relay,
    scripted::{ScriptedStream, lease},
    *,
};

const HOUR: Duration = Duration::from_secs(3600);

fn reminder(name: &str, wait: Duration) -> Event {
    event(name).timer(Timer::after(wait).name("remind"))
}

async fn timer_count(admin: &Admin) -> usize {
    admin.timers(QUEUE, None).all().await.unwrap().len()
}

#[tokio::test]
async fn timer_blocks_nothing_and_is_replaced_by_name() {
    let setup = Setup::new(&[]).await;
    let producer = setup.client.producer(QUEUE).build();
    let (mut calls, _worker) = Calls::of(setup.client.worker(QUEUE));
    let due = SystemTime::now() + HOUR;
    let sent = producer.send(event("a1").timer(Timer::at(due).name("remind"))).await.unwrap();
    let id = sent.await.unwrap().id;
    setup.push("a2").await;
    calls.expect("a2").await.ack();
    let timer = setup.admin.timers(QUEUE, Some("a")).all().await.unwrap().remove(0);
    assert_eq!((timer.name.as_str(), timer.id), ("remind", id));
    let listed = SystemTime::try_from(timer.due_time.unwrap()).unwrap();
    assert!(due - ms(1000) < listed && listed < due + ms(1000));

    producer.send(reminder("a3", ms(1))).await.unwrap();
    calls.expect("a3").await.ack();
    producer.send(event("a4").timer(Timer::at(UNIX_EPOCH - HOUR))).await.unwrap();
    calls.expect("a4").await.ack();
    assert_eq!(setup.emptied().await.timers, 0);
}

#[test]
fn invalid_timer_is_refused_before_it_is_sent() {
    let eleven_years = 11 * 365 * 24 * HOUR;
    let with = |timer| event("a1").timer(timer);
    for (event, words) in [
        (with(Timer::after(Duration::MAX)), "ten years"),
        (with(Timer::at(SystemTime::now() + eleven_years)), "ten years"),
        (with(Timer::after(HOUR).name("n".repeat(257))), "257 bytes"),
        (Event::new("", "1").timer(Timer::after(HOUR).name("n")), "empty key"),
        (reminder("a1", HOUR).delay(HOUR), "delay"),
        (reminder("a1", HOUR).dead_reason("bad"), "dead reason"),
    ] {
        let error = event.check().unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error}");
    }
    Event::new("", "1").timer(Timer::after(HOUR)).check().unwrap();
}

#[tokio::test]
async fn producers_cancel_follows_its_sends_and_leaves_their_errors() {
    let setup = Setup::new(&[]).await;
    setup.admin.ban_key(QUEUE, "b", None).await.unwrap();
    let producer = setup.client.producer(QUEUE).linger(HOUR).build();
    producer.send_batch([reminder("a1", HOUR), event("b1")]).await.unwrap();
    assert!(within("the cancel", producer.cancel_timer("a", "remind")).await.unwrap());
    assert!(!producer.cancel_timer("a", "remind").await.unwrap());
    assert_eq!(producer.cancel_timer("a", "").await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(timer_count(&setup.admin).await, 0);
    assert_eq!(producer.close().await.unwrap_err().kind(), ErrorKind::KeyBanned);
}

#[tokio::test]
async fn handler_cancels_a_timer_that_is_already_due_but_only_if_it_succeeds() {
    let setup = Setup::new(&[]).await;
    let producer = setup.client.producer(QUEUE).build();
    producer.send_batch([event("a1"), reminder("a2", Duration::ZERO)]).await.unwrap();
    eventually("the timer", async || (setup.stored("a").await.len() == 2).then_some(())).await;
    let (mut calls, _worker) = Calls::of(setup.client.worker(QUEUE));
    let call = calls.expect("a1").await;
    call.given.cancel_timer("remind").unwrap();
    call.fail(Failure::new("not yet").retry_in(ms(1)));

    let call = calls.expect("a1").await;
    assert_eq!(setup.stored("a").await, ["a1", "a2"]);
    call.given.cancel_timer("remind").unwrap();
    call.ack();
    setup.emptied().await;
    assert!(calls.0.is_empty());
}

#[tokio::test]
async fn cancel_is_resent_after_a_reconnect() {
    let setup = Setup::new(&runs::LONG_GRACE).await;
    let producer = setup.client.producer(QUEUE).build();
    producer.send_batch([reminder("a2", HOUR), event("a1")]).await.unwrap();
    let relay = Relay::to(setup.server.address()).await;
    let (mut calls, _worker) = Calls::of(relay.client.worker(QUEUE).concurrency(1));
    let call = calls.expect("a1").await;
    relay.stall();
    call.given.cancel_timer("remind").unwrap();
    call.ack();
    // This round trip gives the worker time to write its ack to the stalled connection.
    assert_eq!(timer_count(&setup.admin).await, 1);
    relay.cut();
    assert_eq!(setup.emptied().await.timers, 0);
    assert!(calls.0.is_empty());
}

#[tokio::test]
async fn batch_cancels_each_timer_of_its_acked_events_once() {
    let (mut calls, handler) = Calls::<Vec<Delivery>>::new();
    let (mut script, _worker) =
        ScriptedStream::with(|it| Running::start(it, |it| it.run_batches(9, handler))).await;
    script.grant([lease(1, "a1 a2 a3")]);
    let call = calls.next().await;
    for event in call.given.iter().rev() {
        event.cancel_timer("shared").unwrap();
        event.cancel_timer(text(event.payload())).unwrap();
    }
    assert!(call.given[0].cancel_timer("n".repeat(257)).is_err());
    call.given[2].fail("bad row");
    call.ack();
    let request = script.next().await;
    assert_eq!((request.acks[0].through_id, request.nacks[0].id), (2, 3));
    assert_eq!(request.acks[0].cancel_timers, ["a1", "a2", "shared"]);
}

#[tokio::test]
async fn next_event_of_a_key_waits_until_its_cancel_is_confirmed() {
    let (mut script, (mut calls, _worker)) =
        ScriptedStream::with(|worker| Calls::of(worker.concurrency(1))).await;
    script.grant([pb::Lease { keep_running: true, ..lease(1, "a1 a2 a3") }, lease(2, "b1")]);
    let call = calls.expect("a1").await;
    call.given.set_state("kept").unwrap();
    call.ack();
    let call = calls.expect("a2").await;
    call.given.cancel_timer("remind").unwrap();
    call.ack();
    let other = calls.expect("b1").await;
    let mut request = script.next().await;
    if request.acks[0].through_id == 1 {
        request = script.next().await;
    }
    assert_eq!(request.acks[0].cancel_timers, ["remind"]);
    assert_eq!(request.acks[0].state.as_deref(), Some(&b"kept"[..]));
    other.ack();
    script.next().await;
    assert!(calls.0.is_empty());

    script.send(pb::WorkResponse { confirmed: request.sequence, ..Default::default() });
    calls.expect("a3").await.ack();
    let ack = script.next().await.acks.remove(0);
    assert_eq!((ack.through_id, ack.cancel_timers.len()), (3, 0));
}

#[tokio::test]
async fn schedule_pushes_its_event_until_it_is_deleted() {
    let Setup { server: _server, client, admin } = Setup::new(&[]).await;
    let schedule = Schedule {
        name: "tick".into(),
        cron: "* * * * * *".into(),
        key: "a".into(),
        payload: "a1".into(),
        ..Default::default()
    };
    assert!(admin.create_schedule(QUEUE, schedule).await.unwrap().next_time.is_some());
    assert_eq!(admin.schedule(QUEUE, "tick").await.unwrap().unwrap().key, "a");
    assert_eq!(admin.schedule(QUEUE, "").await.unwrap(), None);
    let (mut calls, _worker) = Calls::of(client.worker(QUEUE));
    assert_eq!(calls.expect("a1").await.given.header("keylane-schedule"), Some("tick"));
    assert!(admin.delete_schedule(QUEUE, "tick").await.unwrap());
    assert!(!admin.delete_schedule(QUEUE, "tick").await.unwrap());
    assert_eq!(admin.schedules(QUEUE).all().await.unwrap(), []);
}
