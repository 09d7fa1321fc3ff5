//! What the SDK prints in a program that has no `tracing` subscriber. That program is this test binary.

use keylane::{Client, Delivery, Event, Failure, Stop};
use tokio::process::Command;

use super::QUEUE;
use crate::support::{Embedded, within};

const SERVER: &str = "WARNINGS_TEST_SERVER";

async fn careless_program(address: &str) {
    let client = Client::connect(address).await.unwrap();
    let producer = client.producer(QUEUE).build();
    producer.send(Event::new("key", "first")).await.unwrap().await.unwrap();

    let stop = Stop::default();
    let worker = client.worker(QUEUE).stop_with(stop.clone());
    let handler = move |_: Delivery| {
        stop.drain();
        async { Err(Failure::new("no such\naccount")) }
    };
    worker.run(handler).await.unwrap();

    producer.send(Event::new("key", "second")).await.unwrap();
}

#[tokio::test]
async fn program_without_a_subscriber_hears_of_failed_handlers_and_unclosed_producers() {
    if let Ok(address) = std::env::var(SERVER) {
        return careless_program(&address).await;
    }
    let server = Embedded::start().await;
    let mut program = Command::new(std::env::current_exe().unwrap());
    program.arg("program_without_a_subscriber").env(SERVER, server.address());
    let output = within("the program", program.output()).await.unwrap();

    let printed = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{printed}");
    let expected = [
        r#"keylane: queue "q": the handler failed: "no such\naccount""#,
        "keylane: queue \"q\": the producer has ended with unconfirmed events, which may be lost: await \
         `Producer::close` before the program ends",
    ];
    assert_eq!(Vec::from_iter(printed.lines()), expected);
}
