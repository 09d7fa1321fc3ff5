//! Claims, which the SQS API takes in place of leases.

use std::time::Duration;

use keylane_core::balancer::{
    Census, ClaimAction, ClaimChange, ClaimOutcome, ClaimRequest, KeyStatus,
};
use keylane_core::ledger::{Claim, Digest};
use keylane_core::shard::{Command, Delivery, KeyCommand, NewEvent, Options, PullRequest, Request};

use super::rig::{Answer, Lease, QUEUE, Rig, event, ms, parse, pull, secs, show};
use ClaimOutcome::{Changed, Gone, NotInFlight, Superseded};

/// An event as a consumer gets it.
#[derive(Clone, Debug, PartialEq)]
struct Message {
    key: String,
    payload: String,
    claim: Claim,
}

fn payloads(messages: &[Message]) -> String {
    messages.iter().map(|it| it.payload.as_str()).collect::<Vec<_>>().join(" ")
}

fn receive(max_events: u32, visibility: Duration, attempt: Option<&str>) -> PullRequest {
    let attempt = attempt.map(|id| Digest::new("", id));
    let claim = Some(ClaimRequest { visibility, attempt, repeat_only: false });
    PullRequest { max_keys: max_events, max_events_per_key: max_events, claim, ..pull("") }
}

fn messages(mut answer: Answer<Vec<Delivery>>) -> Vec<Message> {
    let deliveries = answer.try_recv().unwrap().unwrap().into_iter();
    let messages = deliveries.flat_map(|delivery| {
        let (claims, Lease { key, payloads, .. }) =
            (delivery.run.claims.clone(), Lease::new(delivery));
        let message = move |(payload, claim)| Message { key: key.clone(), payload, claim };
        payloads.into_iter().zip(claims).map(message)
    });
    messages.collect()
}

impl Rig {
    /// Receives with a timeout of 30 seconds.
    fn receive(&mut self, max_events: u32) -> Vec<Message> {
        messages(self.begin_pull(receive(max_events, secs(30), None)))
    }

    fn receive_as(&mut self, attempt: &str) -> Vec<Message> {
        messages(self.begin_pull(receive(10, secs(30), Some(attempt))))
    }

    fn begin_change(
        &mut self,
        message: &Message,
        action: ClaimAction,
    ) -> Answer<Vec<ClaimOutcome>> {
        let (key, id) = (message.key.clone(), message.claim.event.id);
        let token = keylane_core::balancer::Token(message.claim.token);
        let changes = vec![ClaimChange { key, id, token, action }];
        self.begin(|reply| Request::ChangeClaims { queue: QUEUE.into(), changes, reply })
    }

    fn change(&mut self, message: &Message, action: ClaimAction) -> ClaimOutcome {
        self.begin_change(message, action).try_recv().unwrap().unwrap()[0]
    }

    fn delete(&mut self, message: &Message) -> ClaimOutcome {
        self.change(message, ClaimAction::Delete)
    }

    fn hide(&mut self, message: &Message, visibility: Duration) -> ClaimOutcome {
        self.change(message, ClaimAction::Hide(visibility))
    }

    fn census(&mut self) -> Census {
        self.look(|view| {
            let (queue, balancer) = view.queue(QUEUE).unwrap();
            balancer.census(queue, view.now)
        })
    }
}

#[test]
fn receive_takes_at_most_its_count_over_all_keys() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2 b:3 b:4 b:5 :6 :7");
    assert_eq!(payloads(&rig.receive(4)), "1 2 3 4");
    assert_eq!(payloads(&rig.receive(10)), "6 7");
    assert_eq!((rig.status("b"), rig.census().in_flight), (KeyStatus::InFlight, 6));
}

#[test]
fn key_waits_until_every_event_in_flight_is_deleted_in_any_order() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2 a:3 a:4");
    let got = rig.receive(3);
    for at in [2, 0, 1] {
        assert!(rig.receive(10).is_empty() && rig.pull().is_empty());
        assert_eq!(rig.delete(&got[at]), Changed);
    }
    assert_eq!(rig.delete(&got[0]), Gone);
    assert_eq!(payloads(&rig.receive(10)), "4");
}

#[test]
fn each_event_has_its_own_timeout_and_count() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2 a:3 a:4");
    let (got, start) = (rig.receive(3), rig.now);
    assert_eq!((rig.delete(&got[1]), rig.hide(&got[2], secs(60))), (Changed, Changed));
    rig.pass(secs(60) - ms(1));
    assert!(rig.receive(10).is_empty());
    assert_eq!((rig.hide(&got[0], secs(9)), rig.census().in_flight), (NotInFlight, 1));
    rig.pass(ms(1));
    let again = rig.receive(10);
    assert_eq!(payloads(&again), "1 3 4");
    let counts: Vec<_> =
        again.iter().map(|it| (it.claim.receives, it.claim.first_receive)).collect();
    assert_eq!(counts, [(2, start), (2, start), (1, rig.now)]);
    assert!(again[0].claim.token > got[0].claim.token);
}

