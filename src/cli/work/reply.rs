//! The file in which a command can ask for more than its exit status can say: to postpone its event,
//! to throttle its tenant or its queue, to cancel its key's timers, or to emit events.

mod emit;

use std::{
    env,
    fs::{self, DirBuilder, File},
    io::{self, Read},
    os::unix::fs::DirBuilderExt,
    path::{self, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use keylane::{Delivery, Failure};
use keylane_core::limits::EMIT_BYTES;
use rustix::fs::{Mode, OFlags};

use crate::text;

/// JSON's escapes can make the emitted events six times as long.
const REPLY_BYTES: u64 = 8 * EMIT_BYTES as u64;

/// The path of one command's reply. The file exists only if the command creates it. It is in a folder
/// that other users cannot enter, because it can hold payloads. Dropping this removes both.
pub struct ReplyFile {
    folder: PathBuf,
    file: PathBuf,
}

impl ReplyFile {
    pub fn new() -> io::Result<Self> {
        // Other users must not be able to guess the name, and create the folder first.
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|error| io::Error::other(error.to_string()))?;
        let name = format!("keylane-reply-{:032x}", u128::from_le_bytes(random));
        let folder = path::absolute(env::temp_dir().join(name))?;
        // A command that does not reply needs no writable directory. One that does gets an error itself.
        let _ = DirBuilder::new().mode(0o700).create(&folder);
        Ok(Self { file: folder.join("reply"), folder })
    }

    pub fn path(&self) -> &Path {
        &self.file
    }

    /// Carries out the reply of a command that has ended. Returns how the event is postponed, if it is.
    pub fn apply(&self, event: &Delivery) -> Result<Option<Failure>> {
        let mut postponement = None;
        for (number, line) in (1..).zip(self.read().context("cannot read KEYLANE_REPLY")?.lines()) {
            let asked = apply_line(line, event).with_context(|| {
                format!("line {number} of KEYLANE_REPLY is {:?}", text::truncate(line, 60))
            })?;
            postponement = asked.or(postponement);
        }
        Ok(postponement)
    }

    fn read(&self) -> Result<String> {
        // Opening a named pipe would otherwise block.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = match rustix::fs::open(&self.file, flags, Mode::empty()) {
            Ok(file) => File::from(file),
            Err(_) if !self.file.exists() => return Ok(String::new()),
            Err(error) => return Err(error.into()),
        };
        let mut reply = String::new();
        let bytes = file.take(REPLY_BYTES + 1).read_to_string(&mut reply)?;
        ensure!(bytes as u64 <= REPLY_BYTES, "it is larger than {}", text::size(REPLY_BYTES));
        Ok(reply)
    }
}

impl Drop for ReplyFile {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

fn apply_line(line: &str, event: &Delivery) -> Result<Option<Failure>> {
    let line = line.trim();
    if line.starts_with('{') {
        return emit::apply(line, event).map(|()| None);
    }
    let (verb, argument) = line.split_once([' ', '\t']).unwrap_or((line, ""));
    let argument = argument.trim_start();
    let postpone: fn(Duration) -> Failure = match verb {
        "" => return Ok(None),
        "cancel-timer" => return Ok(event.cancel_timer(argument).map(|()| None)?),
        "postpone" => Failure::postpone,
        "throttle-tenant" => Failure::throttle_tenant,
        "throttle-queue" => Failure::throttle_queue,
        _ => bail!(
            "start it with postpone, throttle-tenant, throttle-queue or cancel-timer, or write an \
             event to emit as a JSON object"
        ),
    };
    let delay = humantime::parse_duration(argument).ok();
    Ok(Some(postpone(delay.context("end it with a duration, such as 30s")?)))
}
