//! The PostgreSQL source. It moves the rows of an outbox table into a queue, each once and in its
//! key's order.
//!
//! The source works in rounds (`copier`). It reads the rows with the lowest ids, commits a record of
//! that batch to PostgreSQL (`batch`), pushes it, and deletes the rows that the queue stored. So at
//! most one batch is in doubt, and PostgreSQL knows which.
//!
//! Every failure ends the session. The next session, in this process or another, takes the table's
//! lock and fences the recorded batch, so that it can no longer be stored. The queue's positions then
//! show which of its rows were stored (`sink`). No position is ever pushed twice, and none depends on
//! a row's id, so nothing that happens to the table can make a new row look like a duplicate.

mod batch;
mod blocked;
mod copier;
mod cursor;
mod database;
mod error;
mod options;
mod outbox;
mod parameters;
mod report;
mod row;
mod sink;
mod table;
mod tls;

use std::time::{Duration, Instant};

use keylane::{Client, ErrorKind, Stop};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use self::{copier::Copier, database::Database, parameters::Parameters, table::TableName};
pub use self::{
    error::Error,
    options::Options,
    report::{Report, State},
};
use crate::text::escape;

/// How often a source that stands by asks for the lock.
const LOCK_INTERVAL: Duration = Duration::from_millis(100);
/// The wait after a failed session. It doubles while sessions keep failing.
const SHORTEST_WAIT: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_secs(3);

pub struct Source {
    options: Options,
    parameters: Parameters,
    table: TableName,
    report: Mutex<Report>,
}

impl Source {
    /// Checks the options. It does not connect yet.
    pub fn new(options: Options) -> Result<Self, Error> {
        options.check()?;
        let parameters = Parameters::new(&options.database, |name| std::env::var(name).ok())?;
        let table = TableName::parse(&options.table)?;
        Ok(Self { options, parameters, table, report: Mutex::default() })
    }

    pub fn report(&self) -> Report {
        self.report.lock().clone()
    }

    /// Copies until `stop` fires. It waits for a PostgreSQL that is unavailable. Any other problem
    /// with PostgreSQL is returned if it prevents the start. After that, the source tries again.
    pub async fn run(&self, client: &Client, stop: &Stop) -> Result<(), Error> {
        let (mut has_started, mut wait) = (false, SHORTEST_WAIT);
        loop {
            let began = Instant::now();
            let Err(error) = self.session(client, stop, &mut has_started).await else {
                return Ok(());
            };
            self.report.lock().restart();
            match error {
                Error::Changed => info!("{error}"),
                Error::Keylane(ref cause) if is_permanent(cause, self.report().stored > 0) => {
                    return Err(error);
                }
                _ if has_started || matches!(error, Error::Unavailable(_)) => {
                    warn!("{}; trying again", escape(&error.to_string()));
                }
                _ => return Err(error),
            }
            let was_healthy = began.elapsed() > LONGEST_WAIT;
            wait = if was_healthy { SHORTEST_WAIT } else { LONGEST_WAIT.min(2 * wait) };
            if timeout(wait, stop.draining()).await.is_ok() {
                return Ok(());
            }
        }
    }

    /// Connects, waits for the table's lock, and copies. The lock is released on return.
    async fn session(&self, client: &Client, stop: &Stop, started: &mut bool) -> Result<(), Error> {
        let start = async {
            let database = Database::connect(&self.parameters, &self.options).await?;
            let name = self.table.resolve(&database).await?;
            while !name.try_lock(&database).await? {
                *started = true;
                self.report.lock().state = State::Standby;
                sleep(LOCK_INTERVAL).await;
            }
            let table = name.open(&database, self.options.create_table).await?;
            let outbox = outbox::Outbox::take_over(database, table).await?;
            *started = true;
            Copier::resume(outbox, client, &self.options, &self.report).await
        };
        tokio::select! {
            copier = start => copier?.run(stop).await,
            () = stop.draining() => Ok(()),
        }
    }
}

/// Whether only a change of the source's own settings can end this error.
fn is_permanent(error: &keylane::Error, has_stored: bool) -> bool {
    match error.kind() {
        ErrorKind::Invalid | ErrorKind::Unauthenticated | ErrorKind::Forbidden => true,
        ErrorKind::QueueNotFound => !has_stored,
        _ => false,
    }
}

fn random_id() -> [u8; 16] {
    let mut id = [0; 16];
    getrandom::fill(&mut id).expect("the system has no source of randomness");
    id
}
