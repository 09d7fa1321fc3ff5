//! A batch that has timed out is never stored behind later events of its key.

use keylane::ErrorKind;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::*;

/// The type of an HTTP/2 HEADERS frame. Higher types carry neither a message nor a status.
const HEADERS_FRAME: u8 = 1;

#[tokio::test]
async fn batch_that_timed_out_in_a_slow_relay_is_not_stored_after_later_ones() {
    for shards in ["1", "3"] {
        let setup = Setup::new(&[("shards", shards)]).await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = Client::builder(listener.local_addr().unwrap().to_string()).connect_lazy();
        let producer = client.unwrap().producer(QUEUE).delivery_timeout(ms(3000)).build();

        // Forwards connections, but hands the one that carries `a-late` to the test.
        let (server, (stalled, mut stalls)) = (setup.server.address().to_owned(), mpsc::channel(1));
        tokio::spawn(async move {
            while let Ok((mut downstream, _)) = listener.accept().await {
                let (mut upstream, stalled) =
                    (TcpStream::connect(&server).await.unwrap(), stalled.clone());
                tokio::spawn(async move {
                    if let Some(held) =
                        forward_until(&mut downstream, &mut upstream, b"a-late").await
                    {
                        _ = stalled.send((downstream, upstream, held)).await;
                    }
                });
            }
        });

        producer.send(event("a1")).await.unwrap().await.unwrap();
        let late = producer.send(event("a-late")).await.unwrap();
        let (_downstream, mut upstream, held) = within("the batch", stalls.recv()).await.unwrap();
        let error = within("the timeout", late).await.unwrap_err();
        assert_eq!((error.kind(), error.fate_unknown()), (ErrorKind::TimedOut, true));
        producer.send(event("a3")).await.unwrap().await.unwrap();

        upstream.write_all(&held).await.unwrap();
        within("the server to answer the late batch", read_answer(&mut upstream)).await;
        assert_eq!(setup.stored("a").await, ["a1", "a3"]);
    }
}

/// Forwards requests until one contains `marker`, and returns that chunk instead of forwarding it.
async fn forward_until(
    downstream: &mut TcpStream,
    upstream: &mut TcpStream,
    marker: &[u8],
) -> Option<Vec<u8>> {
    let (mut request, mut reply) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    loop {
        tokio::select! {
            read = downstream.read(&mut request) => {
                let piece = &request[..read.ok().filter(|length| *length > 0)?];
                if piece.windows(marker.len()).any(|window| window == marker) {
                    return Some(piece.into());
                }
                upstream.write_all(piece).await.ok()?;
            }
            read = upstream.read(&mut reply) => {
                downstream.write_all(&reply[..read.ok().filter(|length| *length > 0)?]).await.ok()?;
            }
        }
    }
}

/// Reads frames until one holds a message or the stream's status.
async fn read_answer(server: &mut TcpStream) {
    let mut head = [0; 9];
    while server.read_exact(&mut head).await.is_ok() && head[3] > HEADERS_FRAME {
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
        server.read_exact(&mut vec![0; length as usize]).await.unwrap();
    }
}
