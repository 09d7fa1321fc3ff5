//! The command line: a file per noun, each with its arguments and a `run`.
//!
//! Commands speak to a server only through [`crate::client`]. They print results through
//! [`output`], and return errors, which [`main`] turns into one line and an [`exit::Exit`].

mod completions;
pub mod connection;
pub mod exit;
pub mod output;
pub mod prompt;
pub mod text;

use std::{io, process::ExitCode};

use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

/// A work queue in which every key is its own lane.
#[derive(Parser)]
#[command(name = "keylane", version, max_term_width = 100, after_long_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print a shell's completion script
    Completions(completions::Args),
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Completions(args) => args.run(),
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    exit::report(Cli::parse().command.run())
}

/// Runs a client command, with the client's warnings going to standard error.
pub fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    let filter = EnvFilter::try_from_env("KEYLANE_LOG").unwrap_or_else(|_| "keylane=warn".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(false)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(command);
    // Dropping it would wait for threads that are blocked on standard input or output.
    runtime.shutdown_background();
    result
}
