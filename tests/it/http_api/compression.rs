//! A request's body may be compressed with gzip.

use std::io::Read;

use flate2::{Compression, bufread::GzEncoder};
use keylane::proto as pb;
use keylane_core::limits::{MIB, PAYLOAD_BYTES, REQUEST_BYTES};
use prost::Message;
use serde_json::json;

use super::{
    LIST_QUEUES, PUSH, RAW_PUSH,
    client::{Http, JSON, PROTOBUF},
};
use crate::support::{Embedded, calls::pull};

const GZIP: (&str, &str) = ("content-encoding", "gzip");

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut compressed = Vec::new();
    GzEncoder::new(plain, Compression::fast()).read_to_end(&mut compressed).unwrap();
    compressed
}

#[tokio::test]
async fn every_route_takes_a_compressed_body() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    let json = json!({ "queue": "q", "events": [{ "key": "a", "payload": "anNvbg==" }] });
    http.send("POST", PUSH, &[JSON, GZIP], gzip(json.to_string().as_bytes())).await.ok();

    let event = pb::Event { key: "a".into(), payload: "protobuf".into(), ..Default::default() };
    let push = pb::PushRequest { queue: "q".into(), events: vec![event], ..Default::default() };
    let reply = http.send("POST", PUSH, &[PROTOBUF, GZIP], gzip(&push.encode_to_vec())).await;
    assert_eq!(reply.status, 200, "{reply:?}");

    let two_members = [gzip(b"ra"), gzip(b"w")].concat();
    http.send("POST", RAW_PUSH, &[("content-encoding", "GZip")], two_members).await.ok();
    http.send("POST", RAW_PUSH, &[GZIP], "").await.ok();
    http.send("POST", RAW_PUSH, &[("content-encoding", "identity")], "plain").await.ok();

    let lease = pull(&server.channel().await, "q", "").await;
    let payloads = Vec::from_iter(lease.events.iter().map(|it| &it.payload));
    assert_eq!(payloads, ["json", "protobuf", "raw", "", "plain"]);
}

#[tokio::test]
async fn limit_applies_to_the_decompressed_body() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    http.send("POST", RAW_PUSH, &[GZIP], gzip(&vec![0; PAYLOAD_BYTES])).await.ok();
    let reply = http.send("POST", RAW_PUSH, &[GZIP], gzip(&vec![0; PAYLOAD_BYTES + 1])).await;
    reply.refused(400, "decompressed body is over the limit of 1 MiB");

    // The damage at the end is never reached.
    let mut body = gzip(&vec![b' '; MIB]).repeat(2 * REQUEST_BYTES / MIB);
    body.extend(b"damage");
    http.send("POST", PUSH, &[JSON, GZIP], body).await.refused(400, "over the limit of 16 MiB");
}

#[tokio::test]
async fn damaged_or_unknown_compression_is_refused_and_stores_nothing() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    let whole = gzip(b"payload");
    let (mut wrong_checksum, checksum_at) = (whole.clone(), whole.len() - 8);
    wrong_checksum[checksum_at] ^= 1;
    let trailing = [&whole[..], b"more"].concat();
    let shortened = (1..whole.len()).map(|length| whole[..length].to_vec());
    for body in shortened.chain([wrong_checksum, trailing, b"not compressed".into()]) {
        http.send("POST", RAW_PUSH, &[GZIP], body).await.refused(400, "not valid gzip");
    }
    for headers in [&[("content-encoding", "zstd")][..], &[GZIP, GZIP]] {
        let reply = http.send("POST", RAW_PUSH, headers, gzip(&whole)).await;
        assert_eq!(reply.refused(501, "gzip")["code"], "unimplemented");
        assert_eq!(reply.headers["accept-encoding"], "gzip");
    }
    assert_eq!(http.call(LIST_QUEUES, "").await, json!({}));
}
