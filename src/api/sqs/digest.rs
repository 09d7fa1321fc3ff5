//! The digests that SQS defines.

use md5::{Digest, Md5};

use super::message::{Attribute, AttributeData};

pub fn md5(bytes: &[u8]) -> String {
    hex::encode(Md5::digest(bytes))
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// The MD5 of a message's attributes, which must be sorted by name. A message without attributes has none.
pub fn attributes_md5(attributes: &[(String, Attribute)]) -> Option<String> {
    if attributes.is_empty() {
        return None;
    }
    let mut md5 = Md5::new();
    let add = |md5: &mut Md5, bytes: &[u8]| {
        md5.update((bytes.len() as u32).to_be_bytes());
        md5.update(bytes);
    };
    for (name, Attribute { data_type, data }) in attributes {
        add(&mut md5, name.as_bytes());
        add(&mut md5, data_type.as_bytes());
        md5.update([if matches!(data, AttributeData::Text(_)) { 1 } else { 2 }]);
        add(&mut md5, data.as_bytes());
    }
    Some(hex::encode(md5.finalize()))
}
