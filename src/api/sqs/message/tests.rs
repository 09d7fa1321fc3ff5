use super::*;
use crate::api::sqs::digest::attributes_md5;

fn value(data_type: &str, text: &str) -> AttributeValue {
    let mut value = AttributeValue { data_type: data_type.into(), ..AttributeValue::default() };
    match data_type.starts_with("Binary") {
        true => value.binary_value = text.into(),
        false => value.string_value = text.into(),
    }
    value
}

fn sample() -> Vec<(String, Attribute)> {
    let given = [
        ("count", value("Number.int", "42")),
        ("Name", value("String", "Zoë")),
        ("image", value("Binary.png", "AP8Q")),
    ];
    check_attributes(given.map(|(name, value)| (name.to_owned(), value)).into()).unwrap()
}

fn is_accepted(name: &str, data_type: &str, text: &str) -> bool {
    check_attributes([(name.to_owned(), value(data_type, text))].into()).is_ok()
}

#[test]
fn the_md5_of_attributes_is_the_one_that_moto_computes() {
    assert_eq!(attributes_md5(&sample()).unwrap(), "9ac217ccbe942fff455f081436e8a2fb");
    assert_eq!(attributes_md5(&[]), None);
}

#[test]
fn typed_attributes_come_back_from_their_headers() {
    let headers = to_headers(sample());
    assert_eq!((&*headers["Name"], &*headers["count"]), ("Zoë", "42"));
    assert_eq!(Vec::from_iter(from_headers(&headers, "")), sample());
}

#[test]
fn headers_that_cannot_be_attributes_arrive_as_json() {
    let unfit = [("a b", "space"), ("AWS.x", "reserved"), ("empty", ""), ("odd", "\0\u{ffff}")];
    let lying = [("n", "not a number"), ("sqs:type:n", "Number")];
    let headers = unfit.iter().chain(&lying).map(|(name, it)| (name.to_string(), it.to_string()));
    let attributes = from_headers(&headers.collect(), "paid");

    assert_eq!(Vec::from_iter(attributes.keys()), [HEADERS_ATTRIBUTE, TYPE_ATTRIBUTE, "n"]);
    assert_eq!(attributes["n"], Attribute::string("not a number".into()));
    let json = str::from_utf8(attributes[HEADERS_ATTRIBUTE].data.as_bytes()).unwrap();
    assert!(is_valid_text(json));
    let expected = Headers::from(unfit.map(|(name, it)| (name.into(), it.into())));
    assert_eq!(serde_json::from_str::<Headers>(json).unwrap(), expected);
}

#[test]
fn only_a_payload_that_is_not_valid_text_is_encoded() {
    assert_eq!(to_body(&Bytes::from("é\r\n\t😀")), ("é\r\n\t😀".into(), false));
    assert_eq!(to_body(&Bytes::from_static(b"\xff")), ("/w==".into(), true));
    assert_eq!(to_body(&Bytes::from_static(b"\0")), ("AA==".into(), true));
}

#[test]
fn names_types_and_numbers_follow_the_rules_of_sqs() {
    for name in ["a", "a.b-c_D", "aws", "awsx.y", &"n".repeat(256)] {
        assert!(is_accepted(name, "String", "x"), "{name}");
    }
    for name in ["", ".a", "a.", "a..b", "aWs.x", "Amazon.x", "sqs:group", "é", &"n".repeat(257)] {
        assert!(!is_accepted(name, "String", "x"), "{name}");
    }
    for number in ["0", "-0.0", "+1.50", "1e126", "1E-128", &"9".repeat(38), &format!("1{:050}", 0)]
    {
        assert!(is_accepted("n", "Number", number), "{number}");
    }
    for number in ["", "x", "NaN", "inf", "1e127", "1e-129", "1e-999", " 1", &"9".repeat(39)] {
        assert!(!is_accepted("n", "Number", number), "{number}");
    }
    for (data_type, text) in
        [("", "x"), ("Text", "x"), ("Stringy", "x"), ("Binary", "?"), ("String", "\0")]
    {
        assert!(!is_accepted("n", data_type, text), "{data_type} {text}");
    }
}
