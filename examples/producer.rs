//! The shortest producer. It needs `keylane serve`.

#[tokio::main]
async fn main() -> Result<(), keylane::Error> {
    let client = keylane::Client::connect("127.0.0.1:7420").await?;
    let producer = client.producer("orders").build();
    producer.send(keylane::Event::new("customer-7", "placed")).await?;
    producer.send(keylane::Event::new("customer-7", "paid")).await?;
    producer.close().await // Waits until both are on disk.
}
