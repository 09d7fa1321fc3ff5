use super::*;

/// The same calls in both protocols.
const CALLS: [(&str, &str, &str); 6] = [
    (
        "SendMessageBatch",
        r#"{"QueueUrl": "q", "Entries": [{"Id": "a", "MessageBody": "x y+é\r", "DelaySeconds": 5},
            {"Id": "b", "MessageBody": "=", "MessageGroupId": null,
             "MessageAttributes": {"n.1": {"DataType": "Binary", "BinaryValue": "AP8=", "StringListValues": []}}}]}"#,
        "QueueUrl=q&SendMessageBatchRequestEntry.10.Id=b&SendMessageBatchRequestEntry.10.MessageBody==\
         &SendMessageBatchRequestEntry.10.MessageAttribute.1.Name=n.1\
         &SendMessageBatchRequestEntry.10.MessageAttribute.1.Value.DataType=Binary\
         &SendMessageBatchRequestEntry.10.MessageAttribute.1.Value.BinaryValue=AP8%3D\
         &SendMessageBatchRequestEntry.9.Id=a&SendMessageBatchRequestEntry.9.MessageBody=x+y%2B%C3%A9%0D\
         &SendMessageBatchRequestEntry.9.DelaySeconds=5",
    ),
    (
        "ReceiveMessage",
        r#"{"QueueUrl": "q", "AttributeNames": ["All"], "MessageAttributeNames": ["a", "b.*"],
            "WaitTimeSeconds": 20, "Unknown": [1]}"#,
        "QueueUrl=q&AttributeName=All&MessageAttributeName.1=a&MessageAttributeName.2=b.*\
         &WaitTimeSeconds=20&MessageSystemAttributeNames=&Version=2012-11-05",
    ),
    (
        "CreateQueue",
        r#"{"QueueName": "q", "Attributes": {"DelaySeconds": "5"}, "tags": {"team": ""}}"#,
        "QueueName=q&Attribute.1.Name=DelaySeconds&Attribute.1.Value=5&Tag.1.Key=team&Tag.1.Value=",
    ),
    (
        "SetQueueAttributes",
        r#"{"Attributes": {"DelaySeconds": "5"}}"#,
        "Attribute.Name=DelaySeconds&Attribute.Value=5",
    ),
    ("UntagQueue", r#"{"TagKeys": ["a"]}"#, "TagKeys.member.1=a"),
    ("DeleteMessageBatch", r#"{"Entries": []}"#, "Entries="),
];

fn json(action: &str, body: impl AsRef<[u8]>) -> Result<Request> {
    decode(Some(format!("AmazonSQS.{action}").as_bytes()), "", body.as_ref())
}

fn query(action: &str, body: impl AsRef<[u8]>) -> Result<Request> {
    decode(None, &format!("Action={action}"), body.as_ref())
}

fn code(decoded: Result<Request>) -> Code {
    decoded.unwrap_err().code
}

#[test]
fn both_protocols_decode_to_the_same_request() {
    for (action, as_json, as_query) in CALLS {
        assert_eq!(json(action, as_json).unwrap(), query(action, as_query).unwrap());
    }
    let Ok(Request::SendMessageBatch(batch)) = query(CALLS[0].0, CALLS[0].2) else { panic!() };
    assert_eq!(batch.entries[0].message_body, "x y+é\r");
    assert_eq!(batch.entries[1].message_attributes["n.1"].binary_value, "AP8=");
}

#[test]
fn bad_requests_are_refused_with_their_codes() {
    assert_eq!(code(decode(None, "", b"QueueName=q")), Code::MissingAction);
    assert_eq!(code(decode(Some(b"Kinesis.ListQueues"), "", b"{}")), Code::InvalidAction);
    assert_eq!(code(json("Dance", "{}")), Code::InvalidAction);
    assert_eq!(code(query("AddPermission", "")), Code::UnsupportedOperation);
    assert_eq!(code(json("ListQueues", "{} x")), Code::MalformedInput);
    assert_eq!(code(json("SendMessage", r#"{"MessageBody": 1}"#)), Code::MalformedInput);
    assert_eq!(code(query("SendMessage", "MessageBody=%FF")), Code::MalformedInput);
    assert_eq!(code(query("SendMessage", "DelaySeconds=soon")), Code::InvalidParameterValue);
    assert_eq!(code(query("ListQueues", "Action=PurgeQueue")), Code::InvalidParameterValue);
    assert_eq!(code(query("TagQueue", "Tag.1.Key=a&Tag.2.Key=a")), Code::InvalidParameterValue);
}

#[test]
fn too_many_values_or_levels_are_refused_before_they_are_decoded() {
    let many_keys = String::from_iter((0..5000).map(|index| format!("TagKey.{index}=a&")));
    for refused in [
        json("ListQueues", format!(r#"{{"Unknown": {}"#, "[".repeat(100_000))),
        json("UntagQueue", format!(r#"{{"TagKeys": [{}""]}}"#, r#""","#.repeat(5000))),
        query("ListQueues", "a.".repeat(100_000)),
        query("UntagQueue", many_keys),
    ] {
        assert_eq!(refused, Err(json::too_complex()));
    }
    let only_text = format!(r#"{{"MessageBody": "\\\"{}"}}"#, "[,".repeat(5000));
    assert!(json("SendMessage", only_text).is_ok());
}

#[test]
fn a_users_text_stays_text() {
    let text = "</Body>&\"\r\n\\é\0";
    let write = |protocol| {
        let fields = |out: &mut Writer| {
            out.map(("Tags", "Tag", "Key"), &[(text, text)], |out, name, it| out.text(name, it));
            out.objects(("Items", "Item"), [1, 2], |out, number| out.literal("N", number));
        };
        String::from_utf8(Writer::response(protocol, "List", "id", Some(fields))).unwrap()
    };
    let as_json: serde_json::Value = serde_json::from_str(&write(Protocol::Json)).unwrap();
    assert_eq!(as_json, serde_json::json!({"Tags": {text: text}, "Items": [{"N": 1}, {"N": 2}]}));

    let escaped = "&lt;/Body&gt;&amp;&quot;&#xD;\n\\é\u{fffd}";
    assert!(write(Protocol::Query).ends_with(&format!(
        "<ListResult><Tag><Key>{escaped}</Key><Value>{escaped}</Value></Tag>\
         <Item><N>1</N></Item><Item><N>2</N></Item></ListResult>\
         <ResponseMetadata><RequestId>id</RequestId></ResponseMetadata></ListResponse>"
    )));
}

#[test]
fn a_mutated_request_is_decoded_or_gets_a_well_formed_error() {
    let (mut random, mut accepted, mut refused) = (fastrand::Rng::with_seed(7), 0, 0);
    for _ in 0..10_000 {
        let (action, as_json, as_query) = CALLS[random.usize(..CALLS.len())];
        let is_json = random.bool();
        let mut body = Vec::from(if is_json { as_json } else { as_query });
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..body.len());
            match random.u8(..4) {
                0 => body[at] = random.u8(..),
                1 => body.insert(at, random.choice(*b"\"\\{}[],:&=.%0<").unwrap()),
                2 => body.truncate(at + 1),
                _ => body.extend_from_within(at..),
            }
        }
        let Err(error) = (if is_json { json(action, body) } else { query(action, body) }) else {
            accepted += 1;
            continue;
        };
        refused += 1;
        assert_eq!(error.code.status(), 400);
        let as_json = Writer::error(Protocol::Json, &error, "id");
        let as_json: serde_json::Value = serde_json::from_slice(&as_json).unwrap();
        assert_eq!(as_json["message"], error.message);
        let as_xml = String::from_utf8(Writer::error(Protocol::Query, &error, "id")).unwrap();
        assert!(is_valid_text(&as_xml) && as_xml.matches('<').count() == 13, "{as_xml}");
    }
    assert!(accepted > 1000 && refused > 1000, "{accepted} accepted, {refused} refused");
}
