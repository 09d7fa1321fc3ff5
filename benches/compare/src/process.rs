//! Finding, starting, watching and ending the servers' processes.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

pub fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).map(|dir| dir.join(program)).find(|file| file.is_file())
}

pub fn free_port() -> Result<u16> {
    Ok(free_ports::<1>()?[0])
}

/// They all differ.
pub fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let (mut ports, mut listeners) = ([0; N], Vec::new());
    for port in &mut ports {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        *port = listener.local_addr()?.port();
        listeners.push(listener);
    }
    Ok(ports)
}

/// Runs a command to its end, and gives what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {errors}");
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// A server's process, which ends with its children when this is dropped.
pub struct Process {
    child: Child,
    /// Set for a server that must clean up outside its directory.
    pub stop_signal: Option<Signal>,
}

impl Process {
    /// What it prints goes to the file `log` in `dir`.
    pub fn start(command: &mut Command, dir: &Path) -> Result<Self> {
        let log = File::options().create(true).append(true).open(dir.join("log"))?;
        command.current_dir(dir).process_group(0);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let child = command.spawn().with_context(|| format!("cannot run {command:?}"))?;
        Ok(Self { child, stop_signal: None })
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// In bytes. Pages that its processes share count once.
    pub fn memory(&self) -> u64 {
        let family = self.family();
        let field = if family.len() == 1 { "Rss:" } else { "Pss:" };
        let kib = |pid: &u32| {
            let sums = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
            let line = sums.lines().find_map(|line| line.strip_prefix(field))?;
            line.split_whitespace().next()?.parse::<u64>().ok()
        };
        family.iter().filter_map(kib).sum::<u64>() << 10
    }

    pub fn cpu_clock(&self) -> CpuClock<'_> {
        CpuClock { process: self, before: self.thread_times() }
    }

    /// Stops it and its children from running, so that they do not disturb another server.
    pub fn pause(&self) {
        self.signal_family(Signal::STOP);
    }

    pub fn resume(&self) {
        self.signal_family(Signal::CONT);
    }

    fn signal_family(&self, signal: Signal) {
        for pid in self.family().into_iter().filter_map(|pid| Pid::from_raw(pid as i32)) {
            let _ = kill_process(pid, signal);
        }
    }

    /// How many nanoseconds each thread has run.
    fn thread_times(&self) -> HashMap<OsString, u64> {
        let nanos =
            |(thread, stat): (_, String)| Some((thread, stat.split(' ').next()?.parse().ok()?));
        let stats = self.family().into_iter().flat_map(|pid| of_threads(pid, "schedstat"));
        stats.filter_map(nanos).collect()
    }

    fn family(&self) -> Vec<u32> {
        let (mut family, mut next) = (vec![self.child.id()], 0);
        while let Some(&pid) = family.get(next) {
            for (_, children) in of_threads(pid, "children") {
                family.extend(children.split_whitespace().filter_map(|it| it.parse::<u32>().ok()));
            }
            next += 1;
        }
        family
    }
}

/// Measures the processor time of a server and its children. It misses threads that end meanwhile.
pub struct CpuClock<'a> {
    process: &'a Process,
    before: HashMap<OsString, u64>,
}

impl CpuClock<'_> {
    pub fn elapsed(&self) -> Duration {
        let since = |(thread, now): (OsString, u64)| {
            now.saturating_sub(self.before.get(&thread).copied().unwrap_or(0))
        };
        Duration::from_nanos(self.process.thread_times().into_iter().map(since).sum())
    }
}

/// Each thread's id, and the text of one of its files in `/proc`.
fn of_threads(pid: u32, file: &str) -> impl Iterator<Item = (OsString, String)> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(move |thread| {
        Some((thread.file_name(), fs::read_to_string(thread.path().join(file)).ok()?))
    })
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.has_ended() {
            return;
        }
        self.resume();
        let pid = Pid::from_child(&self.child);
        let _ = match self.stop_signal {
            Some(signal) => kill_process(pid, signal),
            None => kill_process_group(pid, Signal::KILL),
        };
        let _ = self.child.wait();
    }
}
