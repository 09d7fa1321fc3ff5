//! `keylane data`: checks and repairs the data directory of a stopped server.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Result, anyhow, bail};
use keylane_core::ledger::Time;
use keylane_storage::Directory;
use serde_json::json;

use super::{
    output::{self, Format},
    prompt::Confirm,
    text::{count, number, shell_word},
};
use crate::offline::{self, Examination, Finding};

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
        let mut examined = BTreeMap::new();
        for shard in directory.shards()? {
            let examination =
                Examination::of(directory.shard(shard)?).map_err(|error| match error {
                    keylane_storage::Error::Damaged(damage) => {
                        anyhow!("{damage}. Nothing can be read without it: restore from a backup")
                    }
                    other => other.into(),
                })?;
            examined.extend(examination.map(|examination| (shard, examination)));
        }
        // A member of a cluster holds only some. A single server holds all, and so must one that is repaired.
        let whole = matches!(self.command, Command::Repair { .. })
            && examined.values().any(Examination::needs_repair);
        let pool = examined.get(&0).map(Examination::pool).unwrap_or_default();
        if let Some((shard, single)) =
            pool.iter().find(|(shard, single)| (*single || whole) && !examined.contains_key(shard))
        {
            let remedy = match single {
                true => "restore from a backup",
                false => {
                    "empty this node and let it rejoin its cluster, or copy that folder from another"
                }
            };
            bail!("{} is missing: {remedy}", directory.shard_path(*shard).display());
        }
        match self.command {
            Command::Verify { format } => verify(&examined, directory.path(), format),
            Command::Repair { confirm } => repair(examined, &directory, confirm),
        }
    }
}

/// By shard.
type Examined = BTreeMap<u32, Examination>;

fn verify(examined: &Examined, path: &Path, format: Format) -> Result<()> {
    let findings = &findings(examined);
    let damaged = examined.values().any(Examination::needs_repair);
    let events: u64 = examined.values().map(Examination::sound_events).sum();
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

fn repair(examined: Examined, directory: &Directory, confirm: Confirm) -> Result<()> {
    let path = directory.path().display();
    if !examined.values().any(Examination::needs_repair) {
        return output::line(format_args!("{path} needs no repair: nothing was changed"));
    }
    show(&findings(&examined))?;
    let (torn, orphans) = offline::mismatches(&examined);
    if let Some(queue) = orphans.first() {
        bail!(
            "the map has lost queue {queue:?}, so a repair could not reach its events: restore from a backup"
        );
    }
    for queue in torn {
        output::line(format_args!(
            "  lost: a whole shard of queue {queue:?}. Drain the others, then delete it and create it again"
        ))?;
    }
    let kept = count(examined.values().map(Examination::sound_events).sum(), "event");
    confirm
        .ask(&format!("give up what is listed, keep {kept}, and make {path} a single server's"))?;
    let mut asides = Vec::new();
    // Shard 0 first: from then on the directory is refused as a cluster's member.
    for (shard, examination) in examined {
        if examination.needs_repair() {
            asides.push(examination.repair(directory, shard, now())?.display().to_string());
        } else {
            drop(examination);
            offline::disband(directory, shard)?;
        }
    }
    output::line(format_args!("repaired {path}: kept {kept}"))?;
    output::line(format_args!(
        "the damaged files and given-up.json are in {}",
        asides.join(" and ")
    ))
}

fn findings(examined: &Examined) -> Vec<&Finding> {
    examined.values().flat_map(|examination| &examination.findings).collect()
}

fn show(findings: &[&Finding]) -> Result<()> {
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
