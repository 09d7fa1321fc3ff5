//! Writes a client command's log to standard error, from a thread of its own.
//!
//! A worker logs from the task that renews its leases. That task must never block on a slow reader.

use std::{
    io::{self, Write},
    sync::mpsc::{self, SyncSender},
    thread,
    time::Duration,
};

use tracing_subscriber::EnvFilter;

/// While this many lines wait to be written, further ones are dropped.
const MAX_QUEUED_LINES: usize = 4096;
/// How long a command that has ended waits for its last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Log(SyncSender<Message>);

enum Message {
    Line(Vec<u8>),
    Flush(mpsc::Sender<()>),
}

impl Log {
    /// Installs the log as the process's `tracing` subscriber.
    pub fn start() -> io::Result<Self> {
        let (sender, messages) = mpsc::sync_channel(MAX_QUEUED_LINES);
        thread::Builder::new().name("log".into()).spawn(move || {
            for message in messages {
                match message {
                    Message::Line(line) => _ = io::stderr().write_all(&line),
                    Message::Flush(done) => _ = done.send(()),
                }
            }
        })?;
        // The commands report failed handlers and unconfirmed events themselves.
        let default = |_| "keylane=warn,keylane::program=off".into();
        let filter = EnvFilter::try_from_env("KEYLANE_LOG").unwrap_or_else(default);
        let writer = Self(sender.clone());
        tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(move || writer.clone())
            .with_ansi(false)
            .with_target(false)
            .log_internal_errors(false)
            .init();
        Ok(Self(sender))
    }

    /// Waits briefly for the queued lines to be written.
    pub fn finish(self) {
        let (done, flushed) = mpsc::channel();
        if self.0.try_send(Message::Flush(done)).is_ok() {
            let _ = flushed.recv_timeout(FLUSH_TIMEOUT);
        }
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(Message::Line(line.to_vec()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
