//! Finding a server, and the admin client's lists and errors.

use keylane::{Client, ErrorKind, Event, Tls};

use super::*;
use crate::support::Process;

#[tokio::test]
async fn server_that_is_not_there_is_one_line_that_names_it() {
    let absent = Process::reserve();
    let error = Client::connect(absent.address()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    let line = error.to_string();
    assert!(line.contains(absent.address()) && line.contains("keylane serve"), "{line}");
    assert!(!line.contains('\n') && !error.fate_unknown());
}

#[test]
fn unusable_options_are_refused_before_connecting() {
    let kind = |builder: keylane::ClientBuilder| builder.connect_lazy().unwrap_err().kind();
    for address in [
        "",
        "localhost",
        "localhost:port",
        "a b:1",
        "ftp://localhost:1",
        "localhost:1,",
        "localhost:1/x",
    ] {
        assert_eq!(kind(Client::builder(address)), ErrorKind::Config, "{address:?}");
    }
    assert_eq!(kind(Client::builder("localhost:1").token("two\nlines")), ErrorKind::Config);
    let tls = Tls::new().ca("").identity("no certificate", "no key");
    assert_eq!(kind(Client::builder("localhost:1").tls(tls)), ErrorKind::Config);
}

#[tokio::test]
async fn client_moves_to_the_next_address_when_one_stops_serving() {
    let (absent, mut first, second) =
        (Process::reserve(), Setup::new(&[]).await, Setup::new(&[]).await);
    let addresses = [absent.address(), first.server.address(), second.server.address()];
    let client = Client::connect(addresses.join(",")).await.unwrap();
    let producer = client.producer(QUEUE).build();
    producer.send(event("a1")).await.unwrap().await.unwrap();
    assert_eq!(first.stored("a").await, ["a1"]);

    first.server.stop().await;
    within("the push", producer.send(event("a2")).await.unwrap()).await.unwrap();
    assert_eq!(second.stored("a").await, ["a2"]);
    assert_eq!(client.admin().purge_queue(QUEUE).await.unwrap(), 1);
}

#[tokio::test]
async fn list_goes_on_past_its_first_page() {
    let setup = Setup::new(&[]).await;
    let producer = setup.client.producer(QUEUE).build();
    producer.send_batch((0..2500).map(|n| Event::new(format!("k{n}"), ""))).await.unwrap();
    producer.close().await.unwrap();
    assert_eq!(setup.admin.keys(QUEUE, None).all().await.unwrap().len(), 2500);
    assert_eq!(setup.admin.peek(QUEUE, None).first(1200).await.unwrap().len(), 1200);
}

#[tokio::test]
async fn refusals_keep_their_kind_and_message() {
    let Setup { admin, server: _server, .. } = Setup::new(&[]).await;
    let missing = admin.queue("other").await.unwrap_err();
    assert_eq!(missing.kind(), ErrorKind::QueueNotFound);
    assert!(missing.to_string().contains("\"other\"") && !missing.is_retryable());
    assert_eq!(admin.create_queue(QUEUE, &[]).await.unwrap_err().kind(), ErrorKind::QueueExists);
    let unknown = admin.update_queue(QUEUE, &[("colour", "red")]).await.unwrap_err();
    assert_eq!(unknown.kind(), ErrorKind::Invalid);
}
