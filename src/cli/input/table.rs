//! The rows of a table, each made a JSON object of strings.

use std::{collections::HashSet, io::BufRead};

use super::{Error, Options, Row, cells::Cells, field, header::Header, lines::Lines};
use crate::cli::text;

pub struct Table {
    header: Header,
    /// For each column, its `"name":`.
    members: Vec<String>,
    /// The columns of the key, the type and the dedup id.
    columns: [Option<usize>; 3],
    /// A row has cells as far as the last column that has a name.
    least_cells: usize,
    /// It may have empty ones beyond the header's only if the first row does: otherwise they show
    /// that a separator within a value has moved the others along.
    most_cells: Option<usize>,
    header_repeated: bool,
    payload_bytes: usize,
    cells: Cells,
}

impl Table {
    pub fn new(header: Header, options: &Options, notes: &mut Vec<String>) -> Result<Self, Error> {
        let names = &header.names;
        let column = |wanted: &Option<String>| {
            let Some(wanted) = wanted else { return Ok(None) };
            let found = field::find(names, wanted).map_err(Error::Input)?;
            found.map(Some).ok_or_else(|| Error::Input(field::missing(wanted, names)))
        };
        Ok(Self {
            members: members(names, notes),
            columns: [
                column(&options.key_field)?,
                column(&options.type_field)?,
                column(&options.dedup_field)?,
            ],
            least_cells: names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1),
            most_cells: None,
            header_repeated: false,
            payload_bytes: 0,
            cells: Cells::default(),
            header,
        })
    }

    pub fn read(
        &mut self,
        lines: &mut Lines<impl BufRead>,
        notes: &mut Vec<String>,
    ) -> Result<Option<Row>, Error> {
        while lines.advance_to_text()? {
            let line = lines.number();
            self.cells.read(lines, self.header.separator)?;
            if self.cells.is_blank() {
                continue;
            }
            if self.is_header() {
                if !std::mem::replace(&mut self.header_repeated, true) {
                    notes.push(format!("line {line} repeats the header; such lines are left out"));
                }
                continue;
            }
            return match self.check_width() {
                Ok(()) => Ok(Some(self.row(line, lines.number()))),
                Err(cause) if lines.number() == line => Err(Error::Row { line, cause }),
                Err(cause) => {
                    let cause =
                        format!("{cause}; a quote runs from here to line {}", lines.number());
                    Err(Error::Stuck { line, cause })
                }
            };
        }
        Ok(None)
    }

    /// With a single column, a value may well equal the name.
    fn is_header(&self) -> bool {
        self.least_cells > 1 && self.cells.iter().map(str::trim).eq(&self.header.names)
    }

    fn check_width(&mut self) -> Result<(), String> {
        let (cells, columns) = (self.cells.len(), self.members.len());
        let fits = (self.least_cells..=self.most_cells.unwrap_or(cells)).contains(&cells)
            && (columns..cells).all(|extra| self.cells.trimmed(extra).is_empty());
        if fits {
            self.most_cells.get_or_insert(cells.max(columns));
            return Ok(());
        }
        let separator = char::from(self.header.separator);
        let hint = match cells > columns {
            true => format!(" (a value with {separator:?} in it needs quotes)"),
            false => String::new(),
        };
        Err(format!(
            "it has {} but the header has {columns}{hint}",
            text::count(cells as u64, "cell")
        ))
    }

    fn row(&mut self, line: u64, last_line: u64) -> Row {
        let mut payload = Vec::with_capacity(self.payload_bytes + 16);
        for (column, member) in self.members.iter().enumerate() {
            let value = match self.header.padded {
                true => self.cells.trimmed(column),
                false => self.cells.get(column),
            };
            if value.is_empty() && self.header.names[column].is_empty() {
                continue;
            }
            payload.push(if payload.is_empty() { b'{' } else { b',' });
            payload.extend_from_slice(member.as_bytes());
            serde_json::to_writer(&mut payload, value).expect("memory takes any string");
        }
        payload.push(b'}');
        self.payload_bytes = payload.len().min(keylane_core::limits::KIB);
        let [key, event_type, dedup_id] = self
            .columns
            .map(|column| column.map_or("", |column| self.cells.trimmed(column)).into());
        Row { line, last_line, key, event_type, dedup_id, payload }
    }
}

/// Gives every column a name of its own, since a JSON parser would keep only one of two twins.
fn members(names: &[String], notes: &mut Vec<String>) -> Vec<String> {
    let mut taken: HashSet<_> = names.iter().cloned().collect();
    let mut seen = HashSet::new();
    let mut renamed = None;
    let mut members = Vec::new();
    for (name, number) in names.iter().zip(1..) {
        let mut member = name.clone();
        if name.is_empty() || !seen.insert(name) {
            member = format!("{}_{number}", if name.is_empty() { "column" } else { name });
            while !taken.insert(member.clone()) {
                member.push('_');
            }
            if !name.is_empty() {
                renamed.get_or_insert(format!(
                    "column {number} repeats a name, and is called {member:?}"
                ));
            }
        }
        members.push(format!("{}:", serde_json::Value::from(member)));
    }
    notes.extend(renamed);
    members
}
