//! An in-memory disk for tests. It gives only the guarantees of [`Disk`], and its faults are chosen by a seed.
//!
//! At a power loss, each unsynced sector ends up old, new or partly new. Each file has one of the sizes that it had
//! since its last sync, and each unsynced directory change is kept or lost. As on Linux, a failed sync marks the
//! sectors as clean: they can be read, but will never be written. A direct write must be aligned, and is no more
//! durable than any other, because the device has a cache too.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, IoSlice};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

use crate::{Disk, DiskFile, Space};

const SECTOR: usize = 128;

/// The handle through which a test mounts the disk and injects faults.
#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<Machine>>);

struct Machine {
    random: fastrand::Rng,
    inodes: BTreeMap<u64, Inode>,
    next_inode: u64,
    names: BTreeMap<String, u64>,
    durable_names: BTreeMap<String, u64>,
    /// Directory changes since the last sync. Each is atomic.
    renamings: Vec<Vec<(String, Option<u64>)>>,
    capacity: u64,
    /// Space that other programs use.
    foreign: u64,
    /// Identifies the current process. The handles of earlier ones fail.
    process: u64,
    changes_until_kill: Option<u64>,
    syncs_until_failure: Option<u64>,
    failed_syncs: u64,
}

#[derive(Default)]
struct Inode {
    bytes: Vec<u8>,
    durable: Vec<u8>,
    dirty: BTreeSet<usize>,
    /// Since the last sync.
    sizes: Vec<usize>,
}

impl SimulatedDisk {
    pub fn new(seed: u64, capacity: u64) -> Self {
        Self(Arc::new(Mutex::new(Machine {
            random: fastrand::Rng::with_seed(seed),
            inodes: BTreeMap::new(),
            next_inode: 0,
            names: BTreeMap::new(),
            durable_names: BTreeMap::new(),
            renamings: Vec::new(),
            capacity,
            foreign: 0,
            process: 0,
            changes_until_kill: None,
            syncs_until_failure: None,
            failed_syncs: 0,
        })))
    }

    /// The disk as the present process sees it.
    pub fn mount(&self) -> Arc<dyn Disk> {
        Arc::new(Handle::new(&self.0, self.process(), 0))
    }

    /// Ends the process. What it wrote stays in the cache, synced or not.
    pub fn kill(&self) {
        self.0.lock().kill();
    }

    pub fn lose_power(&self) {
        let machine = &mut *self.0.lock();
        machine.kill();
        let kept = [0.0, 0.5, 0.9, 1.0][machine.random.usize(..4)];
        for renaming in std::mem::take(&mut machine.renamings) {
            if machine.random.bool() {
                rename(&mut machine.durable_names, &renaming);
            }
        }
        machine.names = machine.durable_names.clone();
        machine.inodes.retain(|inode, _| machine.names.values().any(|named| named == inode));
        machine.inodes.values_mut().for_each(|inode| inode.lose_power(&mut machine.random, kept));
    }

    /// Kills the process after this many more changes to the disk.
    pub fn kill_after(&self, changes: Option<u64>) {
        self.0.lock().changes_until_kill = changes;
    }

    /// Makes one sync fail, after this many more have succeeded.
    pub fn fail_sync_after(&self, syncs: Option<u64>) {
        self.0.lock().syncs_until_failure = syncs;
    }

    pub fn failed_syncs(&self) -> u64 {
        self.0.lock().failed_syncs
    }

    /// How many times the process has been killed.
    pub fn process(&self) -> u64 {
        self.0.lock().process
    }

    /// Simulates other programs using all but `free` bytes. `None` frees that space again.
    pub fn leave_free(&self, free: Option<u64>) {
        let mut machine = self.0.lock();
        machine.foreign = 0;
        machine.foreign = free.map_or(0, |free| machine.free().saturating_sub(free));
    }

    /// Each file's name and size.
    pub fn files(&self) -> Vec<(String, u64)> {
        let machine = self.0.lock();
        let size = |inode| machine.inodes[inode].bytes.len() as u64;
        machine.names.iter().map(|(name, inode)| (name.clone(), size(inode))).collect()
    }

