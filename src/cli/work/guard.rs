//! The guard process, which stops commands when the worker itself is killed or suspended.
//!
//! The worker tells the guard through a pipe which commands are running. The guard kills them when
//! the pipe closes, and suspends them while no heartbeats arrive. Each message is one line: `+PIPE`
//! before a command starts, `+PIPE GROUP` after it has started, `-PIPE` when it has ended, and an
//! empty line as a heartbeat. `PIPE` is the inode of the command's standard error.

use std::{
    collections::HashMap,
    env, fs,
    io::{self, BufRead, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal};

use super::{
    CREDENTIALS,
    processes::{Processes, parse_id},
};

/// The argument that makes this binary run as the guard.
pub const ARGUMENT: &str = "--guard-commands";
/// The guard's process name. It avoids "keylane", so that `pkill -9 keylane` does not kill it.
const NAME: &str = "command-guard";
const HEARTBEAT: Duration = Duration::from_millis(250);
/// After this long without a message, the worker is taken to be suspended, as by Ctrl-Z.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);
/// Commands continue after this many heartbeats. By then the worker has ended those with lost
/// leases.
const HEARTBEATS_TO_CONTINUE: u32 = 3;

pub struct Guard(Child);

impl Guard {
    pub fn start() -> io::Result<Arc<Self>> {
        let mut command = Command::new(env::current_exe()?);
        command.arg0(NAME).arg(ARGUMENT);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        CREDENTIALS.iter().for_each(|name| _ = command.env_remove(name));
        // With its own process group, the guard gets no signal that is sent to the worker's group.
        let guard = Arc::new(Self(command.process_group(0).spawn()?));
        let weak = Arc::downgrade(&guard);
        tokio::spawn(async move {
            while weak.upgrade().map(|guard| guard.send("")).is_some() {
                tokio::time::sleep(HEARTBEAT).await;
            }
        });
        Ok(guard)
    }

    /// Registers a command that is about to start. `pipe` is the inode of its standard error.
    pub fn watch(&self, pipe: u64) -> GuardedProcesses<'_> {
        self.send(&format!("+{pipe}"));
        GuardedProcesses { guard: self, processes: Processes { pipe, group: None } }
    }

    fn send(&self, message: &str) {
        if let Some(mut pipe) = self.0.stdin.as_ref() {
            // If the guard has been killed, the worker still ends commands itself.
            let _ = pipe.write_all(format!("{message}\n").as_bytes());
        }
    }
}

/// A command's processes. Dropping this kills them, unless they were ended or released.
pub struct GuardedProcesses<'a> {
    guard: &'a Guard,
    /// Its `group` is set only from the command's start until it is ended or released.
    processes: Processes,
}

impl GuardedProcesses<'_> {
    pub fn started(&mut self, leader: Pid) {
        self.processes.group = Some(leader);
        self.guard.send(&format!("+{} {}", self.processes.pipe, leader.as_raw_nonzero()));
    }

    /// See [`Processes::end`].
    pub async fn end(&mut self, grace: Duration) {
        if self.processes.group.is_some() {
            self.processes.end(grace).await;
            self.processes.group = None;
        }
    }

    /// Leaves the processes alone. A command that succeeded may keep background processes running.
    pub fn release(mut self) {
        self.processes.group = None;
    }
}

impl Drop for GuardedProcesses<'_> {
    fn drop(&mut self) {
        if self.processes.group.is_some() {
            self.processes.signal(&[Signal::KILL]);
        }
        self.guard.send(&format!("-{}", self.processes.pipe));
    }
}

/// The guard process's main loop.
pub fn main() {
    let _ = fs::write("/proc/self/comm", NAME);
    let (sender, messages) = mpsc::channel();
    thread::spawn(move || {
        io::stdin().lock().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let mut commands = HashMap::new();
    let signal = |commands: &HashMap<u64, Processes>, signal| {
        commands.values().for_each(|processes| _ = processes.signal(&[signal]));
    };
    let mut heartbeats_awaited = 0;
    loop {
        match messages.recv_timeout(HEARTBEAT_TIMEOUT) {
            Ok(line) if line.is_empty() => {
                if heartbeats_awaited == 1 {
                    signal(&commands, Signal::CONT);
                }
                heartbeats_awaited = u32::saturating_sub(heartbeats_awaited, 1);
            }
            Ok(line) => match parse(&line) {
                Some(it) if line.starts_with('+') => _ = commands.insert(it.pipe, it),
                Some(it) => _ = commands.remove(&it.pipe),
                None => {}
            },
            Err(RecvTimeoutError::Timeout) => {
                signal(&commands, Signal::STOP);
                heartbeats_awaited = HEARTBEATS_TO_CONTINUE;
            }
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    // Kill twice, because a process outside the group can fork between being found and being
    // killed.
    for _ in 0..2 {
        signal(&commands, Signal::KILL);
    }
}

fn parse(line: &str) -> Option<Processes> {
    let mut words = line.get(1..)?.split(' ');
    let pipe = words.next()?.parse().ok()?;
    // Never use group 1, which `kill` takes to mean every process.
    Some(Processes { pipe, group: words.next().and_then(parse_id).filter(|id| !id.is_init()) })
}
