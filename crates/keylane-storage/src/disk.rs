//! The file system operations that storage needs, as traits, and their implementation on real files.

use std::fs;
use std::io::{self, IoSlice};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::Errno;

#[cfg(target_os = "linux")]
const DIRECT: OFlags = OFlags::DIRECT;
#[cfg(not(target_os = "linux"))]
const DIRECT: OFlags = OFlags::empty();

/// One flat directory. Creating, renaming or removing a file is durable only after [`Disk::sync_directory`].
pub trait Disk: Send + Sync {
    /// Creates an empty file, or truncates an existing one.
    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    fn list(&self) -> io::Result<Vec<String>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync_directory(&self) -> io::Result<()>;
    fn space(&self) -> io::Result<Space>;
    /// The file's name for use in messages.
    fn path(&self, name: &str) -> String;
}

/// A file whose bytes and size are durable only after [`DiskFile::sync`].
pub trait DiskFile: Send + Sync {
    /// Fills all of `buffer`.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    /// Writes all of `parts`, or fails having written some.
    fn write(&self, offset: u64, parts: &mut [IoSlice<'_>]) -> io::Result<()>;
    fn size(&self) -> io::Result<u64>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Grows the file to `size`, and allocates the disk space now.
    fn allocate(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Makes this handle bypass the page cache, if the file system allows it. The address, offset and length of a
    /// write must then be multiples of [`Self::block_bytes`]. It still needs a sync.
    fn set_direct(&self, direct: bool);
    fn block_bytes(&self) -> u64;
}

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub free: u64,
    pub total: u64,
}

pub(super) struct RealDisk {
    path: PathBuf,
    directory: fs::File,
    _lock: Arc<fs::File>,
}

impl RealDisk {
    pub(super) fn new(path: PathBuf, lock: Arc<fs::File>) -> io::Result<Self> {
        Ok(Self { directory: fs::File::open(&path)?, path, _lock: lock })
    }

    fn file(&self, name: &str, create: bool) -> io::Result<Box<dyn DiskFile>> {
        let mut options = super::permissions::file_options();
        options.read(true).write(true).create(create).truncate(create);
        Ok(Box::new(options.open(self.path.join(name))?))
    }
}

impl Disk for RealDisk {
    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        self.file(name, true)
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        self.file(name, false)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(&self.path)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn sync_directory(&self) -> io::Result<()> {
        self.directory.sync_all()
    }

    fn space(&self) -> io::Result<Space> {
        let stats = rustix::fs::fstatvfs(&self.directory)?;
        let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize);
        // Some file systems report no size at all.
        Ok(match stats.f_blocks {
            0 => Space { free: u64::MAX / 2, total: u64::MAX / 2 },
            blocks => Space { free: bytes(stats.f_bavail), total: bytes(blocks) },
        })
    }

    fn path(&self, name: &str) -> String {
        self.path.join(name).display().to_string()
    }
}

impl DiskFile for fs::File {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn write(&self, mut offset: u64, mut parts: &mut [IoSlice<'_>]) -> io::Result<()> {
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            let written = match rustix::io::pwritev(self, parts, offset) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Err(Errno::INTR) => continue,
                // A device can have larger blocks, and a write that was cut short can end within a block.
                Err(Errno::INVAL) if fcntl_getfl(self)?.intersects(DIRECT) => {
                    fcntl_setfl(self, OFlags::empty())?;
                    continue;
                }
                written => written?,
            };
            offset += written as u64;
            IoSlice::advance_slices(&mut parts, written);
        }
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        Ok(rustix::fs::fallocate(self, rustix::fs::FallocateFlags::empty(), 0, size)?)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn set_direct(&self, direct: bool) {
        // If the file system refuses, the same writes go through the page cache.
        let _ = fcntl_setfl(self, if direct { DIRECT } else { OFlags::empty() });
    }

    fn block_bytes(&self) -> u64 {
        4 << 10
    }
}
