//! Timers and schedules, over several shards.

use std::time::Duration;

use keylane::proto::{self as pb, timer::When};
use prost_types::Timestamp;

use super::{QUEUE, event, keys_of, sharded};

pub fn timed(key: &str, name: &str, after: Duration) -> pb::Event {
    let when = Some(When::After(after.try_into().unwrap()));
    pb::Event { timer: Some(pb::Timer { name: name.into(), when }), ..event(key, name) }
}

pub fn schedule(name: &str, cron: &str, key: &str) -> pb::CreateScheduleRequest {
    let schedule = pb::Schedule {
        name: name.into(),
        cron: cron.into(),
        key: key.into(),
        ..Default::default()
    };
    pb::CreateScheduleRequest { queue: QUEUE.into(), schedule: Some(schedule) }
}

const DAY: Duration = Duration::from_secs(86_400);

#[tokio::test]
async fn timers_are_listed_and_cancelled_after_a_restart() {
    let (mut server, calls) = sharded(4, &[]).await;
    let events = (0..30).map(|n| timed(&format!("k{}", n % 10), &format!("t{}", n / 10), DAY));
    let results = calls.try_push(events.collect()).await.unwrap();
    server.restart().await;
    let list = async |key: Option<&str>| -> Vec<pb::StoredTimer> {
        let request = pb::ListTimersRequest {
            queue: QUEUE.into(),
            key: key.map(Into::into),
            ..Default::default()
        };
        calls.list_one_by_one(request).await
    };
    let mut ids: Vec<_> = list(None).await.iter().map(|timer| timer.id).collect();
    ids.sort_by_key(|id| results.iter().position(|it| it.id == *id));
    assert_eq!(ids, results.iter().map(|it| it.id).collect::<Vec<_>>());
    for expected in [true, false] {
        assert_eq!(calls.admin.cancel_timer(QUEUE, "k7", "t1").await.unwrap(), expected);
    }
    let mut names: Vec<_> = list(Some("k7")).await.into_iter().map(|timer| timer.name).collect();
    names.sort();
    assert_eq!(names, ["t0", "t2"]);
    let queue = calls.admin.queue(QUEUE).await.unwrap();
    assert_eq!((queue.timers, queue.pending), (29, 0));
}

#[tokio::test]
async fn invalid_timer_is_refused_with_its_cause() {
    let (_server, calls) = sharded(2, &[]).await;
    let with =
        |when| pb::Event { timer: Some(pb::Timer { name: String::new(), when }), ..event("a", "") };
    for (event, cause) in [
        (with(None), "set `after` or `at`"),
        (with(Some(When::At(Timestamp { seconds: i64::MAX, nanos: 0 }))), "ten years"),
        (with(Some(When::At(Timestamp { seconds: 0, nanos: -1 }))), "out of range"),
        (with(Some(When::After(prost_types::Duration { seconds: -1, nanos: 0 }))), "out of range"),
        (timed("", "t", DAY), "no key"),
        (timed("a", &"t".repeat(257), DAY), "the limit is 256"),
        (pb::Event { delay: DAY.try_into().ok(), ..timed("a", "", DAY) }, "a timer and a delay"),
        (pb::Event { dead_reason: "bad".into(), ..timed("a", "", DAY) }, "dead_reason"),
    ] {
        let refusal = calls.try_push(vec![event]).await.unwrap_err();
        assert!(refusal.message().contains(cause), "{refusal}");
    }
    calls
        .try_push(vec![with(Some(When::At(Timestamp { seconds: i64::MIN, nanos: 0 })))])
        .await
        .unwrap();
    assert_eq!(calls.hold(1).await[0].key, "a");
}

#[tokio::test]
async fn schedules_name_is_unique_over_all_shards() {
    let (_server, calls) = sharded(4, &[]).await;
    let [first, other] = [1, 2].map(|shard| keys_of(shard, 4).next().unwrap());
    for _ in 0..2 {
        let created = calls.admin.call(schedule("tick", "* * * * * *", &first)).await.unwrap();
        assert!(created.schedule.is_some_and(|it| it.time_zone == "UTC" && it.next_time.is_some()));
    }
    for (request, cause) in [
        (schedule("tick", "* * * * * *", &other), "another schedule"),
        (schedule("new", "0 0 30 2 *", "a"), "never occurs"),
        (schedule("new", "* * * * *", ""), "no key"),
        (schedule("", "* * * * *", "a"), "no name"),
    ] {
        let refusal = calls.admin.call(request).await.unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
    let event = calls.hold(1).await.remove(0).events.remove(0);
    assert_eq!((&*event.headers["keylane-schedule"], event.push_time.unwrap().nanos), ("tick", 0));
    for expected in [true, false] {
        assert_eq!(calls.admin.delete_schedule(QUEUE, "tick").await.unwrap(), expected);
    }
}
