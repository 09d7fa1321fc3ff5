//! Runs the user's command for one event, and turns its exit status and reply into an ack or a failure.
//!
//! Unless the event is acked, every process of the command has ended when the handler returns.

use std::{
    io::{self, IsTerminal},
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use keylane::{Delivery, Failure};
use keylane_core::routing;
use rustix::{
    io::Errno,
    process::{Pid, Signal, WaitId, WaitIdOptions, waitid},
};
use tokio::{
    io::AsyncWriteExt,
    net::unix::pipe,
    process::Child,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Args, CREDENTIALS, Shutdown,
    forward::{Destination, Forwarder},
    guard::{Guard, GuardedProcesses},
    reply::ReplyFile,
    return_event,
};
use crate::{cli::exit::Exit, text};

/// The exit status that means "do not retry": `EX_DATAERR` of sysexits.h.
const GIVE_UP: i32 = 65;
/// The longest time from SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
/// How long before a lost lease's deadline SIGKILL is sent.
const KILL_MARGIN: Duration = Duration::from_millis(100);
/// How long an event is postponed when the system cannot start another process.
const SPAWN_RETRY: Duration = Duration::from_secs(1);
/// How often to check whether a command has been stopped for using the terminal.
const STOP_POLL: Duration = Duration::from_millis(200);
/// When one signal is sent to both, how much later than the command the worker may receive it.
const SIGNAL_DELAY: Duration = Duration::from_millis(500);

pub struct Command {
    args: Args,
    /// `None` if standard output is a terminal. Commands then write to it directly.
    stdout: Option<Destination>,
    stderr: Destination,
    guard: Arc<Guard>,
    shutdown: Shutdown,
}

struct RunningCommand {
    child: Child,
    id: Pid,
    stdout: Option<Forwarder>,
    stderr: Forwarder,
    _stdin_writer: AbortOnDropHandle<()>,
}

impl Command {
    pub fn new(args: Args, shutdown: Shutdown) -> Result<Self> {
        let guard = Guard::start().context("cannot start the process that guards commands")?;
        let forwarded = Some(io::stdout()).filter(|stdout| !stdout.is_terminal());
        let stdout =
            forwarded.map(|it| Destination::new(it, Some(shutdown.clone()))).transpose()?;
        let stderr = Destination::new(io::stderr(), None)?;
        Ok(Self { args, stdout, stderr, guard, shutdown })
    }

    pub async fn run(self: Arc<Self>, event: Delivery) -> Result<(), Failure> {
        if event.key().contains('\0') || event.event_type().contains('\0') {
            let reason = "its key or type has a NUL, which no environment variable can hold";
            self.warn(&event, reason).await;
            return Err(Failure::give_up(reason));
        }
        let _running = self.shutdown.commands.token();
        let start = |reply| Ok((self.start(&event, &reply)?, reply));
        let ((started, mut processes), reply) = match ReplyFile::new().and_then(start) {
            Ok(started) => started,
            Err(error) => return Err(self.cannot_start(&event, error).await),
        };
        let (failure, grace) = tokio::select! {
            biased;
            () = self.shutdown.signals.cancelled() => (return_event(), Duration::ZERO),
            () = event.lost() => {
                // Write the warning from another task, so that a slow reader cannot delay the kill.
                let line = warning_line(&event, "its lease is lost, so the command is ended");
                let stderr = self.stderr.clone();
                tokio::spawn(async move { stderr.write(line.as_bytes()).await });
                (Failure::new("the lease was lost"), grace_after_lost_lease(&event))
            }
            outcome = self.finish(&event, started, &mut processes, &reply) => match outcome {
                Ok(()) => {
                    processes.release();
                    return Ok(());
                }
                Err(failure) => (failure, GRACE),
            },
        };
        processes.end(grace).await;
        Err(failure)
    }

    fn start(
        &self,
        event: &Delivery,
        reply: &ReplyFile,
    ) -> io::Result<(RunningCommand, GuardedProcesses<'_>)> {
        let (stdin, stdin_writer) = stdin_pipe(event.payload().clone())?;
        let (stderr_writer, stderr) = pipe::pipe()?;
        let mut command = tokio::process::Command::new(&self.args.command[0]);
        CREDENTIALS.iter().for_each(|name| _ = command.env_remove(name));
        command
            .args(&self.args.command[1..])
            .env("KEYLANE_QUEUE", &self.args.queue)
            .env("KEYLANE_KEY", event.key())
            .env("KEYLANE_TENANT", routing::tenant(event.key()))
            .env("KEYLANE_ID", event.id().to_string())
            .env("KEYLANE_TYPE", event.event_type())
            .env("KEYLANE_ATTEMPT", event.attempt().to_string())
            .env("KEYLANE_REDELIVERED", if event.redelivered() { "1" } else { "0" })
            .env("KEYLANE_TOKEN", event.token().to_string())
            .env("KEYLANE_REPLY", reply.path())
            .stdin(stdin)
            .stdout(if self.stdout.is_some() { Stdio::piped() } else { Stdio::inherit() })
            .stderr(stderr_writer.into_blocking_fd()?)
            .process_group(0);
        let mut processes = self.guard.watch(rustix::fs::fstat(&stderr)?.st_ino);
        let mut child = command.spawn()?;
        let id = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        let id = id.expect("a child that has not been waited for has an id");
        processes.started(id);
        let stdout = child.stdout.take().zip(self.stdout.clone());
        let stdout = stdout.map(|(pipe, to)| Forwarder::start(pipe, to));
        let stderr = Forwarder::start(stderr, self.stderr.clone());
        Ok((RunningCommand { child, id, stdout, stderr, _stdin_writer: stdin_writer }, processes))
    }

    async fn cannot_start(&self, event: &Delivery, error: io::Error) -> Failure {
        let program = &self.args.command[0];
        let message = format!("cannot run {program:?}: {error}");
        match Errno::from_io_error(&error) {
            Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE | Errno::TXTBSY) => {
                self.warn(event, &format!("{message}; if this goes on, lower --concurrency")).await;
                Failure::postpone(SPAWN_RETRY)
            }
            errno => {
                let remedy = remedy(errno, &program.to_string_lossy());
                self.shutdown.fail(Exit::Invalid.error(format!("{message}: {remedy}")))
            }
        }
    }

    /// Waits for the command to exit and for its output to be written. Returns the event's outcome.
    async fn finish(
        &self,
        event: &Delivery,
        mut started: RunningCommand,
        processes: &mut GuardedProcesses<'_>,
        reply: &ReplyFile,
    ) -> Result<(), Failure> {
        let status = tokio::select! {
            status = started.child.wait() => Some(status?),
            () = stopped_by_terminal(started.id) => None,
        };
        let succeeded = status.is_some_and(|status| status.success());
        if !succeeded {
            processes.end(GRACE).await;
        }
        let stderr = started.stderr.flush().await?;
        if let Some(stdout) = started.stdout {
            stdout.flush().await?;
        }
        match reply.apply(event) {
            Ok(Some(postponement)) => return Err(postponement),
            Ok(None) if succeeded => return Ok(()),
            Ok(None) => {}
            Err(error) => {
                // The warning quotes the command's text, which the server is not told.
                self.warn(event, &format!("{error:#}")).await;
                if succeeded {
                    return Err(Failure::new("the command's KEYLANE_REPLY is not valid"));
                }
            }
        }
        if status.is_some_and(ended_by_stop_signal)
            && timeout(SIGNAL_DELAY, self.shutdown.signals.draining()).await.is_ok()
        {
            return Err(return_event());
        }
        let mut reason = describe(status);
        self.warn(event, &reason).await;
        if let Some(line) = last_line(&stderr).filter(|_| self.args.stderr_in_reason) {
            reason = format!("{reason}: {line}");
        }
        Err(match status.and_then(|status| status.code()) {
            Some(GIVE_UP) => Failure::give_up(reason),
            _ => Failure::new(reason),
        })
    }

    async fn warn(&self, event: &Delivery, what: &str) {
        let _ = self.stderr.write(warning_line(event, what).as_bytes()).await;
    }
}

