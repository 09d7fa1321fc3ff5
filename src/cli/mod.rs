//! The command line. Each command has a module with its arguments and a `run` function.
//!
//! Commands reach a server only through the Rust client. They print through [`output`] and return
//! errors, which [`main`] turns into one line on standard error and an exit status.

mod apply;
mod assignments;
mod backup;
mod bench;
mod cluster;
mod completions;
mod connection;
mod data;
mod dead;
mod event;
mod exit;
mod file;
mod health;
mod history;
mod input;
mod key;
mod log;
mod output;
mod payload;
mod peek;
mod prompt;
mod push;
mod queue;
mod render;
mod schedule;
mod serve;
mod source;
mod tenant;
#[cfg(test)]
mod tests;
mod timer;
mod token;
mod top;
mod work;
mod worker;

use std::{env, ffi::OsString, process::ExitCode};

use anyhow::Result;
use clap::{
    Parser, Subcommand,
    error::{ContextKind, ContextValue, ErrorKind},
};

/// A work queue in which every key is its own lane.
#[derive(Parser)]
#[command(name = "keylane", version, max_term_width = 100, after_long_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// The arguments of a command that has subcommands, such as `keylane queue pause`.
#[derive(clap::Args)]
struct Verbs<V: Subcommand> {
    #[command(subcommand)]
    verb: V,
    #[command(flatten)]
    connection: connection::Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Run a server
    Serve(Box<serve::Flags>),
    /// Push one event, or one for each row of a CSV, TSV or JSON Lines file
    Push(Box<push::Args>),
    /// Handle events: run a command for each, or print them
    Work(work::Args),
    /// Show unfinished events without leasing them
    Peek(peek::Args),
    /// Create, inspect and steer queues
    Queue(Verbs<queue::Verb>),
    /// See why a key waits, and move it along
    Key(Verbs<key::Verb>),
    /// Rank tenants, set their weights and limits, and pause them
    Tenant(Verbs<tenant::Verb>),
    /// List and cancel timers
    Timer(Verbs<timer::Verb>),
    /// Push events at the times of a cron expression
    Schedule(Verbs<schedule::Verb>),
    /// Make queues, tenants and schedules match a TOML file
    Apply(apply::Args),
    /// Print the settings of queues, tenants and schedules as a file for `apply`
    Export(apply::export::Args),
    /// Inspect, redrive and purge dead letters
    Dead(Verbs<dead::Verb>),
    /// Show which worker each key belongs to
    Assignments(assignments::Args),
    /// List a queue's workers
    Workers(worker::ListArgs),
    /// Drain or evict a worker
    Worker(Verbs<worker::Verb>),
    /// Watch queues, workers and keys live
    Top(top::Args),
    /// Measure throughput or latency, checking order and count on the way
    Bench(Box<bench::Args>),
    /// Show what has happened in a queue, newest first
    History(history::Args),
    /// Inspect a cluster, and change its members or its leader
    Cluster(Verbs<cluster::Verb>),
    /// Check that a server can answer requests
    Health(connection::Connection),
    /// Make access tokens
    #[command(subcommand)]
    Token(token::Command),
    /// Copy a PostgreSQL outbox table or Kafka topics into a queue
    Source(Box<Verbs<source::Verb>>),
    /// Copy a running server's queues to a file
    Backup(backup::Backup),
    /// Make a data directory from a backup
    Restore(backup::Restore),
    /// Verify or repair a stopped server's data directory
    Data(data::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example: source <(keylane completions bash)")]
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Push(args) => block_on(args.run()),
            Self::Work(args) => block_on(args.run()),
            Self::Peek(args) => block_on(args.run()),
            Self::Queue(args) => block_on(args.verb.run(args.connection)),
            Self::Key(args) => block_on(args.verb.run(args.connection)),
            Self::Tenant(args) => block_on(args.verb.run(args.connection)),
            Self::Timer(args) => block_on(args.verb.run(args.connection)),
            Self::Schedule(args) => block_on(args.verb.run(args.connection)),
            Self::Apply(args) => block_on(args.run()),
            Self::Export(args) => block_on(args.run()),
            Self::Dead(args) => block_on(args.verb.run(args.connection)),
            Self::Assignments(args) => block_on(args.run()),
            Self::Workers(args) => block_on(args.run()),
            Self::Worker(args) => block_on(args.verb.run(args.connection)),
            Self::Top(args) => block_on(args.run()),
            Self::Bench(args) => block_on(args.run()),
            Self::Serve(flags) => serve::run(*flags),
            Self::History(args) => block_on(args.run()),
            Self::Cluster(args) => block_on(args.verb.run(args.connection)),
            Self::Health(connection) => block_on(health::run(connection)),
            Self::Token(command) => command.run(),
            Self::Source(args) => block_on(args.verb.run(args.connection)),
            Self::Backup(args) => block_on(args.run()),
            Self::Restore(args) => args.run(),
            Self::Data(args) => args.run(),
            Self::Completions { shell } => completions::run(shell),
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    if env::args_os().nth(1).is_some_and(|argument| argument == work::guard::ARGUMENT) {
        work::guard::main();
        return ExitCode::SUCCESS;
    }
    let arguments = connection::move_flags_after_command(env::args_os().collect());
    match Cli::try_parse_from(&arguments) {
        Ok(cli) => exit::report(cli.command.run()),
        Err(error) => with_tip(error, &arguments).exit(),
    }
}

/// Adds the likely remedy to clap's error about a word that no argument takes.
fn with_tip(mut error: clap::Error, arguments: &[OsString]) -> clap::Error {
    let word = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    if error.kind() != ErrorKind::UnknownArgument || word.starts_with('-') {
        return error;
    }
    let tip = match arguments.get(1).and_then(|command| command.to_str()) {
        Some("work") => "put -- before the command: keylane work QUEUE -- COMMAND",
        Some("queue" | "tenant") if word.contains('=') => "write each setting as --set NAME=VALUE",
        _ => return error,
    };
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    error
}

/// Runs a command that talks to a server. The client's warnings go to standard error.
fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    let log = log::Log::start()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(command);
    // Dropping the runtime would wait for threads that are blocked on standard input or output.
    runtime.shutdown_background();
    log.finish();
    result
}
