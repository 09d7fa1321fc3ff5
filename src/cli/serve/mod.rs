//! `keylane serve`: the process around a [`Server`].

mod flags;
mod logging;
mod sources;

use anyhow::{Context, Result};
use keylane::server::{Config, Server};
use rustix::{
    fs::Mode,
    process::{Resource, Rlimit, getrlimit, setrlimit, umask},
};
use tokio::{
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
};

use super::output;

pub use self::sources::Args;

impl Args {
    pub fn run(self) -> Result<()> {
        let flags = self.resolve()?;
        // sled, which keeps the history, offers no other way to make its files private.
        umask(Mode::RWXG | Mode::RWXO);
        let runtime = runtime()?;
        let log = {
            let _inside = runtime.enter();
            logging::start(&flags)?
        };
        raise_file_limit();
        runtime.spawn(return_free_memory());
        let result = runtime.block_on(serve(flags.config()));
        log.finish();
        // A signal during recovery must not wait for it to finish.
        runtime.shutdown_background();
        result
    }
}

/// One core is left to the shard. On two cores, a second thread for connections only gets in its way.
fn runtime() -> std::io::Result<Runtime> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut builder = Builder::new_multi_thread();
    if std::env::var_os("TOKIO_WORKER_THREADS").is_none() {
        builder.worker_threads((cores - 1).max(1));
    }
    builder.enable_all().build()
}

async fn serve(config: Config) -> Result<()> {
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let (mut terminate, mut interrupt) =
        (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let mut told_to_stop = async || {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("stopping");
    };
    // These files reload by themselves. Whoever sends the customary signal anyway must do no harm.
    if config.tokens.is_some() || config.tls_cert.is_some() {
        drop(listen(SignalKind::hangup())?);
    }

    let data = config.data.clone();
    let server = tokio::select! {
        server = Server::start(config) => server?,
        () = told_to_stop() => return Ok(()),
    };
    tracing::info!(version = env!("CARGO_PKG_VERSION"), data = %data.display(), "serving");
    let http = server.http_address().map(|http| format!(" (http on {http})")).unwrap_or_default();
    // A server does not stop because nobody reads this.
    let _ = output::line(format_args!("keylane is listening on {}{http}", server.address()));
    Ok(server.run_until(told_to_stop()).await?)
}

/// The allocator gives free memory back only while it is being used, so a server that has just worked off a
/// backlog and fallen idle would keep it all.
async fn return_free_memory() {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        mimalloc::collect(false);
    }
}

/// The usual soft limit of 1,024 open files is fewer than a server has connections.
fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, the server allows fewer connections and says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum.or(Some(10_240)), maximum });
}
