//! The store keeps what it reported durable, and gives back only what it was given.

use std::collections::BTreeMap;
use std::io::Read;
use std::time::{Duration, Instant};

use bytes::Bytes;
use keylane_core::disk_room::DiskRoom;
use keylane_storage::simulated::SimulatedDisk;
use keylane_storage::{
    Batch, BodiesBuilder, Checkpoint, Directory, Entry, Error, LogId, Options, Payload, Purpose,
    Storage, Store,
};

const SEGMENT: u64 = 4096;

fn options() -> Options {
    Options { segment_bytes: SEGMENT, tail_bytes: 1000, salt: 7 }
}

fn open(disk: &SimulatedDisk) -> Result<Store, Error> {
    Store::open(disk.mount(), options())
}

fn body(id: u64) -> Bytes {
    format!("<{id}>").repeat(id as usize % 7 * 3).into()
}

fn entry(index: u64, term: u64, ids: std::ops::Range<u64>) -> Entry {
    let mut bodies = BodiesBuilder::default();
    ids.clone().for_each(|id| _ = bodies.push(|out| out.extend(body(id))));
    let bodies = if ids.is_empty() { Vec::new() } else { vec![bodies.finish()] };
    let batch = Batch { first_id: ids.start, records: format!("entry {index}").into(), bodies };
    Entry { id: LogId { index, term }, payload: Payload::Batch(batch) }
}

/// Appends and flushes entries of ten bodies each: entry 3 has the ids 30 to 39.
fn fill(store: &Store, indexes: std::ops::Range<u64>) {
    for index in indexes {
        store.append(vec![entry(index, 1, index * 10..index * 10 + 10)]).unwrap();
        store.flush().unwrap();
        store.write_zeros();
    }
}

fn checkpoint(store: &Store, last: LogId, live: &[u64]) -> Result<(), Error> {
    store.checkpoint(Checkpoint { last, meta: "meta".into() }, |out, name| {
        live.iter().for_each(|id| name(*id, body(*id).len() as u32));
        out.write_all(&serde_json::to_vec(live)?)
    })?;
    store.purge(last)
}

fn live_in_checkpoint(store: &Store) -> Result<Vec<u64>, String> {
    let Some((_, mut state)) = store.read_checkpoint().map_err(|it| it.to_string())? else {
        return Ok(Vec::new());
    };
    let mut bytes = Vec::new();
    state.read_to_end(&mut bytes).map_err(|it| it.to_string())?;
    Ok(serde_json::from_slice(&bytes).unwrap())
}

fn assert_bodies(store: &Store, ids: &[u64]) {
    assert_eq!(store.bodies(ids), ids.iter().map(|id| Ok(body(*id))).collect::<Vec<_>>());
}

/// Simulates a replica that appends, truncates, votes, checkpoints and installs snapshots, and may crash at any
/// point.
struct Model {
    random: fastrand::Rng,
    log: BTreeMap<u64, Entry>,
    /// Entries before this one were reported durable.
    synced: u64,
    /// Entries before this one are in a checkpoint that may have taken effect.
    fixed: u64,
    /// The bodies that are still live.
    live: Vec<u64>,
    votes: std::ops::RangeInclusive<u64>,
}

impl Model {
    fn ids(entry: &Entry) -> std::ops::Range<u64> {
        let Payload::Batch(batch) = &entry.payload else { unreachable!() };
        batch.first_id..batch.first_id + batch.body_count()
    }

    fn cut(&mut self, first: u64) {
        self.log.split_off(&first);
        let end = self.log.values().last().map_or(0, |last| Self::ids(last).end);
        self.live.retain(|id| *id < end);
    }

