//! Reads the rows that `keylane push` sends, from CSV, TSV or JSON Lines.
//!
//! The reader holds one row at a time, and returns each row without waiting for further input.
//! `lines` decodes the input into lines, and `table` or `json` turns those into rows.

mod field;
mod header;
mod json;
mod lines;
mod record;
mod table;
#[cfg(test)]
mod tests;

use std::io::Read;

use encoding_rs::Encoding;

pub use self::json::normalize_number;
use self::{json::JsonLines, lines::Lines, table::Table};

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

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "input")]
#[command(next_help_heading = "An event for each row")]
pub struct Options {
    /// The column or JSON field that holds the key. Name a nested field by its path: user.id
    #[arg(long, value_name = "NAME")]
    pub key_field: Option<String>,
    /// The column or JSON field that holds the type
    #[arg(long, value_name = "NAME")]
    pub type_field: Option<String>,
    /// The column or JSON field that holds the dedup id
    #[arg(long, value_name = "NAME")]
    pub dedup_field: Option<String>,
    /// The input's format
    #[arg(long, default_value = "auto")]
    pub format: Format,
    /// The input's encoding, such as windows-1252. A byte-order mark overrides it [default: UTF-8]
    #[arg(long, value_name = "NAME", value_parser = parse_encoding)]
    pub encoding: Option<&'static Encoding>,
    /// Push rows whose key is empty or null. Each is a lane of its own
    #[arg(long)]
    pub allow_empty_key: bool,
    /// Start at this line, to go on after a push that stopped. The header is still read
    #[arg(long, value_name = "N")]
    pub from_line: Option<u64>,
}

impl Options {
    /// The names of the key, type and dedup fields.
    fn fields(&self) -> [Option<&str>; 3] {
        [&self.key_field, &self.type_field, &self.dedup_field].map(Option::as_deref)
    }
}

fn parse_encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("use a name such as utf-8, utf-16, windows-1252, shift_jis or gbk")
}

/// The parts of one event. A field that the options do not name is empty.
#[derive(Debug, PartialEq, Eq)]
pub struct Row {
    /// The row's first line, counted from 1.
    pub line: u64,
    pub last_line: u64,
    pub key: String,
    pub event_type: String,
    pub dedup_id: String,
    pub payload: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No row of the input can be read.
    #[error("{0}")]
    Unusable(String),
    /// One row is bad. The rows after it can still be read.
    #[error("line {line}: {cause}")]
    BadRow { line: u64, cause: String },
    /// Reading must stop here, because the start of the next row is unknown.
    #[error("line {line}: {cause}")]
    Fatal { line: u64, cause: String },
}

/// An iterator over the rows of one input. It ends after any error but [`Error::BadRow`].
pub struct Reader {
    /// Messages for the user about how the input was read. The caller drains them.
    pub notes: Vec<String>,
    options: Options,
    lines: Lines,
    /// `None` once there is nothing more to read.
    parser: Option<Parser>,
}

enum Parser {
    Table(Box<Table>),
    Json(JsonLines),
}

impl Reader {
    /// Reads as far as the first row, to find the format and a table's header.
    pub fn open(input: impl Read + 'static, options: Options) -> Result<Self, Error> {
        let mut lines = Lines::new(input, options.encoding)
            .map_err(|error| Error::Unusable(format!("cannot be read: {error}")))?;
        let (mut notes, mut parser) = (Vec::new(), None);
        if lines.advance_to_text()? {
            lines.unread();
            parser = Some(if is_json(options.format, lines.bytes()) {
                Parser::Json(JsonLines::default())
            } else {
                let header = header::find(&mut lines, &options, &mut notes)?;
                Parser::Table(Table::new(header, &options, &mut notes)?.into())
            });
        }
        lines.skip_to(options.from_line.unwrap_or_default())?;
        Ok(Self { notes, options, lines, parser })
    }

    fn read(&mut self) -> Result<Option<Row>, Error> {
        let Self { notes, options, lines, parser: Some(parser) } = self else { return Ok(None) };
        while lines.advance_to_text()? {
            let row = match parser {
                Parser::Table(table) => table.read(lines, notes)?,
                Parser::Json(json) => Some(json.read(lines, options, notes)?),
            };
            match (row, &options.key_field) {
                (None, _) => {}
                (Some(row), Some(field)) if row.key.is_empty() && !options.allow_empty_key => {
                    let cause = format!(
                        "the key field {field:?} is empty (--allow-empty-key pushes such rows, in no order)"
                    );
                    return Err(Error::BadRow { line: row.line, cause });
                }
                (row, _) => return Ok(row),
            }
        }
        Ok(None)
    }
}

impl Iterator for Reader {
    type Item = Result<Row, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let row = self.read().transpose();
        if !matches!(row, Some(Ok(_) | Err(Error::BadRow { .. }))) {
            self.parser = None;
        }
        row
    }
}

fn is_json(format: Format, first_line: &[u8]) -> bool {
    match (format, first_line.trim_ascii()) {
        (Format::Jsonl, _) | (Format::Auto, [b'{', ..]) => true,
        // A JSON array gets a helpful error from the JSON parser. "[Report]" is a table's title.
        (Format::Auto, [b'[', rest @ ..]) => matches!(rest.trim_ascii(), [] | [b'{' | b']', ..]),
        _ => false,
    }
}
