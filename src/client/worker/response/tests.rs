//! The decoder agrees with prost, also on fields that it does not know and on damaged input.

use super::*;

/// Field 15 with each wire type: a number, 64 bits, bytes and 32 bits.
const UNKNOWN: &[u8] = b"\x78\x01\x7912345678\x7a\x01x\x7d1234";

fn nest(field: u8, message: &[u8]) -> Vec<u8> {
    let mut out = UNKNOWN.to_vec();
    crate::client::encoding::put_bytes(&mut out, field, message);
    out
}

fn sample() -> Vec<u8> {
    let event = pb::LeasedEvent {
        id: u64::MAX,
        payload: vec![7; 200].into(),
        r#type: "t".into(),
        headers: [("h".into(), "v".into())].into(),
        attempt: 2,
        push_time: Some(prost_types::Timestamp { seconds: 3, nanos: 4 }),
        dedup_id: "d".into(),
        redelivered: true,
    };
    let lease = pb::Lease { key: "key".into(), token: 300, ..Default::default() };
    let lease = [lease.encode_to_vec(), nest(5, &[UNKNOWN, &event.encode_to_vec()].concat())];
    let rest = pb::WorkResponse { lost: vec![1, 2], confirmed: 9, ..Default::default() };
    [nest(1, &lease.concat()), rest.encode_to_vec(), UNKNOWN.to_vec()].concat()
}

#[test]
fn unknown_fields_are_skipped() {
    let Response { leases, data, rest } = Response::read(sample().into()).unwrap();
    assert_eq!((rest.lost, rest.confirmed, leases.len()), (vec![1, 2], 9, 1));
    let (lease, event) = (&leases[0], &data.events[0]);
    assert_eq!((lease.token, lease.ttl, lease.events.clone()), (300, LONGEST_DURATION, 0..1));
    assert_eq!((event.id, event.attempt, event.redelivered), (u64::MAX, 2, true));
    assert_eq!((&*event.payload, event.push_time), (&[7; 200][..], 3_000_000_004));
    let texts = [lease.key, event.event_type, event.dedup_id].map(|span| data.get(span));
    assert_eq!(texts, ["key", "t", "d"].map(str::as_bytes));
    assert_eq!(Vec::from_iter(data.headers(event)), [(&b"h"[..], &b"v"[..])]);
}

#[test]
fn damaged_response_causes_no_panic_and_one_that_is_cut_short_is_an_error() {
    let sample = sample();
    for at in 0..sample.len() {
        let cut = Bytes::copy_from_slice(&sample[..at]);
        assert_eq!(Response::read(cut.clone()).is_ok(), pb::WorkResponse::decode(cut).is_ok());
        for byte in [0, 0x7f, 0xff] {
            let mut damaged = sample.clone();
            damaged[at] = byte;
            let is_valid = pb::WorkResponse::decode(&*damaged).is_ok();
            match Response::read(damaged.into()) {
                Ok(Response { data, .. }) => {
                    assert!(data.events.iter().all(|event| data.headers(event).count() <= 2));
                }
                Err(error) => assert!(!is_valid, "{error}"),
            }
        }
    }
}
