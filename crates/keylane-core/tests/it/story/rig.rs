//! The test rig: a real shard with its log in memory, on a clock that only the test advances.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::reply;
use bytes::Bytes;
use keylane_core::balancer::{
    Ack, Counters, DelayScope, Hello, KeyStatus, Nack, Release, Renewal, Settlement, Stale,
    StreamEnd, Token,
};
use keylane_core::ledger::{
    BatchNumber, EventId, Key, Ledger, Receipt, Refusal, TenantSetting, Time, VERSION,
};
use keylane_core::shard::{
    Acks, Body, Command, Delivery, EmitBuilder, Envelope, IncomingTransfer, KeyCommand, Mailbox,
    MailboxReceiver, NewEvent, Options, PartitionCommand, PullRequest, PushBuilder, Reply, Request,
    SessionId, Shard, Shipment, TargetLayout, Transfer, TransferEnd, View,
};
use keylane_storage::{Batch, BodiesBuilder, Damage};

pub const QUEUE: &str = "q";

pub type Answer<T> = reply::Receiver<Result<T, Refusal>>;

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// A run as a worker gets it.
#[derive(Clone, Debug)]
pub struct Lease {
    pub key: String,
    pub token: Token,
    pub ids: Vec<EventId>,
    pub payloads: Vec<String>,
    pub attempt: u32,
    pub redelivered: usize,
    pub state: Bytes,
    pub follows: Option<EventId>,
    pub keep_running: bool,
}

impl Lease {
    pub fn new(Delivery { run, bodies }: Delivery) -> Self {
        let text =
            |body: Bytes| String::from_utf8(Body::decode(&body).unwrap().payload.to_vec()).unwrap();
        Self {
            key: run.key.into(),
            token: run.token,
            ids: run.events.to_vec(),
            payloads: bodies.into_iter().map(text).collect(),
            attempt: run.attempt,
            redelivered: run.redelivered,
            state: run.state,
            follows: run.follows,
            keep_running: run.keep_running,
        }
    }

    /// Acks its first `count` events.
    pub fn ack(&self, count: usize) -> Settlement {
        self.ack_with(count, None)
    }

    pub fn ack_all(&self) -> Settlement {
        self.ack(self.ids.len())
    }

    pub fn ack_with(&self, count: usize, state: Option<&str>) -> Settlement {
        let state = state.map(|state| Bytes::from(state.to_owned()));
        let ack = Ack {
            key: self.key.clone(),
            token: self.token,
            through: self.ids[count - 1],
            state,
            cancel_timers: Vec::new(),
        };
        Settlement { acks: vec![ack], ..Settlement::default() }
    }

