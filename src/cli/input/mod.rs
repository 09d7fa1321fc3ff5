//! The reader of `keylane push`: CSV, TSV and JSON Lines as people save them, turned into rows.
//!
//! It streams from any [`Read`], holds one row at a time, and never waits for more input than the
//! row that it returns. Each layer feeds the next: `decode`, `lines`, then `table` or `json`.

mod cells;
mod decode;
mod field;
mod header;
mod json;
mod lines;
mod table;
#[cfg(test)]
mod tests;

use std::io::{self, Read};

use encoding_rs::Encoding;

use self::{decode::Decoded, json::Json, lines::Lines, table::Table};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Tell from the content
    #[default]
    Auto,
    /// A table with commas, semicolons, tabs or bars between its cells
    Csv,
    /// A table with tabs between its cells
    Tsv,
    /// A JSON object on each line
    Jsonl,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub format: Format,
    /// For input that has no byte-order mark. UTF-8 or UTF-16, if unset.
    pub encoding: Option<&'static Encoding>,
    pub key_field: Option<String>,
    pub type_field: Option<String>,
    pub dedup_field: Option<String>,
    pub allow_empty_key: bool,
    /// Lines before this one are passed over, but for a table's header.
    pub from_line: u64,
}

/// One event to be. Fields that were not asked for are empty.
#[derive(Debug, PartialEq, Eq)]
pub struct Row {
    /// Where it starts and ends, from 1.
    pub line: u64,
    pub last_line: u64,
    pub key: String,
    pub event_type: String,
    pub dedup_id: String,
    pub payload: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing of the input is usable.
    #[error("{0}")]
    Input(String),
    /// A bad row of one line. Reading can go on behind it.
    #[error("line {line}: {cause}")]
    Row { line: u64, cause: String },
    /// There is no telling where the next row starts, so reading ends here.
    #[error("line {line}: {cause}")]
    Stuck { line: u64, cause: String },
}

impl Error {
    fn unreadable(line: u64, error: io::Error) -> Self {
        Self::Stuck { line, cause: format!("cannot be read: {error}") }
    }
}

/// The rows of one input, in order.
pub struct Reader<R> {
    lines: Lines<Decoded<R>>,
    /// `None` once there is nothing more to read.
    parser: Option<Parser>,
    /// The key field, if it may not be empty.
    required_key: Option<String>,
    notes: Vec<String>,
}

enum Parser {
    Table(Table),
    Json(Json),
}

impl<R: Read> Reader<R> {
    /// Reads as far as the first row, to learn the encoding, the format and a table's header.
    pub fn open(input: R, options: &Options) -> Result<Self, Error> {
        let mut lines = Lines::new(Decoded::new(input, options.encoding)?);
        let mut notes = Vec::new();
        let parser = match lines.advance_to_text()? {
            false => None,
            true if is_json(options.format, lines.bytes()) => {
                lines.hold();
                Some(Parser::Json(Json::new(options)))
            }
            true => {
                lines.hold();
                let header = header::find(&mut lines, options, &mut notes)?;
                Some(Parser::Table(Table::new(header, options, &mut notes)?))
            }
        };
        lines.skip_to(options.from_line)?;
        let required_key = options.key_field.clone().filter(|_| !options.allow_empty_key);
        Ok(Self { lines, parser, required_key, notes })
    }

    /// What the user should know about how the input was read. Each thing is said once.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    fn read(&mut self) -> Result<Option<Row>, Error> {
        let row = match &mut self.parser {
            None => None,
            Some(Parser::Table(table)) => table.read(&mut self.lines, &mut self.notes)?,
            Some(Parser::Json(json)) => json.read(&mut self.lines, &mut self.notes)?,
        };
        match (row, &self.required_key) {
            (Some(row), Some(field)) if row.key.is_empty() => Err(Error::Row {
                line: row.line,
                cause: format!(
                    "the key field {field:?} is empty (--allow-empty-key pushes such rows, in no order)"
                ),
            }),
            (row, _) => Ok(row),
        }
    }
}

impl<R: Read> Iterator for Reader<R> {
    type Item = Result<Row, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let row = self.read().transpose();
        if !matches!(row, Some(Ok(_) | Err(Error::Row { .. }))) {
            self.parser = None;
        }
        row
    }
}

fn is_json(format: Format, first_line: &[u8]) -> bool {
    match (format, first_line.trim_ascii()) {
        (Format::Jsonl, _) | (Format::Auto, [b'{', ..]) => true,
        // An array, which has an error of its own, and not a title such as "[Report]".
        (Format::Auto, [b'[', rest @ ..]) => matches!(rest.trim_ascii(), [] | [b'{' | b']', ..]),
        _ => false,
    }
}
