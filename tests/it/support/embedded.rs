//! A server in the test's own process, which can restart on the same directory and address.

use std::path::Path;

use keylane::server::{Config, Http, Server};
use tempfile::TempDir;
use tonic::transport::Channel;

use super::{port::Port, within};

pub struct Embedded {
    /// Changes take effect at the next restart.
    pub config: Config,
    server: Option<Server>,
    port: Port,
    _directory: TempDir,
}

impl Embedded {
    pub async fn start() -> Self {
        Self::start_with(|_| {}).await
    }

    pub async fn start_with(adjust: impl FnOnce(&mut Config)) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), Port::reserve());
        let mut config = Config::new(directory.path());
        config.listen = port.address.clone();
        config.http = Http::Off;
        adjust(&mut config);
        let mut embedded = Self { config, server: None, port, _directory: directory };
        embedded.restart().await;
        embedded
    }

    pub fn address(&self) -> &str {
        &self.port.address
    }

    /// Needs `config.http` to be set.
    pub fn http_address(&self) -> String {
        self.server.as_ref().and_then(Server::http_address).expect("an HTTP port").to_string()
    }

    pub fn url(&self) -> String {
        self.port.url()
    }

    /// A new connection.
    pub async fn channel(&self) -> Channel {
        self.port.channel().await
    }

    pub fn data(&self) -> &Path {
        &self.config.data
    }

    /// Stops it cleanly, if it is running.
    pub async fn stop(&mut self) {
        if let Some(server) = self.server.take() {
            within("the server to stop", server.stop()).await.unwrap();
        }
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        let server = within("the server to start", Server::start(self.config.clone())).await;
        self.server = Some(server.unwrap());
    }
}
