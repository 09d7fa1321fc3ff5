//! `keylane apply`: makes queues, tenants and schedules match a TOML file. `keylane export` writes
//! such a file.

mod change;
mod config;
pub mod export;
mod parse;
mod plan;

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;

use self::{change::Change, parse::ConfigFile, plan::Plan};
use super::{
    connection::Connection,
    exit::Exit,
    output::{self, Format},
};
use crate::text::count;

#[derive(clap::Args)]
#[command(after_help = "\
For each queue in the file, a setting that is left out returns to its default, and a schedule that \
is left out is deleted. Other queues are left alone. `keylane export` writes such a file.")]
pub struct Args {
    /// A TOML file with a [queues.NAME] table for each queue (- for standard input)
    file: PathBuf,
    /// Show the changes, and make none
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        let file = ConfigFile::read(&self.file)?;
        let admin = self.connection.admin().await?;
        let plan = Plan::new(&admin, &file).await?;
        let (mut made, mut result) = (0, check(&file, &plan));
        let changes = count(plan.changes.len() as u64, "change");
        // The changes are made before anything is printed, so that a closed pipe cannot stop them.
        while let Some(change) = plan.changes.get(made).filter(|_| !self.dry_run && result.is_ok())
        {
            result = change.make(&admin).await.with_context(|| {
                let caveat =
                    if change.replaces_schedule() { ", which may now be deleted" } else { "" };
                format!("stopped after {made} of {changes}, and failed to {change}{caveat}")
            });
            made += usize::from(result.is_ok());
        }
        let printed = self.print(&plan, made, result.is_ok());
        result.and(printed)
    }

    fn print(&self, Plan { changes, problems }: &Plan, made: usize, is_ok: bool) -> Result<()> {
        if self.format.json {
            return output::json(&json!({"changes": changes, "problems": problems, "made": made}));
        }
        let shown = if self.dry_run || !problems.is_empty() { changes.len() } else { made };
        changes[..shown].iter().try_for_each(Change::print)?;
        // The error names the first.
        for problem in problems.iter().filter(|_| problems.len() > 1) {
            output::line(format_args!("line {}: {}", problem.line, problem.message))?;
        }
        match (changes.len() as u64, self.dry_run) {
            _ if !is_ok => Ok(()),
            (0, _) => output::line("nothing to change"),
            (all, true) => output::line(format_args!("would make {}", count(all, "change"))),
            (all, false) => output::line(format_args!("made {}", count(all, "change"))),
        }
    }
}

/// Fails if the server would refuse a part of the plan.
fn check(file: &ConfigFile, plan: &Plan) -> Result<()> {
    let Some(first) = plan.problems.first() else { return Ok(()) };
    let (name, line, message) = (&file.name, first.line, &first.message);
    Err(Exit::Invalid.error(format!("{name}: line {line}: {message}; nothing was changed")))
}
