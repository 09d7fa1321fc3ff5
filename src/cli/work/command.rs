//! Running the user's command for one event, in a process group that does not outlive the lease.

use std::{
    ffi::OsString,
    io::{self, Write},
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::io::Errno;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, ChildStderr},
};

use super::{Halt, guard::Guard};
use crate::{
    Delivery, Failure,
    cli::{exit::Exit, output},
    limits::{KIB, REASON_BYTES},
};

/// The exit status that means "do not retry": `EX_DATAERR` of sysexits.h.
const GIVE_UP: i32 = 65;
/// From SIGTERM to SIGKILL. Short, since another worker may have the key already.
const GRACE: Duration = Duration::from_secs(2);
/// How long an event is put off when the system has no room for another process.
const SPAWN_RETRY: Duration = Duration::from_secs(1);

pub struct Command {
    words: Vec<OsString>,
    queue: String,
    guard: Guard,
    halt: Halt,
}

impl Command {
    pub fn new(words: Vec<OsString>, queue: String, halt: Halt) -> Result<Self> {
        let guard = Guard::start().context("cannot start the process that guards commands")?;
        Ok(Self { words, queue, guard, halt })
    }

    pub async fn run(self: Arc<Self>, event: Delivery) -> Result<(), Failure> {
        let mut child = self.spawn(&event)?;
        let group = self.guard.watch(&child);
        let mut complaint = Complaint::default();
        let status = tokio::select! {
            status = converse(&mut child, event.payload(), &mut complaint) => status?,
            () = event.lost() => {
                // A second signal also takes leases away, and needs no warning for each.
                if !self.halt.is_cancelled() {
                    warn(&event, "its lease is lost, so the command is ended");
                }
                group.terminate();
                let _ = tokio::time::timeout(GRACE, converse(&mut child, &[], &mut complaint)).await;
                return Err(Failure::new("the lease was lost"));
            }
        };
        group.release();
        if status.success() {
            return Ok(());
        }
        let ending = status.code().map_or(status.to_string(), |code| format!("exit status {code}"));
        warn(&event, &ending);
        let reason = match complaint.last_line() {
            Some(line) => format!("{ending}: {line}"),
            None => ending,
        };
        Err(if status.code() == Some(GIVE_UP) {
            Failure::give_up(reason)
        } else {
            Failure::new(reason)
        })
    }

    fn spawn(&self, event: &Delivery) -> Result<Child, Failure> {
        if event.key().contains('\0') || event.event_type().contains('\0') {
            let reason = "its key or type has a NUL, which no environment variable can hold";
            warn(event, reason);
            return Err(Failure::give_up(reason));
        }
        let spawned = tokio::process::Command::new(&self.words[0])
            .args(&self.words[1..])
            .env("KEYLANE_QUEUE", &self.queue)
            .env("KEYLANE_KEY", event.key())
            .env("KEYLANE_ID", event.id().to_string())
            .env("KEYLANE_TYPE", event.event_type())
            .env("KEYLANE_ATTEMPT", event.attempt().to_string())
            .env("KEYLANE_TOKEN", event.token().to_string())
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn();
        spawned.map_err(|error| {
            let message = format!("cannot run {:?}: {error}", self.words[0]);
            match Errno::from_io_error(&error) {
                Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE | Errno::TXTBSY) => {
                    warn(event, &format!("{message}; if this goes on, lower --concurrency"));
                    Failure::postpone(SPAWN_RETRY)
                }
                _ => self.halt.because(Exit::Invalid.because(message)),
            }
        })
    }
}

fn warn(event: &Delivery, what: &str) {
    let (id, key, attempt) = (event.id(), event.key(), event.attempt());
    output::note(format_args!("warning: event {id} of key {key:?}, attempt {attempt}: {what}"));
}

/// Gives a command its payload, and passes its standard error on, until it exits.
async fn converse(
    child: &mut Child,
    payload: &[u8],
    complaint: &mut Complaint,
) -> io::Result<ExitStatus> {
    let stdin = child.stdin.take();
    complaint.pipe = complaint.pipe.take().or(child.stderr.take());
    let feed = async {
        if let Some(mut stdin) = stdin {
            // A command need not read it.
            let _ = stdin.write_all(payload).await;
        }
    };
    let talk = async {
        tokio::join!(feed, complaint.follow());
        std::future::pending().await
    };
    let status = tokio::select! {
        status = child.wait() => status,
        never = talk => never,
    };
    complaint.finish();
    status
}

/// A command's standard error. Its end is kept, to tell operators why the event failed.
#[derive(Default)]
struct Complaint {
    pipe: Option<ChildStderr>,
    tail: Vec<u8>,
}

impl Complaint {
    async fn follow(&mut self) {
        let mut buffer = vec![0; 8 * KIB];
        while let Some(pipe) = &mut self.pipe {
            match pipe.read(&mut buffer).await {
                Ok(read @ 1..) => self.pass_on(&buffer[..read]),
                _ => self.pipe = None,
            }
        }
    }

    /// Takes what the command left in the pipe, without waiting for children that it left running.
    fn finish(&mut self) {
        let Some(mut pipe) = self.pipe.take() else { return };
        let mut rest = vec![0; rustix::io::ioctl_fionread(&pipe).unwrap_or(0) as usize];
        if let Ok(read) = rustix::io::read(&pipe, &mut rest[..]) {
            self.pass_on(&rest[..read]);
        }
        tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::stderr()).await });
    }

    fn pass_on(&mut self, bytes: &[u8]) {
        // A slow reader must not hold up the task that renews leases.
        let _ = tokio::task::block_in_place(|| io::stderr().write_all(bytes));
        self.tail.extend_from_slice(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(REASON_BYTES));
    }

    fn last_line(&self) -> Option<String> {
        let tail = String::from_utf8_lossy(&self.tail);
        tail.lines().map(str::trim).rfind(|line| !line.is_empty()).map(Into::into)
    }
}
