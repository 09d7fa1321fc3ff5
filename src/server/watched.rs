//! A value that is loaded from files, and reloaded when they change.
//!
//! The files are polled and their contents compared. Unlike timestamps or file system events, that works alike for an
//! edited file, a renamed file and a mounted secret. If the new contents are invalid, the old value stays in use.

use std::{fs::File, io::Read, path::PathBuf, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use keylane_core::limits;

use super::Error;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A value that can be loaded from files.
pub(super) trait FromFiles: Sized + Send + Sync + 'static {
    /// What to call it in messages, such as "the tokens".
    const WHAT: &str;

    /// Makes the value that takes the place of `old`. An error must not quote the files.
    fn from_files(files: &[Loaded], old: Option<&Self>) -> Result<Self, String>;
}

#[derive(Clone, PartialEq)]
pub(super) struct Loaded {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

pub(super) struct Watched<T> {
    value: ArcSwap<T>,
    first: Vec<Loaded>,
}

impl<T: FromFiles> Watched<T> {
    pub fn load(paths: Vec<PathBuf>) -> Result<Arc<Self>, Error> {
        let refuse = |cause| Error::Config(format!("cannot load {}: {cause}", T::WHAT));
        let first = read(paths).map_err(refuse)?;
        let value = ArcSwap::from_pointee(T::from_files(&first, None).map_err(refuse)?);
        Ok(Arc::new(Self { value, first }))
    }

    pub fn get(&self) -> Arc<T> {
        self.value.load_full()
    }

    /// Reloads the value whenever the files change, until the future is dropped.
    pub async fn follow(self: Arc<Self>) {
        let mut loaded = Ok(self.first.clone());
        let mut previous = loaded.clone();
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let paths = self.first.iter().map(|file| file.path.clone()).collect();
            let Ok(now) = tokio::task::spawn_blocking(|| read(paths)).await else { return };
            // A file may be half written, so a change counts only once two reads in a row agree.
            if now == previous && now != loaded {
                match now.clone().and_then(|files| T::from_files(&files, Some(&self.get()))) {
                    Ok(value) => {
                        self.value.store(Arc::new(value));
                        tracing::info!("reloaded {}", T::WHAT);
                    }
                    Err(cause) => tracing::error!("keeping {} as before: {cause}", T::WHAT),
                }
                loaded = now.clone();
            }
            previous = now;
        }
    }
}

fn read(paths: Vec<PathBuf>) -> Result<Vec<Loaded>, String> {
    paths.into_iter().map(Loaded::read).collect()
}

impl Loaded {
    fn read(path: PathBuf) -> Result<Self, String> {
        let limit = limits::SETTINGS_FILE_BYTES;
        let mut bytes = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| format!("{}: {cause}", path.display()))?;
        if bytes.len() > limit {
            return Err(format!("{} is larger than {} MiB", path.display(), limit / limits::MIB));
        }
        Ok(Self { path, bytes })
    }
}
