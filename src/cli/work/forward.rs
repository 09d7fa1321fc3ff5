//! Forwards a command's output to the worker's own standard output or error.
//!
//! The worker does the writing, so that a closed pipe or a full disk is not taken for an event's
//! failure. Each stream has its own task, so that a slow reader cannot delay ending a command.

use std::{io, os::fd::AsFd, sync::Arc};

use keylane::Failure;
use keylane_core::limits::{KIB, REASON_BYTES};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::{Mutex, oneshot},
    task::block_in_place,
};

use super::{Shutdown, line_writer::LineWriter};
use crate::cli::output;

/// A pipe's capacity. One read then empties the pipe, and never splits one of the command's writes.
const BUFFER_BYTES: usize = 64 * KIB;

/// The worker's standard output or error, which all its commands share.
#[derive(Clone)]
pub struct Destination {
    writer: Arc<Mutex<LineWriter>>,
    /// If set, a failed write stops the worker. Otherwise the bytes are dropped.
    shutdown: Option<Shutdown>,
}

impl Destination {
    pub fn new(stream: impl AsFd, shutdown: Option<Shutdown>) -> io::Result<Self> {
        Ok(Self { writer: Arc::new(LineWriter::new(stream)?.into()), shutdown })
    }

    pub async fn write(&self, bytes: &[u8]) -> Result<(), Failure> {
        if bytes.is_empty() {
            return Ok(());
        }
        let writer = self.writer.lock().await;
        match (block_in_place(|| writer.write_lines(bytes)), &self.shutdown) {
            (Err(error), Some(shutdown)) => Err(shutdown.fail(output::write_error(error))),
            _ => Ok(()),
        }
    }
}

/// Copies one of a command's streams, including what its background processes write later.
pub struct Forwarder {
    flush: oneshot::Sender<()>,
    flushed: oneshot::Receiver<Result<Vec<u8>, Failure>>,
}

impl Forwarder {
    pub fn start(
        mut pipe: impl AsyncRead + AsFd + Send + Unpin + 'static,
        to: Destination,
    ) -> Self {
        let ((flush, flush_requested), (result, flushed)) =
            (oneshot::channel(), oneshot::channel());
        tokio::spawn(async move {
            let copied = copy_until(&mut pipe, &to, flush_requested).await;
            let succeeded = copied.is_ok();
            let _ = result.send(copied);
            if succeeded {
                let _ = copy_until(&mut pipe, &to, std::future::pending::<()>()).await;
            }
        });
        Self { flush, flushed }
    }

    /// Waits until everything written so far has been forwarded, and returns the last bytes of it.
    pub async fn flush(self) -> Result<Vec<u8>, Failure> {
        drop(self.flush);
        self.flushed.await?
    }
}

/// Copies until the pipe closes, or until `stop` resolves and the pipe has been emptied once more.
/// Returns the last bytes, for use in a failure's reason.
async fn copy_until(
    pipe: &mut (impl AsyncRead + AsFd + Unpin),
    to: &Destination,
    mut stop: impl Future + Unpin,
) -> Result<Vec<u8>, Failure> {
    let (mut buffer, mut tail) = (Vec::with_capacity(BUFFER_BYTES), Vec::new());
    let mut is_last = false;
    while !is_last {
        buffer.clear();
        let read = tokio::select! {
            biased;
            _ = &mut stop => None,
            read = pipe.read_buf(&mut buffer) => Some(read.unwrap_or(0)),
        };
        is_last = read.is_none_or(|bytes| bytes == 0);
        if read.is_none() {
            buffer.resize(rustix::io::ioctl_fionread(&*pipe).unwrap_or(0) as usize, 0);
            let read = rustix::io::read(&*pipe, &mut buffer[..]).unwrap_or(0);
            buffer.truncate(read);
        }
        to.write(&buffer).await?;
        tail.extend_from_slice(&buffer[buffer.len().saturating_sub(REASON_BYTES)..]);
        tail.drain(..tail.len().saturating_sub(REASON_BYTES));
    }
    Ok(tail)
}
