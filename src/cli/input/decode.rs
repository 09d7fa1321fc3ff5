//! Input in any encoding, read as UTF-8.

use std::io::{self, BufRead, BufReader, Chain, Cursor, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};
use keylane_core::limits::KIB;

use super::Error;

const BUFFER_BYTES: usize = 64 * KIB;

/// Stands for bytes that mean nothing in their encoding. It is never part of UTF-8, so their row
/// is refused, where a replacement character would change it in silence.
const MALFORMED: u8 = 0xff;

/// How files start that are pushed by mistake, and what to say about them.
const NOT_TEXT: &[(&[u8], &str)] = &[
    (b"\x1f\x8b", "compressed with gzip: pipe it through zcat"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd: pipe it through zstdcat"),
    (b"\xfd7zX", "compressed with xz: pipe it through xzcat"),
    (b"PK\x03\x04", "a ZIP archive or a workbook: unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook: save it as CSV"),
    (b"\xff\xfe\0\0", "UTF-32: convert it with `iconv -f UTF-32 -t UTF-8`"),
    (b"\0\0\xfe\xff", "UTF-32: convert it with `iconv -f UTF-32 -t UTF-8`"),
];

pub struct Decoded<R> {
    input: BufReader<Chain<Cursor<Vec<u8>>, R>>,
    /// `None` for UTF-8, which is passed on as it is.
    decoder: Option<Decoder>,
    decoded: Vec<u8>,
    consumed: usize,
    ended: bool,
}

impl<R: Read> Decoded<R> {
    pub fn new(mut input: R, named: Option<&'static Encoding>) -> Result<Self, Error> {
        let mut start = Vec::new();
        let read = input.by_ref().take(4).read_to_end(&mut start);
        read.map_err(|error| Error::Input(format!("cannot be read: {error}")))?;
        if let Some((_, what)) = NOT_TEXT.iter().find(|(magic, _)| start.starts_with(magic)) {
            return Err(Error::Input(format!("this is {what}")));
        }
        let encoding = match (Encoding::for_bom(&start), named, &start[..]) {
            (Some((encoding, _)), ..) | (None, Some(encoding), _) => encoding,
            (None, None, [1..=255, 0, ..]) => UTF_16LE,
            (None, None, [0, 1..=255, ..]) => UTF_16BE,
            _ => UTF_8,
        };
        Ok(Self {
            input: BufReader::with_capacity(BUFFER_BYTES, Cursor::new(start).chain(input)),
            decoder: (encoding != UTF_8).then(|| encoding.new_decoder_with_bom_removal()),
            decoded: Vec::new(),
            consumed: 0,
            ended: false,
        })
    }
}

impl<R: Read> BufRead for Decoded<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let Some(decoder) = &mut self.decoder else { return self.input.fill_buf() };
        while self.consumed == self.decoded.len() && !self.ended {
            let input = self.input.fill_buf()?;
            let last = input.is_empty();
            // Room for the longest character, and no more than the input is worth.
            self.decoded.resize(input.len().min(4 * KIB) + 16, 0);
            let (result, read, written) =
                decoder.decode_to_utf8_without_replacement(input, &mut self.decoded, last);
            self.input.consume(read);
            self.decoded.truncate(written);
            self.consumed = 0;
            match result {
                DecoderResult::Malformed(..) => self.decoded.push(MALFORMED),
                DecoderResult::InputEmpty => self.ended = last,
                DecoderResult::OutputFull => {}
            }
        }
        Ok(&self.decoded[self.consumed..])
    }

    fn consume(&mut self, bytes: usize) {
        match self.decoder {
            Some(_) => self.consumed += bytes,
            None => self.input.consume(bytes),
        }
    }
}

impl<R: Read> Read for Decoded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.fill_buf()?.read(buffer)?;
        self.consume(bytes);
        Ok(bytes)
    }
}
