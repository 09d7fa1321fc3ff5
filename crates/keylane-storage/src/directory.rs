//! The data directory: its format version, its lock, and a folder for each shard.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disk::RealDisk;
use super::{Disk, Error, Result, permissions};

/// The version of the file layout. Snapshots, backups and a new directory have this format.
pub const FORMAT: u32 = 1;
/// The highest format that this build opens. A directory's format is raised to the version of the ledger records in
/// it.
pub const LATEST_FORMAT: u32 = 2;
const FORMAT_FILE: &str = "format";
const FORMAT_TEMPORARY: &str = "format.new";
const FORMAT_PREFIX: &str = "keylane data format ";
const LOCK_FILE: &str = "lock";
const DISCARDED: &str = "discarded";
/// The sticky bit, which marks a folder that many users share, such as `/tmp`.
const STICKY: u32 = 0o1000;

/// A locked data directory. The lock lasts until this and every disk made from it are dropped.
#[derive(Clone, Debug)]
pub struct Directory {
    path: PathBuf,
    lock: Arc<File>,
}

impl Directory {
    /// Opens and locks the directory, and creates it if necessary.
    pub fn open(path: &Path) -> Result<Self> {
        let formatted = check_format(path)?.is_some();
        permissions::create_folder(path).map_err(failed(path))?;
        let directory = Self::lock(path)?;
        if !formatted {
            write_format(path, FORMAT).map_err(failed(path))?;
        }
        Ok(directory)
    }

    /// Opens a directory that a server has used before.
    pub fn open_existing(path: &Path) -> Result<Self> {
        if check_format(path)?.is_none() {
            return Err(Error::Refused(format!(
                "{} is not a Keylane data directory: name the one given to `keylane serve --data`",
                path.display()
            )));
        }
        Self::lock(path)
    }

    /// Raises the directory's format, so that releases that know only earlier formats refuse to open it.
    pub fn raise_format(&self, format: u32) -> Result<()> {
        // Every shard may call this, and they all use the same temporary file.
        static WRITING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _guard = WRITING.lock();
        if check_format(&self.path)? < Some(format) {
            write_format(&self.path, format).map_err(failed(&self.path))?;
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn shard_path(&self, shard: u32) -> PathBuf {
        self.path.join(format!("shard-{shard}"))
    }

    /// The shards that have a folder.
    pub fn shards(&self) -> Result<Vec<u32>> {
        let number = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix("shard-")?.parse::<u32>().ok()
        };
        let entries = fs::read_dir(&self.path).map_err(failed(&self.path))?;
        let mut shards: Vec<_> = entries.flatten().filter_map(number).collect();
        shards.sort_unstable();
        Ok(shards)
    }

    /// Opens a shard's folder, and creates it if necessary.
    pub fn shard(&self, shard: u32) -> Result<Arc<dyn Disk>> {
        self.folder(self.shard_path(shard))
    }

    /// Deletes a shard's folder. It is renamed first, so that a crash cannot leave a partial shard.
    pub fn discard(&self, shard: u32) -> Result<()> {
        let path = self.shard_path(shard);
        fs::rename(&path, path.with_extension(DISCARDED)).map_err(failed(&path))?;
        self.sync()?;
        self.remove_discarded()
    }

    /// Deletes the folders that [`Self::discard`] renamed, including any that a crash left behind.
    pub fn remove_discarded(&self) -> Result<()> {
        let entries = fs::read_dir(&self.path).map_err(failed(&self.path))?;
        let ours = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with("shard-");
        let paths = entries.flatten().filter(ours).map(|entry| entry.path());
        let mut discarded = paths.filter(|path| path.extension().is_some_and(|it| it == DISCARDED));
        discarded.try_for_each(|path| fs::remove_dir_all(&path).map_err(failed(&path)))
    }

    /// Any folder of this directory, as a disk.
    pub fn folder(&self, path: PathBuf) -> Result<Arc<dyn Disk>> {
        permissions::create_folder(&path).map_err(failed(&path))?;
        self.sync()?;
        Ok(Arc::new(RealDisk::new(path.clone(), self.lock.clone()).map_err(failed(&path))?))
    }

    /// Makes the names of its folders durable.
    pub fn sync(&self) -> Result<()> {
        sync(&self.path).map_err(failed(&self.path))
    }

    fn lock(path: &Path) -> Result<Self> {
        let name = path.join(LOCK_FILE);
        let file = permissions::file_options().append(true).create(true).open(&name);
        let file = file.map_err(failed(&name))?;
        match file.try_lock() {
            Ok(()) => {
                make_directory_private(path).map_err(failed(path))?;
                Ok(Self { path: path.to_owned(), lock: Arc::new(file) })
            }
            Err(TryLockError::WouldBlock) => Err(Error::Refused(format!(
                "{} is in use by another keylane process: stop it, or name another directory",
                path.display()
            ))),
            Err(TryLockError::Error(cause)) => Err(failed(&name)(cause)),
        }
    }
}

/// Makes Keylane's files in the directory private. The directory itself is made private too, unless it has other
/// uses, as with `--data .` or `--data /tmp`.
fn make_directory_private(path: &Path) -> io::Result<()> {
    let metadata = fs::metadata(path)?;
    let mut has_other_uses = metadata.mode() & STICKY != 0;
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        match entry.file_name().to_str() {
            Some(name) if is_ours(name) => permissions::make_private(&entry.path()),
            Some("lost+found") => {}
            _ => has_other_uses = true,
        }
    }
    if let Some(permissions) =
        permissions::private_permissions(&metadata).filter(|_| !has_other_uses)
    {
        // If this fails, the same has failed for the files inside, and that was logged.
        let _ = fs::set_permissions(path, permissions);
    }
    Ok(())
}

