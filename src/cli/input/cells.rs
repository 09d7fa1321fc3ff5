//! Splitting a table's row into cells.
//!
//! `csv_core` is the `csv` crate's parser. It accepts any quoting, so one stray quote would join
//! rows in silence. It is therefore asked for a cell at a time, and each quoted cell is checked.

use std::io::BufRead;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::{Error, lines::Lines};
use crate::limits::PAYLOAD_BYTES;

/// The cells of one row. It is used again for the next.
pub struct Cells {
    parser: Box<Reader>,
    separator: char,
    text: String,
    /// Where each cell ends in `text`, and whether it was in quotes.
    ends: Vec<(usize, bool)>,
}

impl Cells {
    pub fn new(separator: u8) -> Self {
        let mut parser = Box::new(ReaderBuilder::new().delimiter(separator).build());
        // It would take a byte-order mark off its first input, and `Lines` has done that already.
        parser.read_field(b"\n", &mut [0]);
        Self { parser, separator: separator.into(), text: String::new(), ends: Vec::new() }
    }

    /// The cells of a single line, as far as they are well formed.
    pub fn of_line(line: &str, separator: u8) -> Self {
        let mut cells = Self::new(separator);
        if cells.add_line(line, false) != Ok(false) {
            cells.ends.push((cells.text.len(), true));
        }
        cells
    }

    /// Reads the row that starts on the current line, and leaves `lines` on its last.
    pub fn read(&mut self, lines: &mut Lines<impl BufRead>) -> Result<(), Error> {
        self.text.clear();
        self.ends.clear();
        let line = lines.number();
        let added = lines.text().and_then(|text| self.add_line(text, false));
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
            let added = lines.text().and_then(|text| self.add_line(text, true));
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
    fn add_line(&mut self, line: &str, mut open: bool) -> Result<bool, String> {
        // With a separator behind it, the last cell ends like the others, unless its quote is open.
        let line = format!("{line}{}", self.separator);
        let (mut rest, mut buffer) = (line.as_str(), vec![0; line.len()]);
        while !rest.is_empty() {
            let unpadded = rest.trim_start_matches(' ');
            let opens = !open && unpadded.starts_with('"');
            let input = if opens { unpadded } else { rest };
            let (result, read, written) = self.parser.read_field(input.as_bytes(), &mut buffer);
            let mut value =
                str::from_utf8(&buffer[..written]).map_err(|error| error.to_string())?;
            if result == ReadFieldResult::InputEmpty {
                self.text.push_str(value.strip_suffix(self.separator).unwrap_or(value));
                return Ok(true);
            }
            let (mut quoted, mut behind) = (open || opens, &input[read..]);
            if quoted {
                let source = &input[usize::from(opens)..read - 1];
                match (within_quotes(source, value), self.separator) {
                    (Some(within), _) => value = within,
                    // Most programs that write tabs give quotes no meaning.
                    (None, '\t') if !open => {
                        (quoted, (value, behind)) =
                            (false, rest.split_once('\t').unwrap_or_default());
                    }
                    (None, _) => {
                        self.text.extend(source.split('"').next());
                        return Err(format!(
                            "cell {} has text after its closing quote (write a quote within quotes twice)",
                            self.len() + 1
                        ));
                    }
                }
            }
            self.text.push_str(value);
            self.ends.push((self.text.len(), quoted));
            (open, rest) = (false, behind);
        }
        Ok(false)
    }
}

/// The part of `value` that was within quotes, if only spaces follow them. `source` is the cell as
/// the file has it, after its opening quote.
fn within_quotes<'a>(source: &str, value: &'a str) -> Option<&'a str> {
    let closed = source.trim_end_matches(' ');
    let value = value.strip_suffix(&source[closed.len()..])?;
    (closed.strip_suffix('"')?.len() == value.len() + value.matches('"').count()).then_some(value)
}
