//! Producers and workers that call any node, and record everything that they see for the checker.

use std::{
    collections::{HashSet, VecDeque},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use fastrand::Rng;
use keylane::proto::{
    self as pb, admin_service_client::AdminServiceClient,
    producer_service_client::ProducerServiceClient, worker_service_client::WorkerServiceClient,
};
use keylane_core::{ledger::TOKEN_BLOCK, routing::Route};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Response, Status, transport::Channel};

use crate::checker::{self, At, Guarantees, History, Verb, state_of};

const KEYS: usize = 100;
const LEASE: Duration = Duration::from_secs(1);
/// The timeout of a call. A paused node takes longer than this.
const CALL_TIMEOUT: Duration = Duration::from_millis(1500);

/// Clients of one queue.
pub struct Clients {
    shared: Arc<Shared>,
    rng: Rng,
    producers: JoinSet<()>,
    workers: JoinSet<()>,
}

struct Shared {
    queue: String,
    shards: u32,
    nodes: Vec<Channel>,
    /// The pause between calls.
    pace: Duration,
    started: Instant,
    history: Mutex<History>,
    /// For each shard, the highest token so far, and when it was asked for.
    newest: Mutex<Vec<(u64, At)>>,
    confirmed: AtomicU64,
    stale: AtomicU64,
    producing: AtomicBool,
    working: AtomicBool,
    pulls_last: AtomicBool,
}

/// Counts of what happened in a run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub confirmed: u64,
    /// The acks and nacks that were refused as stale.
    pub stale: u64,
}

impl Clients {
    /// The settings of their queue. Its `lease_timeout` is [`LEASE`].
    pub const SETTINGS: [(&str, &str); 3] =
        [("lease_timeout", "1s"), ("max_attempts", "1000"), ("retry_max", "100ms")];

    /// The producers treat every confirmation as durable, whatever `acks` is.
    pub async fn start(
        nodes: Vec<Channel>,
        queue: &str,
        shards: u32,
        acks: pb::Acks,
        pace: Duration,
        seed: u64,
    ) -> Self {
        let mut clients = Self::idle(nodes, queue, shards, pace, seed).await;
        clients.start_producers(acks);
        clients.start_workers();
        clients
    }

    /// Creates the queue unless it exists, and starts no producer or worker.
    pub async fn idle(
        nodes: Vec<Channel>,
        queue: &str,
        shards: u32,
        pace: Duration,
        seed: u64,
    ) -> Self {
        let mut history = History::default();
        history.queues.insert(queue.into(), Guarantees::default());
        let shared = Arc::new(Shared {
            queue: queue.into(),
            shards,
            nodes,
            pace,
            started: Instant::now(),
            history: Mutex::new(history),
            newest: Mutex::new(vec![Default::default(); shards as usize]),
            confirmed: 0.into(),
            stale: 0.into(),
            producing: true.into(),
            working: true.into(),
            pulls_last: false.into(),
        });
        let (producers, workers) = Default::default();
        let mut clients = Self { shared, rng: Rng::with_seed(seed), producers, workers };
        clients.client().create_queue().await;
        clients
    }

    pub fn start_producers(&mut self, acks: pb::Acks) {
        self.producers = (0..6).map(|name| self.client().produce(name, acks)).collect();
    }

    /// Makes the checker expect pulled leases to outlast a change of leader or of shard, as they do in this release.
    pub fn expect_pulls_to_last(&self) {
        self.shared.pulls_last.store(true, Relaxed);
    }

    pub fn start_workers(&mut self) {
        for _ in 0..4 {
            let client = self.client();
            self.workers.spawn(client.work());
        }
        for _ in 0..2 {
            let client = self.client();
            self.workers.spawn(client.work_on_streams());
        }
    }

    /// Sends one batch to the first node, and waits until it is confirmed.
    pub async fn push_once(&mut self, acks: pb::Acks) {
        self.client().push_batch(0, acks, (self.rng.u128(..), 0)).await;
    }