fn warning_line(event: &Delivery, what: &str) -> String {
    let (id, key, attempt) = (event.id(), event.key(), event.attempt());
    let line = format!("warning: event {id} of key {key:?}, attempt {attempt}: {what}");
    format!("{}\n", text::escape(&line))
}

/// How long a command whose lease is lost may take to act on SIGTERM.
fn grace_after_lost_lease(event: &Delivery) -> Duration {
    let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now() + KILL_MARGIN);
    event.deadline().map_or(GRACE, left).min(GRACE)
}

/// Creates a command's standard input, and the task that writes the payload to it.
fn stdin_pipe(payload: Bytes) -> io::Result<(Stdio, AbortOnDropHandle<()>)> {
    let (mut writer, reader) = pipe::pipe()?;
    // Write as much as fits now, so that the input is never empty if the worker is killed.
    let rest = payload.slice(rustix::io::write(&writer, &payload).unwrap_or(0)..);
    // A write error is fine, because a command need not read its whole input.
    let stdin_writer = tokio::spawn(async move { _ = writer.write_all(&rest).await });
    Ok((reader.into_blocking_fd()?.into(), AbortOnDropHandle::new(stdin_writer)))
}

/// Waits until the system stops the command because it used the terminal from the background.
async fn stopped_by_terminal(command: Pid) {
    let signals = [Signal::TTIN, Signal::TTOU].map(|signal| Some(signal.as_raw()));
    loop {
        sleep(STOP_POLL).await;
        let stop = waitid(WaitId::Pid(command), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG);
        if stop.ok().flatten().is_some_and(|stop| signals.contains(&stop.stopping_signal())) {
            return;
        }
    }
}

/// Whether SIGINT or SIGTERM ended the command. A shell reports a child's signal as 128 + signal.
fn ended_by_stop_signal(status: ExitStatus) -> bool {
    let signal = status.signal().or(status.code().map(|code| code - 128));
    [Signal::INT, Signal::TERM].iter().any(|it| signal == Some(it.as_raw()))
}

/// The reason for a failure. `status` is `None` if the command was stopped for using the terminal.
fn describe(status: Option<ExitStatus>) -> String {
    match status {
        Some(it) => it.code().map_or(it.to_string(), |code| format!("exit status {code}")),
        None => "the command tried to use the terminal (/dev/tty), which it cannot under `keylane \
                 work`: make it run without prompts"
            .into(),
    }
}

fn last_line(bytes: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(bytes);
    text.lines().map(str::trim).rfind(|line| !line.is_empty()).map(Into::into)
}

/// What to do about a program that cannot be started.
fn remedy(errno: Option<Errno>, program: &str) -> &'static str {
    let exists = Path::new(program).is_file();
    match errno {
        Some(Errno::ACCESS) => {
            "make it executable with `chmod +x`, or run a script as `-- sh FILE`"
        }
        Some(Errno::NOENT) if exists && !program.contains('/') => {
            "put ./ before the name of a file in this folder"
        }
        _ if exists => "check its #! line, or run a script as `-- sh FILE`",
        _ if program.contains(' ') => "leave out the quotes, or use `-- sh -c 'COMMAND LINE'`",
        _ => "check its name, and PATH",
    }
}
