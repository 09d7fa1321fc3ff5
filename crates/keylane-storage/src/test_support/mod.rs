//! What only tests and benchmarks use: a simulated disk, storage without threads, and a store's sizes.

pub mod simulated;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use crate::threaded::{Flushed, Job, Message, Threads};
use crate::{Disk, Options, Result, Storage, Store};

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Segments and packs.
    pub data_bytes: u64,
    pub data_files: u64,
    pub checkpoint_bytes: u64,
    /// The memory that the indexes use.
    pub index_bytes: u64,
}

impl Store {
    pub fn usage(&self) -> Usage {
        let layout = &self.state().layout;
        let blocks = layout.data_files().map(|file| size_of_val(&file.index.blocks[..]) as u64);
        Usage {
            data_bytes: layout.data_bytes(),
            data_files: layout.data_files().count() as u64,
            checkpoint_bytes: layout.checkpoint_bytes(),
            index_bytes: blocks.sum(),
        }
    }
}

impl Storage {
    /// Whether the periodic work has stopped, or is running for the last time.
    pub fn is_sleeping(&self) -> bool {
        self.0.maintenance_sleeps.load(SeqCst)
    }

    /// Opens a store without threads, for tests with a simulated clock. Each call of the returned closure runs the
    /// waiting work. If its argument is true, it also runs the periodic work.
    pub fn without_threads(
        disk: Arc<dyn Disk>,
        options: Options,
    ) -> Result<(Self, impl FnMut(bool) + Send)> {
        let store = Store::open(disk, options)?;
        let (writer, flushes) = mpsc::channel::<Message<Flushed>>();
        let (readers, jobs) = crossbeam_channel::unbounded::<Message<Job>>();
        let (maintenance, written, handles) = (readers.clone(), Arc::default(), Mutex::default());
        let threads = Threads {
            store: store.clone(),
            written,
            maintenance_sleeps: Arc::default(),
            writer,
            readers,
            maintenance,
            handles,
        };
        let work = move |timer| {
            jobs.try_iter().flatten().for_each(|job| job(&store));
            let group: Vec<_> = flushes.try_iter().flatten().collect();
            if !group.is_empty() {
                let result = store.flush();
                group.into_iter().for_each(|flushed| flushed(result.clone()));
                store.write_zeros();
                store.write_watermark();
            }
            if timer {
                let _ = store.tick().and_then(|()| store.compact());
            }
        };
        Ok((Self(Arc::new(threads)), work))
    }
}