    fn client(&mut self) -> Client {
        Client { shared: self.shared.clone(), rng: self.rng.fork(), node: 0 }
    }

    pub fn confirmed(&self) -> u64 {
        self.shared.confirmed.load(Relaxed)
    }

    /// Waits for the queue to drain, which needs a working cluster, and then checks the history.
    pub async fn finish(self) -> Result<Counts, String> {
        let shared = self.shared;
        shared.producing.store(false, Relaxed);
        self.producers.join_all().await;
        Client { shared: shared.clone(), rng: Rng::with_seed(0), node: 0 }.await_empty().await;
        shared.working.store(false, Relaxed);
        self.workers.join_all().await;
        // A leader that came after a shard's last lease has shown no token.
        let last_leased = shared.newest.lock().unwrap().iter().map(|(_, asked)| *asked).min();
        shared.leader_lost_since(last_leased.unwrap_or_default());
        shared.history().check()?;
        Ok(Counts { confirmed: shared.confirmed.load(Relaxed), stale: shared.stale.load(Relaxed) })
    }
}

impl Shared {
    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }

    fn now(&self) -> At {
        self.started.elapsed()
    }

    /// Records a change of leader. Clients cannot tell exactly when it happened, so this picks a time at which every
    /// outstanding lease was held.
    fn leader_lost_since(&self, since: At) {
        let now = self.now();
        let times = (0..).map(|step| since + step * LEASE / 2).take_while(|at| *at < now);
        times.chain([now]).for_each(|at| self.history().leader_lost(at));
    }

    /// A new leader is known by its new block of tokens. It ends or inherits the leases of the one before.
    fn leased(&self, lease: &pb::Lease, asked: At) {
        let (now, mut newest) = (self.now(), self.newest.lock().unwrap());
        let shard =
            |key: &str| Route { key: key.as_bytes(), ..Route::default() }.shard(self.shards);
        let newest = &mut newest[shard(&lease.key).unwrap() as usize];
        if lease.token > newest.0 + TOKEN_BLOCK / 2 {
            let keys =
                (0..KEYS).filter(|_| !self.pulls_last.load(Relaxed)).map(|key| key.to_string());
            for key in keys.filter(|key| shard(key) == shard(&lease.key)) {
                self.history().interrupted(&self.queue, Some(&key), (newest.1.min(asked), now));
            }
            self.leader_lost_since(newest.1.min(asked));
        }
        *newest = (*newest).max((lease.token, asked));
        let event = |event: &pb::LeasedEvent| checker::LeasedEvent {
            id: event.id,
            payload: event.payload.clone(),
            attempt: event.attempt,
        };
        let run = checker::Run {
            key: lease.key.clone(),
            token: lease.token,
            ttl: lease.ttl.and_then(|ttl| ttl.try_into().ok()).unwrap_or_default(),
            state: lease.state.clone(),
            events: lease.events.iter().map(event).collect(),
            follows_id: lease.follows_id,
        };
        self.history().leased(&self.queue, &run, (asked, now));
    }
}

struct Client {
    shared: Arc<Shared>,
    rng: Rng,
    node: usize,
}

impl Client {
    /// Makes one attempt. The client stays with a node that answers, even if that is a leader that has been cut off.
    async fn call<T, F>(&mut self, call: impl FnOnce(Channel) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        sleep(self.shared.pace.mul_f64(2.0 * self.rng.f64())).await;
        let answer = timeout(CALL_TIMEOUT, call(self.shared.nodes[self.node].clone())).await;
        let answer = answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer")));
        if answer.is_err() || self.rng.u8(..50) == 0 {
            self.node = self.rng.usize(..self.shared.nodes.len());
        }
        answer.map(Response::into_inner)
    }

    async fn create_queue(mut self) {
        let shards = self.shared.shards.to_string();
        let settings = Clients::SETTINGS.into_iter().chain([("shards", &*shards)]);
        let settings = settings.map(|(name, value)| (name.into(), value.into())).collect();
        let request = pb::CreateQueueRequest { queue: self.shared.queue.clone(), settings };
        loop {
            let request = request.clone();
            let create = |to| async { AdminServiceClient::new(to).create_queue(request).await };
            if self.call(create).await.err().is_none_or(|it| it.code() == Code::AlreadyExists) {
                return;
            }
        }
    }

