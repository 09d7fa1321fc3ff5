//! A mistake gets one clear line, and an exit status that scripts can rely on.

use keylane_core::limits::{BATCH_EVENTS, KEY_BYTES, PAYLOAD_BYTES};

use super::{SAMPLE, Site, finish, has};
use crate::support::Process;

#[tokio::test]
async fn what_is_oversized_is_refused_and_what_just_fits_is_not() {
    let site = Site::start().await;
    let key = "k".repeat(KEY_BYTES);
    site.ok(&format!("push q --key {key} --data x")).await;
    site.run(&format!("push q --key {key}k --data x")).await.fails(2, &["key", "limit"]);

    let push = "push q --key k --data-file -";
    site.pipe(vec![0; PAYLOAD_BYTES], push).await.ok();
    site.pipe(vec![0; PAYLOAD_BYTES + 1], push).await.fails(2, &["payload", "1.00 MiB"]);
    let line = format!("{{\"k\":1,\"x\":\"{}\"}}", "x".repeat(PAYLOAD_BYTES));
    site.pipe(line, "push q --key-field k").await.fails(8, &["line 1", "payload", "0 events"]);
    assert_eq!(site.json("queue show q").await["pending"], 2);
}

/// The commands make their own batches, so only a program can send one that is too large.
#[tokio::test]
async fn a_file_larger_than_a_batch_goes_in_and_an_oversized_batch_does_not() {
    use keylane::proto::{Event, PushRequest, producer_service_client::ProducerServiceClient};

    let site = Site::start().await;
    let batch = PushRequest {
        queue: "q".into(),
        events: vec![Event::default(); BATCH_EVENTS + 1],
        ..Default::default()
    };
    let mut producer = ProducerServiceClient::new(site.server.channel().await);
    let refusal = producer.push(batch).await.unwrap_err();
    assert_eq!(
        (refusal.code(), refusal.message().lines().count()),
        (tonic::Code::InvalidArgument, 1)
    );
    has(&refusal.message().replace(',', ""), &["100000"]);

    let line = format!("{{\"k\":1,\"x\":\"{}\"}}\n", "x".repeat(PAYLOAD_BYTES - 20));
    has(&site.pipe(line.repeat(17), "push q --key-field k").await.ok(), &["pushed 17 events"]);
}

#[tokio::test]
async fn a_wrong_setting_name_or_file_is_named() {
    let site = Site::start().await;
    site.run("queue create q --set lease_timout=1s")
        .await
        .fails(2, &["lease_timout", "lease_timeout"]);
    site.run("queue create q --set max_attempts=many").await.fails(2, &["max_attempts", "many"]);
    site.run("push a/b --key k --data x").await.fails(2, &["a/b"]);
    site.run("push q missing.csv --key-field k").await.fails(8, &["missing.csv", "No such file"]);
    site.run("push q . --key-field k").await.fails(8, &["directory"]);
    site.run_with("push q --key-field client", &[SAMPLE])
        .await
        .fails(8, &["client", "event_id, customer"]);
    site.run("queue list --tls-ca missing.pem").await.fails(2, &["--tls-ca", "missing.pem"]);
    site.run("queue list --tls-cert cert.pem").await.fails(2, &["--tls-key"]);
    site.run("top").await.fails(2, &["terminal"]);
    for command in ["work q --until-empty", "peek q", "workers q", "assignments q", "key show q k"]
    {
        site.run(command).await.fails(4, &["\"q\""]);
    }
}

#[tokio::test]
async fn a_port_in_use_is_named() {
    let site = Site::start().await;
    let address = site.server.address();
    let ran = site.run(&format!("serve --data data --http off --listen {address}")).await;
    ran.fails(1, &[address, "in use"]);
}

#[tokio::test]
async fn a_server_that_is_not_there_is_named_and_another_in_the_list_is_used() {
    let (site, absent) = (Site::start().await, Process::reserve());
    let absent = absent.address();
    for command in
        ["push q --key k --data x", "push q --key-field k", "work q", "queue list", "key show q k"]
    {
        site.run(&format!("{command} --server {absent}")).await.fails(3, &[absent]);
    }
    site.run(&format!("--token=t --server {absent} queue list")).await.fails(3, &[absent]);
    site.ok(&format!("queue list --server {absent},{}", site.server.address())).await;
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
        has(manual, &[&format!("| {status} | {meaning} |")]);
    }
    for shell in ["bash", "zsh", "fish"] {
        has(&run(&["completions", shell]).await, &["redrive", "key-field"]);
    }
}
