//! Pushes to the queue, one batch at a time and without retries.
//!
//! A batch can be fenced, however late it arrives. For an hour the queue remembers that the fence has
//! used its number. After that the queue refuses it because its `seen` refers to the batch before it,
//! which the queue has forgotten too.

use std::{
    collections::HashMap,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use keylane::{Client, Error, ErrorKind, admin::Source, proto as pb};

use super::{
    batch::{Batch, source_name},
    random_id,
    row::{Lane, RowVersion},
};

/// A refused event holds back the later events of its source, whatever their keys. So the keys of a
/// batch are spread over this many sources, and one push can find as many refused keys.
pub(super) const SLOTS: usize = 64;
/// An idle producer is replaced after this time, long before the queue forgets it.
const PRODUCER_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Sink<'a> {
    client: &'a Client,
    queue: &'a str,
    /// The start of the names of this table's sources.
    prefix: String,
    next_offset: u64,
    producer_id: [u8; 16],
    /// The number of the producer's last batch.
    sequence: u64,
    /// When that was answered.
    answered: Option<Instant>,
    /// Whether an event of it was refused. The queue would hold that against the next batch.
    had_refusal: bool,
}

impl<'a> Sink<'a> {
    /// Fences the batch of the previous session, and then lists the queue's positions.
    pub async fn resume(
        client: &'a Client,
        queue: &'a str,
        prefix: String,
        last: Option<&Batch>,
    ) -> Result<(Self, Vec<Source>), Error> {
        if let Some(last) = last {
            match client.fence_batch(queue, number(last.producer_id, last.sequence, 1)).await {
                // The batch itself would be refused in the same way.
                Err(it)
                    if matches!(it.kind(), ErrorKind::OutOfSequence | ErrorKind::QueueNotFound) => {
                }
                fenced => fenced?,
            }
        }
        let positions = match client.admin().sources(queue, &prefix).all().await {
            Err(error) if error.kind() == ErrorKind::QueueNotFound => Vec::new(),
            listed => listed?,
        };
        // The clock skips the offsets of refused rows, which a backup of the database may still record.
        let clock = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        let used = positions.iter().map(|it| it.offset.saturating_add(1));
        let next_offset = used.chain(last.map(Batch::end_offset)).fold(clock as u64, u64::max);
        let sink = Self {
            client,
            queue,
            prefix,
            next_offset,
            producer_id: [0; 16],
            sequence: 0,
            answered: None,
            had_refusal: false,
        };
        Ok((sink, positions))
    }

    /// Gives these rows their positions and a batch number.
    pub async fn prepare(&mut self, rows: &[(RowVersion, Lane)]) -> Result<Batch, Error> {
        if self.answered.is_none_or(|at| at.elapsed() > PRODUCER_TIMEOUT) {
            (self.producer_id, self.sequence) = (random_id(), 1);
            self.client.fence_batch(self.queue, number(self.producer_id, 1, 1)).await?;
        } else if self.had_refusal {
            self.sequence += 1;
            self.client.fence_batch(self.queue, number(self.producer_id, self.sequence, 2)).await?;
        }
        let mut slots: HashMap<Lane, u8, foldhash::fast::RandomState> = HashMap::default();
        let with_slot = |&(version, lane): &(RowVersion, Lane)| {
            let next = (slots.len() % SLOTS) as u8;
            (version, *slots.entry(lane).or_insert(next))
        };
        self.sequence += 1;
        let batch = Batch {
            producer_id: self.producer_id,
            sequence: self.sequence,
            first_offset: self.next_offset,
            rows: rows.iter().map(with_slot).collect(),
        };
        self.next_offset = batch.end_offset();
        Ok(batch)
    }

    /// Returns, for each event, whether it was a duplicate or why it was refused.
    pub async fn push(
        &mut self,
        batch: &Batch,
        mut events: Vec<pb::Event>,
    ) -> Result<Vec<Result<bool, Error>>, Error> {
        for ((event, (_, slot)), offset) in
            events.iter_mut().zip(&batch.rows).zip(batch.first_offset..)
        {
            let source = source_name(&self.prefix, *slot);
            event.position = Some(pb::SourcePosition { source, offset });
        }
        let batch = Some(number(batch.producer_id, batch.sequence, 2));
        let request = pb::PushRequest { queue: self.queue.into(), events, acks: 0, batch };
        let results = self.client.push_once(request).await?;
        self.answered = Some(Instant::now());
        self.had_refusal = results.iter().any(Result::is_err);
        Ok(results)
    }
}

/// With `unseen` at 1, the queue accepts the number from a producer that it does not know. At 2 it
/// must remember the producer's previous batch.
fn number(producer_id: [u8; 16], sequence: u64, unseen: u64) -> pb::BatchNumber {
    let producer_id = Bytes::copy_from_slice(&producer_id);
    pb::BatchNumber { producer_id, sequence, seen: sequence - unseen }
}
