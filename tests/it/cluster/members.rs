//! Forming a cluster, and changing its members and its leader.

use serde_json::Value;

use super::rig::{Rig, payloads};
use crate::support::{eventually, keylane};

#[tokio::test]
async fn single_server_takes_on_members_and_can_then_be_removed() {
    let mut rig = Rig::reserve(3).await;
    rig.restart(0).await;
    rig.push(0, "k", "from the start").await;
    assert!(rig.command(0, &["status"]).await.unwrap().contains("a single server"));
    for node in [1, 2] {
        rig.seed(node, 0..3, &[]);
        rig.restart(node).await;
        for _ in 0..2 {
            rig.command(0, &["add", &rig.addresses[node]]).await.unwrap();
        }
    }
    assert_eq!(rig.settled(3).await, 0);
    let status: Value = rig.command(1, &["status", "--json"]).await.unwrap().parse().unwrap();
    assert_eq!(status["leader"], rig.addresses[0]);
    assert_eq!(status["members"].as_array().unwrap().len(), 3);

    let said = rig.command(2, &["transfer", &rig.addresses[1]]).await.unwrap();
    assert_eq!(said.trim(), format!("{} leads", rig.addresses[1]));
    // First a follower goes, and then the leader itself.
    for (node, left) in [(0, 2), (1, 1)] {
        rig.command(2, &["remove", &rig.addresses[node]]).await.unwrap();
        rig.settled(left).await;
        rig.nodes[node].kill().await;
    }
    rig.restart(2).await;
    assert_eq!(payloads(&rig.pull(2).await), ["from the start"]);
}

#[tokio::test]
async fn single_server_that_restarts_with_cluster_keeps_its_data() {
    let mut rig = Rig::reserve(3).await;
    rig.restart(1).await;
    rig.push(1, "k", "from the start").await;
    rig.form(3, &[]).await;
    rig.nodes[1].kill().await;
    assert_eq!(payloads(&rig.pull(0).await), ["from the start"]);
}

#[tokio::test]
async fn changes_that_would_do_harm_are_refused_with_the_reason() {
    let mut rig = Rig::reserve(4).await;
    rig.form(3, &[]).await;
    let leader = rig.settled(3).await;
    let [dead, alive, stranger] = rig.others(leader)[..] else { unreachable!() };
    let addresses = rig.addresses.clone();
    let refused = async |rig: &Rig, args: [&str; 2], why| {
        let complaint = rig.command(leader, &args).await.unwrap_err();
        assert!(complaint.contains(why) && complaint.lines().count() == 1, "{complaint}");
    };
    refused(&rig, ["add", "no-port"], "is not a HOST:PORT").await;
    refused(&rig, ["add", &addresses[stranger]], "cannot reach").await;
    refused(&rig, ["remove", &addresses[stranger]], "no member has").await;
    rig.restart(stranger).await;
    refused(&rig, ["add", &addresses[stranger]], "is a single server or in another").await;

    rig.nodes[dead].kill().await;
    eventually("the loss to be noticed", async || {
        let members = rig.view(leader).await?.members;
        members
            .iter()
            .any(|it| it.silence.is_some_and(|silence| silence.seconds >= 2))
            .then_some(())
    })
    .await;
    refused(&rig, ["transfer", &addresses[dead]], "is not a running voter").await;
    refused(&rig, ["remove", &addresses[alive]], "no majority would be running").await;
    rig.command(leader, &["remove", &addresses[dead]]).await.unwrap();
    rig.settled(2).await;
}

#[tokio::test]
async fn nodes_with_different_lists_form_nothing_and_say_why() {
    let mut rig = Rig::reserve(3).await;
    for (node, seeds) in [(0, 0..3), (1, 0..2), (2, 0..3)] {
        rig.seed(node, seeds, &[]);
        rig.restart(node).await;
    }
    let complaint = format!("{} was started with another --cluster list", rig.addresses[1]);
    eventually("the complaint", async || rig.nodes[0].log().contains(&complaint).then_some(()))
        .await;
    assert_eq!(rig.view(0).await.unwrap().id, "");
    rig.seed(1, [2, 1, 0], &[]);
    rig.restart(1).await;
    rig.settled(3).await;
}

#[tokio::test]
async fn bad_cluster_flags_are_refused_in_one_line() {
    let data = tempfile::TempDir::new().unwrap();
    for (flags, why) in [
        (["--cluster", "127.0.0.1:1,127.0.0.1"], "is not a HOST:PORT"),
        (["--cluster", "127.0.0.1:1,127.0.0.1:1"], "twice"),
        (["--min-in-sync", "0"], "must be from 1 to 9"),
        (["--replica-lag-max", "10ms"], "must be from 1s to 1h"),
    ] {
        let mut command = keylane();
        command.args(["serve", "--listen", "127.0.0.1:0", "--data"]).arg(data.path()).args(flags);
        let output = command.output().await.unwrap();
        let complaint = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && complaint.contains(why), "{complaint}");
        assert_eq!(complaint.lines().count(), 1);
    }
}
