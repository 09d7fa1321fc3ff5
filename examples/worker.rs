//! The shortest worker. It needs `keylane serve`.

#[tokio::main]
async fn main() -> Result<(), keylane::Error> {
    let client = keylane::Client::connect("127.0.0.1:7420").await?;
    let handler = |event: keylane::Delivery| async move {
        println!("{}: {:?}", event.key(), event.payload());
        Ok(()) // An ack. An error or a panic is a nack.
    };
    client.worker("orders").run(handler).await
}
