//! Numbered lines of bounded length, ended by LF, CRLF or CR.

use std::io::{BufRead, ErrorKind};

use keylane_core::limits::PAYLOAD_BYTES;

use super::Error;
use crate::cli::text;

/// Files that were joined with `cat` have one at the start of each part.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Enough of a line to tell that it is too long.
const KEPT_BYTES: usize = PAYLOAD_BYTES + BYTE_ORDER_MARK.len() + 1;

/// A cursor that stands on one line.
pub struct Lines<R> {
    input: R,
    line: Vec<u8>,
    number: u64,
    /// How this line and the one before it ended. That a CR has an LF shows only on the next read.
    end: &'static str,
    end_before: &'static str,
    /// The rest of a line that is too long is passed over only if the next one is asked for.
    cut: bool,
    held: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            line: Vec::new(),
            number: 0,
            end: "",
            end_before: "",
            cut: false,
            held: false,
        }
    }

    /// Moves to the next line, if there is one.
    pub fn advance(&mut self) -> Result<bool, Error> {
        if std::mem::take(&mut self.held) {
            return Ok(true);
        }
        while self.cut {
            self.read_part()?;
        }
        let found = self.read_part()?;
        self.number += u64::from(found);
        Ok(found)
    }

    /// Moves to the next line that is not blank, if there is one.
    pub fn advance_to_text(&mut self) -> Result<bool, Error> {
        while self.advance()? {
            if self.cut || !self.bytes().trim_ascii().is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Makes the next move stay on this line.
    pub fn hold(&mut self) {
        self.held = true;
    }

    /// Makes the next move go to line `number`, unless that is behind.
    pub fn skip_to(&mut self, number: u64) -> Result<(), Error> {
        while self.number + u64::from(!self.held) < number && self.advance()? {}
        Ok(())
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    /// What ended the line before this one.
    pub fn end_before(&self) -> &'static str {
        self.end_before
    }

    pub fn bytes(&self) -> &[u8] {
        self.line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.line)
    }

    /// The line, or why it cannot be used.
    pub fn text(&self) -> Result<&str, String> {
        if self.bytes().len() > PAYLOAD_BYTES {
            let limit = text::size(PAYLOAD_BYTES as u64);
            return Err(format!("it is longer than a payload may be ({limit})"));
        }
        str::from_utf8(self.bytes()).map_err(|error| {
            format!(
                "byte {} is not valid text (name the encoding, as in --encoding windows-1252)",
                error.valid_up_to() + 1
            )
        })
    }

    /// Reads to the end of a line or of the room for it. False at the end of the input.
    fn read_part(&mut self) -> Result<bool, Error> {
        self.line.clear();
        self.cut = false;
        self.end_before = std::mem::take(&mut self.end);
        loop {
            let buffer = match self.input.fill_buf() {
                Ok([]) => return Ok(!self.line.is_empty()),
                Ok(buffer) => buffer,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(Error::unreadable(self.number + 1, error)),
            };
            if self.line.is_empty() && self.end_before == "\r" && buffer[0] == b'\n' {
                self.end_before = "\r\n";
                self.input.consume(1);
                continue;
            }
            let buffer = &buffer[..buffer.len().min(KEPT_BYTES - self.line.len())];
            if let Some(at) = memchr::memchr2(b'\n', b'\r', buffer) {
                self.line.extend_from_slice(&buffer[..at]);
                self.end = if buffer[at] == b'\n' { "\n" } else { "\r" };
                self.input.consume(at + 1);
                return Ok(true);
            }
            self.line.extend_from_slice(buffer);
            let read = buffer.len();
            self.input.consume(read);
            if self.line.len() == KEPT_BYTES {
                self.cut = true;
                return Ok(true);
            }
        }
    }
}