    /// Does nothing if the file or the byte is gone.
    pub fn flip_bit(&self, name: &str, offset: u64, bit: u8) {
        let mut machine = self.0.lock();
        let Ok(inode) = machine.named(name) else { return };
        let inode = machine.inode(inode);
        for bytes in [&mut inode.bytes, &mut inode.durable] {
            bytes.get_mut(offset as usize).into_iter().for_each(|byte| *byte ^= 1 << bit);
        }
    }
}

impl Machine {
    fn kill(&mut self) {
        self.process += 1;
        self.changes_until_kill = None;
    }

    fn free(&self) -> u64 {
        let used: usize = self.names.values().map(|inode| self.inodes[inode].bytes.len()).sum();
        self.capacity.saturating_sub(self.foreign + used as u64)
    }

    fn rename(&mut self, renaming: Vec<(String, Option<u64>)>) {
        rename(&mut self.names, &renaming);
        self.renamings.push(renaming);
    }

    fn named(&self, name: &str) -> io::Result<u64> {
        self.names.get(name).copied().ok_or(ErrorKind::NotFound.into())
    }

    fn inode(&mut self, inode: u64) -> &mut Inode {
        self.inodes.get_mut(&inode).expect("files last as long as the process")
    }

    fn sync(&mut self) -> io::Result<()> {
        if count_down(&mut self.syncs_until_failure) {
            self.failed_syncs += 1;
            return Err(io::Error::other("simulated I/O error"));
        }
        Ok(())
    }
}

fn count_down(counter: &mut Option<u64>) -> bool {
    let due = *counter == Some(0);
    *counter = counter.and_then(|left| left.checked_sub(1));
    due
}

fn rename(names: &mut BTreeMap<String, u64>, renaming: &[(String, Option<u64>)]) {
    for (name, inode) in renaming {
        match inode {
            Some(inode) => names.insert(name.clone(), *inode),
            None => names.remove(name),
        };
    }
}

impl Inode {
    fn resize(&mut self, size: usize) {
        let (low, high) = (size.min(self.bytes.len()), size.max(self.bytes.len()));
        if low < high {
            self.dirty.extend(low / SECTOR..high.div_ceil(SECTOR));
            self.bytes.resize(size, 0);
            self.sizes.push(size);
        }
    }

    /// Makes the first `bytes` of a sector durable.
    fn persist(&mut self, sector: usize, bytes: usize) {
        let end = (sector * SECTOR + bytes).min(self.bytes.len()).min(self.durable.len());
        let range = (sector * SECTOR).min(end)..end;
        self.durable[range.clone()].copy_from_slice(&self.bytes[range]);
    }

    fn lose_power(&mut self, random: &mut fastrand::Rng, kept: f64) {
        self.sizes.push(self.durable.len());
        self.durable.resize(self.sizes[random.usize(..self.sizes.len())], 0);
        self.sizes.clear();
        for sector in std::mem::take(&mut self.dirty) {
            if random.f64() < kept {
                let torn = random.u8(..16) == 0;
                self.persist(sector, if torn { random.usize(..SECTOR) } else { SECTOR });
            }
        }
        self.bytes.clone_from(&self.durable);
    }
}

/// The directory, or a file in it.
struct Handle {
    machine: Arc<Mutex<Machine>>,
    process: u64,
    inode: u64,
    is_direct: AtomicBool,
}

impl Handle {
    fn new(machine: &Arc<Mutex<Machine>>, process: u64, inode: u64) -> Self {
        Self { machine: machine.clone(), process, inode, is_direct: false.into() }
    }

    fn assert_aligned(&self, offset: u64, bytes: &[u8]) {
        let numbers = [offset as usize, bytes.as_ptr().addr(), bytes.len()];
        let is_aligned = numbers.iter().all(|number| number.is_multiple_of(SECTOR));
        assert!(is_aligned || !self.is_direct.load(Relaxed), "direct I/O must be aligned");
    }