    async fn await_empty(mut self) {
        loop {
            let request = pb::GetQueueRequest { queue: self.shared.queue.clone(), partial: false };
            let get = |to| async { AdminServiceClient::new(to).get_queue(request).await };
            if self.call(get).await.is_ok_and(|it| it.queue.is_some_and(|it| it.pending == 0)) {
                return;
            }
        }
    }

    async fn produce(mut self, name: usize, acks: pb::Acks) {
        let mut last = (self.rng.u128(..), 0);
        while self.shared.producing.load(Relaxed) {
            last = self.push_batch(name, acks, last).await;
        }
    }

    /// Sends the batch after `last`, which is a producer's id and a batch number, until it is answered. Returns its own.
    async fn push_batch(&mut self, name: usize, acks: pb::Acks, last: (u128, u64)) -> (u128, u64) {
        let shared = self.shared.clone();
        let (mut producer_id, mut sequence) = (last.0, last.1 + 1);
        let (mut events, mut tags) = (Vec::new(), Vec::new());
        for _ in 0..self.rng.usize(1..=3) {
            let key = self.rng.usize(..KEYS).to_string();
            let mut event = checker::Event { key, ..Default::default() };
            tags.push(shared.history().offer(&shared.queue, name, &mut event, 100, shared.now()));
            let checker::Event { key, payload, .. } = event;
            events.push(pb::Event { key, payload, ..Default::default() });
        }
        let results = loop {
            let id = producer_id.to_le_bytes().to_vec().into();
            let batch = Some(pb::BatchNumber { producer_id: id, sequence, seen: sequence - 1 });
            let (queue, events) = (shared.queue.clone(), events.clone());
            let request = pb::PushRequest { queue, events, acks: acks.into(), batch };
            tags.iter().for_each(|tag| shared.history().sending(*tag));
            match self.call(|to| async { ProducerServiceClient::new(to).push(request).await }).await
            {
                Ok(answer) => break answer.results,
                // A confirmed batch is gone, which the checker will find.
                Err(status) if status.code() == Code::FailedPrecondition => {
                    (producer_id, sequence) = (self.rng.u128(..), 1);
                }
                Err(_) => {}
            }
        };
        for (tag, result) in tags.into_iter().zip(results) {
            assert_eq!(result.error, None);
            shared.history().confirmed(tag, result.id, shared.now());
            shared.confirmed.fetch_add(1, Relaxed);
        }
        (producer_id, sequence)
    }

    /// A worker that pulls. It usually acks, but sometimes nacks, or holds a lease and acks it much later.
    async fn work(mut self) {
        let shared = self.shared.clone();
        let mut neglected = Vec::new();
        while shared.working.load(Relaxed) {
            let (queue, asked) = (shared.queue.clone(), shared.now());
            let wait = Duration::from_millis(200).try_into().ok();
            let request = pb::PullRequest {
                queue,
                max_keys: 4,
                max_events_per_key: 8,
                wait,
                ..Default::default()
            };
            let pulled =
                self.call(|to| async { WorkerServiceClient::new(to).pull(request).await }).await;
            let leases = pulled.map(|answer| answer.leases).unwrap_or_default();
            leases.iter().for_each(|lease| shared.leased(lease, asked));
            let mut due = Vec::new();
            for lease in leases {
                match self.rng.u8(..40) {
                    0 => self.nack(lease).await,
                    1 => {
                        neglected.push((asked + Duration::from_millis(self.rng.u64(..4000)), lease))
                    }
                    _ => due.push(lease),
                }
            }
            due.extend(neglected.extract_if(.., |(at, _)| *at <= asked).map(|(_, lease)| lease));
            if !due.is_empty() {
                self.ack(due).await;
            }
        }
    }

