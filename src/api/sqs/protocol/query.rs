//! Decodes a request in the Query protocol, by rewriting its form as the JSON protocol would have it.
//!
//! `Attribute.1.Name=DelaySeconds&Attribute.1.Value=5` becomes `{"Attributes": {"DelaySeconds": "5"}}`.

use std::collections::BTreeMap;

use keylane_core::limits::{SQS_DEPTH, SQS_VALUES};
use percent_encoding::percent_decode;
use serde_json::{Map, Value};

use super::{Code, Error, Request, Result, json::too_complex, quote};

/// The parameters whose names start with the same parts.
#[derive(Default)]
struct Node {
    value: Option<String>,
    fields: BTreeMap<String, Node>,
    items: BTreeMap<u32, Node>,
}

pub fn decode(url_query: &[u8], body: &[u8]) -> Result<Request> {
    let mut root = Node::default();
    for (count, parameter) in parameters(url_query).chain(parameters(body)).enumerate() {
        let (name, value) = parameter?;
        // Some clients write `.member.1` or `.entry.1` for `.1`.
        let parts = || name.split('.').filter(|part| !matches!(*part, "member" | "entry"));
        if count >= SQS_VALUES || parts().nth(SQS_DEPTH).is_some() {
            return Err(too_complex());
        }
        let node = parts().fold(&mut root, |node, part| match part.parse() {
            Ok(index) => node.items.entry(index).or_default(),
            Err(_) => node.fields.entry(part.to_owned()).or_default(),
        });
        if node.value.as_ref().is_some_and(|earlier| *earlier != value) {
            return Err(Error::invalid(format!("the parameter {} has two values", quote(&name))));
        }
        node.value = Some(value);
    }
    let action = root.fields.remove("Action").and_then(|node| node.value).ok_or_else(|| {
        Code::MissingAction.because(
            "this is Keylane's SQS API, and the request has neither an Action parameter nor an \
             X-Amz-Target header",
        )
    })?;
    Request::read(&action, root.into_value()?)
}

/// The names and values of a form. Bytes that are not UTF-8 are an error, because replacing them would change a
/// message.
pub fn parameters(form: &[u8]) -> impl Iterator<Item = Result<(String, String)>> {
    form.split(|byte| *byte == b'&').filter(|pair| !pair.is_empty()).map(|pair| {
        let mut parts = pair.splitn(2, |byte| *byte == b'=');
        let mut next = || unescape(parts.next().unwrap_or_default());
        Ok((next()?, next()?))
    })
}

fn unescape(text: &[u8]) -> Result<String> {
    let spaced: Vec<_> = text.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
    String::from_utf8(percent_decode(&spaced).collect()).map_err(|_| {
        Code::MalformedInput.because("a parameter is not UTF-8: send binary data in base64")
    })
}

impl Node {
    fn into_value(self) -> Result<Value> {
        if let Some(text) = self.value {
            return Ok(text.into());
        }
        let mut object = Map::new();
        for (name, node) in self.fields {
            // A list or a map goes by the name of one item, or by the plural as in JSON.
            let item = name.strip_suffix('s').unwrap_or(&name);
            let (name, value) = match item {
                "Attribute" | "MessageAttribute" | "MessageSystemAttribute" | "Tag" => {
                    (format!("{item}s"), node.into_map(item)?)
                }
                "AttributeName"
                | "MessageAttributeName"
                | "MessageSystemAttributeName"
                | "TagKey"
                | "StringListValue"
                | "BinaryListValue" => (format!("{item}s"), node.into_list()?),
                _ if name == "Entries" || name.ends_with("BatchRequestEntry") => {
                    ("Entries".to_owned(), node.into_list()?)
                }
                _ if is_number(&name) => (name.clone(), node.into_number(&name)?),
                _ => (name, node.into_value()?),
            };
            object.insert(name, value);
        }
        Ok(object.into())
    }

    /// The items in the order of their numbers. A single item needs no number, and an empty value is an empty list.
    fn into_items(mut self) -> impl Iterator<Item = Self> {
        let numbered = std::mem::take(&mut self.items);
        self.value.take_if(|value| value.is_empty());
        let single = (self.value.is_some() || !self.fields.is_empty()).then_some(self);
        single.into_iter().chain(numbered.into_values())
    }

    fn into_list(self) -> Result<Value> {
        self.into_items().map(Self::into_value).collect()
    }

    fn into_map(self, name: &str) -> Result<Value> {
        let mut map = Map::new();
        for mut item in self.into_items() {
            let key = item.fields.remove("Name").or_else(|| item.fields.remove("Key"));
            let key = key.and_then(|key| key.value);
            let key = key.ok_or_else(|| Error::invalid(format!("each {name} needs a name")))?;
            if map.contains_key(&key) {
                return Err(Error::invalid(format!("the {name} {} is given twice", quote(&key))));
            }
            map.insert(key, item.fields.remove("Value").map_or(Ok("".into()), Self::into_value)?);
        }
        Ok(map.into())
    }

    fn into_number(self, name: &str) -> Result<Value> {
        let text = self.value.unwrap_or_default();
        let invalid = |_| Error::invalid(format!("{name} is {}: use a whole number", quote(&text)));
        text.parse::<i64>().map(Value::from).map_err(invalid)
    }
}

fn is_number(name: &str) -> bool {
    matches!(
        name,
        "DelaySeconds"
            | "MaxNumberOfMessages"
            | "MaxNumberOfMessagesPerSecond"
            | "MaxResults"
            | "VisibilityTimeout"
            | "WaitTimeSeconds"
    )
}
