//! `keylane serve`: sets up the process (limits, logging and signals), and runs a [`Server`] in it.

mod allocator;
mod config_file;
mod flags;
mod logging;

use std::time::Duration;

use anyhow::{Context, Result};
use keylane::{
    Stop,
    server::{Config, Server},
};
use rustix::{
    fs::Mode,
    process::{Resource, Rlimit, getrlimit, setrlimit, umask},
};
use tokio::{
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
};

pub use self::flags::Flags;
use super::{exit::Exit, output};

pub fn run(flags: Flags) -> Result<()> {
    let flags = config_file::apply(flags).map_err(|cause| Exit::Invalid.error(cause))?;
    // sled, which stores the history, offers no other way to make its files private.
    umask(Mode::RWXG | Mode::RWXO);
    allocator::configure();
    let runtime = runtime()?;
    let traces = runtime.block_on(async { logging::start(&flags) })?;
    raise_file_limit();
    runtime.spawn(allocator::return_free_memory());
    let result = runtime.block_on(serve(flags.into_config()));
    // Export the remaining spans, and wait briefly for the collector to accept them.
    let _ = traces.map(|traces| traces.shutdown_with_timeout(Duration::from_secs(2)));
    // After a signal during recovery, do not wait for the recovery to finish.
    runtime.shutdown_background();
    result
}

/// Leaves one core to the shard. On two cores, a second thread for connections slows it down.
fn runtime() -> std::io::Result<Runtime> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut builder = Builder::new_multi_thread();
    if std::env::var_os("TOKIO_WORKER_THREADS").is_none() {
        builder.worker_threads((cores - 1).max(1));
    }
    builder.enable_all().build()
}

async fn serve(config: Config) -> Result<()> {
    let stop = Stop::on_signals().context("cannot listen for signals")?;
    let stop_signal = async || {
        stop.draining().await;
        tracing::info!("stopping");
    };
    // These files are reloaded automatically. Ignore SIGHUP, which operators send out of habit.
    if config.tokens.is_some() || config.tls_cert.is_some() {
        drop(signal(SignalKind::hangup())?);
    }

    let data = config.data.clone();
    let server = tokio::select! {
        server = Server::start(config) => server?,
        () = stop_signal() => return Ok(()),
    };
    tokio::spawn(allocator::be_frugal_while(server.growing()));
    tracing::info!(version = env!("CARGO_PKG_VERSION"), data = %data.display(), "serving");
    let http = server.http_address().map(|http| format!(" (http on {http})")).unwrap_or_default();
    // Keep serving even if standard output is closed.
    let _ = output::line(format_args!("keylane is listening on {}{http}", server.address()));
    Ok(server.run_until(stop_signal()).await?)
}

/// Raises the limit on open files. The usual 1,024 is fewer than a server's connections.
pub(super) fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, the server allows fewer connections and logs a warning.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum.or(Some(10_240)), maximum });
}
