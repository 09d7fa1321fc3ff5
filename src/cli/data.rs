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
};
use crate::{
    offline::{self, Finding, Verification},
    text::{count, number, shell_quote},
};

/// The most findings, and keys for each finding, that are printed. The JSON output has them all.
const MAX_SHOWN: usize = 20;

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
        let mut shards = BTreeMap::new();
        for shard in directory.shards()? {
            let verification =
                Verification::run(directory.shard(shard)?).map_err(|error| match error {
                    keylane_storage::Error::Damaged(damage) => {
                        anyhow!("{damage}. Nothing can be read without it: restore from a backup")
                    }
                    other => other.into(),
                })?;
            shards.extend(verification.map(|verification| (shard, verification)));
        }
        // A cluster member holds only some shards. A single server needs all of them, and a repair
        // turns the directory into a single server's.
        let needs_all_shards = matches!(self.command, Command::Repair { .. })
            && shards.values().any(Verification::needs_repair);
        let pool = shards.get(&0).map(Verification::pool).unwrap_or_default();
        if let Some((shard, is_single_server)) = pool.iter().find(|(shard, is_single_server)| {
            (*is_single_server || needs_all_shards) && !shards.contains_key(shard)
        }) {
            let remedy = match is_single_server {
                true => "restore from a backup",
                false => {
                    "empty this node and let it rejoin its cluster, or copy that folder from another"
                }
            };
            bail!("{} is missing: {remedy}", directory.shard_path(*shard).display());
        }
        match self.command {
            Command::Verify { format } => verify(&shards, directory.path(), format),
            Command::Repair { confirm } => repair(shards, &directory, confirm),
        }
    }
}

/// Each shard's verification, by shard number.
type Verifications = BTreeMap<u32, Verification>;

fn verify(shards: &Verifications, path: &Path, format: Format) -> Result<()> {
    let findings = &findings(shards);
    let damaged = shards.values().any(Verification::needs_repair);
    let events: u64 = shards.values().map(Verification::sound_events).sum();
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
            shell_quote(&path.to_string_lossy())
        );
    }
    Ok(())
}

fn repair(shards: Verifications, directory: &Directory, confirm: Confirm) -> Result<()> {
    let path = directory.path().display();
    if !shards.values().any(Verification::needs_repair) {
        return output::line(format_args!("{path} needs no repair: nothing was changed"));
    }
    show(&findings(&shards))?;
    let (incomplete, orphans) = offline::mismatches(&shards);
    if let Some(queue) = orphans.first() {
        bail!(
            "the catalog has lost queue {queue:?}, so a repair could not reach its events: restore from a backup"
        );
    }
    for queue in incomplete {
        output::line(format_args!(
            "  lost: a whole shard of queue {queue:?}. Drain the others, then delete it and create it again"
        ))?;
    }
    let kept = count(shards.values().map(Verification::sound_events).sum(), "event");
    confirm
        .ask(&format!("give up what is listed, keep {kept}, and make {path} a single server's"))?;
    let mut damaged_folders = Vec::new();
    // Shard 0 goes first. Once it is changed, the directory can no longer start as a cluster
    // member.
    for (shard, verification) in shards {
        if verification.needs_repair() {
            damaged_folders
                .push(verification.repair(directory, shard, now())?.display().to_string());
        } else {
            drop(verification);
            offline::leave_cluster(directory, shard)?;
        }
    }
    output::line(format_args!("repaired {path}: kept {kept}"))?;
    output::line(format_args!(
        "the damaged files and given-up.json are in {}",
        damaged_folders.join(" and ")
    ))
}

fn findings(shards: &Verifications) -> Vec<&Finding> {
    shards.values().flat_map(|verification| &verification.findings).collect()
}

fn show(findings: &[&Finding]) -> Result<()> {
    let more = |all: usize, indent: &str, what: &str| match all.saturating_sub(MAX_SHOWN) {
        0 => Ok(()),
        more => output::line(format_args!(
            "{indent}and {} more {what}: see verify --json",
            number(more as u64)
        )),
    };
    for finding in findings.iter().take(MAX_SHOWN) {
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
        for key in keys.iter().take(MAX_SHOWN) {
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
