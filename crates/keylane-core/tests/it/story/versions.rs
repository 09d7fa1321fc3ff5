//! The version gate: no record is logged that some member could not apply.

use keylane_core::ledger::{
    BatchBuilder, Epoch, EventId, Handover, LaneChange, Ledger, QueueChange, QueueId, Record,
    Records, Time, VERSION,
};
use keylane_core::shard::{Command, Options};

use super::handover::hello;
use super::rig::{Rig, parse, secs};

fn old_cluster(settings: &str) -> Rig {
    Rig::at_version(1, Options { ack_gap: secs(0), ..Options::default() }, settings)
}

#[test]
fn nothing_newer_is_logged_while_a_member_is_old() {
    let mut rig = old_cluster("event_ttl=1h handover=after-lease");
    let worker = rig.join_with(hello(1, 1, vec![]));
    rig.push("a:1 b:1 c:1 d:1 e:1");
    let lease = rig.pull_one();
    rig.settle(lease.nack(0, None));
    rig.kill(&worker);
    rig.set("max_attempts=3");
    rig.restart();
    rig.command(Command::Purge).unwrap();
    for batch in &rig.log {
        let (_, mut records) = Records::open(batch).unwrap();
        while let Some((record, _)) = records.read().unwrap() {
            let newer = matches!(
                record,
                Record::Version(_)
                    | Record::CreateQueue { .. }
                    | Record::Queue(_, QueueChange::Set(_) | QueueChange::Holders(_))
                    | Record::Lane(_, _, LaneChange::Sent(_))
            );
            assert!(!newer, "{record:?}");
        }
    }
    let mut checkpoint = Vec::new();
    rig.shard.freeze().write(&mut checkpoint, &mut |_, _| {}).unwrap();
    let text = String::from_utf8_lossy(&checkpoint);
    assert!(text.contains("max_attempts") && !text.contains("grace"));
}

#[test]
fn newer_setting_is_refused_with_the_nodes_to_upgrade() {
    let mut rig = old_cluster("");
    for setting in ["handover=after-grace", "handover_grace=1s"] {
        let refusal = rig.command(Command::Configure(parse(setting))).unwrap_err();
        assert!(refusal.message.ends_with("upgrade or start old:7420"), "{refusal}");
    }
}

#[test]
fn upgrade_gives_old_queues_and_their_workers_the_safe_default() {
    let mut rig = old_cluster("");
    let mut worker = rig.join_with(hello(1, 1, vec![]));
    rig.push("a:1");
    assert_eq!(
        (rig.queue().settings().handover, worker.read().grace),
        (Handover::OnDisconnect, Some(secs(0)))
    );

    rig.set_version(VERSION);
    rig.run();
    assert_eq!(
        (rig.queue().settings().handover, worker.read().grace),
        (Handover::AfterGrace, Some(secs(5)))
    );
    rig.restart();
    assert!(rig.pull().is_empty());

    rig.set("handover=on-disconnect");
    rig.restart();
    assert_eq!(rig.queue().settings().handover, Handover::OnDisconnect);
}

#[test]
fn replica_stops_at_a_record_that_it_cannot_apply() {
    let unknown = QueueChange::Configure(parse("from_the_future=1"));
    for record in [Record::Version(VERSION + 1), Record::Queue(QueueId(1), unknown)] {
        let mut draft = BatchBuilder::new(Epoch::default(), 1, EventId(1));
        draft.add(&record);
        let error = Ledger::new(0).apply_batch(&draft.finish(Time::ZERO)).unwrap_err();
        assert!(error.to_string().contains("newer version of Keylane"), "{error}");
    }
}
