//! How a message's body and attributes are stored in an event, and how any event is shown as a message.
//!
//! An attribute is the header of the same name. All else that SQS adds is in headers that start with `sqs:`, which no
//! attribute's name can.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;

use super::{
    Code, Error, Result,
    protocol::{is_valid_text, quote, request::AttributeValue},
};

const PREFIX: &str = "sqs:";
/// With an attribute's name appended: its data type, unless that is `String`.
const TYPE_HEADER: &str = "sqs:type:";
/// The `MessageGroupId` in a standard queue, where it gives no order.
pub const GROUP_HEADER: &str = "sqs:group";
pub const SENDER_HEADER: &str = "sqs:sender";
pub const TRACE_HEADER: &str = "sqs:trace";

/// The attribute that tells a consumer that the body is in base64.
pub const ENCODING_ATTRIBUTE: &str = "keylane.encoding";
/// A JSON object with the headers that cannot be attributes.
const HEADERS_ATTRIBUTE: &str = "keylane.headers";
const TYPE_ATTRIBUTE: &str = "keylane.type";

const ATTRIBUTES: usize = 10;
/// An attribute's name, or its data type.
const NAME_BYTES: usize = 256;

pub type Headers = BTreeMap<String, String>;

#[derive(Debug, PartialEq)]
pub struct Attribute {
    /// `String`, `Number` or `Binary`, perhaps with a dot and a label.
    pub data_type: String,
    pub data: AttributeData,
}

#[derive(Debug, PartialEq)]
pub enum AttributeData {
    Text(String),
    Binary(Vec<u8>),
}

impl AttributeData {
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Binary(bytes) => bytes,
        }
    }
}

impl Attribute {
    pub fn string(text: String) -> Self {
        Self { data_type: "String".into(), data: AttributeData::Text(text) }
    }

    /// Checks an attribute that a client has sent.
    pub fn from_request(name: &str, value: AttributeValue) -> Result<Self> {
        let invalid = |fault| Error::invalid(format!("the attribute {} {fault}", quote(name)));
        if !value.string_list_values.is_empty() || !value.binary_list_values.is_empty() {
            return Err(Code::UnsupportedOperation.because(format!(
                "the attribute {} has a list of values, which SQS reserves: send one value",
                quote(name)
            )));
        }
        let (text, unused) = match base_type(&value.data_type) {
            Some("Binary") => (value.binary_value, value.string_value),
            _ => (value.string_value, value.binary_value),
        };
        let data = read_data(&value.data_type, &text).map_err(invalid)?;
        if !unused.is_empty() {
            return Err(invalid("has both a StringValue and a BinaryValue: send only one"));
        }
        Ok(Self { data_type: value.data_type, data })
    }
}

/// Checks the attributes of a message that is being sent, and sorts them by name.
pub fn check_attributes(
    given: BTreeMap<String, AttributeValue>,
) -> Result<Vec<(String, Attribute)>> {
    if given.len() > ATTRIBUTES {
        let count = given.len();
        let message = format!("the message has {count} attributes: send at most {ATTRIBUTES}");
        return Err(Error::invalid(message));
    }
    let checked = given.into_iter().map(|(name, value)| {
        if !is_attribute_name(&name) {
            return Err(Error::invalid(format!(
                "{} cannot name an attribute: use up to {NAME_BYTES} letters, digits, - and _, \
                 with single dots between them, and do not start with AWS. or Amazon.",
                quote(&name)
            )));
        }
        Attribute::from_request(&name, value).map(|attribute| (name, attribute))
    });
    checked.collect()
}

pub fn to_headers(attributes: Vec<(String, Attribute)>) -> Headers {
    let mut headers = Headers::new();
    for (name, Attribute { data_type, data }) in attributes {
        if data_type != "String" {
            headers.insert(format!("{TYPE_HEADER}{name}"), data_type);
        }
        let text = match data {
            AttributeData::Text(text) => text,
            AttributeData::Binary(bytes) => BASE64_STANDARD.encode(bytes),
        };
        headers.insert(name, text);
    }
    headers
}

