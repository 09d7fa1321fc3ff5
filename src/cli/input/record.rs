//! Splits a table's row into cells, with the parser of the `csv` crate.
//!
//! The parser is called for one cell at a time, and not through `csv::Reader`. That reader accepts
//! any quoting, so a stray quote would silently join rows. It also misreads `a, "b, c"`, and does
//! not say which cells were quoted.

use std::ops::Range;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};
use keylane_core::limits::PAYLOAD_BYTES;

use super::{Error, lines::Lines};

/// The cells of one row. It is reused for every row, to avoid allocations.
pub struct Record {
    pub separator: u8,
    parser: Reader,
    parser_output: Vec<u8>,
    /// The cells' values, one after another.
    text: String,
    /// Each cell's range in `text`, and whether it was quoted.
    cells: Vec<(Range<usize>, bool)>,
}

impl Record {
    pub fn new(separator: u8) -> Self {
        let parser = ReaderBuilder::new().delimiter(separator).build();
        Self { separator, parser, parser_output: vec![], text: String::new(), cells: vec![] }
    }

    /// Splits a single line, and stops without an error at a quoting mistake.
    pub fn from_line(line: &str, separator: u8) -> Self {
        let mut record = Self::new(separator);
        let _ = record.parse_line(line, false);
        record
    }

    /// Reads the row that starts on the current line, and leaves `lines` on the row's last line.
    pub fn read(&mut self, lines: &mut Lines) -> Result<(), Error> {
        self.parser.reset();
        self.text.clear();
        self.cells.clear();
        let line = lines.number;
        let parsed = lines.text().and_then(|text| self.parse_line(text, false));
        let mut in_quotes = parsed.map_err(|cause| Error::BadRow { line, cause })?;
        let fatal =
            |cause: &str| Error::Fatal { line, cause: format!("a quote opens here{cause}") };
        while in_quotes {
            if self.text.len() + self.cells.len() > PAYLOAD_BYTES {
                return Err(fatal(", and is not closed within a payload's size"));
            }
            if !lines.advance()? {
                return Err(fatal(", and is never closed"));
            }
            let parsed = lines.text().and_then(|text| self.parse_line(text, true));
            in_quotes = parsed.map_err(|cause| {
                fatal(&format!(" and runs to line {}, where {cause}", lines.number))
            })?;
        }
        Ok(())
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        self.cells.iter().map(|(range, _)| &self.text[range.clone()])
    }

    /// A cell without the spaces around it, unless it was quoted. Empty if there is no such cell.
    pub fn trimmed(&self, index: usize) -> &str {
        match self.cells.get(index) {
            Some((range, true)) => &self.text[range.clone()],
            Some((range, false)) => self.text[range.clone()].trim(),
            None => "",
        }
    }

    /// Adds the cells of one line, which must include its line ending. `in_quotes` says whether the
    /// line continues a quoted cell. Returns whether the next line does.
    fn parse_line(&mut self, mut rest: &str, mut in_quotes: bool) -> Result<bool, String> {
        self.parser_output.resize(self.parser_output.len().max(rest.len()), 0);
        while !rest.is_empty() {
            let unpadded = rest.trim_start_matches(' ');
            let opens_quotes = !in_quotes && unpadded.starts_with('"');
            let input = if opens_quotes { unpadded } else { rest };
            let (result, read, written) =
                self.parser.read_field(input.as_bytes(), &mut self.parser_output);
            let is_complete = matches!(result, ReadFieldResult::Field { .. });
            let (mut is_quoted, mut is_malformed) = (in_quotes || opens_quotes, false);
            let mut next = &input[read..];
            let mut value = match is_quoted {
                true => {
                    str::from_utf8(&self.parser_output[..written]).expect("only quotes are removed")
                }
                false => &input[..written],
            };
            if is_quoted && is_complete {
                // The cell must end with its closing quote, and each quote in it must be doubled.
                let source = input[..read - 1].trim_end_matches(' ');
                value = &value[..written - (read - 1 - source.len())];
                let quotes = 2 * value.matches('"').count() + 1 + usize::from(opens_quotes);
                is_malformed = !source.ends_with('"') || source.matches('"').count() != quotes;
            }
            if is_malformed && opens_quotes && self.separator == b'\t' {
                // Most programs that write TSV give quotes no meaning, so keep them as text.
                (value, next) =
                    rest.split_once(['\t', '\r', '\n']).expect("the line has an ending");
                (is_quoted, is_malformed) = (false, false);
            } else if is_malformed {
                // The search for the header still looks at the part that is in quotes.
                value = input.split('"').nth(1).unwrap_or_default();
            }
            let continued = if in_quotes { self.cells.pop() } else { None };
            let start = continued.map_or(self.text.len(), |(range, _)| range.start);
            self.text.push_str(value);
            self.cells.push((start..self.text.len(), is_quoted));
            if is_malformed {
                return Err(format!(
                    "cell {} has text after its closing quote (write a quote within quotes twice)",
                    self.cells.len()
                ));
            }
            (rest, in_quotes) = (next, !is_complete);
        }
        Ok(in_quotes)
    }
}
