//! Tests of the command line, through the real binary. This file has the helpers that run it.

mod apply;
mod bench;
#[cfg(target_os = "linux")]
mod commands;
mod end_to_end;
mod errors;
#[cfg(target_os = "linux")]
mod handover;
mod key_show;
mod permissions;
mod pipelines;
mod push;
mod replace;
mod skip;
mod tenants;
mod timers;
mod verbs;
mod webhooks;
mod work;

use std::{
    fs,
    path::PathBuf,
    process::{Output, Stdio},
};

use keylane::proto::{
    Lease, Nack, NackRequest, PullRequest, worker_service_client::WorkerServiceClient,
};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};
use tonic::transport::Channel;

use crate::support::{Process, eventually, keylane, within};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/orders.csv");

/// A server, and a temporary directory in which its client commands run.
struct Fixture {
    server: Process,
    directory: TempDir,
}

impl Fixture {
    async fn start() -> Self {
        let server = Process::start_with(&["--http", "off"]).await;
        Self { server, directory: TempDir::new().unwrap() }
    }

    /// Builds a command from `words`, split at spaces. Add arguments that contain spaces to the
    /// result.
    fn command(&self, words: &str) -> Command {
        let mut command = keylane();
        command.args(words.split_whitespace()).env("KEYLANE_SERVER", self.server.address());
        command.current_dir(&self.directory).stdin(Stdio::null());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    async fn run(&self, words: &str) -> Finished {
        finish(self.command(words).spawn().unwrap()).await
    }

    async fn run_with(&self, words: &str, more: &[&str]) -> Finished {
        finish(self.command(words).args(more).spawn().unwrap()).await
    }

    async fn pipe(&self, input: impl AsRef<[u8]>, words: &str) -> Finished {
        let mut child = self.command(words).stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        // The write can fail, because the command stops reading at a bad row.
        let feed = async move { stdin.write_all(input.as_ref()).await.ok() };
        tokio::join!(feed, finish(child)).1
    }

    async fn ok(&self, words: &str) -> String {
        self.run(words).await.ok()
    }

    async fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{words} --json")).await).unwrap()
    }

    /// Waits until the JSON of a command has `value` at `pointer`, and returns it all.
    async fn until(&self, words: &str, pointer: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        let probe =
            async || Some(self.json(words).await).filter(|it| it.pointer(pointer) == Some(&value));
        eventually(&format!("`{words}` to have {value} at {pointer}"), probe).await
    }

    /// Pushes to the queue `q`: `"a:1 b:2"` is two events, each with its key and payload.
    async fn push(&self, events: &str) {
        for (key, payload) in events.split(' ').map(|event| event.split_once(':').unwrap()) {
            self.ok(&format!("push q --key {key} --data {payload}")).await;
        }
    }

    /// The payloads that are pending for a key of `q`.
    async fn pending(&self, key: &str) -> Vec<String> {
        column(&self.json(&format!("peek q --all --key {key}")).await, "payload")
    }

    /// A worker on `q` that runs a shell script.
    fn work(&self, flags: &str, script: &str) -> Child {
        self.command(&format!("work q {flags} -- sh -c")).arg(script).spawn().unwrap()
    }

    async fn unary(&self) -> WorkerServiceClient<Channel> {
        WorkerServiceClient::new(self.server.channel().await)
    }

    /// Leases one key of `q`.
    async fn lease(&self, worker: &str) -> Lease {
        let wait = Some(crate::support::WAIT_TIMEOUT.try_into().unwrap());
        let pull =
            PullRequest { queue: "q".into(), worker: worker.into(), wait, ..Default::default() };
        self.unary().await.pull(pull).await.unwrap().into_inner().leases.remove(0)
    }

    /// Leases one key of `q`, and fails its first event.
    async fn fail_one(&self, reason: &str) {
        let Lease { key, token, events, .. } = self.lease("").await;
        let nack =
            Nack { key, token, id: events[0].id, reason: reason.into(), ..Default::default() };
        self.unary()
            .await
            .nack(NackRequest { queue: "q".into(), nacks: vec![nack] })
            .await
            .unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Waits until a file has at least one whole line.
    async fn written(&self, name: &str) -> String {
        eventually(name, async || Some(self.read(name)).filter(|text| text.ends_with('\n'))).await
    }
}

/// A command that has ended.
#[derive(Debug)]
struct Finished {
    status: Option<i32>,
    out: String,
    err: String,
}

impl Finished {
    #[track_caller]
    fn ok(self) -> String {
        assert_eq!(self.status, Some(0), "{self:?}");
        self.out
    }

    /// Checks that it ended with `status` and a single line that has each of `parts`.
    #[track_caller]
    fn fails(&self, status: i32, parts: &[&str]) {
        assert_eq!((self.status, self.err.lines().count()), (Some(status), 1), "{self:?}");
        assert!(self.err.starts_with("error: "), "{self:?}");
        assert_contains(&self.err, parts);
    }
}

async fn finish(child: Child) -> Finished {
    let output = within("a command to end", child.wait_with_output()).await;
    let Output { status, stdout, stderr } = output.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Finished { status: status.code(), out: text(stdout), err: text(stderr) }
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), signal).unwrap();
}

#[track_caller]
fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// A string member of each object in an array.
fn column(array: &Value, member: &str) -> Vec<String> {
    let objects = array.as_array().unwrap();
    objects.iter().map(|object| object[member].as_str().unwrap().into()).collect()
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// A shell loop that lasts until the file `name` exists, or its test has ended.
fn until_file(name: &str) -> String {
    format!(r#"while [ ! -e {name} ] && [ -d "$PWD" ]; do sleep 0.05; done"#)
}