/// The attributes of an event with these headers and this type. The event may have come through any API.
pub fn from_headers(headers: &Headers, event_type: &str) -> BTreeMap<String, Attribute> {
    let (mut attributes, mut unfit) = (BTreeMap::new(), BTreeMap::new());
    for (name, text) in headers.iter().filter(|(name, _)| !name.starts_with(PREFIX)) {
        let typed = |data_type: &str| {
            let data = read_data(data_type, text).ok()?;
            Some(Attribute { data_type: data_type.to_owned(), data })
        };
        let declared = headers.get(&format!("{TYPE_HEADER}{name}"));
        match declared.and_then(|it| typed(it)).or_else(|| typed("String")) {
            Some(attribute) if is_attribute_name(name) => {
                attributes.insert(name.clone(), attribute);
            }
            _ => drop(unfit.insert(name, text)),
        }
    }
    if !unfit.is_empty() {
        let json = serde_json::to_string(&unfit).expect("JSON holds any string");
        // These two are the only characters that JSON leaves as they are and SQS does not allow.
        let json = json.replace('\u{fffe}', "\\ufffe").replace('\u{ffff}', "\\uffff");
        attributes.insert(HEADERS_ATTRIBUTE.into(), Attribute::string(json));
    }
    if !event_type.is_empty() {
        attributes
            .insert(TYPE_ATTRIBUTE.into(), Attribute::string(to_valid_text(event_type.into())));
    }
    attributes
}

/// The body for a payload, and whether it had to be encoded in base64.
pub fn to_body(payload: &Bytes) -> (String, bool) {
    match str::from_utf8(payload) {
        Ok(text) if is_valid_text(text) => (text.to_owned(), false),
        _ => (BASE64_STANDARD.encode(payload), true),
    }
}

/// Percent-encodes a key or a name from another API, if it has a character that SQS does not allow.
pub fn to_valid_text(text: String) -> String {
    if is_valid_text(&text) {
        return text;
    }
    percent_encoding::utf8_percent_encode(&text, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// An error continues the sentence "the attribute NAME".
fn read_data(data_type: &str, text: &str) -> Result<AttributeData, &'static str> {
    match base_type(data_type) {
        None => {
            Err("needs the DataType String, Number or Binary, which a dot and a label may follow")
        }
        Some("Binary") => match BASE64_STANDARD.decode(text) {
            Ok(bytes) if !bytes.is_empty() => Ok(AttributeData::Binary(bytes)),
            _ => Err("needs a BinaryValue that is not empty, in base64"),
        },
        _ if text.is_empty() => Err("needs a StringValue that is not empty"),
        Some("Number") if !is_number(text) => {
            Err("must be a number of up to 38 digits, of a size from 10^-128 to 10^126")
        }
        _ if !is_valid_text(text) => Err("has a character that SQS does not allow: use Binary"),
        _ => Ok(AttributeData::Text(text.to_owned())),
    }
}

fn base_type(data_type: &str) -> Option<&str> {
    let base = data_type.split('.').next().filter(|it| ["String", "Number", "Binary"].contains(it));
    base.filter(|_| data_type.len() <= NAME_BYTES && is_valid_text(data_type))
}

fn is_number(text: &str) -> bool {
    let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
    let significant = mantissa.trim_matches(['+', '-', '0', '.']);
    let digits = significant.bytes().filter(u8::is_ascii_digit).count();
    let fits = |number: f64| significant.is_empty() || (1e-128..=1e126).contains(&number.abs());
    digits <= 38 && text.parse().is_ok_and(fits)
}

fn is_attribute_name(name: &str) -> bool {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
    };
    let is_reserved = name.split_once('.').is_some_and(|(first, _)| {
        first.eq_ignore_ascii_case("aws") || first.eq_ignore_ascii_case("amazon")
    });
    name.len() <= NAME_BYTES && name.split('.').all(is_word) && !is_reserved
}

#[cfg(test)]
mod tests;
