//! Scans JSON before it is parsed, and refuses it if converting it would take too much memory.

use keylane_core::{
    ledger::Refusal,
    limits::{BATCH_EVENTS, DECODING_BYTES, JSON_DEPTH},
};

/// The memory that a dynamic message takes for an object, and for each name or value, beyond its text.
const OBJECT_BYTES: usize = 1024;
const VALUE_BYTES: usize = 128;

/// Text that is not JSON may pass. The parser refuses it no later than where this scan went wrong.
pub fn check(json: &[u8]) -> Result<(), Refusal> {
    let mut open = Vec::with_capacity(JSON_DEPTH);
    // The memory for the present entry of one of the request's lists, and for all that is outside such entries.
    let (mut entry, mut rest) = (0, 0);
    let mut bytes = json.iter();
    while let Some(&byte) = bytes.next() {
        let memory = match byte {
            b'"' => {
                skip_string(&mut bytes);
                continue;
            }
            b'}' | b']' => {
                open.pop();
                continue;
            }
            b'{' | b'[' if open.len() == JSON_DEPTH => return Err(too_deep()),
            b'{' | b'[' => {
                open.push(byte);
                OBJECT_BYTES
            }
            b',' | b':' => VALUE_BYTES,
            _ => continue,
        };
        match open[..] {
            [b'{', b'[', b'{'] if byte == b'{' => entry = memory,
            [b'{', b'[', b'{', ..] => entry += memory,
            _ => rest += memory,
        }
        if entry + rest > DECODING_BYTES {
            return Err(too_many());
        }
    }
    Ok(())
}

fn skip_string(bytes: &mut std::slice::Iter<'_, u8>) {
    while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
        bytes.next();
    }
}

fn too_deep() -> Refusal {
    Refusal::invalid(format!(
        "the JSON is nested more than {JSON_DEPTH} deep: send a payload as a string in base64"
    ))
}

fn too_many() -> Refusal {
    Refusal::invalid(format!(
        "the JSON has too many values, and the limit for a list is {BATCH_EVENTS}: send fewer at once"
    ))
}
