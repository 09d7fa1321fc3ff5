//! A PostgreSQL server of the test's own. The ordinary role `app` owns the database `app`.

use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;
use tokio_postgres::{Client, NoTls};

use super::{eventually, port::Port};

/// PostgreSQL refuses to run as root, so root runs it as `nobody`.
const NOBODY: u32 = 65534;

pub struct Postgres {
    pub directory: TempDir,
    port: Port,
    settings: Vec<String>,
    server: Option<Child>,
}

impl Postgres {
    /// `settings` are `NAME=VALUE`.
    pub async fn start(settings: &[&str]) -> Self {
        let (directory, settings) = (TempDir::new().unwrap(), settings.iter().map(|&it| it.into()));
        give_away(directory.path());
        let mut postgres =
            Self { directory, port: Port::reserve(), settings: settings.collect(), server: None };
        let mut initdb = postgres.unprivileged(program("initdb"));
        initdb.args([
            "--no-sync",
            "--auth=trust",
            "--username=admin",
            "--no-locale",
            "-EUTF8",
            "data",
        ]);
        let output = initdb.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        postgres.restart().await;
        let admin = postgres.connect_to("admin", "postgres").await;
        admin.batch_execute("CREATE USER app").await.unwrap();
        admin.batch_execute("CREATE DATABASE app OWNER app").await.unwrap();
        postgres
    }

    /// Stops it without a checkpoint, as a crash would, and starts it again.
    pub async fn restart(&mut self) {
        self.stop();
        let mut command = self.unprivileged(program("postgres"));
        command.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", self.port()]);
        command.args(self.settings.iter().map(|setting| format!("--{setting}")));
        self.server = Some(command.stderr(Stdio::null()).spawn().unwrap());
        self.connect_to("admin", "postgres").await;
    }

    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            kill_process(Pid::from_child(&server), Signal::QUIT).unwrap();
            server.wait().unwrap();
        }
    }

    /// A command that runs in the server's directory, as the server's user.
    pub fn unprivileged(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.directory.path()).env_clear();
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// Writes a file that only the server's user can read, and returns its path.
    pub fn write(&self, name: &str, content: &str) -> String {
        let path = self.directory.path().join(name);
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
        give_away(&path);
        path.to_str().unwrap().into()
    }

    pub fn port(&self) -> &str {
        self.port.address.rsplit(':').next().unwrap()
    }

    pub fn url(&self) -> String {
        format!("postgres://app@{}/app", self.port.address)
    }

    pub async fn connect(&self) -> Client {
        self.connect_to("app", "app").await
    }

    pub async fn connect_to(&self, user: &str, database: &str) -> Client {
        let url = format!("postgres://{user}@{}/{database}", self.port.address);
        let connect = async || tokio_postgres::connect(&url, NoTls).await.ok();
        let (client, connection) = eventually("PostgreSQL to accept", connect).await;
        tokio::spawn(connection);
        client
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}

fn give_away(path: &Path) {
    if geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

/// One of PostgreSQL's programs, from the folder that `pg_config` names.
pub fn program(name: &str) -> PathBuf {
    let output = Command::new("pg_config").arg("--bindir").output().expect("install PostgreSQL");
    Path::new(String::from_utf8(output.stdout).unwrap().trim()).join(name)
}
