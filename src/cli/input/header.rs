//! Finding a table's header and separator, below whatever title stands above them.
//!
//! The header is the first line that names the key field, unless a line as full stands above it:
//! then the name is a value in a table that lacks the field.

use std::io::BufRead;

use keylane_core::limits::{TABLE_COLUMNS, TITLE_LINES};

use super::{Error, Format, Options, cells::Cells, field, lines::Lines};
use crate::cli::text;

/// Of those that split a line equally well, the last is taken.
const SEPARATORS: &[u8] = b"|\t;,";

pub struct Header {
    pub line: u64,
    pub separator: u8,
    /// Without the spaces around them. Some may be empty.
    pub names: Vec<String>,
    /// Spaces follow the separators, and so are not part of the values.
    pub padded: bool,
    /// How many of the names are not empty.
    named: usize,
    has_field: bool,
}

/// Reads to the end of the header.
pub fn find(
    lines: &mut Lines<impl BufRead>,
    options: &Options,
    notes: &mut Vec<String>,
) -> Result<Header, Error> {
    let fields = [&options.key_field, &options.type_field, &options.dedup_field];
    let wanted = fields.into_iter().find_map(Option::as_deref);
    let separators = if options.format == Format::Tsv { b"\t" } else { SEPARATORS };
    let mut above: Option<Header> = None;
    let mut found: Option<Header> = None;
    let mut titles = 0;
    while titles <= TITLE_LINES && lines.advance_to_text()? {
        if let Some(header) = &found {
            // A title may name the field too, as in "Sorted by:,customer".
            let next = Header::of_line(lines, separators, wanted);
            let may_be_title = wanted.is_some() || header.named == 1;
            if !next.is_ok_and(|next| may_be_title && next.has_field && next.named > header.named) {
                lines.hold();
                break;
            }
            titles += 1;
        }
        if options.format == Format::Auto && lines.bytes().starts_with(b"{\"") {
            let line = lines.number();
            return Err(Error::Input(format!(
                "line {line} is JSON, but what is above it is not: fix that, or pass over it with \
                 --format jsonl --from-line {line}"
            )));
        }
        let mut line = Header::of_line(lines, separators, wanted)?;
        if line.has_field && above.as_ref().is_none_or(|above| above.named < line.named) {
            // Once more, since a name in quotes may run over several lines.
            let mut cells = Cells::default();
            cells.read(lines, line.separator)?;
            line = Header::new(line.line, &cells, line.separator, wanted);
            found = Some(line);
            continue;
        }
        titles += 1;
        let is_remark = lines.bytes().starts_with(b"#") && line.named <= 2
            || lines.bytes().starts_with(b"sep=");
        if !is_remark && above.as_ref().is_none_or(|above| above.is_title_of(&line)) {
            above = Some(line);
        }
    }
    let Some(header) = found else {
        let names = above.map_or_else(Vec::new, |above| above.names);
        let missing = wanted.map(|wanted| field::missing(wanted, &names));
        return Err(Error::Input(missing.unwrap_or_else(|| "there is no header".into())));
    };
    if header.names.len() > TABLE_COLUMNS {
        let limit = text::count(TABLE_COLUMNS as u64, "column");
        return Err(Error::Input(format!("the header has more than {limit}")));
    }
    if titles > 0 {
        notes.push(format!("the header is on line {}; what is above it is left out", header.line));
    }
    Ok(header)
}

impl Header {
    /// The current line, split by the separator that suits it best.
    fn of_line(
        lines: &Lines<impl BufRead>,
        separators: &[u8],
        wanted: Option<&str>,
    ) -> Result<Self, Error> {
        let line = lines.number();
        let stuck = |cause| Error::Input(format!("line {line}: {cause}"));
        let text = lines.text().map_err(stuck)?;
        let split =
            |&separator| Self::new(line, &Cells::of_line(text, separator), separator, wanted);
        let best = separators.iter().map(split).max_by_key(|it| (it.has_field, it.names.len()));
        let mut best = best.expect("there are separators");
        // Nothing but separators, split by another one.
        if text.bytes().all(|byte| SEPARATORS.contains(&byte)) {
            (best.named, best.has_field) = (0, false);
        }
        Ok(best)
    }

    fn new(line: u64, cells: &Cells, separator: u8, wanted: Option<&str>) -> Self {
        let names = cells.iter().take(TABLE_COLUMNS + 1).map(|name| name.trim().to_owned());
        let names: Vec<_> = names.collect();
        let named = names.iter().filter(|name| !name.is_empty()).count();
        Self {
            line,
            separator,
            padded: cells.iter().skip(1).any(|name| name.starts_with(' ')),
            named,
            has_field: named > 0
                && wanted.is_none_or(|wanted| names.iter().any(|name| field::alike(name, wanted))),
            names,
        }
    }

    /// Whether this is a title above `next`, and not a header with a name or two left out.
    fn is_title_of(&self, next: &Self) -> bool {
        self.named * 2 <= next.named || self.named <= 2 && self.names.len() < next.names.len()
    }
}
