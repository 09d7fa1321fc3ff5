//! Pushes to the queue, one batch at a time and without retries.
//!
//! The client's producer would retry through an outage. If the server came back from a backup, that
//! would move the positions past records that were lost. So each push either refers to the previous
//! one, which makes a restored server refuse it, or directly follows a check of the positions.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use keylane::{Client, Error, ErrorKind, admin::Source, proto as pb};

use super::{Options, position};

/// How long the next push may refer to a push. The queue remembers it for much longer.
const CHAIN_TIMEOUT: Duration = Duration::from_secs(60);
/// The number of shards is read again after this time, because the queue may grow.
const SHARDS_AGE: Duration = Duration::from_secs(1);

pub(super) struct Sink {
    client: Client,
    queue: String,
    producer_id: Bytes,
    /// The sequence number of the last push with that producer id.
    sequence: u64,
    /// When the last push was answered, if nothing in it was refused.
    stored_at: Option<Instant>,
    /// How many shards the queue has, and when that was read.
    shards: Option<(u32, Instant)>,
}

pub(super) struct Pushed {
    /// For each event: whether it was a duplicate, or why it was refused.
    pub results: Vec<Result<bool, Error>>,
    /// How many shards the queue has.
    pub shards: u32,
}

impl Sink {
    pub fn new(client: Client, queue: String) -> Self {
        let mut id = [0; 16];
        getrandom::fill(&mut id).expect("the system has no source of randomness");
        let producer_id = Bytes::copy_from_slice(&id);
        Self { client, queue, producer_id, sequence: 0, stored_at: None, shards: None }
    }

    /// The queue's sources of each topic.
    pub async fn sources(&self, options: &Options) -> Result<BTreeMap<String, Vec<Source>>, Error> {
        let mut all = BTreeMap::new();
        for topic in &options.topics {
            all.insert(topic.clone(), self.list(&position::prefix(&options.group(), topic)).await?);
        }
        Ok(all)
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Source>, Error> {
        match self.client.admin().sources(&self.queue, prefix).all().await {
            Err(error) if error.kind() == ErrorKind::QueueNotFound => Ok(Vec::new()),
            listed => listed,
        }
    }

    /// Whether the next push can refer to the last. If not, check the queue's positions first.
    pub fn is_chained(&self) -> bool {
        self.stored_at.is_some_and(|at| at.elapsed() < CHAIN_TIMEOUT)
    }

    /// `chained` must be the value that [`is_chained`](Self::is_chained) returned.
    pub async fn push(&mut self, events: Vec<pb::Event>, chained: bool) -> Result<Pushed, Error> {
        let pushed = self.try_push(events, chained).await;
        if pushed.is_err() {
            // Start over with a new producer id. If the batch was stored, its positions stop
            // repeats.
            *self = Self::new(self.client.clone(), self.queue.clone());
        }
        pushed
    }

    async fn try_push(&mut self, events: Vec<pb::Event>, chained: bool) -> Result<Pushed, Error> {
        self.sequence += 1;
        // A shard accepts a batch only if it has stored those between `seen` and `sequence`.
        let seen = self.sequence - 1 - u64::from(chained);
        let producer_id = self.producer_id.clone();
        let batch = Some(pb::BatchNumber { producer_id, sequence: self.sequence, seen });
        self.shards.take_if(|(_, read_at)| !chained || read_at.elapsed() > SHARDS_AGE);
        let request = pb::PushRequest { queue: self.queue.clone(), events, acks: 0, batch };
        let results = self.client.push_once(request).await?;
        self.stored_at = results.iter().all(Result::is_ok).then(Instant::now);
        if self.shards.is_none() {
            let any = self.client.admin().sources(&self.queue, "").first(1).await?;
            self.shards = any.first().map(|source| (source.shards, Instant::now()));
        }
        Ok(Pushed { results, shards: self.shards.map_or(1, |(shards, _)| shards.max(1)) })
    }
}
