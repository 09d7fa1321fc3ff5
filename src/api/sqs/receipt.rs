//! Receipt handles. A handle holds all that is needed to find its claim, so it works on any node and after a restart.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};

use super::{Code, Error, Result, protocol::quote};

/// The first byte. It also keeps a handle from starting with `-`, which a command line would take for a flag.
const FORMAT: u8 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub key: String,
    pub id: u64,
    pub token: u64,
    /// In milliseconds since the Unix epoch. A receive with an attempt id leaves it out, because its repetition must
    /// give the same handles.
    pub received: Option<u64>,
}

impl Receipt {
    pub fn to_handle(&self, queue: &str) -> String {
        let mut bytes = Vec::with_capacity(48 + self.key.len());
        bytes.push(FORMAT);
        let mut bytes = postcard::to_extend(self, bytes).expect("a vector takes any bytes");
        bytes.extend(checksum(queue, &bytes));
        BASE64_URL_SAFE_NO_PAD.encode(bytes)
    }

    /// Fails if the handle is damaged, or is from another queue.
    pub fn from_handle(handle: &str, queue: &str) -> Result<Self> {
        if handle.is_empty() {
            return Err(Error::missing("ReceiptHandle"));
        }
        let read = || {
            let bytes = BASE64_URL_SAFE_NO_PAD.decode(handle).ok()?;
            let (checked, sum) = bytes.split_last_chunk()?;
            let fields =
                checked.strip_prefix(&[FORMAT]).filter(|_| *sum == checksum(queue, checked));
            postcard::from_bytes(fields?).ok()
        };
        read().ok_or_else(|| {
            Code::ReceiptHandleIsInvalid.because(format!(
                "{} is not a receipt handle of queue {queue:?}: use one that ReceiveMessage gave",
                quote(handle)
            ))
        })
    }
}

fn checksum(queue: &str, bytes: &[u8]) -> [u8; 4] {
    let mut sum = crc32fast::Hasher::new();
    sum.update(queue.as_bytes());
    sum.update(bytes);
    sum.finalize().to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_works_only_whole_and_on_its_own_queue() {
        let receipt = Receipt { key: "ключ".into(), id: 1 << 50, token: 7, received: Some(9) };
        let handle = receipt.to_handle("orders");
        assert_eq!(Receipt::from_handle(&handle, "orders"), Ok(receipt));

        let code = |handle, queue| Receipt::from_handle(handle, queue).unwrap_err().code;
        assert_eq!(code(&handle, "orders2"), Code::ReceiptHandleIsInvalid);
        for length in 1..handle.len() {
            assert_eq!(code(&handle[..length], "orders"), Code::ReceiptHandleIsInvalid);
        }
    }
}
