//! Splitting a table's row into cells, by RFC 4180.
//!
//! The `csv` crate accepts any quoting, so one stray quote makes it join rows in silence, and it
//! has no limit on a row's size. Here both are errors.

use std::io::BufRead;

use keylane_core::limits::PAYLOAD_BYTES;

use super::{Error, lines::Lines};

/// The cells of one row. It is used again for the next, so that rows cost no allocation.
#[derive(Default)]
pub struct Cells {
    text: String,
    /// Where each cell ends in `text`, and whether it was in quotes.
    ends: Vec<(usize, bool)>,
}

impl Cells {
    /// The cells of a single line, as far as they are well formed.
    pub fn of_line(line: &str, separator: u8) -> Self {
        let mut cells = Self::default();
        if cells.add_line(line, separator, false) != Ok(false) {
            cells.ends.push((cells.text.len(), true));
        }
        cells
    }

    /// Reads the row that starts on the current line, and leaves `lines` on its last.
    pub fn read(&mut self, lines: &mut Lines<impl BufRead>, separator: u8) -> Result<(), Error> {
        self.text.clear();
        self.ends.clear();
        let line = lines.number();
        let added = lines.text().and_then(|text| self.add_line(text, separator, false));
        let mut open = added.map_err(|cause| Error::Row { line, cause })?;
        let stuck = |cause: &str| Error::Stuck { line, cause: cause.into() };
        while open {
            if self.text.len() + self.ends.len() > PAYLOAD_BYTES {
                return Err(stuck("a quote opens here, and is not closed within a payload's size"));
            }
            if !lines.advance()? {
                return Err(stuck("a quote opens here, and is never closed"));
            }
            self.text.push_str(lines.end_before());
            let added = lines.text().and_then(|text| self.add_line(text, separator, true));
            open = added.map_err(|cause| {
                stuck(&format!(
                    "a quote opens here and runs to line {}, where {cause}",
                    lines.number()
                ))
            })?;
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// A cell as it was written. Empty beyond the row's end.
    pub fn get(&self, index: usize) -> &str {
        let start = index.checked_sub(1).and_then(|before| self.ends.get(before));
        self.ends.get(index).map_or("", |end| &self.text[start.map_or(0, |start| start.0)..end.0])
    }

    /// A cell without the spaces around it, unless they are within quotes.
    pub fn trimmed(&self, index: usize) -> &str {
        match self.ends.get(index) {
            Some((_, true)) => self.get(index),
            _ => self.get(index).trim(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len()).map(|index| self.get(index))
    }

    pub fn is_blank(&self) -> bool {
        self.text.trim_start().is_empty()
    }

    /// Adds a line's cells. `open` and the result say whether it starts and ends within quotes.
    fn add_line(&mut self, mut rest: &str, separator: u8, mut open: bool) -> Result<bool, String> {
        loop {
            let (cell, start) = (rest, self.text.len());
            let mut quoted = open;
            if let (false, Some(inside)) = (open, skip_spaces(rest).strip_prefix('"')) {
                (quoted, rest) = (true, inside);
            }
            if quoted {
                let Some(behind) = self.add_quoted(rest) else { return Ok(true) };
                rest = skip_spaces(behind);
                match rest.bytes().next() {
                    Some(next) if next != separator && (open || separator != b'\t') => {
                        return Err(format!(
                            "cell {} has text after its closing quote (write a quote within quotes twice)",
                            self.len() + 1
                        ));
                    }
                    // Most programs that write tabs give quotes no meaning.
                    Some(next) if next != separator => {
                        self.text.truncate(start);
                        (quoted, rest) = (false, cell);
                    }
                    _ => {}
                }
            }
            let end = rest.bytes().position(|byte| byte == separator);
            self.text.push_str(&rest[..end.unwrap_or(rest.len())]);
            self.ends.push((self.text.len(), quoted));
            let Some(end) = end else { return Ok(false) };
            (open, rest) = (false, &rest[end + 1..]);
        }
    }

    /// Adds text up to the closing quote, and returns what follows that.
    fn add_quoted<'a>(&mut self, mut rest: &'a str) -> Option<&'a str> {
        while let Some((inside, behind)) = rest.split_once('"') {
            self.text.push_str(inside);
            let Some(behind) = behind.strip_prefix('"') else { return Some(behind) };
            self.text.push('"');
            rest = behind;
        }
        self.text.push_str(rest);
        None
    }
}

fn skip_spaces(text: &str) -> &str {
    &text[text.bytes().take_while(|&byte| byte == b' ').count()..]
}
