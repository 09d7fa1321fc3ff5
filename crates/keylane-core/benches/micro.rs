//! The ledger, the balancer and the log by themselves, in events a second: `cargo bench -p keylane-core`.
//!
//! The log is on real files under `$TMPDIR`.

#![allow(clippy::disallowed_types, reason = "a benchmark reads the clock")]

use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use keylane_core::balancer::{
    Ack, ActiveBalancer, Balancer, Context, Effect, Hello, Settlement, WorkerId,
};
use keylane_core::ledger::{
    BatchBuilder, Epoch, LaneId, Ledger, Push, PushedEvent, QueueId, Record, Time,
};
use keylane_storage::{Batch, Bodies, BodiesBuilder, Directory, Entry, LogId, Payload, Store};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BATCH: u64 = 1000;
/// Each name, with the number of keys that take turns.
const LOADS: [(&str, u64); 3] = [("one key", 1), ("10,000 keys", 10_000), ("new keys", u64::MAX)];

/// An encoded record, and its bodies.
fn push(round: u64, keys: u64) -> (Vec<u8>, Bodies) {
    let keys: Vec<_> = (0..BATCH).map(|at| ((round * BATCH + at) % keys).to_string()).collect();
    let (mut record, mut bodies) = (Vec::new(), BodiesBuilder::default());
    let events = keys.iter().map(|key| PushedEvent {
        key,
        kind: "",
        size: bodies.push(|body| body.extend([7; 128])),
        options: None,
    });
    Record::Push(Push { queue: "q", number: None, events: events.collect() }).encode(&mut record);
    (record, bodies.finish())
}

/// One queue and one instant worker, with the time that each part has taken.
struct Rig {
    ledger: Ledger,
    balancer: Balancer,
    context: Context,
    worker: WorkerId,
    now: Time,
    in_ledger: Duration,
    in_balancer: Duration,
}

impl Rig {
    fn new() -> Self {
        let ledger = Ledger::new(1);
        let mut context = Context::new(BatchBuilder::new(Epoch::default(), 1, ledger.next_id()), 1);
        (context.tokens, context.has_leader_lease) = (1..1 << 50, true);
        context.draft.add(&Record::Create { name: "q", settings: Vec::new() });
        let (balancer, worker, now, in_ledger, in_balancer) = Default::default();
        let mut rig = Self { ledger, balancer, context, worker, now, in_ledger, in_balancer };
        rig.commit();
        let hello =
            Hello { name: "w".into(), concurrency: 16, max_inbox: 10_000, ..Hello::default() };
        rig.worker = rig.with_balancer(|balancer| balancer.join(hello)).unwrap().worker;
        rig
    }

    fn queue(&self) -> QueueId {
        self.ledger.find("q").unwrap()
    }

    fn with_balancer<T>(&mut self, act: impl FnOnce(&mut ActiveBalancer<'_>) -> T) -> T {
        let (queue, began) = (self.ledger.queue_mut(self.queue()).unwrap(), Instant::now());
        let result = act(&mut self.balancer.activate(queue, &mut self.context, self.now));
        self.in_balancer += began.elapsed();
        result
    }

    fn commit(&mut self) {
        self.now = self.now + Duration::from_micros(500);
        let (batch, mut touched) = (self.context.draft.finish(self.now), Vec::<LaneId>::new());
        let began = Instant::now();
        let (header, records) = self.ledger.begin(&batch).unwrap();
        let mut records = records.unwrap();
        while let Some((record, first_id)) = records.read().unwrap() {
            self.ledger.apply(record, first_id, &mut touched).answer.unwrap();
        }
        self.in_ledger += began.elapsed();
        self.context.applied = header.sequence;
        self.with_balancer(|balancer| balancer.place_lanes(touched));
    }

    /// Pushes a batch, and leases and acks all of it.
    fn pass(&mut self, (record, bodies): (Vec<u8>, Bodies)) {
        self.context.draft.add_encoded(&record, bodies);
        self.commit();
        while self.ledger.queue(self.queue()).unwrap().stored_events() > 0 {
            self.with_balancer(|balancer| balancer.advance());
            let mut settlement = Settlement::default();
            for effect in self.context.effects.drain(..) {
                let Effect::Deliver { runs, .. } = effect else { continue };
                settlement.acks.extend(runs.into_iter().map(|run| {
                    let through = *run.events.last().unwrap();
                    Ack {
                        key: run.key.into(),
                        token: run.token,
                        through,
                        state: None,
                        cancel_timers: Vec::new(),
                    }
                }));
            }
            let worker = Some(self.worker);
            self.with_balancer(|balancer| {
                settlement.acks.iter().for_each(|ack| assert!(balancer.send(ack.token)));
                assert_eq!(balancer.settle(worker, &settlement), Ok(Default::default()));
            });
            self.commit();
            self.context.notes.clear();
        }
    }
}

fn component(criterion: &mut Criterion, name: &str, taken: fn(&Rig) -> Duration) {
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Elements(BATCH));
    for (name, keys) in LOADS {
        let (mut rig, mut rounds) = (Rig::new(), 0..);
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|count| {
                let before = taken(&rig);
                rounds.by_ref().take(count as usize).for_each(|round| rig.pass(push(round, keys)));
                taken(&rig) - before
            })
        });
    }
}

fn ledger(criterion: &mut Criterion) {
    component(criterion, "ledger", |rig| rig.in_ledger);
}

fn balancer(criterion: &mut Criterion) {
    component(criterion, "balancer", |rig| rig.in_balancer);
}

fn log(criterion: &mut Criterion) {
    const STORED: u64 = 100;
    let (record, bodies) = push(0, 10_000);
    let record = bytes::Bytes::from(record);
    // A store of its own each time, or it would fill the disk.
    let write = || {
        let dir = tempfile::tempdir().unwrap();
        let disk = Directory::open(dir.path()).unwrap().shard(0).unwrap();
        let (store, began) =
            (Store::open(disk, keylane_storage::Options::default()).unwrap(), Instant::now());
        for index in 0..STORED {
            let (first_id, records, bodies) = (index * BATCH, record.clone(), vec![bodies.clone()]);
            let payload = Payload::Batch(Batch { first_id, records, bodies });
            store.append(vec![Entry { id: LogId { index, term: 1 }, payload }]).unwrap();
            store.flush().unwrap();
        }
        (began.elapsed(), store, dir)
    };
    let mut group = criterion.benchmark_group("log");
    group.sample_size(10).throughput(Throughput::Elements(STORED * BATCH));
    group.bench_function("append and sync", |bencher| {
        bencher.iter_custom(|count| (0..count).map(|_| write().0).sum())
    });
    let (_, store, _dir) = write();
    group.throughput(Throughput::Elements(BATCH));
    for (name, step) in [("read in a row", 1), ("read scattered", STORED)] {
        let ids: Vec<_> = (0..BATCH).map(|at| at * step).collect();
        group.bench_function(name, |bencher| {
            bencher.iter(|| assert!(store.bodies(&ids).iter().all(Result::is_ok)))
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(2));
    targets = ledger, balancer, log
}
criterion_main!(benches);