    fn step(&mut self, store: &Store) -> Result<(), Error> {
        let next = self.log.len() as u64;
        match self.random.u8(..20) {
            0..10 => {
                let after = self.log.values().last().map_or(0, |last| Self::ids(last).end);
                let first = after + self.random.u64(..3) * self.random.u64(..400);
                let count = [0, 1, 1, 5, 70][self.random.usize(..5)];
                let entry = entry(next, *self.votes.end(), first..first + count);
                self.live.extend(Self::ids(&entry));
                self.log.insert(next, entry.clone());
                store.append(vec![entry])?;
            }
            10..14 => {
                store.set_expects_reads(self.random.bool());
                store.flush()?;
                self.synced = next;
                store.write_zeros();
                store.write_watermark();
            }
            14 => {
                let first = self.random.u64(self.fixed..=next);
                self.synced = self.synced.min(first);
                store.truncate_after(first.checked_sub(1))?;
                self.cut(first);
            }
            15 => {
                let vote = self.votes.end() + 1;
                self.votes = *self.votes.start()..=vote;
                store.save_vote(vote.to_string().into())?;
                self.votes = vote..=vote;
            }
            16 if self.fixed < next => {
                let last = &self.log[&self.random.u64(self.fixed..next)];
                let (end, mut live) = (Self::ids(last).end, self.live.clone());
                live.retain(|id| *id >= end || self.random.u8(..3) == 0);
                (self.fixed, self.live) = (last.id.index + 1, live);
                let kept = self.live.partition_point(|id| *id < end);
                checkpoint(store, last.id, &self.live[..kept])?;
            }
            17 => store.tick()?,
            _ => while store.compact()? && self.random.u8(..8) > 0 {},
        }
        Ok(())
    }

    fn check(&self, store: &Store) {
        let first = store.purged().map_or(0, |purged| purged.index + 1);
        let expected: Vec<_> = self.log.range(first..).map(|(_, entry)| entry.clone()).collect();
        assert_eq!(store.entries(0..u64::MAX, usize::MAX, Purpose::Send).unwrap(), expected);
        assert_eq!(store.last(), self.log.values().last().map(|last| last.id));
        assert!(expected.iter().all(|entry| store.log_id(entry.id.index) == Some(entry.id)));
        assert_bodies(store, &self.live);
        assert_bodies(store, &live_in_checkpoint(store).unwrap());
    }

    fn recover(&mut self, store: &Store) {
        let next = store.last().map_or(0, |last| last.index + 1);
        assert!(next >= self.synced, "entries {next}..{} were durable", self.synced);
        self.cut(next);
        (self.synced, self.fixed) = (next, self.fixed.min(next));
        let vote = store.vote().map_or(0, |vote| str::from_utf8(&vote).unwrap().parse().unwrap());
        assert!(self.votes.contains(&vote));
        self.votes = vote..=*self.votes.end();
        self.check(store);
    }
}

#[test]
fn whatever_was_durable_survives_a_crash_anywhere() {
    for seed in 0..150 {
        println!("seed {seed}");
        let disk = SimulatedDisk::new(seed, 1 << 30);
        let mut random = fastrand::Rng::with_seed(seed);
        let (log, live) = Default::default();
        let mut model =
            Model { random: random.fork(), log, synced: 0, fixed: 0, live, votes: 0..=0 };
        for _ in 0..8 {
            disk.kill_after(random.bool().then(|| random.u64(..12)));
            disk.fail_sync_after(None);
            let process = disk.process();
            let store = open(&disk);
            if disk.process() == process {
                let store = store.unwrap();
                disk.kill_after(None);
                model.recover(&store);
                match random.u8(..4) {
                    0 => disk.fail_sync_after(Some(random.u64(..40))),
                    _ => disk.kill_after(Some(random.u64(..120))),
                }
                if (0..60).all(|_| model.step(&store).is_ok()) && disk.process() == process {
                    model.check(&store);
                }
                disk.kill();
            }
            if random.u8(..3) > 0 {
                disk.lose_power();
            }
        }
    }
}

