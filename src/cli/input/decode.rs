//! Input in any encoding, read as UTF-8.

use std::io::{self, BufReader, Chain, Cursor, Read};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use crate::limits::KIB;

const BUFFER_BYTES: usize = 64 * KIB;

pub type Decoded<R> = BufReader<DecodeReaderBytes<Chain<Cursor<Vec<u8>>, R>, Vec<u8>>>;

/// Also returns the input's encoding. UTF-8 passes unchanged, so that an invalid row can be refused.
/// In any other encoding, invalid bytes become U+FFFD.
pub fn decode<R: Read>(
    mut input: R,
    named: Option<&'static Encoding>,
) -> io::Result<(Decoded<R>, &'static Encoding)> {
    let mut start = Vec::new();
    input.by_ref().take(3).read_to_end(&mut start)?;
    let encoding = match (Encoding::for_bom(&start), named, &start[..]) {
        (Some((encoding, _)), ..) | (None, Some(encoding), _) => encoding,
        (None, None, [1..=255, 0, ..]) => UTF_16LE,
        (None, None, [0, 1..=255, ..]) => UTF_16BE,
        _ => UTF_8,
    };
    let decoded = DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding).filter(|&encoding| encoding != UTF_8))
        .bom_sniffing(false)
        .build(Cursor::new(start).chain(input));
    Ok((BufReader::with_capacity(BUFFER_BYTES, decoded), encoding))
}
