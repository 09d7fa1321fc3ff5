//! Wraps a [`Disk`] with the store's rules. Errors name their file, and a failed sync stops the store. A full disk
//! frees the ballast, and an obsolete file is deleted when its last reader is done.

use std::fmt;
use std::io::{self, IoSlice};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Damage, Disk, DiskFile, Error, Result};

/// A file that reserves disk space, in case another program fills the disk.
pub(super) const BALLAST: &str = "ballast";

/// The numbered files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Name {
    Log(u64),
    Pack(u64),
    Checkpoint(u64),
}

impl Name {
    /// Parses the name of a numbered file, or of its index.
    pub fn parse(text: &str) -> Option<Self> {
        let (kind, number) = text.strip_suffix(".index").unwrap_or(text).split_once('-')?;
        let number = number.parse().ok().filter(|number| *number < u64::MAX / 2)?;
        match kind {
            "log" => Some(Self::Log(number)),
            "pack" => Some(Self::Pack(number)),
            "checkpoint" => Some(Self::Checkpoint(number)),
            _ => None,
        }
    }

    pub fn number(self) -> u64 {
        let (Self::Log(number) | Self::Pack(number) | Self::Checkpoint(number)) = self;
        number
    }

    pub fn index(self) -> String {
        format!("{self}.index")
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self {
            Self::Log(_) => "log",
            Self::Pack(_) => "pack",
            Self::Checkpoint(_) => "checkpoint",
        };
        write!(f, "{kind}-{:010}", self.number())
    }
}

#[derive(Clone)]
pub(super) struct Files {
    pub disk: Arc<dyn Disk>,
    failure: Arc<OnceLock<Error>>,
}

impl Files {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, failure: Arc::default() }
    }

    /// Fails once the store has stopped.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub fn stop(&self, because: impl fmt::Display) -> Error {
        self.failure.get_or_init(|| Error::Stopped(because.to_string())).clone()
    }

    pub fn damage(&self, name: impl ToString, offset: u64, what: impl Into<String>) -> Damage {
        Damage { file: self.disk.path(&name.to_string()), offset, what: what.into() }
    }

    pub fn list(&self) -> Result<Vec<String>> {
        self.disk.list().map_err(|cause| Error::io(self.disk.path(""), cause))
    }

    pub fn create(&self, name: impl ToString) -> Result<File> {
        let name = name.to_string();
        let file = self.change(&name, || self.disk.create(&name))?;
        Ok(File { files: self.clone(), name, file })
    }

    /// Opens a file that must be there.
    pub fn open(&self, name: impl ToString) -> Result<File> {
        let name = name.to_string();
        self.open_optional(&name)?.ok_or_else(|| self.damage(name, 0, "the file is missing").into())
    }

    pub fn open_optional(&self, name: &str) -> Result<Option<File>> {
        match self.disk.open(name) {
            Ok(file) => Ok(Some(File { files: self.clone(), name: name.into(), file })),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::io(self.disk.path(name), cause)),
        }
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        self.change(name, || self.disk.remove(name))
    }

    pub fn sync_directory(&self) -> Result<()> {
        self.sync("", || self.disk.sync_directory())
    }

    /// Replaces a small file, atomically and durably. The file holds two copies of the value, because it cannot be
    /// rebuilt from anything else.
    pub fn replace(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let (temporary, bytes) = (format!("{name}.new"), encode_checked(value));
        let file = self.create(&temporary)?;
        file.write(0, &[&bytes, &bytes])?;
        file.sync()?;
        match self.change(name, || self.disk.rename(&temporary, name)) {
            Err(error @ Error::Io { .. }) => Err(self.stop(error)),
            renamed => renamed.and_then(|()| self.sync_directory()),
        }
    }

    /// Reads what [`Self::replace`] wrote. If only one copy is damaged, that damage is added to `repairable`.
    pub fn read_replaced<T: DeserializeOwned>(
        &self,
        name: &str,
        repairable: &mut Vec<Damage>,
    ) -> Result<Option<T>> {
        let Some(file) = self.open_optional(name)? else { return Ok(None) };
        let bytes = file.read_all()?;
        let (first, second) = bytes.split_at(bytes.len() / 2);
        let (value, bad_copy) = match (decode_checked(first), decode_checked(second)) {
            (Some(value), Some(_)) => return Ok(Some(value)),
            (Some(value), None) => (value, first.len()),
            (None, Some(value)) => (value, 0),
            (None, None) => return Err(file.damage(0, "neither of its copies is sound").into()),
        };
        repairable.push(file.damage(bad_copy as u64, "one of its two copies fails its checksum"));
        Ok(Some(value))
    }

    fn change<T>(&self, name: &str, mut change: impl FnMut() -> io::Result<T>) -> Result<T> {
        self.check()?;
        let mut attempt = || change().map_err(|cause| Error::io(self.disk.path(name), cause));
        match attempt() {
            Err(Error::Full(_)) if self.disk.remove(BALLAST).is_ok() => {
                // A journalling file system reuses the space only once the removal is durable.
                self.sync_directory()?;
                attempt()
            }
            result => result,
        }
    }

    /// A failed sync stops the store. A retry could report success for pages that the kernel has already dropped.
    fn sync(&self, name: &str, sync: impl FnOnce() -> io::Result<()>) -> Result<()> {
        self.check()?;
        let path = || self.disk.path(name);
        sync().map_err(|cause| self.stop(format_args!("fsync of {} failed ({cause})", path())))
    }
}