#[test]
fn a_flipped_bit_anywhere_is_reported_or_harmless() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    let store = open(&disk).unwrap();
    let kept: Vec<_> = (0..200).step_by(9).collect();
    fill(&store, 0..20);
    checkpoint(&store, store.last().unwrap(), &kept).unwrap();
    while store.compact().unwrap() {}
    fill(&store, 20..32);
    store.tick().unwrap();
    let (ids, log) = (
        [kept, (200..320).collect()].concat(),
        store.entries(0..99, 1 << 20, Purpose::Send).unwrap(),
    );

    let mut reported = 0;
    for (name, size) in
        disk.files().into_iter().filter(|(name, _)| name.ends_with(char::is_numeric))
    {
        for offset in (0..size).step_by(5) {
            disk.flip_bit(&name, offset, (offset % 8) as u8);
            let read = || -> Result<(), String> {
                let store = open(&disk).map_err(|it| it.to_string())?;
                let bodies = store.bodies(&ids);
                for (id, read) in ids.iter().zip(&bodies) {
                    assert!(read.as_ref().is_ok_and(|it| *it == body(*id)) || read.is_err());
                }
                assert_eq!(
                    store.entries(0..99, 1 << 20, Purpose::Send).map_err(|it| it.to_string())?,
                    log
                );
                assert_eq!(live_in_checkpoint(&store)?.len(), 23);
                bodies.into_iter().try_for_each(|it| it.map(drop).map_err(|it| it.to_string()))
            };
            if let Err(error) = read() {
                assert!(error.contains(&format!("{name} is damaged at offset")), "{error}");
                reported += 1;
            }
            disk.flip_bit(&name, offset, (offset % 8) as u8);
        }
    }
    assert!(reported > 1000, "{reported}");
}

#[test]
fn a_later_entry_shows_damage_even_without_the_mark() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    fill(&open(&disk).unwrap(), 0..3);
    disk.flip_bit("log-0000000001", 100, 0);
    let Err(Error::Damaged(damage)) = open(&disk).map(drop) else { panic!("the log was cut") };
    assert!(damage.what.contains("entry 0 had been synced"), "{damage}");
}

#[test]
fn damage_to_a_purged_entry_is_not_taken_for_a_torn_tail() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    let store = open(&disk).unwrap();
    store.append(vec![entry(0, 1, 1..2)]).unwrap();
    // The second checkpoint records the purge that followed the first.
    (0..2).for_each(|_| checkpoint(&store, store.last().unwrap(), &[1]).unwrap());
    disk.flip_bit("log-0000000001", 5, 0);
    assert!(matches!(open(&disk), Err(Error::Damaged(_))));
}

#[test]
fn a_missing_file_is_damage() {
    for lost in ["log-0000000001", "log-0000000002", "log-0000000004", "manifest"] {
        let disk = SimulatedDisk::new(1, 1 << 30);
        let store = open(&disk).unwrap();
        fill(&store, 0..28);
        store.tick().unwrap();
        assert_eq!(store.usage().data_files, 4);
        disk.mount().remove(lost).unwrap();
        assert!(matches!(open(&disk), Err(Error::Damaged(_))), "{lost}");
    }
}

#[test]
fn nothing_is_durable_after_a_failed_sync() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    let store = open(&disk).unwrap();
    store.append(vec![entry(0, 1, 0..1)]).unwrap();
    disk.fail_sync_after(Some(0));
    for result in [store.flush(), store.flush(), store.append(vec![entry(1, 1, 1..2)])] {
        assert!(matches!(result, Err(Error::Stopped(why)) if why.contains("log-0000000001")));
    }
}

#[test]
fn disk_use_follows_live_data_past_a_held_event() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    let store = open(&disk).unwrap();
    let mut held = Vec::new();
    for index in 0..2000 {
        fill(&store, index..index + 1);
        held.extend((index % 10 == 0).then_some(index * 10 + 3));
        let live = held.iter().map(|id| body(*id).len() as u64).sum::<u64>();
        store.tick().unwrap();
        if store.checkpoint_due(live) {
            checkpoint(&store, store.last().unwrap(), &held).unwrap();
        }
        while store.compact().unwrap() {}
        assert!(store.usage().data_bytes <= 2 * live + 5 * SEGMENT, "{:?}", store.usage());
    }
    assert_bodies(&open(&disk).unwrap(), &held);
}

#[test]
fn a_busy_store_does_not_copy_the_last_events_of_a_segment() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    let store = open(&disk).unwrap();
    let has_pack = || disk.files().iter().any(|(name, _)| name.starts_with("pack"));
    for round in 1..=5 {
        fill(&store, round * 28 - 28..round * 28 - 1);
        let last = store.last().unwrap();
        fill(&store, last.index + 1..last.index + 2);
        // Only the newest closed segment still has live events.
        let live = Vec::from_iter((last.index - 8) * 10..(last.index - 7) * 10);
        checkpoint(&store, last, &live).unwrap();
        while store.compact().unwrap() {}
        assert!(!has_pack(), "round {round}");
    }
    while !store.is_idle() {
        store.tick().unwrap();
    }
    while store.compact().unwrap() {}
    assert!(has_pack());
}

