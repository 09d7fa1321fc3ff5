//! The calls that the storage tests make. The library's unit tests include this file too.

use keylane::proto::{
    self as pb, producer_service_client::ProducerServiceClient,
    worker_service_client::WorkerServiceClient,
};
use keylane::{Admin, Client, admin::KeyStatus};
use tonic::{Status, transport::Channel};

use crate::support::within;

/// The unary calls, on the queue "q". An event is written `key:payload`, and that is its dedup id too.
pub struct Calls {
    pub channel: Channel,
    pub admin: Admin,
}

impl Calls {
    pub async fn to(address: &str) -> Self {
        let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect().await;
        Self { channel: channel.unwrap(), admin: Client::connect(address).await.unwrap().admin() }
    }

    pub async fn push(&self, events: &[impl AsRef<str>]) -> Result<Vec<pb::PushResult>, Status> {
        self.push_events(events.iter().map(|text| event(text.as_ref())).collect()).await
    }

    pub async fn push_events(&self, events: Vec<pb::Event>) -> Result<Vec<pb::PushResult>, Status> {
        let request = pb::PushRequest { queue: "q".into(), events, ..Default::default() };
        let mut producer = ProducerServiceClient::new(self.channel.clone());
        Ok(within("a push", producer.push(request)).await?.into_inner().results)
    }

    /// All that is ready.
    pub async fn pull(&self) -> Vec<pb::Lease> {
        let request = pb::PullRequest { queue: "q".into(), max_keys: 1000, ..Default::default() };
        within("a pull", self.worker().pull(request)).await.unwrap().into_inner().leases
    }

    pub async fn ack(&self, lease: &pb::Lease, state: Option<&'static str>) -> Result<(), Status> {
        let (key, through_id) = (lease.key.clone(), lease.events.last().unwrap().id);
        let acks = vec![pb::Ack {
            key,
            token: lease.token,
            through_id,
            state: state.map(Into::into),
            ..Default::default()
        }];
        let answer =
            within("an ack", self.worker().ack(pb::AckRequest { queue: "q".into(), acks })).await;
        assert_eq!(answer?.into_inner().stale, [0; 0]);
        Ok(())
    }

    pub async fn release(&self, pb::Lease { key, token, .. }: pb::Lease) {
        let leases = vec![pb::Release { key, token, ..Default::default() }];
        self.worker().release(pb::ReleaseRequest { queue: "q".into(), leases }).await.unwrap();
    }

    /// Acks until nothing is ready, and gives the events by key, each key's in the order that they came.
    pub async fn drain(&self) -> Vec<String> {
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

    pub fn worker(&self) -> WorkerServiceClient<Channel> {
        WorkerServiceClient::new(self.channel.clone())
    }
}

pub fn event(text: &str) -> pb::Event {
    let (key, payload) = text.split_once(':').unwrap();
    let dedup_id = crc32fast::hash(text.as_bytes()).to_string();
    pb::Event {
        key: key.into(),
        payload: payload.to_owned().into(),
        dedup_id,
        ..Default::default()
    }
}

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
