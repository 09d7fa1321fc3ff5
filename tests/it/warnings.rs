//! Trouble with events reaches the server's log, whether or not the history is on.

use std::fs;

use keylane::{
    Client,
    proto::{self as pb, worker_service_client::WorkerServiceClient},
};
use serde_json::Value;

use crate::support::{
    Process,
    calls::{pull, push},
    eventually,
};

const FORGERY: &str = "a\nERROR forged \x1b[2J\u{202e}";

async fn give_up(server: &Process, queue: &str, keys: &[&str]) {
    let channel = server.channel().await;
    push(&channel, queue, keys).await.unwrap();
    let mut nacks = Vec::new();
    for _ in keys {
        let pb::Lease { key, token, events, .. } = pull(&channel, queue, FORGERY).await;
        let (id, reason) = (events[0].id, FORGERY.into());
        nacks.push(pb::Nack { key, token, id, reason, no_retry: true, ..Default::default() });
    }
    let request = pb::NackRequest { queue: queue.into(), nacks };
    WorkerServiceClient::new(channel).nack(request).await.unwrap();
}

async fn line_with(server: &Process, text: &str) -> String {
    let find = async || server.log().lines().find(|line| line.contains(text)).map(String::from);
    eventually(text, find).await
}

#[tokio::test]
async fn a_held_key_and_a_dead_letter_each_get_one_warning() {
    for (format, retention) in [("text", "0s"), ("json", "1d")] {
        let args = ["--log-format", format, "--history-retention", retention];
        let server = Process::start_with(&args).await;
        let admin = Client::connect(server.address()).await.unwrap().admin();
        for (policy, message) in [("hold", "a key is held"), ("skip", "went to the dead letters")] {
            admin.create_queue(policy, &[("on_exhausted", policy)]).await.unwrap();
            give_up(&server, policy, &[FORGERY]).await;
            let line = line_with(&server, message).await;
            assert!(line.contains("WARN") && line.contains(policy), "{line}");
            if format == "json" {
                let fields: Value = serde_json::from_str(&line).unwrap();
                assert_eq!(["key", "worker", "reason"].map(|name| &fields[name]), [FORGERY; 3]);
            }
        }
        let log = server.log();
        assert!(!log.contains(['\x1b', '\u{202e}']) && !log.contains("\nERROR"), "{log}");
    }
}

#[tokio::test]
async fn a_flood_of_held_keys_is_a_few_lines_and_a_count() {
    let server = Process::start_with(&["--log-format", "json"]).await;
    let keys: Vec<_> = (0..100).map(|key| key.to_string()).collect();
    give_up(&server, "q", &keys.iter().map(String::as_str).collect::<Vec<_>>()).await;
    let shown = || server.log().matches("a key is held").count();
    eventually("every key to be shown or counted", async || {
        let log = server.log();
        let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let left_out: u64 = lines.filter_map(|line| line["count"].as_u64()).sum();
        (shown() + left_out as usize == keys.len()).then_some(())
    })
    .await;
    assert!(shown() < keys.len() / 2);
}

#[tokio::test]
async fn a_payload_that_fails_its_checksum_is_an_error_with_its_file() {
    let mut server = Process::start_with(&["--history-retention", "0s"]).await;
    push(&server.channel().await, "q", &["ada"]).await.unwrap();
    // A running server would deliver the payload from its cache, and write the log's last block again from memory.
    assert!(server.terminate().await.success());
    let files = fs::read_dir(server.data().join("shard-0")).unwrap().map(Result::unwrap);
    let mut damaged = Vec::new();
    for file in files {
        let bytes = fs::read(file.path()).unwrap_or_default();
        if let Some(at) = bytes.windows(7).position(|window| window == b"payload") {
            let handle = fs::File::options().write(true).open(file.path()).unwrap();
            std::os::unix::fs::FileExt::write_all_at(&handle, b"P", at as u64).unwrap();
            damaged.push(file.file_name().into_string().unwrap());
        }
    }
    server.restart().await;

    let request = pb::PullRequest { queue: "q".into(), ..Default::default() };
    let mut worker = WorkerServiceClient::new(server.channel().await);
    assert!(worker.pull(request).await.unwrap().into_inner().leases.is_empty());
    let line = line_with(&server, "ERROR").await;
    assert!(damaged.iter().any(|file| line.contains(file)), "{damaged:?}: {line}");
    assert!(line.contains("fails its checksum") && line.contains("ada"), "{line}");
}
