//! Which names a queue may have. The server and the Rust SDK both check them here.

use crate::limits::QUEUE_NAME_BYTES;

/// The error is a message for the user.
#[inline]
pub fn check(name: &str) -> Result<(), String> {
    if name.len() > QUEUE_NAME_BYTES {
        let bytes = name.len();
        return Err(format!(
            "the queue's name has {bytes} bytes, and the limit is {QUEUE_NAME_BYTES}: shorten it"
        ));
    }
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte));
    if plain && name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_') {
        return Ok(());
    }
    Err(format!(
        "{name:?} cannot name a queue: start with a letter, a digit or _, and go on with those and - . :"
    ))
}