#[test]
fn waiting_receive_wakes_when_a_timeout_ends() {
    let mut rig = Rig::new("");
    rig.push("a:1");
    rig.receive(1);
    let waiting = rig.begin_pull(PullRequest { wait: secs(99), ..receive(1, secs(1), None) });
    rig.pass(secs(30));
    assert_eq!(payloads(&messages(waiting)), "1");
}

#[test]
fn late_delete_counts_unless_somebody_else_has_the_event() {
    let mut rig = Rig::new("");
    rig.push("a:1 b:2 c:3 c:4");
    let got = rig.receive(10);
    rig.pass(secs(3600));
    assert_eq!(rig.delete(&got[0]), Changed);
    assert_eq!(payloads(&rig.receive(1)), "2");
    let lease = rig.pull_as("", 1, 1).remove(0);
    assert_eq!((&lease.payloads[..], lease.redelivered), (&["3".to_owned()][..], 1));
    assert_eq!([1, 2, 3].map(|at| rig.delete(&got[at])), [Superseded, Superseded, Changed]);
    rig.settle(lease.ack_all());
    assert_eq!(rig.pending(), 1);
}

#[test]
fn event_that_is_being_deleted_is_not_delivered() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2");
    let got = rig.receive(1);
    rig.pass(secs(30));
    rig.disk_stalled = true;
    let mut deleted = rig.begin_change(&got[0], ClaimAction::Delete);
    let waiting = rig.begin_pull(PullRequest { wait: secs(9), ..receive(9, secs(1), None) });
    assert!(deleted.try_recv().is_err());
    rig.disk_stalled = false;
    rig.run();
    assert_eq!(payloads(&messages(waiting)), "2");
}

#[test]
fn limits_on_attempts_do_not_apply() {
    let mut rig = Rig::new("max_attempts=2 on_exhausted=skip on_loss=drop handler_timeout=1s");
    rig.push("a:1");
    for count in 1..20 {
        assert_eq!(rig.receive(1)[0].claim.receives, count);
        rig.pass(secs(30));
    }
    assert_eq!((rig.dead().len(), rig.pull_one().attempt), (0, 1));
}

#[test]
fn claims_survive_a_restart_whatever_the_new_clock_says() {
    for jump in [Duration::ZERO, secs(3600)] {
        let mut rig = Rig::new("");
        rig.push("a:1 b:2 c:3");
        let got = rig.receive(2);
        rig.pass(secs(20));
        rig.now = rig.now + jump;
        rig.restart();
        rig.restart();
        assert_eq!(payloads(&rig.receive(10)), "3");
        assert_eq!(rig.delete(&got[0]), Changed);
        rig.pass(secs(10) - ms(1));
        assert!(rig.receive(10).is_empty());
        rig.pass(secs(6));
        assert_eq!(rig.receive(10)[0].claim.receives, 2);
    }
}

#[test]
fn released_event_is_ready_at_once_and_its_receive_does_not_count() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2");
    for message in rig.receive(2) {
        assert_eq!(rig.change(&message, ClaimAction::Release), Changed);
        assert_eq!(rig.change(&message, ClaimAction::Release), NotInFlight);
    }
    rig.pass(secs(1));
    rig.restart();
    let again = rig.receive(2);
    assert_eq!(payloads(&again), "1 2");
    assert!(again.iter().all(|it| (it.claim.receives, it.claim.first_receive) == (1, rig.now)));
}

#[test]
fn attempt_is_repeated_in_order_after_a_repeat_with_too_little_room() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2 a:3");
    rig.receive_as("x");
    assert!(messages(rig.begin_pull(receive(1, secs(30), Some("x")))).is_empty());
    assert_eq!(payloads(&rig.receive_as("x")), "1 2 3");
}

#[test]
fn attempt_is_repeated_without_an_event_that_has_moved() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2 a:3 b:4");
    let got = rig.receive_as("x");
    for at in [0, 3] {
        assert_eq!(rig.change(&got[at], ClaimAction::DeleteMoved), Changed);
    }
    rig.restart();
    assert_eq!(payloads(&rig.receive_as("x")), "2 3");
}

#[test]
fn repeated_attempt_gets_the_same_claims_until_one_changes() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2 b:3");
    let got = rig.receive_as("x");
    rig.push("c:4");
    rig.pass(secs(20));
    rig.restart();
    let again = rig.receive_as("x");
    let identity = |it: &Message| (it.payload.clone(), it.claim.token, it.claim.receives);
    assert!(again.iter().map(identity).eq(got.iter().map(identity)), "{again:?}");
    rig.pass(secs(29));
    assert_eq!(payloads(&rig.receive_as("y")), "4");

    assert_eq!((rig.delete(&got[0]), rig.hide(&got[2], secs(9))), (Changed, Changed));
    assert!(rig.receive_as("x").is_empty());
}

