//! `keylane health`: a probe for containers and scripts, which needs no token.

use anyhow::Result;

use super::{connection::Connection, exit::Exit, output};

pub async fn run(connection: Connection) -> Result<()> {
    if connection.connect().await?.is_serving().await? {
        return output::line("ready");
    }
    let server = connection.server();
    Err(Exit::Unreachable.error(format!("{server} is running, but cannot serve now: see its log")))
}
