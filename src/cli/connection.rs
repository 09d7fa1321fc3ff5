//! The flags that tell a command which server to connect to, and with which credentials.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Result;
use keylane::{Admin, Client, ClientBuilder, ErrorKind, Tls};
use keylane_core::limits::SETTINGS_FILE_BYTES;

use super::exit::Exit;
use crate::{text, text_file};

const DEFAULT_SERVER: &str = "127.0.0.1:7420";
const STARTUP_WAIT: Duration = Duration::from_secs(2);

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The server, or a cluster's members separated by commas [default: 127.0.0.1:7420]
    #[arg(long, global = true, env = "KEYLANE_SERVER", value_name = "HOST:PORT")]
    pub server: Option<String>,
    /// The access token. Prefer the variable: other users can see a process's arguments
    #[arg(long, global = true, env = "KEYLANE_ACCESS_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// A file that holds the access token. It wins over KEYLANE_ACCESS_TOKEN
    #[arg(long, global = true, env = "KEYLANE_ACCESS_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Use TLS, and trust the certificate authorities in this PEM file
    #[arg(long, global = true, env = "KEYLANE_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// This client's certificate, for mutual TLS
    #[arg(long, global = true, env = "KEYLANE_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The private key of --tls-cert
    #[arg(long, global = true, env = "KEYLANE_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
}

impl Connection {
    /// The address or addresses to use, as the user wrote them.
    pub fn server(&self) -> &str {
        self.server.as_deref().unwrap_or(DEFAULT_SERVER)
    }

    /// Fails at once if no server answers.
    pub async fn connect(&self) -> Result<Client> {
        Ok(self.builder()?.connect().await?)
    }

    /// Connects, but waits briefly for a server that is starting, as after `keylane serve &`.
    pub async fn connect_with_wait(&self) -> Result<Client> {
        let deadline = Instant::now() + STARTUP_WAIT;
        loop {
            match self.builder()?.connect().await {
                Err(error)
                    if error.kind() == ErrorKind::Unavailable && Instant::now() < deadline =>
                {
                    tokio::time::sleep(STARTUP_WAIT / 40).await;
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    pub async fn admin(&self) -> Result<Admin> {
        Ok(self.connect().await?.admin())
    }

    fn builder(&self) -> Result<ClientBuilder> {
        let mut builder = Client::builder(self.server());
        if let Some(token) = self.token()? {
            builder = builder.token(token);
        }
        if let Some(tls) = self.tls()? {
            builder = builder.tls(tls);
        }
        Ok(builder)
    }

    /// Builds a command line that reaches the same server, for the user to paste. It omits
    /// `--token`.
    pub fn shell_command(&self, verb: &str, arguments: &[&str]) -> String {
        let mut flags = Vec::new();
        let mut add = |flag: &str, variable: &str, value: Option<String>| {
            if let Some(value) = value.filter(|value| env::var(variable).as_ref() != Ok(value)) {
                flags.push(format!("--{flag} {}", text::shell_quote(&value)));
            }
        };
        let path = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        add("server", "KEYLANE_SERVER", self.server.clone());
        add("token-file", "KEYLANE_ACCESS_TOKEN_FILE", path(&self.token_file));
        add("tls-ca", "KEYLANE_TLS_CA", path(&self.tls_ca));
        add("tls-cert", "KEYLANE_TLS_CERT", path(&self.tls_cert));
        add("tls-key", "KEYLANE_TLS_KEY", path(&self.tls_key));
        if arguments.iter().any(|argument| argument.starts_with('-')) {
            flags.push("--".into());
        }
        flags.extend(arguments.iter().map(|argument| text::shell_quote(argument).into_owned()));
        format!("keylane {verb} {}", flags.join(" "))
    }

    fn token(&self) -> Result<Option<String>> {
        let by_flag = self.token.is_some() && self.token != env::var("KEYLANE_ACCESS_TOKEN").ok();
        match &self.token_file {
            Some(path) if !by_flag => match read("--token-file", path)?.trim() {
                "" => Err(Exit::Denied.error(format!(
                    "--token-file {path:?} is empty: put the output of `keylane token create` in it"
                ))),
                token => Ok(Some(token.into())),
            },
            _ => Ok(self.token.clone().filter(|token| !token.is_empty())),
        }
    }

    fn tls(&self) -> Result<Option<Tls>> {
        let tls = self
            .tls_ca
            .as_ref()
            .map(|ca| read("--tls-ca", ca))
            .transpose()?
            .map(|ca| Tls::new().ca(ca));
        match (&self.tls_cert, &self.tls_key) {
            (None, None) => Ok(tls),
            (Some(cert), Some(key)) => {
                let (cert, key) = (read("--tls-cert", cert)?, read("--tls-key", key)?);
                Ok(Some(tls.unwrap_or_default().identity(cert, key)))
            }
            _ => Err(Exit::Invalid.error("--tls-cert and --tls-key go together: give both")),
        }
    }
}

/// Turns `keylane --server X queue list` into `keylane queue --server X list`. The flags are not
/// defined at the top level, because some commands connect to nothing.
pub(super) fn move_flags_after_command(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let flags = <Connection as clap::Args>::augment_args(clap::Command::new(""));
    let is_flag = |name: &str| flags.get_arguments().any(|flag| flag.get_long() == Some(name));
    let mut at = 1;
    while let Some(flag) = arguments.get(at).and_then(|flag| flag.to_str()?.strip_prefix("--")) {
        match flag.split_once('=') {
            Some((name, _)) if is_flag(name) => at += 1,
            None if is_flag(flag) => at += 2,
            _ => return arguments,
        }
    }
    if let Some(moved) = arguments.get_mut(1..=at) {
        moved.rotate_right(1);
    }
    arguments
}

fn read(flag: &str, path: &Path) -> Result<String> {
    text_file::read(path, SETTINGS_FILE_BYTES)
        .map_err(|error| Exit::Invalid.error(format!("cannot read {flag} {path:?}: {error}")))
}
