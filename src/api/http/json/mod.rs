//! Converts between protobuf's canonical JSON and its binary form, using the descriptors.
//!
//! A dynamic message takes about a kilobyte, however little it holds. So a message's own lists, such as the events of
//! a push, are converted one entry at a time, and only the rest of the message is converted as a whole.

mod explain;
mod measure;
mod read;
mod write;

use prost_reflect::{FieldDescriptor, MessageDescriptor};

pub use self::{read::to_protobuf, write::from_protobuf};

/// The type of a field's entries, if the field is a list of messages.
fn entry_type(field: &FieldDescriptor) -> Option<MessageDescriptor> {
    field.kind().as_message().filter(|_| field.is_list()).cloned()
}

/// Requests may name a field in either of two ways: `throughId` or `through_id`.
fn field_named(message: &MessageDescriptor, name: &str) -> Option<FieldDescriptor> {
    message.get_field_by_json_name(name).or_else(|| message.get_field_by_name(name))
}
