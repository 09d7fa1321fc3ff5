//! Passing on what a command writes.
//!
//! `work` does the writing itself, so that it can tell a closed pipe or a full disk from an event's
//! failure. Each stream has a task of its own: a slow reader must not keep a command from being ended.

use std::{io, os::fd::AsFd, sync::Arc};

use keylane::Failure;
use keylane_core::limits::{KIB, REASON_BYTES};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::{Mutex, oneshot},
    task::block_in_place,
};

use super::{Halt, sink::Sink};
use crate::cli::output;

/// What a pipe holds. A read then empties it, and so ends where one of the command's writes did.
const BUFFER_BYTES: usize = 64 * KIB;

/// One of the worker's own streams, which all its commands share.
#[derive(Clone)]
pub struct Destination {
    sink: Arc<Mutex<Sink>>,
    /// Stops the worker when a write fails. Without it, such bytes are dropped.
    halt: Option<Halt>,
}

impl Destination {
    pub fn stdout(halt: Halt) -> io::Result<Self> {
        Ok(Self { sink: Arc::new(Sink::new(io::stdout())?.into()), halt: Some(halt) })
    }

    pub fn stderr() -> io::Result<Self> {
        Ok(Self { sink: Arc::new(Sink::new(io::stderr())?.into()), halt: None })
    }

    pub async fn write(&self, bytes: &[u8]) -> Result<(), Failure> {
        if bytes.is_empty() {
            return Ok(());
        }
        let sink = self.sink.lock().await;
        match (block_in_place(|| sink.write_lines(bytes)), &self.halt) {
            (Err(error), Some(halt)) => Err(halt.because(output::failure(error))),
            _ => Ok(()),
        }
    }
}

/// Copies one of a command's streams, also for the children that the command leaves running.
pub struct Relay {
    flush: oneshot::Sender<()>,
    flushed: oneshot::Receiver<Result<Vec<u8>, Failure>>,
}

impl Relay {
    pub fn start(
        mut pipe: impl AsyncRead + AsFd + Send + Unpin + 'static,
        to: Destination,
    ) -> Self {
        let ((flush, asked), (answer, flushed)) = (oneshot::channel(), oneshot::channel());
        tokio::spawn(async move {
            let copied = copy_until(&mut pipe, &to, asked).await;
            let can_go_on = copied.is_ok();
            let _ = answer.send(copied);
            if can_go_on {
                let _ = copy_until(&mut pipe, &to, std::future::pending::<()>()).await;
            }
        });
        Self { flush, flushed }
    }

    /// Waits until all that has been written to the pipe is passed on, and returns the end of that.
    pub async fn flush(self) -> Result<Vec<u8>, Failure> {
        drop(self.flush);
        self.flushed.await?
    }
}

/// Copies until the pipe closes, or else what it holds when `stop` ends. Returns the last bytes.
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
