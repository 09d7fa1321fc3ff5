//! The real binary as a child process, which can be killed and restarted on the same port.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};
use tonic::transport::Channel;

use super::{port::Port, within};

/// The binary, untouched by the developer's own settings, and killed when it is dropped.
pub fn keylane() -> Command {
    launched_by(&[])
}

fn launched_by(launcher: &[String]) -> Command {
    let mut words = launcher.iter().map(String::as_str).chain([env!("CARGO_BIN_EXE_keylane")]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("KEYLANE_") {
            command.env_remove(name);
        }
    }
    command.kill_on_drop(true);
    command
}

pub struct Process {
    /// For `keylane serve`, after `--data` and `--listen`. Changes take effect at the next restart.
    pub args: Vec<String>,
    pub envs: Vec<(String, String)>,
    /// A command that executes the binary in its own place, such as `ip netns exec NAME`.
    pub launcher: Vec<String>,
    child: Option<Child>,
    http: Option<String>,
    port: Port,
    data: PathBuf,
    directory: TempDir,
}

impl Process {
    /// Chooses between the previous release's binary and this one. Takes effect at the next restart.
    pub fn use_previous_release(&mut self, previous: bool) {
        self.launcher.clear();
        if previous {
            let binary = std::env::var("KEYLANE_PREVIOUS_BINARY").expect("`.ci/run` sets it");
            let instead = ["sh", "-c", r#"shift; exec "$0" "$@""#, &binary];
            self.launcher.extend(instead.map(String::from));
        }
    }

    /// One that has its address and directory, and runs once [`restart`](Self::restart) is called.
    pub fn reserve() -> Self {
        let directory = TempDir::new().unwrap();
        let (port, data) = (Port::reserve(), directory.path().join("data"));
        Self {
            args: Vec::new(),
            envs: Vec::new(),
            launcher: Vec::new(),
            child: None,
            http: None,
            port,
            data,
            directory,
        }
    }

    /// The same, for an address that is the caller's to give.
    pub fn at(address: String) -> Self {
        let mut process = Self::reserve();
        process.port.address = address;
        process
    }

    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    pub async fn start_with(args: &[&str]) -> Self {
        let mut process = Self::reserve();
        process.args = args.iter().map(|&arg| arg.into()).collect();
        process.restart().await;
        process
    }

    /// Kills it if it is running, starts it, and waits until it says that it listens.
    pub async fn restart(&mut self) {
        self.kill().await;
        let log = fs::File::options().create(true).append(true).open(self.log_path()).unwrap();
        let mut command = launched_by(&self.launcher);
        command.args(["serve", "--listen", self.address(), "--data"]).arg(&self.data);
        command.args(&self.args).envs(self.envs.iter().cloned());
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let line = within("the server to start", lines.next_line()).await.unwrap();
        let line = line.unwrap_or_else(|| panic!("the server did not start: {}", self.log()));
        self.http = line.split_once("(http on ").map(|(_, http)| http.trim_end_matches(')').into());
        self.child = Some(child);
    }

    pub fn address(&self) -> &str {
        &self.port.address
    }

    pub fn http_address(&self) -> &str {
        self.http.as_deref().expect("an HTTP port")
    }

    pub fn url(&self) -> String {
        self.port.url()
    }

    /// A new connection.
    pub async fn channel(&self) -> Channel {
        self.port.channel().await
    }

    pub fn data(&self) -> &Path {
        &self.data
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().and_then(Child::id).expect("a running server")
    }

    /// What it has written to standard error, in all its runs.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    /// `kill -9`, if it is running.
    pub async fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().await.unwrap();
        }
    }

    /// Sends SIGTERM, and waits for it to end.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait().await
    }

    pub async fn wait(&mut self) -> ExitStatus {
        let mut child = self.child.take().expect("a running server");
        within("the server to exit", child.wait()).await.unwrap()
    }

    fn log_path(&self) -> PathBuf {
        self.directory.path().join("stderr")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            // Before its directory is removed.
            let _ = child.start_kill();
        }
        if std::thread::panicking() {
            eprintln!("the log of the server at {}:\n{}", self.address(), self.log());
        }
    }
}
