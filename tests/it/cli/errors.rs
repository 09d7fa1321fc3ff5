//! A mistake gets one clear line, and an exit status that scripts can rely on.

use keylane_core::limits::{BATCH_EVENTS, KEY_BYTES, PAYLOAD_BYTES};

use super::{Fixture, SAMPLE, assert_contains, finish};
use crate::support::Process;

#[tokio::test]
async fn what_is_oversized_is_refused_and_what_just_fits_is_not() {
    let fixture = Fixture::start().await;
    let key = "k".repeat(KEY_BYTES);
    fixture.ok(&format!("push q --key {key} --data x")).await;
    fixture.run(&format!("push q --key {key}k --data x")).await.fails(2, &["key", "limit"]);

    let push = "push q --key k --data-file -";
    fixture.pipe(vec![0; PAYLOAD_BYTES], push).await.ok();
    fixture.pipe(vec![0; PAYLOAD_BYTES + 1], push).await.fails(2, &["payload", "1.00 MiB"]);
    let line = format!("{{\"k\":1,\"x\":\"{}\"}}", "x".repeat(PAYLOAD_BYTES));
    fixture.pipe(line, "push q --key-field k").await.fails(8, &["line 1", "payload", "0 events"]);
    assert_eq!(fixture.json("queue show q").await["pending"], 2);
}

/// The commands make their own batches, so only a program can send one that is too large.
#[tokio::test]
async fn a_file_larger_than_a_batch_goes_in_and_an_oversized_batch_does_not() {
    use keylane::proto::{Event, PushRequest, producer_service_client::ProducerServiceClient};

    let fixture = Fixture::start().await;
    let batch = PushRequest {
        queue: "q".into(),
        events: vec![Event::default(); BATCH_EVENTS + 1],
        ..Default::default()
    };
    let mut producer = ProducerServiceClient::new(fixture.server.channel().await);
    let refusal = producer.push(batch).await.unwrap_err();
    assert_eq!(
        (refusal.code(), refusal.message().lines().count()),
        (tonic::Code::InvalidArgument, 1)
    );
    assert_contains(&refusal.message().replace(',', ""), &["100000"]);

    let line = format!("{{\"k\":1,\"x\":\"{}\"}}\n", "x".repeat(PAYLOAD_BYTES - 20));
    assert_contains(
        &fixture.pipe(line.repeat(17), "push q --key-field k").await.ok(),
        &["pushed 17 events"],
    );
}

#[tokio::test]
async fn a_wrong_setting_name_or_file_is_named() {
    let fixture = Fixture::start().await;
    fixture
        .run("queue create q --set lease_timout=1s")
        .await
        .fails(2, &["lease_timout", "lease_timeout"]);
    fixture.run("queue create q --set max_attempts=many").await.fails(2, &["max_attempts", "many"]);
    fixture.run("push a/b --key k --data x").await.fails(2, &["a/b"]);
    fixture
        .run("push q missing.csv --key-field k")
        .await
        .fails(8, &["missing.csv", "No such file"]);
    fixture.run("push q . --key-field k").await.fails(8, &["directory"]);
    fixture
        .run_with("push q --key-field client", &[SAMPLE])
        .await
        .fails(8, &["client", "event_id, customer"]);
    fixture.run("queue list --tls-ca missing.pem").await.fails(2, &["--tls-ca", "missing.pem"]);
    fixture.run("queue list --tls-cert cert.pem").await.fails(2, &["--tls-key"]);
    fixture.run("top").await.fails(2, &["terminal"]);
    for command in ["work q --until-empty", "peek q", "workers q", "assignments q", "key show q k"]
    {
        fixture.run(command).await.fails(4, &["\"q\""]);
    }
}

#[tokio::test]
async fn a_port_in_use_is_named() {
    let fixture = Fixture::start().await;
    let address = fixture.server.address();
    let finished = fixture.run(&format!("serve --data data --http off --listen {address}")).await;
    finished.fails(1, &[address, "in use"]);
}

#[tokio::test]
async fn a_server_that_is_not_there_is_named_and_another_in_the_list_is_used() {
    let (fixture, absent) = (Fixture::start().await, Process::reserve());
    let absent = absent.address();
    for command in
        ["push q --key k --data x", "push q --key-field k", "work q", "queue list", "key show q k"]
    {
        fixture.run(&format!("{command} --server {absent}")).await.fails(3, &[absent]);
    }
    fixture.run(&format!("--token=t --server {absent} queue list")).await.fails(3, &[absent]);
    fixture.ok(&format!("queue list --server {absent},{}", fixture.server.address())).await;
}

#[tokio::test]
async fn a_new_users_mistakes_get_their_remedies() {
    let fixture = Fixture::start().await;
    fixture.push("a:1").await;
    fixture.write("handle.sh", "exit 65");
    fixture.run(&format!("push q {SAMPLE}")).await.fails(2, &["--key KEY", "--key-field NAME"]);
    fixture.run("work q -- handle.sh").await.fails(2, &["put ./ before"]);
    fixture.run("work q -- ./handle.sh").await.fails(2, &["chmod +x"]);
    fixture.run_with("work q --", &["sh handle.sh"]).await.fails(2, &["leave out the quotes"]);
    for (words, remedy) in [
        ("work q sh handle.sh", "put -- before the command"),
        ("queue update q max_attempts=2", "--set NAME=VALUE"),
        ("tenant update q a weight=2", "--set NAME=VALUE"),
        ("work q --until-empty -- sh handle.sh", "held keys still have 1 event"),
    ] {
        assert_contains(&fixture.run(words).await.err, &[remedy]);
    }
}

#[tokio::test]
async fn help_lists_the_exit_statuses_and_completions_know_the_commands() {
    let run = async |arguments: &[&str]| {
        let mut command = crate::support::keylane();
        finish(command.args(arguments).stdout(std::process::Stdio::piped()).spawn().unwrap())
            .await
            .ok()
    };
    let help = run(&["--help"]).await;
    let statuses = help.split_once("Exit statuses:\n").unwrap().1;
    let manual = include_str!("../../../docs/cli.md");
    for (status, meaning) in statuses.lines().filter_map(|line| line.trim().split_once("  ")) {
        assert_contains(manual, &[&format!("| {status} | {meaning} |")]);
    }
    for shell in ["bash", "zsh", "fish"] {
        assert_contains(&run(&["completions", shell]).await, &["redrive", "key-field"]);
    }
}
