//! What Raft costs a single server: the same shard and storage under the same load, once as a group
//! of one voter and once driven directly. There is no gRPC, which would hide the difference.
//!
//! `cargo bench --features bench --bench raft`

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use keylane::{
    bench::{Requests, ShardCaller},
    proto::{Ack, AckRequest, Event, PullRequest, PushRequest},
};
use keylane_core::{
    ledger::{Ledger, Time},
    shard::Shard,
};
use keylane_storage::{Batch, Damage, Directory, Entry, LogId, Payload, Storage};
use tempfile::TempDir;
use tokio::{sync::mpsc, task::JoinSet};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ROUNDS: usize = 5;
/// Producers stop early after this long: small pushes go at the pace of the disk's syncs.
const LONGEST_RUN: Duration = Duration::from_secs(2);
const KEYS: usize = 10_000;

#[derive(Clone, Copy)]
struct Load {
    name: &'static str,
    producers: usize,
    batch: usize,
    events: usize,
    workers: usize,
}

const LOADS: [Load; 3] = [
    Load {
        name: "batches of 1,000, acked",
        producers: 8,
        batch: 1000,
        events: 800_000,
        workers: 4,
    },
    Load {
        name: "64 producers, one event each",
        producers: 64,
        batch: 1,
        events: 64_000,
        workers: 0,
    },
    Load { name: "one push at a time", producers: 1, batch: 1, events: 2_000, workers: 0 },
];

#[tokio::main]
async fn main() {
    println!("{:<30} {:>12} {:>12} {:>6}", "events/s", "direct", "openraft", "cost");
    for load in LOADS {
        let (mut direct, mut raft) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            direct.push(directly(load).await);
            raft.push(through_raft(load).await);
        }
        let (direct, raft) = (median(direct), median(raft));
        let cost = 100.0 * (1.0 - raft / direct);
        println!("{:<30} {direct:>12.0} {raft:>12.0} {cost:>5.0}%", load.name);
    }
}

fn median(mut rates: Vec<f64>) -> f64 {
    rates.sort_by(f64::total_cmp);
    rates[rates.len() / 2]
}

async fn through_raft(load: Load) -> f64 {
    let data = TempDir::new().unwrap();
    rate(ShardCaller::with_raft(data.path()).await, load).await
}

async fn directly(load: Load) -> f64 {
    let data = TempDir::new().unwrap();
    let disk = Directory::open(data.path()).unwrap().shard(0).unwrap();
    let storage = Storage::open(disk, Default::default()).unwrap();
    let (caller, requests) = ShardCaller::without_raft();
    let thread = std::thread::spawn(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(drive(storage, requests));
    });
    let rate = rate(caller, load).await;
    thread.join().unwrap();
    rate
}

enum Done {
    Synced(Batch),
    Fetched(u64, Vec<Result<Bytes, Damage>>),
}

/// The least that can run a shard: a batch is committed once it is synced. It writes no checkpoints.
async fn drive(storage: Storage, mut requests: Requests) {
    let started = Instant::now();
    let now = || Time::from_micros(1) + started.elapsed();
    let mut shard = Shard::new(Default::default(), Ledger::new(0));
    let (finish, mut finished) = mpsc::unbounded_channel();
    let mut index = 0;
    shard.lead(now(), 1);
    shard.set_leader_lease(Time::MAX);
    loop {
        let effects = shard.step(now());
        for batch in effects.proposals {
            let entry =
                Entry { id: LogId { index, term: 1 }, payload: Payload::Batch(batch.clone()) };
            let finish = finish.clone();
            storage
                .append(vec![entry], move |_| _ = finish.send(Done::Synced(batch)))
                .await
                .unwrap();
            index += 1;
        }
        for fetch in effects.fetches {
            let finish = finish.clone();
            storage
                .fetch(fetch.ids, move |read| _ = finish.send(Done::Fetched(fetch.ticket, read)));
        }
        let wake = shard.next_wake().map_or(Duration::from_secs(1), |wake| wake.since(now()));
        let open = |shard: &Shard| shard.is_serving() && shard.has_room();
        let mut done = None;
        tokio::select! {
            first = finished.recv() => done = first,
            request = requests.recv(), if open(&shard) => match request {
                Some(request) => shard.request(now(), request),
                None => return,
            },
            () = tokio::time::sleep(wake) => {}
        }
        while let Some(done) = done.take().or_else(|| finished.try_recv().ok()) {
            match done {
                Done::Synced(batch) => shard.committed(now(), &batch).unwrap(),
                Done::Fetched(ticket, bodies) => shard.fetched(now(), ticket, bodies),
            }
        }
        while let Some(request) = open(&shard).then(|| requests.next_in_group()).flatten() {
            shard.request(now(), request);
        }
    }
}

/// Events per second, until the last is confirmed and, if there are workers, acked.
async fn rate(caller: ShardCaller, load: Load) -> f64 {
    push(&caller, 0..1).await;
    // The events that are not acked, counting those that may yet be pushed.
    let left = Arc::new(AtomicUsize::new(load.events + 1));
    let (started, mut tasks) = (Instant::now(), JoinSet::new());
    for producer in 0..load.producers {
        let (caller, share) = (caller.clone(), load.events / load.producers);
        let left = left.clone();
        tasks.spawn(async move {
            let mut pushed = 0;
            while pushed < share && started.elapsed() < LONGEST_RUN {
                let first = producer * share + pushed;
                push(&caller, first..first + load.batch).await;
                pushed += load.batch;
            }
            left.fetch_sub(share - pushed, Relaxed);
            pushed
        });
    }
    for _ in 0..load.workers {
        let (caller, left) = (caller.clone(), left.clone());
        tasks.spawn(async move {
            while left.load(Relaxed) > 0 {
                left.fetch_sub(work(&caller).await, Relaxed);
            }
            0
        });
    }
    let pushed: usize = tasks.join_all().await.into_iter().sum();
    pushed as f64 / started.elapsed().as_secs_f64()
}

async fn push(caller: &ShardCaller, numbers: std::ops::Range<usize>) {
    let payload = Bytes::from_static(&[7; 128]);
    let event = |n: usize| Event {
        key: (n % KEYS).to_string(),
        payload: payload.clone(),
        ..Default::default()
    };
    let events = numbers.map(event).collect();
    let request = PushRequest { queue: "bench".into(), events, ..Default::default() };
    caller.push(request).await;
}

/// Pulls and acks once, and returns how many events that was.
async fn work(caller: &ShardCaller) -> usize {
    let request = PullRequest {
        queue: "bench".into(),
        max_keys: 1000,
        max_events_per_key: 100,
        wait: Duration::from_millis(2).try_into().ok(),
        ..Default::default()
    };
    let leases = caller.pull(request).await.leases;
    let count = leases.iter().map(|lease| lease.events.len()).sum();
    let acks = leases.into_iter().map(|lease| {
        let through_id = lease.events.last().unwrap().id;
        Ack { key: lease.key, token: lease.token, through_id, ..Default::default() }
    });
    if count > 0 {
        let request = AckRequest { queue: "bench".into(), acks: acks.collect() };
        assert!(caller.ack(request).await.stale.is_empty());
    }
    count
}
