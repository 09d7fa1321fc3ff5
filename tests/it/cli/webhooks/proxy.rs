//! `--url-proxy`

use std::sync::{Arc, Mutex};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    BY_HEADER, Fixture, event, event_for,
    receiver::{Receiver, Reply},
};
use crate::cli::assert_contains;

/// Records each `CONNECT` request, and joins it to one receiver, whichever host it names.
struct Proxy {
    address: String,
    requests: Arc<Mutex<Vec<String>>>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    async fn to(receiver: &Receiver) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let (port, log) = (receiver.port, requests.clone());
        let task = tokio::spawn(async move {
            let mut tunnels = JoinSet::new();
            loop {
                let mut client = BufReader::new(listener.accept().await.unwrap().0);
                let mut request = String::new();
                while client.read_line(&mut request).await.unwrap() > "\r\n".len() {}
                log.lock().unwrap().push(request);
                let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
                tunnels.spawn(async move { copy_bidirectional(&mut client, &mut server).await });
            }
        });
        Self { address, requests, _task: AbortOnDropHandle::new(task) }
    }

    fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

#[tokio::test]
async fn the_proxy_gets_the_name_of_a_fixed_url_and_keeps_its_credentials() {
    let (fixture, receiver) = (Fixture::start().await, Receiver::accepting().await);
    let proxy = Proxy::to(&receiver).await;
    fixture.send("q", [event("a", "1"), event("a", "2")]).await;
    let host = format!("localhost:{}", receiver.port);
    fixture
        .deliver(&format!("--url http://{host}/a --url-proxy http://u:p@{}", proxy.address))
        .await;
    let [tunnel] = proxy.requests().try_into().unwrap();
    assert_contains(&tunnel, &[&format!("CONNECT {host} "), "Proxy-Authorization: Basic dTpw"]);
    let [first, second] = receiver.requests().try_into().unwrap();
    assert_eq!((first.path(), first.text(), second.text()), ("/a", "1", "2"));
    assert!(!first.headers.keys().any(|name| name.contains("authorization")), "{first:?}");
}

#[tokio::test]
async fn the_proxy_gets_only_checked_addresses_of_a_url_from_a_header() {
    let (fixture, receiver) = (Fixture::without_retries().await, Receiver::accepting().await);
    let proxy = Proxy::to(&receiver).await;
    let url = format!("http://localhost:{}", receiver.port);
    let flag = format!("--url-proxy http://{}", proxy.address);
    fixture.send("q", [event_for("refused", &url)]).await;
    let mut sender = fixture.start_sender(&format!("--url-header url {flag}"));
    assert_contains(&fixture.reason("refused").await, &["is not a public address"]);
    assert_eq!(proxy.requests(), [""; 0]);
    sender.kill().await.unwrap();

    fixture.send("next", [event_for("allowed", &url)]).await;
    fixture.ok(&format!("work next --until-empty {BY_HEADER} {flag}")).await;
    assert_contains(&proxy.requests()[0], &[&format!("CONNECT 127.0.0.1:{} ", receiver.port)]);
    assert_eq!(receiver.requests().len(), 1);
}

#[tokio::test]
async fn a_refusal_names_the_proxy_but_not_its_password() {
    let (fixture, receiver) = (Fixture::without_retries().await, Receiver::accepting().await);
    let proxy = Receiver::start(|_| Reply::status(407)).await;
    fixture.send("q", [event("a", "1")]).await;
    let with_password = proxy.url.replace("//", "//user:s3cret@");
    let _sender =
        fixture.start_sender(&format!("--url {} --url-proxy {with_password}", receiver.url));
    let reason = fixture.reason("a").await;
    assert_contains(&reason, &[&format!("through {}", proxy.url), "authorization required"]);
    assert!(!reason.contains("s3cret"), "{reason}");
    assert_eq!(receiver.connections(), 0);
}
