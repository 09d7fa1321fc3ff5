//! Finds and ends the processes of one command.
//!
//! These are the members of its process group. On Linux they also include processes of the same
//! session that left the group but share the command's standard error, as `timeout` and its child
//! do.

use std::{fs, path::Path, time::Duration};

use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group};
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

/// How often to check whether signalled processes have ended.
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub struct Processes {
    /// The inode of the pipe that is the command's standard error.
    pub pipe: u64,
    /// `None` while the command is being started.
    pub group: Option<Pid>,
}

impl Processes {
    /// Sends SIGTERM, and SIGKILL after `grace`. Returns when no process is left.
    pub async fn end(self, grace: Duration) {
        // A stopped process acts on SIGTERM only once it is continued.
        let terminate = self.signal_until_ended(&[Signal::TERM, Signal::CONT], &[]);
        if grace.is_zero() || timeout(grace, terminate).await.is_err() {
            self.signal_until_ended(&[Signal::KILL], &[Signal::KILL]).await;
        }
    }

    async fn signal_until_ended(self, first: &'static [Signal], later: &'static [Signal]) {
        let mut signals = first;
        while spawn_blocking(move || self.signal(signals)).await.unwrap_or(false) {
            signals = later;
            sleep(POLL).await;
        }
    }

    /// Sends `signals` to each process once. Returns whether any process was running.
    pub fn signal(self, signals: &[Signal]) -> bool {
        // A signal fails only for a process that has ended or is another user's.
        let to_group = |group| signals.iter().for_each(|&it| _ = kill_process_group(group, it));
        self.group.map(to_group);
        let Some(running) = self.running() else {
            return self.group.is_some_and(|group| test_kill_process_group(group).is_ok());
        };
        for process in running.iter().filter(|process| Some(process.group) != self.group) {
            if process.id == process.group {
                to_group(process.group);
            } else if !running.iter().any(|leader| leader.id == process.group) {
                signals.iter().for_each(|&it| _ = kill_process(process.id, it));
            }
        }
        !running.is_empty()
    }

    /// The command's live processes, or `None` on a system without `/proc`. Unlike `kill`, this
    /// leaves out zombies, which may never be reaped in a container.
    fn running(self) -> Option<Vec<Process>> {
        let session = Process::read(Path::new("/proc/self"))?.session;
        let pipe = format!("pipe:[{}]", self.pipe);
        let of_command = |entry: fs::DirEntry| {
            let path = entry.path();
            let process = Process::read(&path).filter(|process| process.session == session)?;
            let has_pipe = || fs::read_link(path.join("fd/2")).is_ok_and(|link| link == *pipe);
            (Some(process.group) == self.group || has_pipe()).then_some(process)
        };
        Some(fs::read_dir("/proc").ok()?.flatten().filter_map(of_command).collect())
    }
}

struct Process {
    id: Pid,
    group: Pid,
    session: i32,
}

impl Process {
    /// Reads the `stat` file in a folder of `/proc`. `None` if the process has ended.
    fn read(folder: &Path) -> Option<Self> {
        let stat = fs::read(folder.join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // "ID (NAME) STATE PARENT GROUP SESSION ...", where the name may hold anything.
        let id = stat.split_once(' ')?.0;
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').take(4).collect();
        let [state, _, group, session] = fields[..] else { return None };
        if matches!(state, "Z" | "X") {
            return None;
        }
        Some(Self { id: parse_id(id)?, group: parse_id(group)?, session: session.parse().ok()? })
    }
}

pub fn parse_id(text: &str) -> Option<Pid> {
    text.parse().ok().filter(|&id| id > 0).and_then(Pid::from_raw)
}