    /// Acks all of its events, and emits these, each to its queue.
    pub fn emit_all(&self, events: &[(&str, NewEvent<'_>)]) -> Settlement {
        let mut emitted = EmitBuilder::new(Time::ZERO, 0);
        events.iter().for_each(|(queue, event)| emitted.add(0, queue, event));
        Settlement { emitted: emitted.finish(), ..self.ack_all() }
    }

    /// The same for events written as "key:payload", to one queue.
    pub fn emit(&self, queue: &str, events: &str) -> Settlement {
        self.emit_all(&events.split_whitespace().map(|it| (queue, event(it))).collect::<Vec<_>>())
    }

    /// Fails the event at this position.
    pub fn nack(&self, position: usize, delay: Option<Duration>) -> Settlement {
        let (key, reason) = (self.key.clone(), "it broke".to_owned());
        let nack = Nack {
            key,
            token: self.token,
            id: self.ids[position],
            delay,
            reason,
            no_retry: false,
            shared: false,
        };
        Settlement { nacks: vec![nack], ..Settlement::default() }
    }

    pub fn give_up(&self) -> Settlement {
        let mut settlement = self.nack(0, None);
        settlement.nacks[0].no_retry = true;
        settlement
    }

    pub fn release(&self, delay: Duration) -> Settlement {
        self.throttle(DelayScope::Key, delay)
    }

    pub fn throttle(&self, scope: DelayScope, delay: Duration) -> Settlement {
        Settlement {
            releases: vec![Release {
                key: self.key.clone(),
                token: self.token,
                delay,
                unstarted: false,
                scope,
            }],
            ..Settlement::default()
        }
    }

    pub fn renew(&self) -> Settlement {
        Settlement {
            renewals: vec![Renewal { key: self.key.clone(), token: self.token }],
            ..Settlement::default()
        }
    }
}

/// "a: 1 2 | b: 3", with keys in the order that they were sent.
pub fn show(leases: &[Lease]) -> String {
    leases
        .iter()
        .map(|lease| format!("{}: {}", lease.key, lease.payloads.join(" ")))
        .collect::<Vec<_>>()
        .join(" | ")
}

/// A worker's end of its stream.
pub struct Stream {
    pub session: SessionId,
    receiver: MailboxReceiver,
    leases: Vec<Lease>,
    pub lost: Vec<Token>,
    pub recalled: Vec<Token>,
    pub asked_to_drain: bool,
    pub grace: Option<Duration>,
    pub error: Option<Refusal>,
}

impl Stream {
    /// Reads the messages that have arrived.
    pub fn read(&mut self) -> &mut Self {
        while let Ok(message) = self.receiver.try_next() {
            match message {
                Ok(message) => {
                    self.leases.extend(message.deliveries.into_iter().map(Lease::new));
                    self.lost.extend(message.lost);
                    self.recalled.extend(message.recalled);
                    self.asked_to_drain |= message.drain;
                    self.grace = message.grace.or(self.grace);
                }
                Err(refusal) => self.error = Some(refusal),
            }
        }
        self
    }

    /// The leases and extensions that have come since the last call.
    pub fn take(&mut self) -> Vec<Lease> {
        std::mem::take(&mut self.read().leases)
    }

    pub fn take_one(&mut self) -> Lease {
        let [lease] = self.take().try_into().expect("one lease");
        lease
    }
}

pub struct Rig {
    pub shard: Shard,
    pub now: Time,
    /// While set, proposals stay in flight.
    pub disk_stalled: bool,
    /// While set, reads stay in flight.
    pub reads_stalled: bool,
    /// Whether to check the shard's invariants after each step, which is slow with many lanes.
    pub checked: bool,
    pub damaged: Vec<EventId>,
    pub log: Vec<Batch>,
    /// The messages for other partitions that the test has not taken yet.
    pub envelopes: Vec<Envelope>,
    /// The same for transfers from outboxes.
    pub transfers: Vec<Transfer>,
    pub shipments: Vec<Shipment>,
    /// The queue that its methods act on.
    queue_name: &'static str,
    /// While set, a request is not followed by a step.
    pub gathering: bool,
    /// The lowest version among the members of the shard's group.
    version: u32,
    options: Options,
    in_flight: VecDeque<Batch>,
    reads: VecDeque<keylane_core::shard::Fetch>,
    bodies: BTreeMap<u64, Bytes>,
    sessions: u64,
    term: u64,
}

impl Rig {
    /// A rig with one queue, created from settings such as "max_attempts=2 order=priority".
    pub fn new(settings: &str) -> Self {
        Self::with(Options::default(), settings)
    }

    /// Acks are applied without time passing.
    pub fn with(options: Options, settings: &str) -> Self {
        Self::with_exactly(Options { ack_gap: Duration::ZERO, ..options }, settings)
    }

    pub fn with_exactly(options: Options, settings: &str) -> Self {
        Self::at_version(VERSION, options, settings)
    }

    pub fn at_version(version: u32, options: Options, settings: &str) -> Self {
        let mut rig = Self::empty(version, options);
        rig.command(Command::Create(parse(settings))).unwrap();
        rig
    }

    /// A rig with one of the `count` partitions of a queue.
    pub fn partition(index: u32, count: u32, settings: &str) -> Self {
        Self::partition_of(QUEUE, index, count, settings)
    }

    pub fn partition_of(queue: &'static str, index: u32, count: u32, settings: &str) -> Self {
        let mut rig = Self::without_queue();
        let (floor, settings) = (Default::default(), parse(settings));
        rig.on(queue)
            .command(Command::Partition(
                1,
                PartitionCommand::Create { index, count, floor, settings },
            ))
            .unwrap();
        rig
    }

    pub fn without_queue() -> Self {
        Self::empty(VERSION, Options { ack_gap: Duration::ZERO, ..Options::default() })
    }

    /// The layout that its queue has, as far as this shard knows.
    fn layout(&self) -> TargetLayout {
        let partition = self.shard.ledger().queue_named(self.queue_name).map(|it| it.partition());
        partition.map_or(TargetLayout::UNPARTITIONED, |it| TargetLayout {
            generation: it.generation,
            count: it.count(),
        })
    }

    fn empty(version: u32, options: Options) -> Self {
        let mut rig = Self {
            shard: Shard::new(options.clone(), Ledger::new(1)),
            now: Time::ZERO + secs(1_800_000_000),
            disk_stalled: false,
            reads_stalled: false,
            checked: true,
            damaged: Vec::new(),
            log: Vec::new(),
            envelopes: Vec::new(),
            transfers: Vec::new(),
            shipments: Vec::new(),
            queue_name: QUEUE,
            gathering: false,
            version,
            options,
            in_flight: VecDeque::new(),
            reads: VecDeque::new(),
            bodies: BTreeMap::new(),
            sessions: 0,
            term: 0,
        };
        rig.lead();
        rig
    }

    /// Makes the rig's methods act on this queue from now on.
    pub fn on(&mut self, queue: &'static str) -> &mut Self {
        self.queue_name = queue;
        self
    }

    pub fn create(&mut self, queue: &'static str, settings: &str) {
        let earlier = self.queue_name;
        self.on(queue).command(Command::Create(parse(settings))).unwrap();
        self.on(earlier);
    }

    /// Passes a transfer to its queue on this shard, and returns how that ends. The sender is not told.
    pub fn take_transfer(&mut self, transfer: Transfer) -> TransferEnd {
        let incoming =
            IncomingTransfer::decode(transfer.encode(), TargetLayout::UNPARTITIONED).unwrap();
        let answer = self.begin(|reply| Request::Transfer(incoming, reply)).try_recv().unwrap();
        answer.map_or_else(TransferEnd::Failed, TransferEnd::Answered)
    }

    /// Carries transfers between the queues of this shard, until there are no more.
    pub fn carry(&mut self) -> &mut Self {
        while let Some(transfer) = self.transfers.pop() {
            let (id, end) = (transfer.id().clone(), self.take_transfer(transfer));
            self.request(Request::EndTransfer(id, end));
        }
        self
    }

    /// Lets time pass, and carries transfers meanwhile.
    pub fn carry_for(&mut self, span: Duration) -> &mut Self {
        for _ in 0..span.as_millis().div_ceil(20) {
            self.carry().pass(ms(20));
        }
        self.carry()
    }

    pub fn set_version(&mut self, version: u32) {
        self.version = version;
        let outdated = (version < VERSION).then(|| "old:7420".to_owned());
        self.shard.set_members_version(version, outdated.into_iter().collect());
    }

    fn lead(&mut self) {
        self.set_version(self.version);
        self.term += 1;
        self.shard.lead(self.now, self.term);
        self.shard.set_leader_lease(Time::MAX);
        self.run();
    }

    /// Loses all that is not committed, and starts again. The ledger is rebuilt from the log, and then goes
    /// through a checkpoint, so that both ways of recovering are used.
    pub fn restart(&mut self) {
        let mut replayed = Ledger::new(self.term);
        self.log.iter().for_each(|batch| replayed.apply_batch(batch).unwrap());
        let (mut checkpoint, mut live) = (Vec::new(), BTreeMap::new());
        replayed
            .freeze()
            .write(&mut checkpoint, &mut |id, _| _ = live.insert(id, self.bodies[&id].clone()))
            .unwrap();
        self.shard = Shard::new(
            self.options.clone(),
            Ledger::read(&mut checkpoint.as_slice(), self.term + 1).unwrap(),
        );
        (self.bodies, self.in_flight, self.reads, self.disk_stalled) =
            (live, VecDeque::new(), VecDeque::new(), false);
        self.lead();
    }

    /// Runs the shard until nothing more can happen without time passing.
    pub fn run(&mut self) {
        loop {
            let effects = self.shard.step(self.now);
            if self.checked {
                self.shard.check_invariants();
            }
            self.in_flight.extend(effects.proposals);
            self.reads.extend(effects.fetches);
            self.envelopes.extend(effects.envelopes);
            self.transfers.extend(effects.transfers);
            self.shipments.extend(effects.shipments);
            let moved = (!self.disk_stalled && self.commit_one())
                || (!self.reads_stalled && self.read_one(0));
            if !moved {
                return;
            }
        }
    }

    /// Commits the oldest proposal, if there is one.
    pub fn commit_one(&mut self) -> bool {
        let Some(batch) = self.in_flight.pop_front() else { return false };
        let bodies =
            batch.bodies.iter().flat_map(|piece| piece.offsets().map(|at| piece.body_at(at)));
        self.bodies.extend((batch.first_id..).zip(bodies));
        self.shard.committed(self.now, &batch).unwrap();
        self.log.push(batch);
        true
    }

    /// Answers the read at this position among those in flight, if there is one.
    pub fn read_one(&mut self, position: usize) -> bool {
        let Some(fetch) = self.reads.remove(position) else { return false };
        let damage = || Damage { file: "a file".into(), offset: 7, what: "a bit flipped".into() };
        let read = |id| {
            if self.damaged.contains(&EventId(id)) {
                Err(damage())
            } else {
                Ok(self.bodies[&id].clone())
            }
        };
        self.shard.fetched(self.now, fetch.ticket, fetch.ids.iter().copied().map(read).collect());
        true
    }

    /// Makes requests that the shard takes in one round, so that their records share a batch.
    pub fn at_once(&mut self, requests: impl FnOnce(&mut Self)) {
        self.gathering = true;
        requests(self);
        self.gathering = false;
        self.run();
    }

    /// Lets time pass, waking the shard only when it asks to be.
    pub fn pass(&mut self, span: Duration) {
        let end = self.now + span;
        while let Some(wake) = self.shard.next_wake().filter(|wake| *wake <= end) {
            self.now = self.now.max(wake);
            self.run();
        }
        self.now = end;
    }

    pub fn request(&mut self, request: Request) {
        self.shard.request(self.now, request);
        if !self.gathering {
            self.run();
        }
    }

    pub fn begin<T>(&mut self, request: impl FnOnce(Reply<T>) -> Request) -> Answer<T> {
        let (reply, answer) = reply::channel();
        self.request(request(reply));
        answer
    }

    /// Pushes events written as "key:payload" or "key:payload:type", and returns their ids.
    pub fn push(&mut self, events: &str) -> Vec<EventId> {
        let events: Vec<_> = events.split_whitespace().map(event).collect();
        let receipt = self.try_push(&events, None).unwrap();
        assert_eq!(receipt.not_stored, []);
        (receipt.first_id.0..).take(events.len()).map(EventId).collect()
    }

    /// Pushes the payloads 0, 1, 2 and so on under one key.
    pub fn push_many(&mut self, key: &str, count: usize) {
        self.push(&(0..count).map(|n| format!("{key}:{n} ")).collect::<String>());
    }

    pub fn try_push(
        &mut self,
        events: &[NewEvent<'_>],
        number: Option<BatchNumber>,
    ) -> Result<Receipt, Refusal> {
        self.begin_push(events, number).try_recv().unwrap()
    }

    pub fn begin_push(
        &mut self,
        events: &[NewEvent<'_>],
        number: Option<BatchNumber>,
    ) -> Answer<Receipt> {
        let mut push = PushBuilder::new(self.now, events.len(), 0);
        events.iter().for_each(|event| push.add(event));
        let push =
            push.finish(self.queue_name, number, Acks::Quorum).for_partition(self.layout(), false);
        self.begin(|reply| Request::Push(push, reply))
    }

    /// Pulls every ready key, as an anonymous worker.
    pub fn pull(&mut self) -> Vec<Lease> {
        self.pull_as("", 10_000, 10_000)
    }

    pub fn pull_one(&mut self) -> Lease {
        self.pull_as("", 1, 10_000).pop().expect("a ready key")
    }

    pub fn pull_as(&mut self, worker: &str, max_keys: u32, max_events_per_key: u32) -> Vec<Lease> {
        leases(self.begin_pull(PullRequest { max_keys, max_events_per_key, ..pull(worker) }))
    }

    pub fn begin_pull(&mut self, pull: PullRequest) -> Answer<Vec<Delivery>> {
        let (session, pull) =
            (self.new_session(), PullRequest { queue: self.queue_name.into(), ..pull });
        self.begin(|reply| Request::Pull(session, pull, reply))
    }

    /// Sends a settlement for a lease, which must be valid.
    pub fn settle(&mut self, settlement: Settlement) {
        assert!(!self.is_stale(settlement));
    }

    pub fn is_stale(&mut self, settlement: Settlement) -> bool {
        !self.begin_settle(settlement).try_recv().unwrap().unwrap().is_empty()
    }

    pub fn begin_settle(&mut self, settlement: Settlement) -> Answer<Vec<Stale>> {
        let queue = self.queue_name.into();
        self.begin(|reply| Request::Settle { queue, settlement, reply })
    }

    pub fn join(&mut self, name: &str, concurrency: u32, max_inbox: u32) -> Stream {
        self.join_with(Hello {
            name: name.into(),
            concurrency,
            max_inbox,
            min_priority: 0,
            ..Hello::default()
        })
    }

    pub fn join_with(&mut self, hello: Hello) -> Stream {
        let (session, (mailbox, receiver)) = (self.new_session(), Mailbox::new());
        self.request(Request::Join {
            session,
            queue: self.queue_name.into(),
            layout: self.layout(),
            hello,
            mailbox,
        });
        Stream {
            session,
            receiver,
            leases: Vec::new(),
            lost: Vec::new(),
            recalled: Vec::new(),
            asked_to_drain: false,
            grace: None,
            error: None,
        }
    }

    pub fn report(&mut self, stream: &Stream, settlement: Settlement) {
        self.request(Request::Report {
            session: stream.session,
            sequence: 0,
            settlement,
            drain: false,
        });
    }

    pub fn drain(&mut self, stream: &Stream, settlement: Settlement) {
        self.request(Request::Report {
            session: stream.session,
            sequence: 0,
            settlement,
            drain: true,
        });
    }

    pub fn kill(&mut self, stream: &Stream) {
        self.request(Request::Leave(stream.session, StreamEnd::Broken));
    }

    pub fn command(&mut self, command: Command) -> Result<u64, Refusal> {
        self.begin_command(command).try_recv().unwrap()
    }

    pub fn begin_command(&mut self, command: Command) -> Answer<u64> {
        let (queue, partitions) = (self.queue_name.into(), self.layout().count);
        self.begin(|reply| Request::Command { queue, partitions, command, reply })
    }

    pub fn on_key(&mut self, key: &str, command: KeyCommand) -> u64 {
        self.command(Command::Key(key.into(), command)).unwrap()
    }

    pub fn set(&mut self, settings: &str) {
        self.command(Command::Configure(parse(settings))).unwrap();
    }

    pub fn set_tenant(&mut self, tenant: &str, settings: &str) {
        let changes = TenantSetting::parse_all(&parse(settings)).unwrap();
        self.command(Command::Tenant(tenant.into(), changes)).unwrap();
    }

    pub fn pause_tenant(&mut self, tenant: &str, paused: bool) {
        self.command(Command::Tenant(tenant.into(), vec![TenantSetting::Paused(paused)])).unwrap();
    }

    /// Pushes `depth` events for each of a tenant's `keys` keys.
    pub fn push_tenant(&mut self, tenant: &str, keys: usize, depth: usize) {
        let events = (0..keys * depth).map(|n| format!("{{{tenant}}}{}:{} ", n % keys, n / keys));
        self.push(&events.collect::<String>());
    }

    /// Pulls every ready key, acks it, and returns what it got.
    pub fn take_all(&mut self) -> String {
        let leases = self.pull();
        leases.iter().for_each(|lease| self.settle(lease.ack_all()));
        show(&leases)
    }

    pub fn redrive(&mut self, ids: Vec<EventId>) -> u64 {
        self.begin_redrive(ids).try_recv().unwrap().unwrap()
    }

    pub fn begin_redrive(&mut self, ids: Vec<EventId>) -> Answer<u64> {
        let mut bodies = BodiesBuilder::default();
        ids.iter().for_each(|id| _ = bodies.push(|copy| copy.extend_from_slice(self.body(*id))));
        self.begin_command(Command::Redrive(ids, bodies.finish()))
    }

    pub fn look<T: Send + 'static>(
        &mut self,
        look: impl FnOnce(View<'_>) -> T + Send + 'static,
    ) -> T {
        let (sender, mut receiver) = reply::channel();
        self.request(Request::Inspect(Box::new(|view| _ = sender.send(look(view.unwrap())))));
        receiver.try_recv().ok().unwrap()
    }

    pub fn status(&mut self, key: &str) -> KeyStatus {
        let (key, name) = (key.to_owned(), self.queue_name);
        self.look(move |view| {
            let (queue, balancer) = view.queue(name).unwrap();
            let status = |lane| balancer.key(queue, lane, Some(0), view.now).status;
            queue.lanes().find(Key::Named(&key)).map_or(KeyStatus::Empty, status)
        })
    }

    /// The worker that a key is assigned to.
    pub fn owner(&mut self, key: &str) -> Option<String> {
        let (key, name) = (key.to_owned(), self.queue_name);
        self.look(move |view| {
            let (queue, balancer) = view.queue(name).unwrap();
            Some(balancer.owner(queue.lanes().find(Key::Named(&key))?)?.name.clone())
        })
    }

    pub fn counters(&mut self) -> Counters {
        let name = self.queue_name;
        self.look(move |view| view.queue(name).unwrap().1.counters)
    }

    pub fn queue(&self) -> &keylane_core::ledger::Queue {
        self.shard.ledger().queue(self.shard.ledger().find(self.queue_name).unwrap()).unwrap()
    }

    pub fn pending(&self) -> u64 {
        self.queue().lanes().totals().events
    }

    /// The payloads of the dead letters, by id.
    pub fn dead(&self) -> Vec<String> {
        let payload = |id: EventId| Body::decode(self.body(id)).unwrap().payload;
        self.queue()
            .dead()
            .iter()
            .map(|(id, _)| String::from_utf8(payload(id).to_vec()).unwrap())
            .collect()
    }

    fn body(&self, event: EventId) -> &Bytes {
        &self.bodies[&self.shard.ledger().body_of(event).0]
    }

    /// How many bodies the last restart has kept, and later batches have added.
    pub fn stored_bodies(&self) -> usize {
        self.bodies.len()
    }

    /// Replaces a key's first event, which has this id, with "key:payload".
    pub fn replace(&mut self, id: EventId, text: &str) -> Result<u64, Refusal> {
        self.command(Command::replace(id.0, self.now, &event(text)))
    }

    fn new_session(&mut self) -> SessionId {
        self.sessions += 1;
        SessionId(self.sessions)
    }
}

/// From "key:payload" or "key:payload:type".
pub fn event(text: &str) -> NewEvent<'_> {
    let mut parts = text.split(':');
    let (key, payload) = (parts.next().unwrap(), parts.next().unwrap());
    NewEvent { kind: parts.next().unwrap_or_default(), ..NewEvent::new(key, payload.as_bytes()) }
}

/// A pull for one key that does not wait.
pub fn pull(worker: &str) -> PullRequest {
    let (queue, worker) = (QUEUE.into(), worker.into());
    PullRequest {
        has_other_leases: false,
        claim: None,
        queue,
        worker,
        max_keys: 1,
        max_events_per_key: 10_000,
        min_priority: 0,
        wait: Duration::ZERO,
    }
}

pub fn leases(mut answer: Answer<Vec<Delivery>>) -> Vec<Lease> {
    answer.try_recv().unwrap().unwrap().into_iter().map(Lease::new).collect()
}

pub fn parse(settings: &str) -> Vec<(String, String)> {
    settings
        .split_whitespace()
        .map(|it| it.split_once('=').unwrap())
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}
