//! `keylane token`: makes tokens for a server's tokens file. It speaks to no server.

use std::{
    io::{Read, Write},
    path::PathBuf,
};

use anyhow::{Context, Result};

use super::{exit::Exit, output};
use crate::{
    server::tokens::{self, File, Grant},
    storage::private,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a token to a tokens file, and print it. The file keeps only its hash
    ///
    /// A pattern is a queue's name, or a prefix followed by *. To revoke a token, delete its entry.
    /// A running server follows the file.
    Create(Create),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rights").required(true).multiple(true))]
pub struct Create {
    /// Who holds it. The history shows this name
    name: String,
    /// The file that `keylane serve --tokens` is given. It is created if it is missing
    #[arg(long, value_name = "FILE")]
    tokens: PathBuf,
    /// The queues that it may push to
    #[arg(long, group = "rights", value_name = "PATTERN", value_delimiter = ',')]
    push: Vec<String>,
    /// The queues whose events it may handle
    #[arg(long, group = "rights", value_name = "PATTERN", value_delimiter = ',')]
    work: Vec<String>,
    /// The queues that it may inspect, payloads included
    #[arg(long, group = "rights", value_name = "PATTERN", value_delimiter = ',')]
    read: Vec<String>,
    /// The queues to which it may do anything
    #[arg(long, group = "rights", value_name = "PATTERN", value_delimiter = ',')]
    admin: Vec<String>,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let Self::Create(Create { name, tokens: path, push, work, read, admin }) = self;
        let token = tokens::generate().context("the system gave no random numbers")?;
        let grant = Grant { name, sha256: tokens::hash(token.as_bytes()), push, work, read, admin };
        let mut entry = toml::to_string(&File { token: vec![grant] })?;
        File::parse(&entry).map_err(|cause| Exit::Invalid.because(cause))?;

        let cannot = || format!("cannot add to {}", path.display());
        let mut file = private::file_options()
            .read(true)
            .append(true)
            .create(true)
            .open(&path)
            .with_context(cannot)?;
        let mut text = String::new();
        file.lock().and_then(|()| file.read_to_string(&mut text)).with_context(cannot)?;
        if !text.is_empty() {
            entry.insert(0, '\n');
        }
        File::parse(&(text + &entry))
            .map_err(|cause| Exit::Invalid.because(format!("{}: {cause}", cannot())))?;
        file.write_all(entry.as_bytes()).and_then(|()| file.sync_all()).with_context(cannot)?;
        output::make_private();
        output::line(token)
    }
}