    fn look(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let machine = self.machine.lock();
        let alive = machine.process == self.process;
        alive.then_some(machine).ok_or_else(|| io::Error::other("the simulated process has ended"))
    }

    fn change(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let mut machine = self.look()?;
        if count_down(&mut machine.changes_until_kill) {
            machine.kill();
        }
        drop(machine);
        self.look()
    }

    fn file(&self, inode: u64) -> Box<dyn DiskFile> {
        Box::new(Self::new(&self.machine, self.process, inode))
    }
}

impl Disk for Handle {
    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        let mut machine = self.change()?;
        if let Ok(inode) = machine.named(name) {
            machine.inode(inode).resize(0);
            return Ok(self.file(inode));
        }
        if machine.free() == 0 {
            return Err(ErrorKind::StorageFull.into());
        }
        machine.next_inode += 1;
        let inode = machine.next_inode;
        machine.inodes.insert(inode, Inode::default());
        machine.rename(vec![(name.into(), Some(inode))]);
        Ok(self.file(inode))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(self.file(self.look()?.named(name)?))
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.look()?.names.keys().cloned().collect())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut machine = self.change()?;
        let inode = machine.named(from)?;
        machine.rename(vec![(from.into(), None), (to.into(), Some(inode))]);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut machine = self.change()?;
        machine.named(name)?;
        machine.rename(vec![(name.into(), None)]);
        Ok(())
    }

    fn sync_directory(&self) -> io::Result<()> {
        let mut machine = self.change()?;
        machine.sync()?;
        machine.renamings.clear();
        machine.durable_names = machine.names.clone();
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        let machine = self.look()?;
        Ok(Space { free: machine.free(), total: machine.capacity })
    }

    fn path(&self, name: &str) -> String {
        name.into()
    }
}

impl DiskFile for Handle {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.assert_aligned(offset, buffer);
        let mut machine = self.look()?;
        let range = offset as usize..offset as usize + buffer.len();
        let bytes = machine.inode(self.inode).bytes.get(range).ok_or(ErrorKind::UnexpectedEof)?;
        buffer.copy_from_slice(bytes);
        Ok(())
    }

    fn write(&self, offset: u64, parts: &mut [IoSlice<'_>]) -> io::Result<()> {
        parts.iter().for_each(|part| self.assert_aligned(offset, part));
        let mut machine = self.change()?;
        let mut bytes = Vec::new();
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        let (start, free) = (offset as usize, machine.free() as usize);
        let inode = machine.inode(self.inode);
        let end = (start + bytes.len()).min(inode.bytes.len() + free).max(start);
        if end > start {
            inode.resize(end.max(inode.bytes.len()));
            inode.bytes[start..end].copy_from_slice(&bytes[..end - start]);
            inode.dirty.extend(start / SECTOR..end.div_ceil(SECTOR));
        }
        if end - start < bytes.len() { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.look()?.inode(self.inode).bytes.len() as u64)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.change()?.inode(self.inode).resize(size as usize);
        Ok(())
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        if size > self.size()? + self.look()?.free() {
            return Err(ErrorKind::StorageFull.into());
        }
        self.truncate(size)
    }

    fn sync(&self) -> io::Result<()> {
        let mut machine = self.change()?;
        let synced = machine.sync();
        let inode = machine.inode(self.inode);
        let dirty = std::mem::take(&mut inode.dirty);
        synced?;
        // Truncated bytes are gone, even if the file has grown again.
        inode.durable.truncate(inode.sizes.drain(..).min().unwrap_or(usize::MAX));
        inode.durable.resize(inode.bytes.len(), 0);
        dirty.into_iter().for_each(|sector| inode.persist(sector, SECTOR));
        Ok(())
    }

    fn set_direct(&self, direct: bool) {
        self.is_direct.store(direct, Relaxed);
    }

    fn block_bytes(&self) -> u64 {
        SECTOR as u64
    }
}
