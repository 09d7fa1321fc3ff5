//! The store alone, on real files: appending, one small commit, reading by id, and recovery. Each is
//! set beside a plain file from the same run.
//!
//! `cargo bench -p keylane-storage -- [EVENTS]` works under `$TMPDIR`, which must be on the disk to measure.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use keylane_storage::{
    Batch, Bodies, BodiesBuilder, Checkpoint, Directory, Entry, LogId, Options, Payload, Storage,
};

const EVENT_BYTES: usize = 128;
const BATCH_EVENTS: u64 = 1000;
const COMMITS: u64 = 2000;

fn bodies(count: u64) -> Bodies {
    let mut bodies = BodiesBuilder::default();
    (0..count).for_each(|_| _ = bodies.push(|body| body.extend([7; EVENT_BYTES])));
    bodies.finish()
}

fn open(path: &Path) -> Storage {
    Storage::open(Directory::open(path).unwrap().shard(0).unwrap(), Options::default()).unwrap()
}

/// Appends entries with the same bodies, `window` of them unconfirmed at most. Gives each one's time.
async fn append(storage: &Storage, entries: u64, bodies: &Bodies, window: u64) -> Vec<Duration> {
    let ((done, flushes), mut times) = (mpsc::channel(), Vec::new());
    for index in 0..entries {
        let first_id = index * u64::from(bodies.count());
        let batch = Batch { first_id, records: "records".into(), bodies: vec![bodies.clone()] };
        let entry = Entry { id: LogId { index, term: 1 }, payload: Payload::Batch(batch) };
        let (done, began) = (done.clone(), Instant::now());
        let flushed =
            move |result: Result<(), _>| done.send(result.map(|()| began.elapsed())).unwrap();
        storage.append(vec![entry], flushed).await.unwrap();
        times.extend((index + 1 >= window).then(|| flushes.recv().unwrap().unwrap()));
    }
    drop(done);
    times.extend(flushes.iter().map(Result::unwrap));
    times
}

/// The same for a plain file that is synced after each write.
fn append_plainly(path: &Path, entries: u64, bodies: &Bodies) -> Vec<Duration> {
    let mut file = File::create(path).unwrap();
    let commit =
        |_| timed(|| file.write_all(bodies.framed()).and_then(|()| file.sync_data()).unwrap()).1;
    let times = (0..entries).map(commit).collect();
    std::fs::remove_file(path).unwrap();
    times
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let began = Instant::now();
    (work(), began.elapsed())
}

fn percentiles(mut times: Vec<Duration>) -> String {
    times.sort();
    format!("p50 {:.0?}, p99 {:.0?}", times[times.len() / 2], times[times.len() * 99 / 100])
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let events = std::env::args().find_map(|it| it.parse().ok()).unwrap_or(5_000_000u64);
    let (folder, entries) = (tempfile::tempdir().unwrap(), events / BATCH_EVENTS);
    let [plain, small, large] = ["plain", "small", "large"].map(|name| folder.path().join(name));
    let rate = |count: u64, time: Duration| format!("{:.0}/s", count as f64 / time.as_secs_f64());

    let ours = percentiles(append(&open(&small), COMMITS, &bodies(1), 1).await);
    let plainly = percentiles(append_plainly(&plain, COMMITS, &bodies(1)));
    println!("one event, durable: {ours} (plain file: {plainly})");

    let (storage, batch) = (open(&large), bodies(BATCH_EVENTS));
    let plainly = append_plainly(&plain, entries, &batch).into_iter().sum();
    let began = Instant::now();
    append(&storage, entries, &batch, 16).await;
    println!("append: {} (plain file: {})", rate(events, began.elapsed()), rate(events, plainly));

    let checkpoint = Checkpoint { last: storage.last().unwrap(), meta: Default::default() };
    let all_live = move |_: &mut dyn Write, live: keylane_storage::Live<'_>| {
        (0..events).for_each(|id| live(id, EVENT_BYTES as u32));
        Ok(())
    };
    let began = Instant::now();
    storage.checkpoint(checkpoint, all_live).await.unwrap();
    println!("checkpoint of the live ids: {:.0?}", began.elapsed());
    drop(storage);
    let (storage, time) = timed(|| open(&large));
    let index = storage.usage().index_bytes as f64 / events as f64;
    println!("open: {time:.0?}, with {index:.2} bytes of index for each event");

    let reads = events.min(500_000);
    let scattered = Vec::from_iter((0..reads).map(|_| fastrand::u64(..events)));
    for (order, ids) in [("in order", Vec::from_iter(0..reads)), ("at random", scattered)] {
        let read = |ids| storage.bodies(ids).iter().all(Result::is_ok);
        let (sound, time) = timed(|| ids.chunks(BATCH_EVENTS as usize).all(read));
        assert!(sound);
        println!("read {order}, from the page cache: {}", rate(reads, time));
    }
}
