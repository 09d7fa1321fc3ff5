//! Reads the rows of a CSV or TSV table, and turns each into a JSON object of strings.

use std::collections::HashSet;

use super::{Error, Options, Row, field, header::Header, lines::Lines, record::Record};
use crate::text;

pub struct Table {
    header: Header,
    /// For each column, the `"name":` that precedes its value in a payload.
    json_names: Vec<String>,
    /// The columns that hold the key, the type and the dedup id.
    field_columns: [Option<usize>; 3],
    /// Every row must reach the last column that has a name.
    min_cells: usize,
    /// Set by the first row. Later rows may have extra empty cells only if that row has them.
    /// Otherwise an extra cell shows that a separator inside a value has shifted the others.
    max_cells: Option<usize>,
    has_noted_repeated_header: bool,
    record: Record,
    /// The payload being built. It is reused for every row.
    payload: Vec<u8>,
}

impl Table {
    pub fn new(header: Header, options: &Options, notes: &mut Vec<String>) -> Result<Self, Error> {
        let names = &header.names;
        let column =
            |wanted| field::find(names, wanted)?.ok_or_else(|| field::missing(wanted, names));
        let [key, event_type, dedup_id] =
            options.fields().map(|field| field.map(column).transpose().map_err(Error::Unusable));
        Ok(Self {
            json_names: json_names(names, notes),
            field_columns: [key?, event_type?, dedup_id?],
            min_cells: names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1),
            max_cells: None,
            has_noted_repeated_header: false,
            record: Record::new(header.separator),
            payload: Vec::new(),
            header,
        })
    }

    /// Reads the row that starts on the current line. Returns `None` if it holds no event.
    pub fn read(
        &mut self,
        lines: &mut Lines,
        notes: &mut Vec<String>,
    ) -> Result<Option<Row>, Error> {
        let line = lines.number;
        self.record.read(lines)?;
        let (last_line, cells) = (lines.number, || self.record.iter().map(str::trim));
        if cells().all(str::is_empty) {
            return Ok(None);
        }
        // In a table of one column, a value may well equal the column's name.
        if self.min_cells > 1 && cells().eq(&self.header.names) {
            if !std::mem::replace(&mut self.has_noted_repeated_header, true) {
                notes.push(format!("line {line} repeats the header; such lines are left out"));
            }
            return Ok(None);
        }
        self.check_width().map_err(|cause| match last_line == line {
            true => Error::BadRow { line, cause },
            false => Error::Fatal {
                line,
                cause: format!("{cause}; a quote runs from here to line {last_line}"),
            },
        })?;
        let cell = |column| self.record.trimmed(column).to_owned();
        let [key, event_type, dedup_id] =
            self.field_columns.map(|column| column.map(cell).unwrap_or_default());
        Ok(Some(Row { line, last_line, key, event_type, dedup_id, payload: self.encode() }))
    }

    fn check_width(&mut self) -> Result<(), String> {
        let (cells, columns) = (self.record.iter().len(), self.json_names.len());
        if (self.min_cells..=self.max_cells.unwrap_or(cells)).contains(&cells)
            && (columns..cells).all(|extra| self.record.trimmed(extra).is_empty())
        {
            self.max_cells.get_or_insert(cells.max(columns));
            return Ok(());
        }
        let separator = char::from(self.header.separator);
        let hint = format!(" (a value with {separator:?} in it needs quotes)");
        let hint = if cells > columns { &hint } else { "" };
        let cells = text::count(cells as u64, "cell");
        Err(format!("it has {cells} but the header has {columns}{hint}"))
    }

    /// Encodes the current row as JSON. An empty cell in a column without a name is left out.
    fn encode(&mut self) -> Vec<u8> {
        self.payload.clear();
        for (column, (name, cell)) in self.json_names.iter().zip(self.record.iter()).enumerate() {
            let value = if self.header.is_padded { self.record.trimmed(column) } else { cell };
            if !value.is_empty() || !self.header.names[column].is_empty() {
                self.payload.push(if self.payload.is_empty() { b'{' } else { b',' });
                self.payload.extend_from_slice(name.as_bytes());
                serde_json::to_writer(&mut self.payload, value).expect("writing to memory works");
            }
        }
        self.payload.push(b'}');
        self.payload.clone()
    }
}

/// Gives every column a unique name, because JSON parsers keep only one of two equal names.
fn json_names(names: &[String], notes: &mut Vec<String>) -> Vec<String> {
    let mut taken: HashSet<_> = names.iter().cloned().collect();
    let (mut seen, mut note, mut json_names) = (HashSet::new(), None, Vec::new());
    for (name, number) in names.iter().zip(1..) {
        let mut unique = name.clone();
        if name.is_empty() || !seen.insert(name) {
            unique = format!("{}_{number}", if name.is_empty() { "column" } else { name });
            while !taken.insert(unique.clone()) {
                unique.push('_');
            }
            if !name.is_empty() && note.is_none() {
                note = Some(format!("column {number} repeats a name, and is called {unique:?}"));
            }
        }
        json_names.push(format!("{}:", serde_json::Value::from(unique)));
    }
    notes.extend(note);
    json_names
}
