//! One session with PostgreSQL: its settings, its notifications and its time limits.

use std::{future::poll_fn, sync::Arc, time::Duration};

use tokio::{sync::Notify, time::timeout};
use tokio_postgres::{AsyncMessage, Client, SimpleQueryMessage, config::SslMode, error::SqlState};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use super::{Error, Options, parameters::Parameters, tls};

/// PostgreSQL cancels a statement after a minute. This limit is for a server that says nothing.
const CALL_TIMEOUT: Duration = Duration::from_secs(70);

/// `$1` is `--takeover-after`. Settings that an older server lacks are skipped.
///
/// An outbox's statistics are always out of date, so the planner is left no plan but the index. Row
/// security would hide rows from the source, so it is made an error. The record of a batch must be
/// durable before the push. An SQL_ASCII database may hold invalid text, which must fail only its row.
const SETTINGS: &str = "
    SELECT set_config(name, value, false) FROM pg_settings JOIN (VALUES
        ('idle_session_timeout', $1), ('tcp_user_timeout', $1), ('statement_timeout', '60s'),
        ('enable_seqscan', 'off'), ('enable_bitmapscan', 'off'), ('enable_sort', 'off'),
        ('enable_hashjoin', 'off'), ('enable_mergejoin', 'off'), ('jit', 'off'),
        ('max_parallel_workers_per_gather', '0'), ('plan_cache_mode', 'force_generic_plan'),
        ('work_mem', '32MB'), ('row_security', 'off'),
        ('default_transaction_isolation', 'read committed'),
        ('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on')),
        ('client_encoding',
            CASE current_setting('server_encoding') WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END)
    ) AS wanted (name, value) USING (name)";

pub(super) struct Database {
    pub client: Client,
    wakeup: Arc<Notify>,
    /// Dropping it closes the socket, even in the middle of a statement.
    _connection: AbortOnDropHandle<()>,
}

impl Database {
    /// Connects to the first of the servers that accepts.
    pub async fn connect(parameters: &Parameters, options: &Options) -> Result<Self, Error> {
        let mut failures = Vec::new();
        for server in parameters.servers()? {
            match Self::open(&server, options).await {
                Ok(database) => {
                    database.refuse_shared_session(&Self::open(&server, options).await?).await?;
                    let takeover = options.takeover_after.as_millis().to_string();
                    timed(database.client.query(SETTINGS, &[&takeover])).await?;
                    return Ok(database);
                }
                Err(error) => failures.push(error),
            }
        }
        // A server that is down must not hide that another has refused the password.
        let failure = failures.into_iter().min_by_key(|it| matches!(it, Error::Unavailable(_)));
        Err(failure.expect("there is at least one server"))
    }

    async fn open(server: &Parameters, options: &Options) -> Result<Self, Error> {
        let (mut config, (mode, tls)) = (server.config()?, tls::configure(server)?);
        if let Some(password) = server.password(options.password_file.as_deref())? {
            config.password(password);
        }
        let limit = config.get_connect_timeout().copied().unwrap_or(CALL_TIMEOUT);
        let connecting = async {
            match config.ssl_mode(mode).connect(tls.clone()).await {
                // Like libpq, try again without TLS if that is optional: pg_hba.conf may say hostnossl.
                Err(refusal)
                    if mode == SslMode::Prefer
                        && refusal.code()
                            == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) =>
                {
                    config.ssl_mode(SslMode::Disable).connect(tls).await.map_err(|error| {
                        if error.code() == refusal.code() { refusal } else { error }
                    })
                }
                connected => connected,
            }
        };
        let connected = timeout(limit, connecting).await.map_err(|_| silent())?;
        let (client, mut connection) = connected.map_err(|error| explain(error.into()))?;
        let wakeup = Arc::new(Notify::new());
        let notify = wakeup.clone();
        let task = tokio::spawn(async move {
            while let Some(message) = poll_fn(|context| connection.poll_message(context)).await {
                match message {
                    Ok(AsyncMessage::Notification(_)) => notify.notify_one(),
                    Ok(_) => {}
                    Err(error) => {
                        warn!("{}", Error::from(error));
                        break;
                    }
                }
            }
            notify.notify_one();
        });
        Ok(Self { client, wakeup, _connection: AbortOnDropHandle::new(task) })
    }

    /// A pooler in transaction mode would pass the lock and the settings on to other clients. It shows
    /// itself by serving two clients from one backend, or one client from two.
    async fn refuse_shared_session(&self, other: &Self) -> Result<(), Error> {
        let own = self.backend().await?;
        if self.backend().await? == own
            && other.backend().await? != own
            && self.backend().await? == own
        {
            return Ok(());
        }
        Err(Error::Setting(
            "--database leads to a pooler that shares sessions, and the source needs its own: \
             connect to PostgreSQL directly, or through a pool in session mode"
                .into(),
        ))
    }

    async fn backend(&self) -> Result<Option<String>, Error> {
        let messages = timed(self.client.simple_query("SELECT pg_backend_pid()")).await?;
        Ok(messages.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(0).map(Into::into),
            _ => None,
        }))
    }

    /// Returns once a notification has arrived since the last return, or the connection has ended.
    pub async fn notified(&self) {
        self.wakeup.notified().await;
    }
}

/// Runs a call to PostgreSQL under the time limit.
pub(super) async fn timed<T>(
    call: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T, Error> {
    Ok(timeout(CALL_TIMEOUT, call).await.map_err(|_| silent())??)
}

fn silent() -> Error {
    Error::Unavailable("PostgreSQL does not answer: check the server and the network".into())
}

/// Adds the remedy to a failure to connect. `tokio-postgres` tells these apart only in its text.
fn explain(error: Error) -> Error {
    match error {
        Error::Unavailable(message) => Error::Unavailable(format!(
            "{message}: check the host and port in --database, and that a primary server runs there"
        )),
        Error::Protocol(message) if message.contains("password missing") => {
            Error::Denied("PostgreSQL needs a password: set PGPASSWORD or --password-file".into())
        }
        Error::Protocol(message) => {
            let remedy = if message.contains("does not support TLS") {
                "turn TLS on there, or add sslmode=disable to --database if the network is private"
            } else if message.contains("TLS") {
                "check the host's name, and give the server's root certificate as sslrootcert=FILE"
            } else {
                "check the port and the parameters in --database"
            };
            Error::Protocol(format!("{message}: {remedy}"))
        }
        other => other,
    }
}
