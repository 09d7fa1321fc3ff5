//! Converts a reply from protobuf to JSON.

use std::{collections::BTreeMap, io};

use prost::{
    Message,
    encoding::{DecodeContext, decode_key},
};
use prost_reflect::{DynamicMessage, MessageDescriptor};

use super::entry_type;

/// The JSON is one line. It leaves out the fields that have their default value.
pub fn from_protobuf(message: &MessageDescriptor, mut encoded: &[u8]) -> io::Result<Vec<u8>> {
    let mut others = DynamicMessage::new(message.clone());
    // For each list's number, its text without the closing bracket.
    let mut lists = BTreeMap::<u32, Vec<u8>>::new();
    while !encoded.is_empty() {
        let (number, wire_type) = decode_key(&mut encoded)?;
        let Some((entry, field)) =
            message.get_field(number).and_then(|field| Some((entry_type(&field)?, field)))
        else {
            others.merge_field(number, wire_type, &mut encoded, DecodeContext::default())?;
            continue;
        };
        let mut entry = DynamicMessage::new(entry);
        entry.merge_length_delimited(&mut encoded)?;
        let list = (lists.entry(number).and_modify(|list| list.push(b',')))
            .or_insert_with(|| format!("\"{}\":[", field.json_name()).into());
        serde_json::to_writer(list, &entry)?;
    }

    let mut json = serde_json::to_vec(&others)?;
    json.pop();
    for list in lists.into_values() {
        if json != b"{" {
            json.push(b',');
        }
        json.reserve_exact(list.len() + b"]}\n".len());
        json.extend(list);
        json.push(b']');
    }
    json.extend(b"}\n");
    Ok(json)
}
