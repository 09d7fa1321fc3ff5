//! Any SQS request, in JSON or Query, is decoded or refused. Any text survives both protocols, and stays text in XML.

#![no_main]

// This module is private to the `keylane` crate.
#[allow(dead_code, unused_imports)]
#[path = "../../src/api/sqs/protocol/mod.rs"]
mod protocol;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use protocol::{Protocol, Request, Writer, decode, is_valid_text};

const ACTIONS: [&str; 8] = [
    "SendMessage",
    "SendMessageBatch",
    "ReceiveMessage",
    "ChangeMessageVisibilityBatch",
    "CreateQueue",
    "UntagQueue",
    "ListQueues",
    "StartMessageMoveTask",
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((choice, body)) = data.split_first() else { return };
    let action = ACTIONS[usize::from(*choice) % ACTIONS.len()];
    let json = decode(Some(format!("AmazonSQS.{action}").as_bytes()), "", body);
    let query = decode(None, &format!("Action={action}"), body);
    for error in [json, query].into_iter().filter_map(Result::err) {
        let json = Writer::error(Protocol::Json, &error, "id");
        let json: serde_json::Value = serde_json::from_slice(&json).unwrap();
        assert_eq!(json["message"], error.message);
        let xml = String::from_utf8(Writer::error(Protocol::Query, &error, "id")).unwrap();
        // The declaration, and two tags for each of six elements.
        assert!(is_valid_text(&xml) && !xml.contains('\r') && xml.matches('<').count() == 13);
    }

    let text = String::from_utf8_lossy(body);
    let json = serde_json::json!({ "MessageBody": text }).to_string();
    let form = format!("MessageBody={}", utf8_percent_encode(&text, NON_ALPHANUMERIC));
    for request in [
        decode(Some(b"AmazonSQS.SendMessage"), "", json.as_bytes()),
        decode(None, "Action=SendMessage", form.as_bytes()),
    ] {
        assert!(matches!(request, Ok(Request::SendMessage(it)) if it.message_body == text));
    }
});
