//! Printing: tables for people, JSON for scripts.
//!
//! Use these instead of `println!`, which panics on a closed pipe and lets users' text steer the
//! terminal.

use std::{
    fmt::Display,
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
};

use anyhow::Result;
use comfy_table::presets;
use futures_util::{Stream, TryStreamExt};
use keylane_storage::private;
use serde::Serialize;

use super::text::harmless;

/// A list is printed in blocks of this many rows, so that a long one needs little memory.
const BLOCK_ROWS: usize = 1000;

/// Nobody reads standard output any more. The command ends quietly.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct ClosedPipe;

#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// The error to end with when a write to standard output has failed.
pub fn failure(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => ClosedPipe.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    }
}

/// Writes to standard output, unchanged.
pub fn bytes(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(failure)
}

/// Before a secret is printed: if the shell has just made a file for it, keeps other users out of that.
pub fn make_private() {
    let Ok(file) = io::stdout().as_fd().try_clone_to_owned().map(File::from) else { return };
    let new = file.metadata().ok().filter(|metadata| metadata.is_file() && metadata.len() == 0);
    if let Some(permissions) = new.as_ref().and_then(private::tightened)
        && let Err(error) = file.set_permissions(permissions)
    {
        note(format_args!("warning: cannot keep other users out of the output file: {error}"));
    }
}

/// Prints one line.
pub fn line(text: impl Display) -> Result<()> {
    bytes(format!("{}\n", harmless(&text.to_string())).as_bytes())
}

/// Prints one line on standard error.
pub fn note(text: impl Display) {
    // There is nowhere left to report a failure of this.
    let _ = io::stderr().write_all(format!("{}\n", harmless(&text.to_string())).as_bytes());
}

/// Prints one JSON document.
pub fn json(value: &impl Serialize) -> Result<()> {
    bytes(format!("{}\n", inert(serde_json::to_string_pretty(value)?)).as_bytes())
}

/// Escapes what JSON allows in a string but a terminal would act on. The value stays the same.
pub fn inert(json: String) -> String {
    let acts = |c: char| c >= '\x7f' && super::text::is_control(c);
    if json.bytes().all(|byte| byte < 0x7f) || !json.contains(acts) {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match acts(c) {
            true => escaped.push_str(&format!("\\u{:04x}", c as u32)),
            false => escaped.push(c),
        }
    }
    escaped
}

/// Prints names and their values, in two columns.
pub fn fields<N: AsRef<str>>(fields: impl IntoIterator<Item = (N, String)>) -> Result<()> {
    let rows = fields.into_iter().map(|(name, value)| vec![name.as_ref().to_owned(), value]);
    table(&[], rows)
}

/// Prints aligned columns. `heading` may be empty.
pub fn table(heading: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING);
    if !heading.is_empty() {
        table.set_header(heading);
    }
    for row in rows {
        table.add_row(row.iter().map(|cell| harmless(cell)));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    bytes(format!("{}\n", table.trim_fmt()).as_bytes())
}

/// Something that can be listed.
pub trait Listed {
    const HEADING: &[&str];

    /// A cell for each heading.
    fn row(&self) -> Vec<String>;
    fn json(&self) -> serde_json::Value;
}

/// Prints what a server lists, through a [`List`].
pub async fn list<T: Listed>(
    format: Format,
    mut items: impl Stream<Item = Result<T, keylane::Error>> + Unpin,
    if_empty: impl Display,
) -> Result<()> {
    let mut list = List::new(format);
    while let Some(item) = items.try_next().await? {
        list.add(item)?;
    }
    list.finish(if_empty)
}

/// Prints a list of any length as it arrives: as a table, or as a JSON array with an item a line.
pub struct List<T> {
    format: Format,
    block: Vec<T>,
    printed: bool,
}

impl<T: Listed> List<T> {
    pub fn new(format: Format) -> Self {
        Self { format, block: Vec::new(), printed: false }
    }

    pub fn add(&mut self, item: T) -> Result<()> {
        self.block.push(item);
        if self.block.len() == BLOCK_ROWS { self.print_block() } else { Ok(()) }
    }

    /// Prints the rest. People are told `if_empty` instead of seeing a table with no rows.
    pub fn finish(mut self, if_empty: impl Display) -> Result<()> {
        if !self.block.is_empty() {
            self.print_block()?;
        }
        match (self.format.json, self.printed) {
            (true, true) => bytes(b"\n]\n")?,
            (true, false) => bytes(b"[]\n")?,
            (false, true) => {}
            (false, false) => note(if_empty),
        }
        Ok(())
    }

    fn print_block(&mut self) -> Result<()> {
        let first = !std::mem::replace(&mut self.printed, true);
        let items = self.block.drain(..);
        if !self.format.json {
            return table(T::HEADING, items.map(|item| item.row()));
        }
        let lines: Vec<_> = items.map(|item| inert(item.json().to_string())).collect();
        bytes(format!("{}\n  {}", if first { '[' } else { ',' }, lines.join(",\n  ")).as_bytes())
    }
}
