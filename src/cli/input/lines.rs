//! Reads the input as numbered lines of UTF-8, with a limit on their length.
//!
//! A line ends with LF, CRLF or CR. After a CR, the reader does not wait to see whether an LF
//! follows, because that would hold up a row from a pipe. It returns such an LF as a blank line
//! with the same number.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use keylane_core::limits::PAYLOAD_BYTES;

use super::Error;
use crate::text;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// The longest line that is kept: a byte-order mark, a payload and a line ending.
const LINE_BYTES: usize = BYTE_ORDER_MARK.len() + PAYLOAD_BYTES + 1;

/// A cursor over the input's lines.
pub struct Lines {
    input: BufReader<Box<dyn Read>>,
    /// Whether the input is converted from another encoding. The decoder replaces invalid bytes
    /// with U+FFFD, so lines that have this character are then refused.
    is_converted: bool,
    /// The current line with its ending. It has no ending if it was cut off at [`LINE_BYTES`].
    line: Vec<u8>,
    /// The current line's number, from 1.
    pub number: u64,
    is_unread: bool,
}

impl Lines {
    /// A byte-order mark overrides `encoding`. With neither, the input is UTF-8.
    pub fn new(
        input: impl Read + 'static,
        encoding: Option<&'static Encoding>,
    ) -> io::Result<Self> {
        let (mut input, encoding) = (BufReader::new(input), encoding.filter(|it| *it != UTF_8));
        let is_converted = encoding.is_some() || matches!(input.fill_buf()?, [0xfe | 0xff, ..]);
        let decoded = DecodeReaderBytesBuilder::new()
            .encoding(encoding)
            .bom_override(true)
            .strip_bom(true)
            .utf8_passthru(encoding.is_none())
            .build(input);
        let input = BufReader::new(Box::new(decoded) as _);
        Ok(Self { input, is_converted, line: Vec::new(), number: 0, is_unread: false })
    }

    /// Moves to the next line. Returns false at the end of the input.
    pub fn advance(&mut self) -> Result<bool, Error> {
        if std::mem::take(&mut self.is_unread) {
            return Ok(true);
        }
        loop {
            let (was_cut_off, followed_cr) = (self.is_cut_off(), self.line.ends_with(b"\r"));
            self.read_line().map_err(|error| Error::Fatal {
                line: self.number + 1,
                cause: format!("cannot be read: {error}"),
            })?;
            if self.line.is_empty() {
                return Ok(false);
            }
            if !was_cut_off {
                self.number += u64::from(!(followed_cr && self.line == b"\n"));
                return Ok(true);
            }
        }
    }

    /// Moves to the next line that is not blank. Returns false at the end of the input.
    pub fn advance_to_text(&mut self) -> Result<bool, Error> {
        while self.advance()? {
            if self.is_cut_off() || !self.bytes().trim_ascii().is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Makes the next advance return the current line again.
    pub fn unread(&mut self) {
        self.is_unread = true;
    }

    /// Discards the lines before line `number`.
    pub fn skip_to(&mut self, number: u64) -> Result<(), Error> {
        while self.number + u64::from(!self.is_unread) < number && self.advance()? {}
        Ok(())
    }

    /// The current line. Files that were joined with `cat` have a byte-order mark at the start of
    /// each part, so marks are removed from every line.
    pub fn bytes(&self) -> &[u8] {
        let mut line = &self.line[..];
        while let Some(rest) = line.strip_prefix(BYTE_ORDER_MARK) {
            line = rest;
        }
        line
    }

    /// The current line with its ending, or the reason why it is not usable text.
    pub fn text(&self) -> Result<&str, String> {
        if self.is_cut_off() {
            let limit = text::size(PAYLOAD_BYTES as u64);
            return Err(format!("it is longer than a payload may be ({limit})"));
        }
        match str::from_utf8(self.bytes()) {
            Ok(line) if self.is_converted && line.contains('\u{fffd}') => {
                Err("it is not valid text in its encoding, or it has the character U+FFFD (check \
                 --encoding, or convert the file to UTF-8 with iconv)"
                    .into())
            }
            Ok(line) => Ok(line),
            Err(error) => Err(format!(
                "byte {} is not valid text (name the encoding, as in --encoding windows-1252)",
                error.valid_up_to() + 1
            )),
        }
    }

    /// Like [`text`](Self::text), for a header or JSON, where control bytes mean a binary file.
    pub fn printable_text(&self) -> Result<&str, String> {
        if self.line.iter().min().is_some_and(|&byte| byte < b'\t') {
            return Err("it is not UTF-8 text (for UTF-16, add --encoding utf-16le or utf-16be; \
                        unpack a compressed file first; if it is a workbook, save it as CSV)"
                .into());
        }
        self.text()
    }

    fn is_cut_off(&self) -> bool {
        !matches!(self.line.last(), None | Some(b'\n' | b'\r'))
    }

    /// Reads up to the next line ending or the length limit. A last line with no ending gets one.
    fn read_line(&mut self) -> io::Result<()> {
        self.line.clear();
        while self.line.is_empty() || self.is_cut_off() && self.line.len() < LINE_BYTES {
            let buffer = match self.input.fill_buf() {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                buffer => buffer?,
            };
            if buffer.is_empty() {
                self.line.extend(self.is_cut_off().then_some(b'\n'));
                break;
            }
            let length = memchr::memchr2(b'\n', b'\r', buffer).map_or(buffer.len(), |at| at + 1);
            let length = length.min(LINE_BYTES - self.line.len());
            self.line.extend_from_slice(&buffer[..length]);
            self.input.consume(length);
        }
        Ok(())
    }
}
