//! Finds a table's header and its separator. There may be title lines above the header.
//!
//! The header is the first line that names the key field. If an earlier line has at least as many
//! filled cells, the name is only a value in a table that lacks the field, and that is an error.

use keylane_core::limits::{TABLE_COLUMNS, TITLE_LINES};

use super::{Error, Format, Options, field, lines::Lines, record::Record};
use crate::text;

/// If several of these split a line equally well, the last one wins.
const SEPARATORS: &[u8] = b"|\t;,";

/// A line that is, or might be, the header.
pub struct Header {
    pub separator: u8,
    /// The column names, without the spaces around them. Some may be empty.
    pub names: Vec<String>,
    /// Whether spaces follow the separators. If so, they are not part of the rows' values.
    pub is_padded: bool,
    /// How many of the names are not empty.
    filled: usize,
    has_field: bool,
}

/// Reads the lines up to and including the header.
pub fn find(
    lines: &mut Lines,
    options: &Options,
    notes: &mut Vec<String>,
) -> Result<Header, Error> {
    let wanted = options.fields().into_iter().flatten().next();
    let separators = if options.format == Format::Tsv { b"\t" } else { SEPARATORS };
    // The line that looks most like a header but lacks the field.
    let mut without_field: Option<Header> = None;
    let mut found: Option<(u64, Header)> = None;
    let mut titles = 0;
    while titles <= TITLE_LINES && lines.advance_to_text()? {
        let line = lines.number;
        let candidate = lines.printable_text().map(|text| Header::guess(text, separators, wanted));
        if let Some((_, header)) = &found {
            // A title can name the field too, as in "Sorted by:,customer". A fuller line that also
            // names it is then the real header.
            let is_better = |next: &Header| next.has_field && next.filled > header.filled;
            if wanted.is_none() && header.filled > 1 || !candidate.as_ref().is_ok_and(is_better) {
                lines.unread();
                break;
            }
            titles += 1;
        }
        if options.format == Format::Auto && lines.bytes().starts_with(b"{\"") {
            return Err(Error::Unusable(format!(
                "line {line} is JSON, but what is above it is not: fix that, or pass over it with \
                 --format jsonl --from-line {line}"
            )));
        }
        let candidate = candidate.map_err(|why| Error::Unusable(format!("line {line}: {why}")))?;
        if candidate.has_field
            && without_field.as_ref().is_none_or(|it| it.filled < candidate.filled)
        {
            // Read it again as a whole row, because a quoted name can span several lines.
            let mut record = Record::new(candidate.separator);
            record.read(lines)?;
            found = Some((line, Header::new(&record, wanted)));
            continue;
        }
        titles += 1;
        let is_comment = lines.bytes().starts_with(b"#") && candidate.filled <= 2
            || lines.bytes().starts_with(b"sep=");
        if !is_comment && without_field.as_ref().is_none_or(|it| it.is_title_above(&candidate)) {
            without_field = Some(candidate);
        }
    }
    let Some((line, header)) = found else {
        let names = without_field.map_or_else(Vec::new, |header| header.names);
        let missing = wanted.map(|wanted| field::missing(wanted, &names));
        return Err(Error::Unusable(missing.unwrap_or_else(|| "there is no header".into())));
    };
    if header.names.len() > TABLE_COLUMNS {
        let limit = text::count(TABLE_COLUMNS as u64, "column");
        return Err(Error::Unusable(format!("the header has more than {limit}")));
    }
    if titles > 0 {
        notes.push(format!("the header is on line {line}; what is above it is left out"));
    }
    Ok(header)
}

impl Header {
    /// Splits `line` by the separator that reveals the wanted field, or else gives the most cells.
    fn guess(line: &str, separators: &[u8], wanted: Option<&str>) -> Self {
        let splits = separators.iter().map(|&it| Self::new(&Record::from_line(line, it), wanted));
        let best = splits.max_by_key(|header| (header.has_field, header.names.len()));
        let mut best = best.expect("there are separators");
        // A row of empty cells, such as ";;;", looks like one name when it is split by commas.
        if line.trim_end_matches(['\r', '\n']).bytes().all(|byte| SEPARATORS.contains(&byte)) {
            (best.filled, best.has_field) = (0, false);
        }
        best
    }

    fn new(record: &Record, wanted: Option<&str>) -> Self {
        let names: Vec<String> =
            record.iter().take(TABLE_COLUMNS + 1).map(|name| name.trim().into()).collect();
        let filled = names.iter().filter(|name| !name.is_empty()).count();
        let has_field = filled > 0
            && wanted.is_none_or(|wanted| names.iter().any(|name| field::is_similar(name, wanted)));
        let is_padded = record.iter().skip(1).any(|name| name.starts_with(' '));
        Self { separator: record.separator, names, is_padded, filled, has_field }
    }

    /// Whether this line is a title above `next`, rather than a header that lacks a name or two.
    fn is_title_above(&self, next: &Self) -> bool {
        self.filled * 2 <= next.filled || self.filled <= 2 && self.names.len() < next.names.len()
    }
}
