//! Splits a batch among a queue's partitions, and merges their responses.

use crate::{
    proto::{self as pb, PushResult, PushStreamResponse, ShardChoice},
    wire::{self, Error, PushBatch, Result},
};

/// A batch that has been split among partitions, with what is needed to merge their responses.
pub(super) struct Split {
    /// The index of each share's partition.
    pub indexes: Vec<usize>,
    /// For each share, the positions of its events in the batch.
    positions: Vec<Vec<usize>>,
    partitions: usize,
    events: usize,
    numbered: bool,
    /// Whether the producer accepts that a confirmed batch may be lost in a failover.
    may_be_lost: bool,
}

impl Split {
    /// Also returns the shares. With a `choice` from before the queue grew, only the partitions that the chosen one has
    /// become get one.
    ///
    /// A numbered batch has a share for each of them, even an empty one, so that each sees batch numbers without gaps.
    pub fn new(
        mut batch: PushBatch,
        partitions: usize,
        choice: Option<ShardChoice>,
    ) -> Result<(Self, Vec<PushBatch>)> {
        let (first, step) = choice.map_or((0, 1), |it| (it.index as usize, it.count as usize));
        let count = partitions / step;
        // Events that may go anywhere go to the partitions in turn. In a numbered batch they must go the same way
        // each time that it is sent, or to a child of that partition.
        let mut turn = batch.request.batch.as_ref().map_or_else(
            || fastrand::usize(..count),
            |number| {
                let hash = u64::from(crc32fast::hash(&number.producer_id));
                (hash.wrapping_add(number.sequence) % count as u64) as usize
            },
        );
        let (mut destinations, mut positions) = (Vec::new(), vec![Vec::new(); count]);
        // An empty batch is valid on a stream. It takes the number of an unanswered batch on every partition, so that
        // the original can no longer be stored.
        if batch.count() > 0 {
            wire::push::check(&batch, choice, |route| {
                let share = route.shard(partitions as u32).map(|index| index as usize / step);
                turn += usize::from(share.is_none());
                let share = share.unwrap_or(turn % count);
                positions[share].push(destinations.len());
                destinations.push(share);
            })?;
        }
        let mut split = Self {
            indexes: Vec::new(),
            positions: Vec::new(),
            partitions,
            events: batch.count(),
            numbered: batch.request.batch.is_some(),
            may_be_lost: matches!(batch.request.acks(), pb::Acks::None | pb::Acks::Leader),
        };
        batch.request.shard = None;
        let all = (first..).step_by(step).zip(positions).zip(batch.split(&destinations, count));
        let (wanted, shares): (Vec<_>, _) =
            all.filter(|(_, it)| split.numbered || it.count() > 0).unzip();
        (split.indexes, split.positions) = wanted.into_iter().unzip();
        Ok((split, shares))
    }

    /// Returns a result for each event of the batch.
    pub fn merge(self, responses: Vec<Result<pb::PushResponse>>) -> Result<Vec<PushResult>> {
        self.merge_with(responses, |share, response| {
            (self.positions[share].clone(), response.results)
        })
    }

    /// The same for the responses on streams.
    pub fn merge_streamed(
        self,
        responses: Vec<Result<PushStreamResponse>>,
    ) -> Result<Vec<PushResult>> {
        self.merge_with(responses, |share, response| {
            let positions = self.positions_when_stored(share, response.id_step as usize);
            let results = wire::push::each_result(response, positions.len());
            (positions, results)
        })
    }

    /// If a batch was stored while the queue had fewer partitions, each answers for the whole share of its ancestor.
    fn positions_when_stored(&self, share: usize, partitions: usize) -> Vec<usize> {
        if !(1..self.partitions).contains(&partitions) {
            return self.positions[share].clone();
        }
        let shares = self.indexes.iter().zip(&self.positions);
        let related =
            shares.filter(|(index, _)| *index % partitions == self.indexes[share] % partitions);
        let mut positions: Vec<_> = related.flat_map(|(_, positions)| positions).copied().collect();
        positions.sort_unstable();
        positions
    }

    /// `read` returns the results in a share's response, and the positions that they are for.
    fn merge_with<T>(
        &self,
        responses: Vec<Result<T>>,
        read: impl Fn(usize, T) -> (Vec<usize>, Vec<PushResult>),
    ) -> Result<Vec<PushResult>> {
        self.check_whole(&responses)?;
        let mut merged = vec![PushResult::default(); self.events];
        for (share, response) in responses.into_iter().enumerate() {
            let (positions, results) = response.map(|it| read(share, it)).unwrap_or_else(|error| {
                let failed = PushResult { error: Some(error.for_event()), ..Default::default() };
                (self.positions[share].clone(), vec![failed; self.positions[share].len()])
            });
            positions.into_iter().zip(results).for_each(|(at, result)| merged[at] = result);
        }
        wire::push::shorten_errors(merged.iter_mut());
        Ok(merged)
    }

    /// Fails if the batch fails as a whole.
    fn check_whole<T>(&self, responses: &[Result<T>]) -> Result<()> {
        let errors = || responses.iter().filter_map(|response| response.as_ref().err());
        let Some(worst) = errors().find(|it| it.is_unavailable()).or(errors().next()) else {
            return Ok(());
        };
        // A shard has lost batches that it had confirmed. The producer must start over, and may repeat events.
        let lost = self.may_be_lost && worst.code() == tonic::Code::FailedPrecondition;
        if errors().count() == responses.len()
            || (self.numbered && (lost || worst.is_unavailable()))
        {
            Err(worst.clone())
        } else if self.numbered {
            // Other partitions may have stored their shares, so the producer must send the batch again.
            Err(Error::unavailable(worst.message()))
        } else {
            Ok(())
        }
    }
}
