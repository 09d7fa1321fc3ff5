//! Standard output or error, written so that workers can share a file or a pipe.

use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    os::fd::AsFd,
    time::Duration,
};

/// `PIPE_BUF`: a write up to this size goes into a pipe whole or not at all.
pub const ATOMIC_BYTES: usize = if cfg!(target_os = "linux") { 4096 } else { 512 };

/// It has no buffer that would choose where writes end.
pub struct Sink(File);

impl Sink {
    pub fn new(stream: impl AsFd) -> io::Result<Self> {
        Ok(Self(stream.as_fd().try_clone_to_owned()?.into()))
    }

    /// Splits `bytes` only at the ends of lines, into writes that are atomic if the lines allow it.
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
