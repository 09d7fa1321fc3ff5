//! Ending commands' process groups, even when the worker itself is killed.
//!
//! A killed worker's keys move at once, so its commands must not run on. A second process hears
//! through a pipe which groups are running, and kills them when the pipe closes.

use std::{
    collections::HashSet,
    env,
    io::{self, BufRead, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process_group};

/// The only argument of the guarding process.
pub const ARGUMENT: &str = "--guard-commands";

pub struct Guard(Child);

impl Guard {
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.arg(ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // In a group of its own, it is spared by a signal to the worker's.
        command.process_group(0).spawn().map(Self)
    }

    /// Guards the group that `leader` leads.
    pub fn watch(&self, leader: &tokio::process::Child) -> Group<'_> {
        let id = leader.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        self.tell('+', id);
        Group { guard: self, id }
    }

    fn tell(&self, change: char, group: Option<Pid>) {
        if let (Some(mut pipe), Some(group)) = (self.0.stdin.as_ref(), group) {
            // If the guard has been killed, the worker still ends commands itself.
            let _ = pipe.write_all(format!("{change}{}\n", group.as_raw_nonzero()).as_bytes());
        }
    }
}

/// A running command's process group. Dropping it kills every process in it.
pub struct Group<'a> {
    guard: &'a Guard,
    id: Option<Pid>,
}

impl Group<'_> {
    pub fn terminate(&self) {
        signal(self.id, Signal::TERM);
    }

    /// The command has ended by itself. What it chose to leave running is its own affair.
    pub fn release(mut self) {
        self.guard.tell('-', self.id.take());
    }
}

impl Drop for Group<'_> {
    fn drop(&mut self) {
        signal(self.id, Signal::KILL);
        self.guard.tell('-', self.id);
    }
}

/// The whole life of the guarding process.
pub fn main() {
    let mut groups = HashSet::new();
    for line in io::stdin().lock().lines().map_while(Result::ok) {
        // To `kill`, the group 1 means every process.
        let group = line.get(1..).and_then(|id| id.parse::<i32>().ok()).filter(|&id| id > 1);
        if line.starts_with('+') {
            groups.insert(group);
        } else {
            groups.remove(&group);
        }
    }
    for group in groups {
        signal(group.and_then(Pid::from_raw), Signal::KILL);
    }
}

fn signal(group: Option<Pid>, signal: Signal) {
    // It fails only if the group has ended already.
    let _ = group.map(|group| kill_process_group(group, signal));
}
