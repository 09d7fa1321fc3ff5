//! Alarms ahead of telemetry. An alarm that is pushed behind 5,000 readings is handled among the
//! first, and with `order = priority` it overtakes its own device's readings too.
//!
//! Run it with `cargo run --example alarms`. It starts a server of its own.

use keylane::{BoxError, Client, Delivery, Event, Stop, server::TestServer};
use tokio::sync::mpsc;

#[tokio::main]
pub async fn main() -> Result<(), BoxError> {
    let server = TestServer::start().await?;
    let client = Client::connect(server.address()).await?;
    let settings = [("priority.alarm", "9"), ("order", "priority")];
    client.admin().create_queue("devices", &settings).await?;

    let producer = client.producer("devices").build();
    let reading = |n| Event::new(format!("boiler-{}", n % 500), "71 °C").event_type("telemetry");
    producer.send_batch((0..5000).map(reading)).await?;
    producer.send(Event::new("boiler-499", "140 °C").event_type("alarm")).await?;
    producer.close().await?;

    let (stop, (handled, mut types)) = (Stop::new(), mpsc::unbounded_channel());
    let worker = client.worker("devices").concurrency(1).stop_with(stop.clone());
    let worker = tokio::spawn(worker.run(move |event: Delivery| {
        let noted = handled.send(event.event_type().to_owned());
        async { Ok(noted?) }
    }));
    let mut readings = 0;
    while types.recv().await.is_some_and(|event_type| event_type != "alarm") {
        readings += 1;
    }
    stop.drain();
    worker.await??;

    println!("the alarm waited for {readings} of 5000 readings");
    assert!(readings < 10);
    Ok(())
}
