//! Prints results, as tables for people or as JSON for scripts.
//!
//! Use these functions instead of `println!`, which panics on a closed pipe and passes control
//! characters in users' text to the terminal.

use std::{
    fmt::Display,
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
};

use anyhow::Result;
use comfy_table::presets;
use futures_util::{Stream, TryStreamExt};
use keylane_storage::permissions;
use serde::Serialize;

use crate::text::{escape, escape_json};

/// A list is printed in blocks of this many rows, so that a long one needs little memory.
const BLOCK_ROWS: usize = 1000;

/// The reader of standard output has gone. The command then ends with no message.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct ClosedPipe;

#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints the result of a change, either as JSON or as one line for people.
    pub fn print(self, value: impl Serialize, text: impl Display) -> Result<()> {
        if self.json { json(&value) } else { line(text) }
    }
}

/// Converts the error of a failed write to standard output.
pub fn write_error(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => ClosedPipe.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    }
}

/// Writes to standard output, unchanged.
pub fn bytes(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(write_error)
}

/// If standard output is a new, empty file, hides it from other users. Call it before a secret.
pub fn make_private() {
    let Ok(file) = io::stdout().as_fd().try_clone_to_owned().map(File::from) else { return };
    let new = file.metadata().ok().filter(|metadata| metadata.is_file() && metadata.len() == 0);
    if let Some(permissions) = new.as_ref().and_then(permissions::private_permissions)
        && let Err(error) = file.set_permissions(permissions)
    {
        stderr_line(format_args!(
            "warning: cannot keep other users out of the output file: {error}"
        ));
    }
}

/// Prints one line, with its control characters escaped.
pub fn line(text: impl Display) -> Result<()> {
    bytes(format!("{}\n", escape(&text.to_string())).as_bytes())
}

/// Prints one line on standard error.
pub fn stderr_line(text: impl Display) {
    // There is nowhere left to report a failure of this.
    let _ = io::stderr().write_all(format!("{}\n", escape(&text.to_string())).as_bytes());
}

/// Prints one JSON document.
pub fn json(value: &impl Serialize) -> Result<()> {
    bytes(format!("{}\n", escape_json(&serde_json::to_string_pretty(value)?)).as_bytes())
}

/// Prints names and their values, in two columns.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> Result<()> {
    aligned(fields.into_iter().map(|(name, value)| vec![name.into(), value]))
}

/// A table's column: its heading, and the function that gives an item's cell.
pub type Column<T> = (&'static str, fn(&T) -> String);

/// Prints the headings, and a row for each item.
pub fn table<T>(columns: &[Column<T>], items: &[T]) -> Result<()> {
    let headings = columns.iter().map(|(heading, _)| heading.to_string()).collect();
    let rows = items.iter().map(|item| columns.iter().map(|(_, cell)| cell(item)).collect());
    aligned(std::iter::once(headings).chain(rows))
}

fn aligned(rows: impl Iterator<Item = Vec<String>>) -> Result<()> {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING);
    for row in rows {
        table.add_row(row.iter().map(|cell| escape(cell)));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    bytes(format!("{}\n", table.trim_fmt()).as_bytes())
}

/// An item that [`list`] can print.
pub trait ListItem: Sized + 'static {
    const COLUMNS: &[Column<Self>];

    fn json(&self) -> serde_json::Value;
}

/// Prints a list as it arrives, either as a table or as a JSON array with one item on each line.
/// In place of an empty table, it prints `if_empty` on standard error.
pub async fn list<T: ListItem>(
    format: Format,
    items: impl Stream<Item = Result<T, keylane::Error>> + Unpin,
    if_empty: impl Display,
) -> Result<()> {
    let (mut blocks, mut is_empty) = (items.try_chunks(BLOCK_ROWS), true);
    while let Some(block) = blocks.try_next().await.map_err(|error| error.1)? {
        if format.json {
            let lines: Vec<_> = block.iter().map(|item| item.json().to_string()).collect();
            let json = format!("{}\n  {}", if is_empty { '[' } else { ',' }, lines.join(",\n  "));
            bytes(escape_json(&json).as_bytes())?;
        } else {
            table(T::COLUMNS, &block)?;
        }
        is_empty = false;
    }
    match (format.json, is_empty) {
        (true, false) => bytes(b"\n]\n")?,
        (true, true) => bytes(b"[]\n")?,
        (false, false) => {}
        (false, true) => stderr_line(if_empty),
    }
    Ok(())
}
