//! The signatures here were made by botocore, with the secret `secret`.

use super::*;

const BODY: &[u8] = br#"{"QueueName":"orders"}"#;
const HOST: &str = "localhost:7420";
const AUTHORIZATION: &str = "AWS4-HMAC-SHA256 Credential=KLEXAMPLE/20240501/eu-west-1/sqs/aws4_request, \
    SignedHeaders=content-type;host;x-amz-date;x-amz-target, \
    Signature=66e71615de18af6b26742cf2db4dfe313edbafe7888463ee9fe06c5f6fdae633";
const PRESIGNED: &str = "/000000000000/a%3Ab?Action=SendMessage&MessageBody=a%20b%2B%C3%A9~\
    &X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=KLEXAMPLE%2F20240501%2Feu-west-1%2Fsqs%2Faws4_request\
    &X-Amz-Date=20240501T120000Z&X-Amz-Expires=3600&X-Amz-SignedHeaders=host\
    &X-Amz-Signature=9b9c39c89d0edbc35d1037fe4d420f3b3c16453f5d86bf4fa3de88a70fa7e23c";

fn signed() -> Parts {
    let request = http::Request::post("/")
        .header("content-type", "application/x-amz-json-1.0;   charset=utf-8")
        .header("x-amz-target", "AmazonSQS.GetQueueUrl")
        .header("x-amz-date", "20240501T120000Z")
        .header("authorization", AUTHORIZATION);
    request.body(()).unwrap().into_parts().0
}

fn get(url: &str) -> Parts {
    http::Request::get(url).body(()).unwrap().into_parts().0
}

fn with(mut head: Parts, name: &'static str, value: &str) -> Parts {
    head.headers.insert(name, value.parse().unwrap());
    head
}

/// The code of the error, if a server whose clock shows `time` refuses the request.
fn refusal(request: (&Parts, &str, &[u8]), secret: &str, time: &str) -> Option<Code> {
    let now = humantime::parse_rfc3339(&format!("2024-05-01T{time}:00Z")).unwrap();
    let verified = Signature::read(request.0).and_then(|it| it.verify(secret, request, now));
    verified.err().map(|error| error.code)
}

#[test]
fn a_signature_is_good_for_a_quarter_of_an_hour_either_way() {
    let at = |time| refusal((&signed(), HOST, BODY), "secret", time);
    assert_eq!(["11:45", "12:00", "12:15"].map(at), [None; 3]);
    assert_eq!(["11:44", "12:16"].map(at), [Some(Code::SignatureDoesNotMatch); 2]);

    let extended = with(signed(), "authorization", &format!("{AUTHORIZATION}, Expires=9000"));
    assert_eq!(
        refusal((&extended, HOST, BODY), "secret", "12:16"),
        Some(Code::SignatureDoesNotMatch)
    );
}

#[test]
fn a_presigned_url_is_good_until_it_expires() {
    let at = |time| refusal((&get(PRESIGNED), HOST, b""), "secret", time);
    assert_eq!(["13:00", "13:01"].map(at), [None, Some(Code::SignatureDoesNotMatch)]);
}

#[test]
fn any_change_to_a_signed_request_is_refused() {
    let wrong = Some(Code::SignatureDoesNotMatch);
    let check = |head: Parts, host, body| refusal((&head, host, body), "secret", "12:00");
    assert_eq!(refusal((&signed(), HOST, BODY), "secreT", "12:00"), wrong);
    assert_eq!(check(signed(), "elsewhere:7420", BODY), wrong);
    assert_eq!(check(signed(), HOST, br#"{"QueueName":"others"}"#), wrong);
    assert_eq!(check(with(signed(), "x-amz-target", "AmazonSQS.CreateQueue"), HOST, BODY), wrong);
    assert_eq!(check(with(signed(), "x-amz-date", "20240501T120001Z"), HOST, BODY), wrong);
    assert_eq!(check(get(&PRESIGNED.replace("SendMessage", "PurgeQueue")), HOST, b""), wrong);
    assert_eq!(check(get(&PRESIGNED.replace("a%3Ab", "other")), HOST, b""), wrong);
    assert_eq!(check(get(&PRESIGNED.replace("3600", "9000")), HOST, b""), wrong);
    assert_eq!(check(get(PRESIGNED), HOST, b"DelaySeconds=9"), wrong);

    let redirected = with(get(PRESIGNED), "x-amz-target", "AmazonSQS.PurgeQueue");
    assert_eq!(check(redirected, HOST, b""), Some(Code::IncompleteSignature));
    assert_eq!(
        check(get("/?Action=ListQueues"), HOST, b""),
        Some(Code::MissingAuthenticationToken)
    );
}

#[test]
fn no_damaged_authorization_is_accepted() {
    for at in 0..AUTHORIZATION.len() {
        let (before, after) = (&AUTHORIZATION[..at], &AUTHORIZATION[at + 1..]);
        let head = with(signed(), "authorization", &format!("{before}#{after}"));
        let is_in_key_id = Signature::read(&head).is_ok_and(|it| it.key_id != "KLEXAMPLE");
        assert!(is_in_key_id || refusal((&head, HOST, BODY), "secret", "12:00").is_some(), "{at}");
        let head = with(signed(), "authorization", before);
        assert!(refusal((&head, HOST, BODY), "secret", "12:00").is_some(), "{at}");
    }
}
