use super::*;

#[tokio::test]
async fn hundreds_of_clients_can_connect_before_any_is_accepted() {
    let listener = bind("127.0.0.1:0", "--listen").await.unwrap();
    let address = listener.local_addr().unwrap();
    for number in 0..500 {
        // A connection stays in the backlog even if its client closes it.
        let connected = tokio::time::timeout(Duration::from_secs(60), TcpStream::connect(address));
        assert!(matches!(connected.await, Ok(Ok(_))), "connection {number} found no room");
    }
}
