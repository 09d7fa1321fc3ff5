//! The real binary keeps what it confirmed through a stop of either kind.

use keylane::admin::KeyStatus;
use keylane::proto as pb;

use super::{Calls, event, offline};
use crate::support::Process;

/// Leaves a key in each condition that must last, and settings that differ from the defaults.
pub async fn set_the_scene(calls: &Calls) {
    calls.admin.create_queue("q", &[("max_attempts", "7"), ("hold_retry", "off")]).await.unwrap();
    let texts = ["done:1", "retried:1", "retried:2", "backoff:1", "held:1", "skipped:1"];
    let mut events: Vec<_> = texts.map(event).into();
    let years = prost_types::Duration { seconds: 300_000_000, nanos: 0 };
    events.push(pb::Event { delay: Some(years), ..event("delayed:1") });
    calls.push_events(events).await.unwrap();
    calls.admin.skip_key("q", "skipped").await.unwrap();
    for lease in calls.pull().await {
        let (key, token, id) = (lease.key.clone(), lease.token, lease.events[0].id);
        let nack = pb::Nack { key, token, id, reason: "no".into(), ..Default::default() };
        let nacks = vec![match lease.key.as_str() {
            "retried" => pb::Nack { delay: Some(Default::default()), ..nack },
            "backoff" => pb::Nack { delay: Some(years), ..nack },
            "held" => pb::Nack { no_retry: true, ..nack },
            _ => {
                calls.ack(&lease, Some("kept")).await.unwrap();
                continue;
            }
        }];
        calls.worker().nack(pb::NackRequest { queue: "q".into(), nacks }).await.unwrap();
    }
}

pub async fn check_the_scene(calls: &Calls) {
    let queue = calls.admin.queue("q").await.unwrap();
    assert_eq!((queue.pending, queue.dead, &*queue.settings["max_attempts"]), (5, 1, "7"));
    let key = async |key| calls.admin.key("q", key).await.unwrap();
    assert_eq!((key("done").await.pending, key("done").await.state), (0, "kept".into()));
    assert_eq!(
        (key("held").await.status(), key("held").await.last_failure),
        (KeyStatus::Held, "no".into())
    );
    let letter = calls.admin.dead_letters("q", None).first(1).await.unwrap().remove(0);
    assert_eq!(calls.admin.dead_letter("q", letter.id).await.unwrap().1.payload, "1");
    let leases = calls.pull().await;
    let retried = leases.iter().find(|lease| lease.key == "retried").unwrap();
    assert_eq!(
        Vec::from_iter(retried.events.iter().map(|it| (&it.payload[..], it.attempt))),
        [(&b"1"[..], 2), (b"2", 1)]
    );
}

#[tokio::test]
async fn a_restart_keeps_attempts_due_times_holds_dead_letters_and_settings() {
    // A clean stop comes back from its checkpoint, and a kill from its log.
    for clean in [true, false] {
        let mut server = Process::start().await;
        set_the_scene(&Calls::to(server.address()).await).await;
        if clean {
            assert!(server.terminate().await.success());
        }
        server.restart().await;
        let calls = Calls::to(server.address()).await;
        check_the_scene(&calls).await;
        for (key, status) in [("backoff", KeyStatus::Backoff), ("delayed", KeyStatus::Delayed)] {
            let key = calls.admin.key("q", key).await.unwrap();
            assert_eq!(key.status(), status);
            let waited = 300_000_000 - key.wait.unwrap().seconds;
            assert!((0..3600).contains(&waited), "{waited}");
        }
        assert!(calls.push(&["done:1"]).await.unwrap()[0].duplicate);
    }
}

#[tokio::test]
async fn events_behind_a_dropped_duplicate_are_delivered() {
    let mut server = Process::start().await;
    let calls = Calls::to(server.address()).await;
    let original = calls.push(&["a:1"]).await.unwrap()[0].id;
    let results = calls.push(&["a:2", "a:1", "a:3"]).await.unwrap();
    assert_eq!((results[1].duplicate, results[1].id), (true, original));
    server.restart().await;
    assert_eq!(Calls::to(server.address()).await.drain().await, ["a:1", "a:2", "a:3"]);
}

#[tokio::test]
async fn a_directory_in_use_is_refused() {
    let server = Process::start().await;
    for command in [
        &["serve", "--listen", "127.0.0.1:0", "--http", "off"][..],
        &["data", "verify"],
        &["data", "repair", "--yes"],
    ] {
        offline(command, server.data()).await.expect(1, &["is in use by another keylane process"]);
    }
    let calls = Calls::to(server.address()).await;
    calls.push(&["a:1"]).await.unwrap();
    assert_eq!(calls.drain().await, ["a:1"]);
}