#[test]
fn attempt_is_forgotten_after_five_minutes() {
    let mut rig = Rig::new("");
    rig.push("a:1");
    let long = || receive(1, secs(3600), Some("x"));
    for (wait, expected) in [(0, "1"), (299, "1"), (1, "")] {
        rig.pass(secs(wait));
        assert_eq!(payloads(&messages(rig.begin_pull(long()))), expected);
    }
}

#[test]
fn receive_whose_caller_has_gone_does_not_count() {
    let mut rig = Rig::new("");
    rig.push("a:1");
    rig.disk_stalled = true;
    drop(rig.begin_pull(receive(1, secs(30), None)));
    rig.disk_stalled = false;
    rig.run();
    assert_eq!(rig.receive(1)[0].claim.receives, 1);
}

#[test]
fn damaged_event_holds_its_key() {
    let mut rig = Rig::new("");
    rig.damaged = rig.push("a:1");
    rig.restart();
    assert!(rig.receive(1).is_empty());
    assert_eq!(rig.status("a"), KeyStatus::Held);
}

#[test]
fn event_in_flight_can_be_replaced_only_after_its_timeout() {
    let mut rig = Rig::new("");
    let id = rig.push("a:bad a:2")[0];
    rig.receive(1);
    assert!(rig.replace(id, "a:good").unwrap_err().message.contains("is in a handler"));
    rig.pass(secs(30));
    rig.replace(id, "a:good").unwrap();
    assert_eq!(payloads(&rig.receive(2)), "good 2");
}

#[test]
fn operator_can_skip_and_purge_events_in_flight() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2");
    let got = rig.receive(1);
    rig.on_key("a", KeyCommand::Skip);
    assert_eq!((rig.delete(&got[0]), payloads(&rig.receive(1))), (Gone, "2".into()));
    rig.command(Command::Purge).unwrap();
    rig.push("a:3");
    assert_eq!(payloads(&rig.receive(1)), "3");
}

#[test]
fn retention_removes_even_received_events_but_none_in_flight() {
    let mut rig = Rig::new("retention=10s");
    rig.push("a:1 b:2");
    rig.receive(1);
    rig.pass(secs(11));
    rig.push("a:3");
    assert_eq!((rig.dead(), rig.receive(9)), (vec!["2".to_owned()], vec![]));
    rig.pass(secs(9));
    rig.push("a:4");
    rig.pass(secs(10) - ms(1));
    rig.push("a:5");
    rig.pass(secs(1));
    assert_eq!(show(&rig.pull()), "a: 5");
}

#[test]
fn dedup_id_can_apply_across_keys() {
    let mut rig = Rig::new("");
    for (dedup_across_keys, duplicates) in [(false, 0), (true, 1)] {
        let with_id = |text| NewEvent { dedup_id: "x", dedup_across_keys, ..event(text) };
        let receipt = rig.try_push(&["a:1", "b:2"].map(with_id), None).unwrap();
        assert_eq!(receipt.not_stored.len(), duplicates);
    }
}

#[test]
fn census_counts_delayed_events_in_small_and_large_queues() {
    for keyless in [0, 2000] {
        let mut rig = Rig::new("");
        rig.checked = false;
        rig.push("a:1 a:2 a:3");
        let late = |text| NewEvent { delay: secs(9), ..event(text) };
        let events: Vec<_> = ["a:4"; 5].into_iter().chain(vec![":5"; keyless]).map(late).collect();
        rig.try_push(&events, None).unwrap();
        let oldest = Some(rig.now);
        rig.receive(2);
        rig.pass(secs(1));
        assert_eq!(rig.census(), Census { oldest, in_flight: 2, delayed: 5 + keyless as u64 });
    }
}

#[test]
fn labels_are_checked_and_survive_a_restart() {
    let mut rig = Rig::new("tag.team=billing sqs.delay=5s");
    rig.set("sqs.delay=default tag.tier=1");
    rig.restart();
    assert_eq!(
        Vec::from_iter(rig.queue().settings().labels.clone()),
        parse("tag.team=billing tag.tier=1")
    );
    let many: String = (0..200).map(|n| format!("tag.{n}=x ")).collect();
    for (bad, cause) in [("sqs.delay=1h", "to 15m"), ("sqs.x=1", "no setting"), (&many, "128 tags")]
    {
        let refusal = rig.command(Command::Configure(parse(bad))).unwrap_err();
        assert!(refusal.message.contains(cause), "{refusal}");
    }
}

#[test]
fn claims_are_refused_while_a_member_is_old() {
    let mut rig = Rig::at_version(1, Options::default(), "");
    let refusal = rig.begin_pull(receive(1, secs(1), None)).try_recv().unwrap().unwrap_err();
    assert!(refusal.message.ends_with("upgrade or start old:7420"), "{refusal}");
}
