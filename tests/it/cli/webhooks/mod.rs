//! `keylane work --url` and `--url-header`. Every URL here is that of a receiver that its test started.

mod addresses;
mod connections;
mod failures;
mod proxy;
mod receiver;
mod requests;
mod signatures;

use keylane::{Client, Event};
use serde_json::Value;
use tokio::process::Child;

use super::Fixture;
use crate::support::eventually;

/// Takes each event's URL from its header `url`, which may be on loopback.
const BY_HEADER: &str = "--url-header url --allow-network 127.0.0.1";

fn event(key: impl Into<String>, payload: &str) -> Event {
    Event::new(key.into(), payload.as_bytes().to_vec())
}

fn event_for(key: impl Into<String>, url: &str) -> Event {
    event(key, "{}").header("url", url)
}

impl Fixture {
    /// Starts a server whose queue `q` retries a failed event only when `Retry-After` says to.
    async fn without_retries() -> Self {
        let fixture = Self::start().await;
        fixture.ok("queue create q --set retry_min=1d --set retry_max=1d").await;
        fixture
    }

    async fn send(&self, queue: &str, events: impl IntoIterator<Item = Event>) {
        let client = Client::connect(self.server.address()).await.unwrap();
        let producer = client.producer(queue).build();
        producer.send_batch(Vec::from_iter(events)).await.unwrap();
        producer.close().await.unwrap();
    }

    fn start_sender(&self, flags: &str) -> Child {
        self.command(&format!("work q {flags}")).spawn().unwrap()
    }

    /// Sends webhooks until `q` has nothing but held keys.
    async fn deliver(&self, flags: &str) {
        assert_eq!(self.ok(&format!("work q --until-empty {flags}")).await, "");
    }

    /// Waits until a key of `q` has failed, and returns why.
    async fn reason(&self, key: &str) -> String {
        let reason = |key: Value| Some(key["last_failure"].as_str()?.to_owned());
        let show = format!("key show q {key}");
        let probe = async || reason(self.json(&show).await).filter(|it| !it.is_empty());
        eventually("a failure", probe).await
    }
}