/// Encodes a value, followed by its CRC-32.
pub(super) fn encode_checked(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_stdvec(value).expect("plain data can be encoded");
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

pub(super) fn decode_checked<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    let (value, crc) = bytes.split_last_chunk()?;
    (crc32fast::hash(value) == u32::from_le_bytes(*crc))
        .then(|| postcard::from_bytes(value).ok())?
}

pub(super) struct File {
    files: Files,
    name: String,
    file: Box<dyn DiskFile>,
}

impl File {
    pub fn damage(&self, offset: u64, what: impl Into<String>) -> Damage {
        self.files.damage(&self.name, offset, what)
    }

    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read_into(offset, &mut bytes).map(|()| bytes)
    }

    pub fn read_into(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read(offset, buffer).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.damage(offset, "the file ends too soon").into(),
            _ => self.damage(offset, format!("it cannot be read ({cause})")).into(),
        })
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        self.read(0, self.size()? as usize)
    }

    pub fn size(&self) -> Result<u64> {
        self.file.size().map_err(|cause| Error::io(self.files.disk.path(&self.name), cause))
    }

    pub fn write(&self, offset: u64, parts: &[&[u8]]) -> Result<()> {
        self.files.change(&self.name, || {
            let mut parts: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
            self.file.write(offset, &mut parts)
        })
    }

    /// An optional write, which does not free the ballast if the disk is full.
    pub fn try_write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.files.check()?;
        self.file.write(offset, &mut [IoSlice::new(bytes)])
    }

    pub fn set_direct(&self, direct: bool) {
        self.file.set_direct(direct);
    }

    pub fn block_bytes(&self) -> u64 {
        self.file.block_bytes()
    }

    pub fn truncate(&self, size: u64) -> Result<()> {
        self.files.change(&self.name, || self.file.truncate(size))
    }

    pub fn sync(&self) -> Result<()> {
        self.files.sync(&self.name, || self.file.sync())
    }
}

/// A shared reference to a numbered file. If the manifest no longer lists the file, dropping the last reference
/// deletes it.
pub(super) struct FileRef {
    pub name: Name,
    files: Files,
    listed: AtomicBool,
}

impl FileRef {
    pub fn new(files: &Files, name: Name, listed: bool) -> Arc<Self> {
        Arc::new(Self { name, files: files.clone(), listed: listed.into() })
    }

    pub fn set_listed(&self, listed: bool) {
        self.listed.store(listed, Relaxed);
    }

    pub fn open(&self) -> Result<File> {
        self.files.open(self.name)
    }
}

impl Drop for FileRef {
    fn drop(&mut self) {
        // What cannot be removed now is removed by the next recovery.
        if !*self.listed.get_mut() {
            let _ = self.files.remove(&self.name.index());
            let _ = self.files.remove(&self.name.to_string());
        }
    }
}

/// Writes a new file sequentially. It syncs every few megabytes, so that the log's own syncs never wait behind a
/// large one.
pub(super) struct Appender {
    pub file_ref: Arc<FileRef>,
    pub size: u64,
    synced: u64,
    file: File,
}

impl Appender {
    const SYNC_BYTES: u64 = 2 << 20;

    pub fn create(files: &Files, name: Name) -> Result<Self> {
        let file = files.create(name)?;
        Ok(Self { file_ref: FileRef::new(files, name, false), size: 0, synced: 0, file })
    }

    pub fn write(&mut self, parts: &[&[u8]]) -> Result<()> {
        self.file.write(self.size, parts)?;
        self.size += parts.iter().map(|part| part.len() as u64).sum::<u64>();
        if self.size - self.synced >= Self::SYNC_BYTES { self.sync() } else { Ok(()) }
    }

    pub fn sync(&mut self) -> Result<()> {
        self.synced = self.size;
        self.file.sync()
    }
}
