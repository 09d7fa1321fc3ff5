//! Queues with several shards, on a single server. `cluster/pool.rs` has them on several.

pub mod admin;
mod data;
pub mod growth;
pub mod pipelines;
mod pushes;
pub mod tenants;
pub mod timers;
mod workers;

use std::{collections::BTreeMap, time::Duration};

use keylane::{
    Admin, Client,
    proto::{
        self as pb, producer_service_client::ProducerServiceClient,
        worker_service_client::WorkerServiceClient,
    },
};
use keylane_core::routing::Route;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming, transport::Channel};

use crate::support::{Embedded, within};

pub const QUEUE: &str = "q";

/// The unary calls, on [`QUEUE`].
pub struct Calls {
    pub channel: Channel,
    pub admin: Admin,
}

async fn sharded(shards: u32, settings: &[(&str, &str)]) -> (Embedded, Calls) {
    let server = Embedded::start().await;
    let calls = Calls::to(server.address()).await;
    calls.create(shards, settings).await;
    (server, calls)
}

pub fn event(key: &str, payload: impl ToString) -> pb::Event {
    pb::Event { key: key.into(), payload: payload.to_string().into(), ..Default::default() }
}

pub fn shard_of(key: &str, shards: u32) -> u32 {
    Route { key: key.as_bytes(), ..Route::default() }.shard(shards).unwrap()
}

/// Keys that belong to one shard.
pub fn keys_of(index: u32, shards: u32) -> impl Iterator<Item = String> {
    (0..).map(|number| format!("k{number}")).filter(move |key| shard_of(key, shards) == index)
}

pub fn ack_of(lease: &pb::Lease) -> pb::Ack {
    let through_id = lease.events.last().unwrap().id;
    pb::Ack { key: lease.key.clone(), token: lease.token, through_id, ..Default::default() }
}

impl Calls {
    pub async fn to(address: &str) -> Self {
        let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy();
        Self { channel, admin: Client::connect(address).await.unwrap().admin() }
    }

    pub async fn create(&self, shards: u32, settings: &[(&str, &str)]) {
        let shards = shards.to_string();
        let settings = [&[("shards", &*shards)], settings].concat();
        within("a queue", self.admin.create_queue(QUEUE, &settings)).await.unwrap();
    }

    pub async fn try_push(&self, events: Vec<pb::Event>) -> Result<Vec<pb::PushResult>, Status> {
        let request = pb::PushRequest { queue: QUEUE.into(), events, ..Default::default() };
        let mut service = ProducerServiceClient::new(self.channel.clone());
        Ok(within("a push", service.push(request)).await?.into_inner().results)
    }

    /// One event for each key. Returns their ids.
    pub async fn push(&self, keys: impl IntoIterator<Item = impl ToString>) -> Vec<u64> {
        let events = keys.into_iter().enumerate().map(|(at, key)| event(&key.to_string(), at));
        let results = self.try_push(events.collect()).await.unwrap();
        assert!(results.iter().all(|result| result.error.is_none()), "{results:?}");
        results.iter().map(|result| result.id).collect()
    }

    pub fn service(&self) -> WorkerServiceClient<Channel> {
        WorkerServiceClient::new(self.channel.clone())
    }

    pub async fn pull(&self, max_keys: u32, wait: Duration) -> Vec<pb::Lease> {
        let wait = wait.try_into().ok();
        let request = pb::PullRequest { queue: QUEUE.into(), max_keys, wait, ..Default::default() };
        within("a pull", self.service().pull(request)).await.unwrap().into_inner().leases
    }

    pub async fn ack(&self, acks: Vec<pb::Ack>) -> Vec<u32> {
        let request = pb::AckRequest { queue: QUEUE.into(), acks };
        within("an ack", self.service().ack(request)).await.unwrap().into_inner().stale
    }

    /// Acks all that is ready, and gives each key's events.
    pub async fn drain(&self) -> BTreeMap<String, Vec<pb::LeasedEvent>> {
        let mut lanes = BTreeMap::<_, Vec<_>>::new();
        while let leases @ [_, ..] = &self.pull(1000, Duration::ZERO).await[..] {
            assert_eq!(self.ack(leases.iter().map(ack_of).collect()).await, [0; 0]);
            for lease in leases {
                lanes.entry(lease.key.clone()).or_default().extend(lease.events.clone());
            }
        }
        lanes
    }

    pub async fn join(&self, name: &str, concurrency: u32, max_inbox: u32) -> Stream {
        let (requests, unsent) = mpsc::unbounded_channel();
        let (queue, worker) = (QUEUE.into(), name.into());
        let hello = Some(pb::Hello { queue, worker, concurrency, max_inbox, ..Default::default() });
        requests.send(pb::WorkRequest { hello, ..Default::default() }).unwrap();
        let responses = self.service().work(UnboundedReceiverStream::new(unsent)).await;
        let mut responses = responses.unwrap().into_inner();
        let first = responses.message().await.unwrap().unwrap();
        assert_eq!((first.grace.is_some(), first.leases), (true, Vec::new()));
        Stream {
            requests,
            responses,
            max_inbox,
            held: Vec::new(),
            lost: Vec::new(),
            confirmed: 0,
            sent: 0,
        }
    }
}

/// A worker that does only what a test tells it to, and checks that it is never sent more than its credit.
pub struct Stream {
    requests: mpsc::UnboundedSender<pb::WorkRequest>,
    responses: Streaming<pb::WorkResponse>,
    max_inbox: u32,
    /// In the order of their arrival. An extension is an entry of its own.
    pub held: Vec<pb::Lease>,
    pub lost: Vec<u64>,
    pub confirmed: u64,
    pub sent: u64,
}

impl Stream {
    pub fn send(&mut self, request: pb::WorkRequest) {
        self.sent += 1;
        self.requests.send(pb::WorkRequest { sequence: self.sent, ..request }).unwrap();
    }

    pub async fn read(&mut self) -> Result<pb::WorkResponse, Status> {
        let response =
            within("a response", self.responses.message()).await?.expect("an open stream");
        self.held.extend(response.leases.clone());
        self.held.retain(|lease| !response.lost.contains(&lease.token));
        self.lost.extend(&response.lost);
        self.confirmed = self.confirmed.max(response.confirmed);
        let inbox: usize = self.held.iter().map(|lease| lease.events.len()).sum();
        assert!(
            inbox <= self.max_inbox as usize,
            "{inbox} events on a credit of {}",
            self.max_inbox
        );
        Ok(response)
    }

    pub async fn until(&mut self, reached: impl Fn(&Self) -> bool) {
        while !reached(self) {
            self.read().await.unwrap();
        }
    }

    /// Acks its oldest lease, once it has one.
    pub async fn finish_one(&mut self) -> pb::Lease {
        self.until(|it| !it.held.is_empty()).await;
        let lease = self.held.remove(0);
        self.send(pb::WorkRequest { acks: vec![ack_of(&lease)], ..Default::default() });
        lease
    }
}
