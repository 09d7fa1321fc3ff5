//! `keylane health`: a probe for containers and scripts, which needs no token.

use anyhow::Result;

use super::{connection::Connection, exit::Exit, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    connection: Connection,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        if self.connection.connect().await?.is_serving().await? {
            return output::line("ready");
        }
        let server = self.connection.server();
        Err(Exit::Unreachable
            .error(format!("{server} is running, but cannot serve now: see its log")))
    }
}
