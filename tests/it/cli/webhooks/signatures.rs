//! Which secrets sign a request. `tests/webhooks` checks signatures with the reference libraries.

use std::{fs, time::UNIX_EPOCH};

use base64::{Engine, prelude::BASE64_STANDARD};
use ring::hmac;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{
    Fixture, event,
    receiver::{Receiver, Request},
};
use crate::{
    cli::assert_contains,
    support::{eventually, within},
};

fn secret(number: u8) -> String {
    format!("whsec_{}", BASE64_STANDARD.encode([number; 32]))
}

/// The numbers of the secrets that signed a request.
fn signed_by(request: &Request) -> Vec<u8> {
    let (id, timestamp) = (request.header("webhook-id"), request.header("webhook-timestamp"));
    let content = format!("{id}.{timestamp}.{}", request.text());
    let signature = |number| {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &[number; 32]), content.as_bytes());
        format!("v1,{}", BASE64_STANDARD.encode(tag))
    };
    let signatures = request.header("webhook-signature").split(' ');
    signatures.map(|given| (0..10).find(|&it| signature(it) == given).expect(given)).collect()
}

#[tokio::test]
async fn a_tenant_with_secrets_of_its_own_is_signed_only_with_those() {
    let (fixture, receiver) = (Fixture::start().await, Receiver::accepting().await);
    fixture.write("secrets", format!("{}\n{} acme\n{} acme\n", secret(1), secret(2), secret(3)));
    for key in ["birch", "acme", "{acme}:7"] {
        fixture.send("q", [event(key, "{}")]).await;
        fixture.deliver(&format!("--url {} --secret-file secrets", receiver.url)).await;
    }
    let signers: Vec<_> = receiver.requests().iter().map(signed_by).collect();
    assert_eq!(signers, [vec![1], vec![2, 3], vec![2, 3]]);
}

#[tokio::test]
async fn secrets_change_while_it_runs_and_nothing_is_sent_unsigned() {
    let (fixture, receiver) = (Fixture::start().await, Receiver::accepting().await);
    let replace = |text: String| {
        fixture.write("new", format!("\u{feff}{text:200}"));
        // Neither its size nor its modification time shows that it is another file.
        fs::File::open(fixture.path("new")).unwrap().set_modified(UNIX_EPOCH).unwrap();
        fs::rename(fixture.path("new"), fixture.path("secrets")).unwrap();
    };
    replace(format!("{} acme", secret(1)));
    fixture.ok("queue create q --set retry_max=100ms --set max_attempts=1000").await;
    fixture.push("birch:1").await;
    let mut sender = fixture.start_sender(&format!("--url {} --secret-file secrets", receiver.url));
    assert_contains(&fixture.reason("birch").await, &["no secret for the tenant \"birch\""]);

    replace(format!("{} acme\n{} birch", secret(1), secret(2)));
    assert_eq!(signed_by(&receiver.wait_for(1).await[0]), [2]);

    replace("broken".into());
    let mut log = BufReader::new(sender.stderr.take().unwrap()).lines();
    let warned = async || {
        let line = within("a warning", log.next_line()).await.unwrap().unwrap();
        line.contains("the previous secrets stay in use").then_some(())
    };
    eventually("the warning about the file", warned).await;
    fixture.push("acme:1").await;
    assert_eq!(signed_by(&receiver.wait_for(2).await[1]), [1]);
}
