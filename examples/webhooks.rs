//! Webhooks for each account, in order. One account's endpoint is down and another's is gone, and
//! neither delays the third.
//!
//! Run it with `cargo run --example webhooks`. It starts a server of its own.
//!
//! It shows how a handler reports failures. To send real webhooks, use `keylane work --url`.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use keylane::{BoxError, Client, Delivery, Event, Failure, Stop, Text, server::TestServer};

/// Stands in for the accounts' HTTP endpoints.
#[derive(Default)]
struct Endpoints {
    received: Mutex<BTreeMap<String, Vec<String>>>,
}

impl Endpoints {
    fn post(&self, account: &str, body: &str) -> u16 {
        let mut received = self.received.lock().unwrap();
        let acme_has_all = received.get("acme").is_some_and(|hooks| hooks.len() == 3);
        let status = match account {
            "initech" => 410,
            "globex" if !acme_has_all => 503,
            _ => 200,
        };
        if status == 200 {
            received.entry(account.into()).or_default().push(body.into());
        }
        println!("{account:8} {body:16} {status}");
        status
    }
}

#[tokio::main]
pub async fn main() -> Result<(), BoxError> {
    let server = TestServer::start().await?;
    let client = Client::connect(server.address()).await?;
    let admin = client.admin();
    admin.create_queue("webhooks", &[("on_exhausted", "skip")]).await?;

    let hooks = ["invoice.created", "invoice.sent", "invoice.paid"];
    let producer = client.producer_with("webhooks", Text).build();
    for account in ["globex", "initech", "acme"] {
        for hook in hooks {
            producer.send(Event::new(account, hook)).await?;
        }
    }
    producer.close().await?;

    let (endpoints, stop) = (Arc::new(Endpoints::default()), Stop::new());
    let internet = endpoints.clone();
    let worker = client.worker("webhooks").stop_with(stop.clone()).run(move |hook: Delivery| {
        let internet = internet.clone();
        async move {
            match internet.post(hook.key(), str::from_utf8(hook.payload())?) {
                200 => Ok(()),
                410 => Err(Failure::give_up("the endpoint is gone")),
                // It comes again after a backoff, and the account's later hooks wait behind it.
                status => Err(Failure::new(format!("status {status}"))),
            }
        }
    });
    let worker = tokio::spawn(worker);
    while admin.queue("webhooks").await?.pending > 0 {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    stop.drain();
    worker.await??;

    let dead = admin.dead_letters("webhooks", Some("initech")).all().await?;
    println!("initech has {} dead letters: {}", dead.len(), dead[0].reason);
    let received = endpoints.received.lock().unwrap();
    assert!(received["acme"] == hooks && received["globex"] == hooks && dead.len() == 3);
    Ok(())
}