#[test]
fn a_small_flush_does_not_wait_for_the_file_to_grow() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    let store = Store::open(disk.mount(), Options::default()).unwrap();
    fill(&store, 0..10);
    for index in 10..1000 {
        let before = disk.files();
        store.append(vec![entry(index, 1, index * 10..index * 10 + 10)]).unwrap();
        store.flush().unwrap();
        assert_eq!(disk.files(), before, "entry {index}");
        store.write_zeros();
    }
    let (_, size) = disk.files().into_iter().find(|(name, _)| name.starts_with("log")).unwrap();
    assert!(size <= store.usage().data_bytes + (96 << 10));
}

#[test]
fn the_index_takes_under_a_byte_for_each_event() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    let store = Store::open(disk.mount(), Options::default()).unwrap();
    store.append((0..5000).map(|index| entry(index, 1, index..index + 1)).collect()).unwrap();
    store.flush().unwrap();
    assert!(store.usage().index_bytes < 5000);
    assert_bodies(&store, &[4999, 17, 17, 0]);
}

#[test]
fn a_snapshot_carries_the_checkpoint_and_its_bodies() {
    let leader = open(&SimulatedDisk::new(1, 1 << 30)).unwrap();
    let live: Vec<_> = (0..400).step_by(2).collect();
    fill(&leader, 0..45);
    checkpoint(&leader, LogId { index: 39, term: 1 }, &live).unwrap();
    let export = leader.export().unwrap().unwrap();
    checkpoint(&leader, LogId { index: 44, term: 1 }, &[]).unwrap();
    while leader.compact().unwrap() {}
    let chunks: Vec<_> = export.map(Result::unwrap).collect();

    // One follower is behind, and one has the snapshot's last entry and more.
    for (held, last) in [(5, 39), (42, 41)] {
        let disk = SimulatedDisk::new(2, 1 << 30);
        let follower = open(&disk).unwrap();
        fill(&follower, 0..held);
        let import = |chunks: &[Bytes]| {
            let mut import = follower.import()?;
            chunks.iter().try_for_each(|chunk| import.push(chunk.clone()))?;
            follower.install(import)
        };
        let files = disk.files();
        assert!(import(&chunks[..chunks.len() - 1]).is_err());
        assert!(import(&[&chunks[..2], &chunks[3..]].concat()).is_err());
        assert_eq!(disk.files(), files);
        assert_eq!(import(&chunks).unwrap().meta, "meta");
        disk.lose_power();
        let follower = open(&disk).unwrap();
        assert_eq!(follower.last().unwrap().index, last);
        assert_eq!(live_in_checkpoint(&follower).unwrap(), live);
        assert_bodies(&follower, &live);
    }
}

#[tokio::test]
async fn real_files_keep_what_was_flushed() {
    let path = tempfile::tempdir().unwrap();
    let open = || Storage::open(Directory::open(path.path())?.shard(0)?, options());
    let storage = open().unwrap();
    let (flushed, mut flushes) = tokio::sync::mpsc::unbounded_channel();
    let log: Vec<_> = (0..500).map(|index| entry(index, 1, index..index + 1)).collect();
    for (index, entry) in log.iter().enumerate() {
        let flushed = flushed.clone();
        let report = move |result| flushed.send((index, result)).unwrap();
        storage.append(vec![entry.clone()], report).await.unwrap();
    }
    for index in 0..500 {
        assert_eq!(flushes.recv().await, Some((index, Ok(()))));
    }
    assert!(open().err().unwrap().to_string().contains("in use by another keylane process"));
    drop(storage);
    assert_eq!(open().unwrap().entries(0..500, usize::MAX, Purpose::Send).await.unwrap(), log);
}

