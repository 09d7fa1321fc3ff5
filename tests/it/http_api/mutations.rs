//! Whatever is done to a request, the server answers it, and accepts no JSON that is wrong for the method.

use prost_reflect::DynamicMessage;

use super::{
    ACK, CREATE_QUEUE, PULL, PUSH,
    client::{Http, JSON},
    unary_methods,
};
use crate::support::Embedded;

const ROUNDS: u64 = 3000;

const REQUESTS: [(&str, &str); 6] = [
    (
        PUSH,
        r#"{"queue":"q","acks":"ACKS_QUORUM","events":[{"key":"a\u00e9","payload":"aGk=","delay":"0.5s",
        "headers":{"a":"b"}},{"position":{"source":"s","offset":"7"},"dedup_id":"1"}]}"#,
    ),
    (PULL, r#"{"queue":"q","maxKeys":2,"minPriority":0,"worker":"w"}"#),
    (ACK, r#"{"acks":[{"key":"a","token":"1","throughId":1,"state":"AA=="}],"queue":"q"}"#),
    (CREATE_QUEUE, r#"{"queue":"r","settings":{"lease_timeout":"10s"}}"#),
    ("/keylane.v1.AdminService/PurgeDeadLetters", r#"{"queue":"q","selection":{"all":true}}"#),
    (
        "/keylane.v1.HistoryService/ListHistory",
        r#"{"queue":"q","since":"2026-05-01T14:00:00.5+02:00"}"#,
    ),
];

const PIECES: &str = r#"{ } [ ] , : " \ null true 0 9 - . 1e999 18446744073709551616 \ud800 é {} [] "key":"k", % %ff + & ="#;

fn mutate(original: &str, random: &mut fastrand::Rng) -> Vec<u8> {
    let (mut bytes, pieces) = (Vec::from(original), Vec::from_iter(PIECES.split(' ')));
    for _ in 0..random.usize(1..=3) {
        let start = random.usize(..=bytes.len());
        let end = bytes.len().min(start + random.usize(..3));
        let from = random.usize(..original.len());
        let inserted = match random.u8(..4) {
            0 => Vec::new(),
            1 => vec![random.u8(..)],
            2 => original.bytes().skip(from).take(random.usize(..12)).collect(),
            _ => pieces[random.usize(..pieces.len())].into(),
        };
        bytes.splice(start..end, inserted);
    }
    bytes
}

#[tokio::test]
async fn mutated_json_is_accepted_only_if_it_is_valid() {
    let server = Embedded::start().await;
    let (mut http, methods) = (Http::connect(server.address()).await, unary_methods());
    let mut accepted = 0;
    for seed in 0..ROUNDS {
        let (path, original) = REQUESTS[seed as usize % REQUESTS.len()];
        let request = mutate(original, &mut fastrand::Rng::with_seed(seed));
        let (_, method) = methods.iter().find(|(other, _)| other == path).unwrap();
        let mut parser = serde_json::Deserializer::from_slice(&request);
        let valid =
            DynamicMessage::deserialize(method.input(), &mut parser).and_then(|_| parser.end());

        let reply = http.send("POST", path, &[JSON], request.clone()).await;
        let context = || format!("seed {seed}: {}: {reply:?}", request.escape_ascii());
        assert!(reply.status < 500 && reply.json().is_object(), "{}", context());
        assert!(valid.is_ok() || reply.status == 400, "{}", context());
        accepted += u64::from(reply.status == 200);
    }
    assert!((ROUNDS / 100..ROUNDS / 2).contains(&accepted), "{accepted}");
}

#[tokio::test]
async fn mutated_url_is_answered() {
    let server = Embedded::start().await;
    let (mut http, mut accepted) = (Http::connect(server.address()).await, 0);
    for seed in 0..ROUNDS / 3 {
        let query =
            mutate("key=a%C3%A9+b&type=t&delay=1h+1.5s", &mut fastrand::Rng::with_seed(seed));
        let Ok(uri) = http::Uri::try_from([b"/v1/queues/q/events?", &query[..]].concat()) else {
            continue;
        };
        let reply = http.post(&uri.to_string(), "x").await;
        assert!([200, 400].contains(&reply.status), "seed {seed}: {uri}: {reply:?}");
        accepted += u64::from(reply.status == 200);
    }
    assert!((ROUNDS / 100..ROUNDS / 3).contains(&accepted), "{accepted}");
}
