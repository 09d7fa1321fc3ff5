//! Writes whole lines to standard output or error, so that workers can share a file or a pipe.

use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    os::fd::AsFd,
    time::Duration,
};

/// `PIPE_BUF`: a write of up to this size to a pipe is never interleaved with other writes.
pub const ATOMIC_BYTES: usize = if cfg!(target_os = "linux") { 4096 } else { 512 };

/// An unbuffered writer. A buffer would split lines across writes.
pub struct LineWriter(File);

impl LineWriter {
    pub fn new(stream: impl AsFd) -> io::Result<Self> {
        Ok(Self(stream.as_fd().try_clone_to_owned()?.into()))
    }

    /// Writes `bytes` in pieces that end with a line, and that are atomic unless a line is too
    /// long.
    pub fn write_lines(&self, mut bytes: &[u8]) -> io::Result<()> {
        while bytes.len() > ATOMIC_BYTES {
            let last_that_fits = memchr::memrchr(b'\n', &bytes[..ATOMIC_BYTES]);
            let Some(end) = last_that_fits.or_else(|| memchr::memchr(b'\n', bytes)) else { break };
            self.write_all(&bytes[..=end])?;
            bytes = &bytes[end + 1..];
        }
        self.write_all(bytes)
    }

    fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match (&self.0).write(bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => bytes = &bytes[written..],
                // The parent process may have made the pipe non-blocking.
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
