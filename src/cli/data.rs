//! `keylane data`: checks and repairs the data directory of a stopped server.

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Result, anyhow, bail};
use serde_json::json;

use super::{
    output::{self, Format},
    prompt::Confirm,
    text::{count, number, shell_word},
};
use crate::{
    ledger::Time,
    offline::{Examination, Finding},
    storage::{self, Directory},
};

/// The findings, and the keys of each, that are shown to people. JSON has them all.
const SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    data: DataDirectory,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check every stored byte, and name the file, offset and keys of any damage
    Verify {
        #[command(flatten)]
        format: Format,
    },
    /// Give up what is damaged and keep the rest. The damaged files are set aside, not deleted
    Repair {
        #[command(flatten)]
        confirm: Confirm,
    },
}

#[derive(clap::Args)]
pub struct DataDirectory {
    /// The server's data directory
    #[arg(
        long = "data",
        global = true,
        env = "KEYLANE_SERVE_DATA",
        value_name = "DIR",
        default_value = "keylane-data"
    )]
    pub path: PathBuf,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let directory = Directory::open_existing(&self.data.path)?;
        let examination = Examination::of(directory.shard(0)?).map_err(|error| match error {
            storage::Error::Damaged(damage) => {
                anyhow!("{damage}. Nothing can be read without it: restore from a backup")
            }
            other => other.into(),
        })?;
        match self.command {
            Command::Verify { format } => verify(examination, directory.path(), format),
            Command::Repair { confirm } => repair(examination, &directory, confirm),
        }
    }
}

fn verify(examination: Option<Examination>, path: &Path, format: Format) -> Result<()> {
    let findings = examination.as_ref().map_or(&[][..], |it| &it.findings);
    let damaged = examination.as_ref().is_some_and(Examination::needs_repair);
    let events = examination.as_ref().map_or(0, Examination::sound_events);
    if format.json {
        output::json(&json!({ "damaged": damaged, "sound_events": events, "findings": findings }))?;
    } else {
        show(findings)?;
        if !damaged {
            output::line(format_args!("{} is sound: {}", path.display(), count(events, "event")))?;
        }
    }
    if damaged {
        bail!(
            "{} is damaged: restore a backup, or give up what is listed with `keylane data repair --data {}`",
            path.display(),
            shell_word(&path.to_string_lossy())
        );
    }
    Ok(())
}

fn repair(examination: Option<Examination>, directory: &Directory, confirm: Confirm) -> Result<()> {
    let path = directory.path().display();
    let Some(examination) = examination.filter(Examination::needs_repair) else {
        return output::line(format_args!("{path} needs no repair: nothing was changed"));
    };
    show(&examination.findings)?;
    let kept = count(examination.sound_events(), "event");
    confirm
        .ask(&format!("give up what is listed, keep {kept}, and make {path} a single server's"))?;
    let aside = examination.repair(directory, now())?;
    output::line(format_args!("repaired {path}: kept {kept}"))?;
    output::line(format_args!("the damaged files and given-up.json are in {}", aside.display()))
}

fn show(findings: &[Finding]) -> Result<()> {
    let more = |all: usize, indent: &str, what: &str| match all.saturating_sub(SHOWN) {
        0 => Ok(()),
        more => output::line(format_args!(
            "{indent}and {} more {what}: see verify --json",
            number(more as u64)
        )),
    };
    for finding in findings.iter().take(SHOWN) {
        let Finding { file, offset, what, keys, .. } = finding;
        output::line(format_args!("{file} is damaged at offset {offset}: {what}"))?;
        if finding.harmless {
            output::line("  nothing is lost, and the server mends this when it starts")?;
        } else if finding.lost_checkpoint {
            output::line(
                "  lost: settings, key state, dead letters, and every event that has left the log",
            )?;
        } else if let lost @ 1.. = finding.lost_entries {
            let entries =
                if lost == 1 { "1 log entry".into() } else { format!("{lost} log entries") };
            output::line(format_args!(
                "  lost: the pushes and acks in {entries}, whose keys are unknown"
            ))?;
        } else if keys.is_empty() {
            output::line("  no unfinished event is lost")?;
        }
        for key in keys.iter().take(SHOWN) {
            let events = match key.ids[..] {
                [id] => format!("event {id}"),
                _ => format!("{} from id {}", count(key.ids.len() as u64, "event"), key.ids[0]),
            };
            output::line(format_args!(
                "  lost: {events} of key {:?} in queue {:?}",
                key.key, key.queue
            ))?;
        }
        more(keys.len(), "  ", "keys")?;
    }
    more(findings.len(), "", "places")
}

pub fn now() -> Time {
    Time::from_micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64)
}