#[tokio::test]
async fn the_watermark_covers_an_entry_before_its_flush_is_reported() {
    let path = tempfile::tempdir().unwrap();
    let storage =
        Storage::open(Directory::open(path.path()).unwrap().shard(0).unwrap(), options()).unwrap();
    for index in 0..20 {
        let ((report, reported), mark) =
            (tokio::sync::oneshot::channel(), path.path().join("shard-0/mark"));
        let read_mark = move |_| report.send(std::fs::read(mark).unwrap()).unwrap();
        storage.append(vec![entry(index, 1, index..index + 1)], read_mark).await.unwrap();
        assert_eq!(reported.await.unwrap().first_chunk(), Some(&(index + 1).to_le_bytes()));
    }
}

#[test]
fn real_files_are_read_as_written_with_and_without_the_page_cache() {
    let path = tempfile::tempdir().unwrap();
    let options = Options { segment_bytes: 8 << 20, tail_bytes: 0, salt: 7 };
    let open = || Store::open(Directory::open(path.path())?.shard(0)?, options.clone());
    let (mut store, mut log, mut next_id) = (open().unwrap(), Vec::new(), 0);
    for index in 0..40 {
        // The largest entries take more than one write.
        let ids = next_id..next_id + [1, 1, 40, 1, 900, 1, 1, 1, 1, 30_000][index as usize % 10];
        next_id = ids.end;
        log.push(entry(index, 1, ids.clone()));
        store.set_expects_reads(index % 7 < 2);
        store.append(log[index as usize..].to_vec()).unwrap();
        store.flush().unwrap();
        store.write_zeros();
        // This read leaves the last block in the page cache, where the next write must not leave it stale.
        assert_bodies(&store, &[ids.start, ids.end - 1]);
        if index % 13 == 12 {
            drop(store);
            store = open().unwrap();
        }
    }
    assert_eq!(store.entries(0..40, usize::MAX, Purpose::Send).unwrap(), log);
}

fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Storage that has a checkpoint of three segments, and whose threads have gone to sleep.
fn sleeping_storage(disk: &SimulatedDisk) -> Storage {
    let storage = Storage::open(disk.mount(), options()).unwrap();
    fill(&storage, 0..20);
    let checkpoint = Checkpoint { last: storage.last().unwrap(), meta: Bytes::new() };
    Store::checkpoint(&storage, checkpoint, |_, _| Ok(())).unwrap();
    wait_until("it sleeps", || storage.is_sleeping());
    storage
}

#[test]
fn sleeping_storage_notices_a_full_disk_before_it_takes_a_push() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    let storage = sleeping_storage(&disk);
    disk.leave_free(Some(0));
    assert_eq!(storage.room(), DiskRoom::NONE);
    disk.leave_free(None);
    wait_until("it has room again", || !storage.is_full());
}

#[tokio::test]
async fn sleeping_storage_wakes_for_a_purge_and_for_an_append() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    let storage = sleeping_storage(&disk);
    storage.purge(storage.last().unwrap()).await.unwrap();
    wait_until("the segments are deleted", || storage.usage().data_files == 1);
    wait_until("it sleeps again", || storage.is_sleeping());
    storage.append(vec![entry(20, 1, 200..201)], drop).await.unwrap();
    disk.leave_free(Some(SEGMENT));
    wait_until("a tick finds the disk full", || storage.is_full());
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let path = tempfile::tempdir().unwrap();
    std::fs::write(path.path().join("format"), "keylane data format 99\n").unwrap();
    assert!(Directory::open(path.path()).unwrap_err().to_string().contains("use a newer keylane"));
    assert_eq!(std::fs::read_dir(path.path()).unwrap().count(), 1);
}

#[test]
fn a_disk_that_fills_between_two_ticks_keeps_room_for_the_ballast() {
    let disk = SimulatedDisk::new(1, 32 * SEGMENT);
    let store = open(&disk).unwrap();
    store.tick().unwrap();
    (0..).take_while(|_| !store.is_full()).for_each(|index| fill(&store, index..index + 1));
    let used: u64 = disk.files().iter().map(|(_, size)| size).sum();
    // The reserve and the ballast are three segments each, of which the last segment's zeros may take one.
    assert!((20 * SEGMENT..=27 * SEGMENT).contains(&used), "{used}");
}