fn is_ours(name: &str) -> bool {
    let shard = name.strip_prefix("shard-").and_then(|rest| rest.split('.').next());
    shard.is_some_and(|number| number.parse::<u32>().is_ok())
        || [FORMAT_FILE, FORMAT_TEMPORARY, LOCK_FILE, "history", "history.damaged"].contains(&name)
}

/// The directory's format, if it has one yet. Writes nothing.
fn check_format(path: &Path) -> Result<Option<u32>> {
    let name = path.join(FORMAT_FILE);
    let text = match fs::read(&name) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(failed(path)(cause)),
        Err(_) if !path.join("shard-0").exists() => return Ok(None),
        read => String::from_utf8_lossy(&read.unwrap_or_default()).into_owned(),
    };
    match text.trim_end().strip_prefix(FORMAT_PREFIX).and_then(|rest| rest.parse().ok()) {
        known @ Some(1..=LATEST_FORMAT) => Ok(known),
        Some(newer @ 1..) => Err(Error::Refused(format!(
            "{} has data format {newer}, and this keylane reads up to {LATEST_FORMAT}: use a newer keylane",
            path.display()
        ))),
        _ => Err(Error::Refused(format!(
            "{} is missing or unreadable: if this is a Keylane data directory, it should hold the \
             line \"{FORMAT_PREFIX}{FORMAT}\"",
            name.display()
        ))),
    }
}

fn write_format(path: &Path, format: u32) -> io::Result<()> {
    let temporary = path.join(FORMAT_TEMPORARY);
    let mut file =
        permissions::file_options().write(true).create(true).truncate(true).open(&temporary)?;
    file.write_all(format!("{FORMAT_PREFIX}{format}\n").as_bytes())?;
    file.sync_all()?;
    fs::rename(temporary, path.join(FORMAT_FILE))?;
    sync(path)?;
    // The directory and its parents may be new too, so sync them. A parent that cannot be opened was not created by
    // this process.
    let parents = path.canonicalize()?;
    parents.ancestors().skip(1).for_each(|parent| drop(sync(parent)));
    Ok(())
}

fn sync(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

fn failed(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(path.display().to_string(), cause)
}