    /// A worker with a stream, which acks at once. A lease counts as held until the stream ends or the server reports
    /// it lost.
    async fn work_on_streams(mut self) {
        let shared = self.shared.clone();
        while shared.working.load(Relaxed) {
            let (requests, unsent) = mpsc::unbounded_channel();
            let hello = pb::Hello {
                queue: shared.queue.clone(),
                concurrency: 2,
                max_inbox: 16,
                ..Default::default()
            };
            _ = requests.send(pb::WorkRequest { hello: Some(hello), ..Default::default() });
            let (opened, unsent) = (shared.now(), UnboundedReceiverStream::new(unsent));
            let work = |to| async { WorkerServiceClient::new(to).work(unsent).await };
            let Ok(mut responses) = self.call(work).await else { continue };
            let (mut unconfirmed, mut lost, mut sequence) = (VecDeque::new(), HashSet::new(), 0);
            // Keep each stream short, because a lease is only known to have been granted after its stream opened.
            let end = Instant::now() + CALL_TIMEOUT;
            while let Ok(Ok(Some(response))) = timeout_at(end, responses.message()).await {
                let mut acks = Vec::new();
                sequence += 1;
                for lease in response.leases {
                    // The stream may break at any time, unknown to this end.
                    shared.leased(&lease, opened);
                    shared.history().lease_interrupted(lease.token, opened);
                    let (pb::Lease { key, token, .. }, through) =
                        (lease.clone(), lease.events.last().unwrap().id);
                    let noted = self.settling(&key, token, Verb::Ack { through, state: false });
                    unconfirmed.push_back((sequence, token, noted));
                    acks.push(pb::Ack { key, token, through_id: through, ..Default::default() });
                }
                if !(acks.is_empty() && response.lost.is_empty()) {
                    _ = requests.send(pb::WorkRequest { sequence, acks, ..Default::default() });
                }
                lost.extend(response.lost);
                while let Some((_, token, noted)) =
                    unconfirmed.pop_front_if(|it| it.0 <= response.confirmed)
                {
                    // One that is reported lost may or may not have been accepted before that.
                    if !lost.contains(&token) {
                        self.answered(&[noted], &[]);
                    }
                }
            }
        }
    }

    async fn ack(&mut self, leases: Vec<pb::Lease>) {
        let (mut acks, mut noted) = (Vec::new(), Vec::new());
        for pb::Lease { key, token, events, .. } in leases {
            let through_id = events.last().unwrap().id;
            noted.push(self.settling(&key, token, Verb::Ack { through: through_id, state: true }));
            acks.push(pb::Ack {
                key,
                token,
                through_id,
                state: Some(state_of(token)),
                ..Default::default()
            });
        }
        let request = pb::AckRequest { queue: self.shared.queue.clone(), acks };
        if let Ok(answer) =
            self.call(|to| async { WorkerServiceClient::new(to).ack(request).await }).await
        {
            self.answered(&noted, &answer.stale);
        }
    }

    async fn nack(&mut self, pb::Lease { key, token, events, .. }: pb::Lease) {
        let id = events[self.rng.usize(..events.len())].id;
        let noted = self.settling(&key, token, Verb::Nack { id, delay: Duration::ZERO });
        let nacks = vec![pb::Nack { key, token, id, ..Default::default() }];
        let request = pb::NackRequest { queue: self.shared.queue.clone(), nacks };
        if let Ok(answer) =
            self.call(|to| async { WorkerServiceClient::new(to).nack(request).await }).await
        {
            self.answered(&[noted], &answer.stale);
        }
    }

    fn settling(&self, key: &str, token: u64, word: Verb) -> usize {
        self.shared.history().settling(&self.shared.queue, key, token, word, self.shared.now())
    }

    fn answered(&self, settlements: &[usize], stale: &[u32]) {
        self.shared.stale.fetch_add(stale.len() as u64, Relaxed);
        for (position, settlement) in (0..).zip(settlements) {
            self.shared.history().answered(
                *settlement,
                !stale.contains(&position),
                self.shared.now(),
            );
        }
    }
}
