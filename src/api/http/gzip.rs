//! Compressed request bodies. Some Connect clients compress every request unless they are told not to.

use std::io::Read;

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use http::{HeaderMap, header};
use keylane_core::ledger::Size;
use tonic::Status;

use crate::wire::{Error, Result};

/// Whether the request's body is compressed. Fails if it has any other encoding than gzip.
pub fn is_compressed(headers: &HeaderMap) -> Result<bool> {
    let codings = headers.get_all(header::CONTENT_ENCODING).iter().map(|it| it.as_bytes());
    let mut codings = codings.filter(|it| !it.is_empty() && !it.eq_ignore_ascii_case(b"identity"));
    match (codings.next(), codings.next()) {
        (None, _) => Ok(false),
        (Some(coding), None) if coding.eq_ignore_ascii_case(b"gzip") => Ok(true),
        _ => Err(Status::unimplemented(
            "the content-encoding is not supported: send the body with gzip, or uncompressed",
        )
        .into()),
    }
}

/// Stops as soon as the result has more than `limit` bytes.
pub fn decompress(body: &[u8], limit: usize) -> Result<Bytes> {
    let mut plain = Vec::new();
    MultiGzDecoder::new(body).take(limit as u64 + 1).read_to_end(&mut plain).map_err(|cause| {
        Error::invalid(format!(
            "the body is not valid gzip ({cause}): compress it, or leave out content-encoding"
        ))
    })?;
    if plain.len() > limit {
        return Err(Error::invalid(format!(
            "the decompressed body is over the limit of {}: send smaller batches, or store a large \
             payload elsewhere and push a reference",
            Size(limit as u64)
        )));
    }
    plain.shrink_to_fit();
    Ok(plain.into())
}
