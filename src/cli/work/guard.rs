//! Keeping commands from running on when the worker itself is killed or suspended.
//!
//! A second process hears through a pipe which commands are running. It kills them when the pipe
//! closes, and suspends them while the pipe is silent. Each message is a line: `+PIPE` before a
//! command starts, `+PIPE GROUP` once it has, `-PIPE` when it is over, and an empty line as a
//! heartbeat.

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
    command::CREDENTIALS,
    processes::{Processes, parse_id},
};

/// The only argument of the guarding process.
pub const ARGUMENT: &str = "--guard-commands";
/// Not "keylane", so that `pkill -9 keylane` leaves the guard to do its job.
const NAME: &str = "command-guard";
const HEARTBEAT: Duration = Duration::from_millis(250);
/// A worker that is silent for this long is suspended, as by Ctrl-Z, and renews no leases.
const SILENCE: Duration = Duration::from_secs(2);
/// After that, commands go on at this heartbeat. By then the worker has ended those whose leases are lost.
const HEARTBEATS_TO_CONTINUE: u32 = 3;

pub struct Guard(Child);

impl Guard {
    pub fn start() -> io::Result<Arc<Self>> {
        let mut command = Command::new(env::current_exe()?);
        command.arg0(NAME).arg(ARGUMENT);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        CREDENTIALS.iter().for_each(|name| _ = command.env_remove(name));
        // In a group of its own, it is spared by a signal to the worker's.
        let guard = Arc::new(Self(command.process_group(0).spawn()?));
        let beating = Arc::downgrade(&guard);
        tokio::spawn(async move {
            while beating.upgrade().map(|guard| guard.tell("")).is_some() {
                tokio::time::sleep(HEARTBEAT).await;
            }
        });
        Ok(guard)
    }

    /// Guards the command that is about to be started with the pipe of this inode as its standard error.
    pub fn watch(&self, pipe: u64) -> Guarded<'_> {
        self.tell(&format!("+{pipe}"));
        Guarded { guard: self, processes: Processes { pipe, group: None }, kill_on_drop: false }
    }

    fn tell(&self, message: &str) {
        if let Some(mut pipe) = self.0.stdin.as_ref() {
            // If the guard has been killed, the worker still ends commands itself.
            let _ = pipe.write_all(format!("{message}\n").as_bytes());
        }
    }
}

/// A command's processes. Dropping this kills them, unless they were ended or released.
pub struct Guarded<'a> {
    guard: &'a Guard,
    processes: Processes,
    kill_on_drop: bool,
}

impl Guarded<'_> {
    pub fn started(&mut self, leader: Pid) {
        (self.processes.group, self.kill_on_drop) = (Some(leader), true);
        self.guard.tell(&format!("+{} {}", self.processes.pipe, leader.as_raw_nonzero()));
    }

    /// See [`Processes::end`].
    pub async fn end(&mut self, patience: Duration) {
        if self.kill_on_drop {
            self.processes.end(patience).await;
            self.kill_on_drop = false;
        }
    }

    /// The command has succeeded. What it chose to leave running is its own affair.
    pub fn release(mut self) {
        self.kill_on_drop = false;
    }
}

impl Drop for Guarded<'_> {
    fn drop(&mut self) {
        if self.kill_on_drop {
            self.processes.signal(&[Signal::KILL]);
        }
        self.guard.tell(&format!("-{}", self.processes.pipe));
    }
}

/// The whole life of the guarding process.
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
        match messages.recv_timeout(SILENCE) {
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
    // A process outside the group can start another between being found and being killed.
    for _ in 0..2 {
        signal(&commands, Signal::KILL);
    }
}

fn parse(line: &str) -> Option<Processes> {
    let mut words = line.get(1..)?.split(' ');
    let pipe = words.next()?.parse().ok()?;
    // To `kill`, the group 1 means every process.
    Some(Processes { pipe, group: words.next().and_then(parse_id).filter(|id| !id.is_init()) })
}
