//! Printing events as JSON lines.
//!
//! Every write ends with a line, so that workers can share a file or a pipe.

use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    os::fd::AsFd,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;

use super::Halt;
use crate::{
    Delivery, Failure,
    cli::{event, output},
};

/// `PIPE_BUF`: a write up to this size goes into a pipe whole or not at all.
const ATOMIC_BYTES: usize = if cfg!(target_os = "linux") { 4096 } else { 512 };

pub struct Printer {
    /// Standard output, without the buffer that would choose where writes end.
    out: File,
    halt: Halt,
}

impl Printer {
    pub fn new(halt: Halt) -> Result<Self> {
        let out = io::stdout().as_fd().try_clone_to_owned().map_err(output::failure)?;
        Ok(Self { out: out.into(), halt })
    }

    pub async fn print(self: Arc<Self>, events: Vec<Delivery>) -> Result<(), Failure> {
        let write =
            move || self.write(&events).map_err(|error| self.halt.because(output::failure(error)));
        tokio::task::spawn_blocking(write).await?
    }

    fn write(&self, events: &[Delivery]) -> io::Result<()> {
        let mut lines = Vec::with_capacity(2 * ATOMIC_BYTES);
        // A slow reader can outlast a lease, and the key's next holder prints those events.
        for event in events.iter().filter(|event| !event.is_lost()) {
            let line = output::inert(serde_json::to_string(&event::Json::from(event))?);
            if lines.len() + line.len() >= ATOMIC_BYTES {
                self.write_all(&lines)?;
                lines.clear();
            }
            lines.extend_from_slice(line.as_bytes());
            lines.push(b'\n');
        }
        self.write_all(&lines)
    }

    fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match (&self.out).write(bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => bytes = &bytes[written..],
                // Some parents hand down a pipe that does not block.
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
