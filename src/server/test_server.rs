//! A real server for tests, which leaves nothing behind.

use tempfile::TempDir;

use super::{Config, Error, Http, Server};

/// A server on a free port and a temporary directory. Dropping it stops it and removes the directory.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let server = keylane::server::TestServer::start().await?;
/// assert!(server.address().starts_with("127.0.0.1:"));
/// # Ok(())
/// # }
/// ```
pub struct TestServer {
    address: String,
    server: Server,
    /// After `server`, so that it is dropped later.
    _directory: TempDir,
}

impl TestServer {
    /// Starts one with the default settings and no HTTP port.
    pub async fn start() -> Result<Self, Error> {
        Self::start_with(|_| {}).await
    }

    /// Starts one after `adjust` has changed its settings.
    pub async fn start_with(adjust: impl FnOnce(&mut Config)) -> Result<Self, Error> {
        let directory = TempDir::with_prefix("keylane-")
            .map_err(|cause| Error::Data(format!("cannot make a temporary directory: {cause}")))?;
        let mut config = Config::new(directory.path());
        config.listen = "127.0.0.1:0".into();
        config.http = Http::Off;
        adjust(&mut config);
        let server = Server::start(config).await?;
        Ok(Self { address: server.address().to_string(), server, _directory: directory })
    }

    /// The `HOST:PORT` for clients.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Stops cleanly, and reports a failure that dropping it would hide.
    pub async fn stop(self) -> Result<(), Error> {
        self.server.stop().await
    }
}
