//! The flags of `keylane source postgres` that say what to copy, and how.

use std::{path::PathBuf, time::Duration};

use super::Error;

const LONGEST: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Options {
    /// The queue to push to
    pub queue: String,
    /// The database, as postgres://USER@HOST:PORT/NAME. The PG* variables fill in what it leaves out
    #[arg(long, env = "KEYLANE_DATABASE", hide_env_values = true, value_name = "URL")]
    pub database: String,
    /// The outbox table, as NAME or SCHEMA.NAME. Case matters
    #[arg(long, default_value = "keylane_outbox")]
    pub table: String,
    /// Create the table and its trigger, if they are missing
    #[arg(long)]
    pub create_table: bool,
    /// A file that holds the database password. It is read again for each connection
    #[arg(long, value_name = "FILE")]
    pub password_file: Option<PathBuf>,
    /// How often to look for rows when no notification arrives
    #[arg(long, default_value = "250ms", value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub poll_interval: Duration,
    /// How long this source may be silent before PostgreSQL lets another take over
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub takeover_after: Duration,
}

impl Options {
    pub(super) fn check(&self) -> Result<(), Error> {
        let problem = if !(Duration::from_millis(10)..=LONGEST).contains(&self.poll_interval) {
            "--poll-interval must be between 10ms and 1h"
        } else if !(Duration::from_secs(1)..=LONGEST).contains(&self.takeover_after) {
            "--takeover-after must be between 1s and 1h"
        } else {
            return Ok(());
        };
        Err(Error::Setting(problem.into()))
    }
}
