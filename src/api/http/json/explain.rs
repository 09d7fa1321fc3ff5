//! Says where a request's JSON is wrong, and what belongs there.

use keylane_core::ledger::Refusal;
use prost_reflect::{Kind, MessageDescriptor};
use serde_path_to_error::{Path, Segment};

use super::field_named;

/// The most characters of a path or a cause. Both can quote the request.
const QUOTED_CHARS: usize = 200;

pub fn refusal(request: &MessageDescriptor, path: &Path, cause: &serde_json::Error) -> Refusal {
    if !cause.is_data() {
        return Refusal::invalid(format!(
            "the request is not valid JSON: {cause}: check its quotes, commas and brackets"
        ));
    }
    let place = if path.iter().len() == 0 { "the request".into() } else { path.to_string() };
    let (cause, expected) = (cause.to_string(), expected_at(request, path));
    Refusal::invalid(format!("{place:.QUOTED_CHARS$}: {cause:.QUOTED_CHARS$}: send {expected}"))
}

fn expected_at(request: &MessageDescriptor, path: &Path) -> String {
    let (mut kind, mut is_list) = (Kind::Message(request.clone()), false);
    for segment in path {
        let field = match (segment, kind.as_message()) {
            (Segment::Map { .. }, Some(map)) if map.is_map_entry() => {
                Some(map.map_entry_value_field())
            }
            (Segment::Map { key }, Some(message)) => field_named(message, key),
            _ => None,
        };
        is_list = field.as_ref().is_some_and(|field| field.is_list());
        kind = field.map_or(kind, |field| field.kind());
    }
    match kind {
        _ if is_list => "a list, in square brackets".into(),
        Kind::Message(message) => expected_message(&message),
        Kind::Enum(values) => {
            let names: Vec<_> = values.values().map(|value| value.name().to_owned()).collect();
            format!("one of {}", names.join(", "))
        }
        Kind::Bytes => r#"a string in base64, such as "aGVsbG8=" for hello"#.into(),
        Kind::String => "a string".into(),
        Kind::Bool => "true or false".into(),
        Kind::Double | Kind::Float => "a number".into(),
        _ => "a whole number within the field's range".into(),
    }
}

fn expected_message(message: &MessageDescriptor) -> String {
    match message.full_name() {
        "google.protobuf.Duration" => r#"a string of seconds, such as "90s" or "0.5s""#.into(),
        "google.protobuf.Timestamp" => r#"a time such as "2026-05-01T14:00:00Z""#.into(),
        _ if message.is_map_entry() => "an object of names and their values".into(),
        _ => {
            let names: Vec<_> =
                message.fields().map(|field| field.json_name().to_owned()).collect();
            format!("an object with only these fields: [{}]", names.join(", "))
        }
    }
}
