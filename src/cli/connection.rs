//! The flags that say which server a command speaks to, and as whom.

use std::path::PathBuf;

pub const DEFAULT_SERVER: &str = "127.0.0.1:7420";

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The server, or a cluster's members separated by commas [default: 127.0.0.1:7420]
    #[arg(long, global = true, env = "KEYLANE_SERVER", value_name = "HOST:PORT")]
    pub server: Option<String>,
    /// The access token. Prefer the variable: other users can see a process's arguments
    #[arg(long, global = true, env = "KEYLANE_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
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
}
