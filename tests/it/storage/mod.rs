//! What is stored stays stored, and what is damaged is said to be.

mod backup;
mod damage;
mod durability;

use std::fs;
use std::path::{Path, PathBuf};

use keylane::proto::{
    self as pb, producer_service_client::ProducerServiceClient,
    worker_service_client::WorkerServiceClient,
};
use keylane::{Admin, Client};
use tonic::{Status, transport::Channel};

use crate::support::{keylane, within};

/// The unary calls, on the queue "q". An event is written `key:payload`, and that is its dedup id too.
struct Calls {
    channel: Channel,
    admin: Admin,
}

impl Calls {
    async fn to(address: &str) -> Self {
        let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect().await;
        Self { channel: channel.unwrap(), admin: Client::connect(address).await.unwrap().admin() }
    }

    async fn push(&self, events: &[impl AsRef<str>]) -> Result<Vec<pb::PushResult>, Status> {
        self.push_events(events.iter().map(|text| event(text.as_ref())).collect()).await
    }

    async fn push_events(&self, events: Vec<pb::Event>) -> Result<Vec<pb::PushResult>, Status> {
        let request = pb::PushRequest { queue: "q".into(), events, ..Default::default() };
        let mut producer = ProducerServiceClient::new(self.channel.clone());
        Ok(within("a push", producer.push(request)).await?.into_inner().results)
    }

    /// All that is ready.
    async fn pull(&self) -> Vec<pb::Lease> {
        let request = pb::PullRequest { queue: "q".into(), max_keys: 1000, ..Default::default() };
        within("a pull", self.worker().pull(request)).await.unwrap().into_inner().leases
    }

    async fn ack(&self, lease: &pb::Lease, state: Option<&'static str>) -> Result<(), Status> {
        let (key, through_id) = (lease.key.clone(), lease.events.last().unwrap().id);
        let acks =
            vec![pb::Ack { key, token: lease.token, through_id, state: state.map(Into::into) }];
        let answer =
            within("an ack", self.worker().ack(pb::AckRequest { queue: "q".into(), acks })).await;
        assert_eq!(answer?.into_inner().stale, [0; 0]);
        Ok(())
    }

    async fn release(&self, pb::Lease { key, token, .. }: pb::Lease) {
        let leases = vec![pb::Release { key, token, ..Default::default() }];
        self.worker().release(pb::ReleaseRequest { queue: "q".into(), leases }).await.unwrap();
    }

    /// Acks until nothing is ready, and gives the events by key, each key's in the order that they came.
    async fn drain(&self) -> Vec<String> {
        let mut events = Vec::new();
        while let leases @ [_, ..] = &self.pull().await[..] {
            for lease in leases {
                self.ack(lease, None).await.unwrap();
                let texts =
                    lease.events.iter().map(|it| String::from_utf8_lossy(&it.payload).into_owned());
                events.extend(texts.map(|text| (lease.key.clone(), text)));
            }
        }
        events.sort_by(|a, b| a.0.cmp(&b.0));
        events.into_iter().map(|(key, text)| format!("{key}:{text}")).collect()
    }

    fn worker(&self) -> WorkerServiceClient<Channel> {
        WorkerServiceClient::new(self.channel.clone())
    }
}

fn event(text: &str) -> pb::Event {
    let (key, payload) = text.split_once(':').unwrap();
    let dedup_id = crc32fast::hash(text.as_bytes()).to_string();
    pb::Event {
        key: key.into(),
        payload: payload.to_owned().into(),
        dedup_id,
        ..Default::default()
    }
}

struct Ran {
    status: i32,
    /// Standard output, then standard error.
    text: String,
}

/// Runs the binary, with `--data`.
async fn offline(arguments: &[&str], data: &Path) -> Ran {
    run(&[arguments, &["--data", data.to_str().unwrap()]].concat()).await
}

async fn run(arguments: &[&str]) -> Ran {
    let mut command = keylane();
    let output =
        within("a command", command.args(arguments).stdin(std::process::Stdio::null()).output())
            .await
            .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    Ran { status: output.status.code().unwrap(), text }
}

impl Ran {
    #[track_caller]
    fn expect(self, status: i32, parts: &[&str]) -> Self {
        assert_eq!(self.status, status, "{}", self.text);
        for part in parts {
            assert!(self.text.contains(part), "{part:?} is not in:\n{}", self.text);
        }
        self
    }
}

/// The shard's last file whose name starts like this.
fn file(data: &Path, kind: &str) -> PathBuf {
    let paths = fs::read_dir(data.join("shard-0")).unwrap().map(|entry| entry.unwrap().path());
    let named = |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().starts_with(kind);
    paths.filter(|path| named(path) && path.extension().is_none()).max().expect(kind)
}

/// Flips a bit in the first place where the file has `text`, and says where that is.
fn flip(path: &Path, text: &str) -> usize {
    let mut bytes = fs::read(path).unwrap();
    let offset = bytes.windows(text.len()).position(|it| it == text.as_bytes()).expect(text);
    bytes[offset] ^= 1;
    fs::write(path, bytes).unwrap();
    offset
}
