//! Decodes a request in the JSON protocol.

use keylane_core::limits::{SQS_DEPTH, SQS_VALUES};

use super::{Code, Request, Result, quote};

pub fn decode(target: &[u8], body: &[u8]) -> Result<Request> {
    let target = String::from_utf8_lossy(target);
    let Some(action) = target.strip_prefix("AmazonSQS.") else {
        let message = format!("X-Amz-Target is {}: this server has only AmazonSQS", quote(&target));
        return Err(Code::InvalidAction.because(message));
    };
    check_shape(body)?;
    let mut json = serde_json::Deserializer::from_slice(if body.is_empty() { b"{}" } else { body });
    let request = Request::read(action, &mut json)?;
    json.end().map_err(|cause| Code::MalformedInput.because(format!("the JSON has {cause}")))?;
    Ok(request)
}

/// Refuses JSON with too many values or levels. A value can be three bytes on the wire, and a hundred in memory.
fn check_shape(json: &[u8]) -> Result<()> {
    let (mut at, mut values, mut depth) = (0, 0, 0_usize);
    while let Some(byte) = json.get(at) {
        at += 1;
        match byte {
            b'"' => at = string_end(json, at),
            b'{' | b'[' => (values, depth) = (values + 1, depth + 1),
            b'}' | b']' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
        if values > SQS_VALUES || depth > SQS_DEPTH {
            return Err(too_complex());
        }
    }
    Ok(())
}

/// The position after the closing quote of the string whose text starts at `at`.
fn string_end(json: &[u8], mut at: usize) -> usize {
    while let Some(offset) = json.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if json[at + offset] == b'"' {
            return at + offset + 1;
        }
        at += offset + 2;
    }
    json.len()
}

pub(super) fn too_complex() -> super::Error {
    Code::MalformedInput.because(format!(
        "the request has more than {SQS_VALUES} values or {SQS_DEPTH} levels, which no SQS request \
         needs: send at most 10 entries in a batch"
    ))
}
