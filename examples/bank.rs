//! A bank balance in key state. The state is replaced in the same record as the ack, so a transfer
//! counts exactly once however often it is tried, with no database.
//!
//! Run it with `cargo run --example bank`. It starts a server of its own.

use std::time::Duration;

use keylane::{BoxError, Client, Delivery, Event, Failure, Json, Stop, server::TestServer};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Transfer {
    cents: i64,
}

fn balance(state: &[u8]) -> Result<i64, BoxError> {
    Ok(if state.is_empty() { 0 } else { str::from_utf8(state)?.parse()? })
}

async fn apply(event: Delivery) -> Result<(), Failure> {
    let Transfer { cents } = event.json()?;
    let after = balance(&event.state())? + cents;
    if after < 0 {
        return Err(Failure::give_up("insufficient funds"));
    }
    event.set_state(after.to_string())?;
    if event.attempt() == 1 {
        // The state that was just set goes with this failure.
        return Err(Failure::new("a made-up outage").retry_in(Duration::ZERO));
    }
    Ok(())
}

#[tokio::main]
pub async fn main() -> Result<(), BoxError> {
    let server = TestServer::start().await?;
    let client = Client::connect(server.address()).await?;
    let admin = client.admin();
    admin.create_queue("transfers", &[("on_exhausted", "skip")]).await?;

    let producer = client.producer_with::<Transfer>("transfers", Json).build();
    for (id, account, cents) in [
        ("t1", "alice", 10_000),
        ("t2", "bob", 500),
        ("t3", "alice", -2_500),
        ("t3", "alice", -2_500), // Sent twice, and stored once.
        ("t4", "bob", -900),     // More than he has.
        ("t5", "bob", 250),
    ] {
        producer.send(Event::new(account, Transfer { cents }).dedup_id(id)).await?;
    }
    producer.close().await?;

    let stop = Stop::new();
    let worker = tokio::spawn(client.worker("transfers").stop_with(stop.clone()).run(apply));
    while admin.queue("transfers").await?.pending > 0 {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    stop.drain();
    worker.await??;

    for (account, expected) in [("alice", 7_500), ("bob", 750)] {
        let cents = balance(&admin.key("transfers", account).await?.state)?;
        println!("{account} has {cents} cents");
        assert_eq!(cents, expected);
    }
    Ok(())
}
