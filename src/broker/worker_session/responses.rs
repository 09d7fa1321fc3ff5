//! Merges the partitions' responses into the worker's stream, and rejoins partitions whose streams end.

use std::time::Duration;

use keylane_core::ledger::{self, Refusal};
use tonic::Code;

use super::{
    Ended, PartitionEvent, WorkerSession,
    partition::{Partition, Resume, State},
};
use crate::{
    broker::partition_of,
    proto::WorkResponse,
    wire::{
        Error, Result, WithLeases, field,
        internal::{AttendResponse, Parting},
    },
};

const REJOIN_DELAY: Duration = Duration::from_millis(50);

impl WorkerSession {
    /// Returns whether the worker's capacity should be allocated again.
    pub(super) fn on_event(&mut self, (index, event): PartitionEvent) -> Result<bool, Ended> {
        self.advance_clock();
        match event {
            Some(Ok(response)) => Ok(self.on_response(index, response)),
            Some(Err(error)) if error.code() == Code::InvalidArgument => {
                Err((error, Parting::Broken))
            }
            Some(Err(error)) if error.code() != Code::Unavailable => Err((error, Parting::Cut)),
            _ => self.on_stream_end(index).map(|()| true).map_err(|error| (error, Parting::Cut)),
        }
    }

    fn on_response(&mut self, index: usize, response: AttendResponse) -> bool {
        let AttendResponse { leases, runs, news, appetite: credit_request } = response;
        let (mut response, resumes) = (news.unwrap_or_default(), self.resumes());
        let partition = &mut self.partitions[index];
        // A node of an older release sends no grace, which means 0.
        let new_grace = response.grace.take().and_then(|grace| grace.try_into().ok());
        let grace = new_grace.or(partition.grace()).unwrap_or_default();
        (partition.state, partition.resume) = (State::Up { grace }, Resume::default());

        let mut reallocate =
            self.allocator.open(index) || credit_request.is_some() || !response.lost.is_empty();
        let sent = partition.inbox.add_runs(&runs);
        reallocate |= self.allocator.on_sent(index, sent.leases, sent.events);
        for &token in &response.lost {
            let lost = partition.inbox.remove(token);
            self.allocator.on_lost(index, lost.leases, lost.events);
            partition.wants_next_request = true;
            self.silent |= lost.events > 0;
            if lost.events > 0 && resumes && !grace.is_zero() {
                self.unreleased.insert(token);
            }
        }

        let (before, round) = (partition.confirmed, response.confirmed);
        while let Some(request) = partition.unconfirmed.pop_front_if(|it| it.round <= round) {
            self.unconfirmed_bytes -= request.bytes;
            self.allocator.on_round_trip(index, request.sent.elapsed());
            partition.confirmed = partition.confirmed.max(request.sequence);
            request.ended.iter().for_each(|token| partition.inbox.confirm(*token, request.round));
        }
        if resumes && partition.confirmed > before {
            response.confirmed_by_shard = self.partitions.iter().map(|it| it.confirmed).collect();
        }
        let grace = self.partitions.iter().filter_map(Partition::grace).min();
        if std::mem::replace(&mut self.grace, grace) != grace {
            response.grace = grace.map(field::wire_duration);
            response.lost.append(&mut self.lost_early);
        }
        reallocate |= self.allocator.on_confirmed(index, round);
        credit_request.into_iter().for_each(|it| self.allocator.on_request(index, it.into()));
        response.confirmed = self.take_confirmed();
        if !leases.is_empty() || response != WorkResponse::default() {
            self.outgoing.push_back(WithLeases::new(leases, response));
        }
        reallocate
    }

    /// Rejoins a partition whose stream has ended. An error ends the worker's stream.
    fn on_stream_end(&mut self, index: usize) -> Result<()> {
        let (count, resumes) = (self.partitions.len(), self.resumes());
        let partition = &mut self.partitions[index];
        let holds_leases = !partition.inbox.is_empty()
            || self.unreleased.iter().any(|token| partition_of(*token, count) == index);
        let keeps_leases = resumes && partition.grace().is_some_and(|grace| !grace.is_zero());
        let (is_open, generation) = (partition.requests.is_some(), partition.target.generation);
        partition.state = State::Down;
        if is_open && holds_leases && keeps_leases {
            return Err(Error::unavailable("a shard's leader has changed: resume on a new stream"));
        }
        // After the grace, the worker knows by its own clock that the leases in its hello are lost.
        let too_late = self.grace.is_some_and(|grace| self.started.elapsed() >= grace);
        if !partition.resume.is_pending || too_late || !is_open {
            self.drop_leases(index);
        }
        let catalog = self.broker.shards().catalog();
        if catalog.queues.get(&*self.hello.queue).is_none_or(|it| it.generation != generation) {
            let deleted = Refusal::new(ledger::Code::QueueNotFound, "the queue has been deleted");
            return Err(deleted.into());
        }
        if is_open {
            if self.partitions.iter().all(|partition| partition.state == State::Down) {
                let message = "this node reaches none of the queue's shards: try another";
                return Err(Error::unavailable(message));
            }
            self.join(index, REJOIN_DELAY);
        }
        Ok(())
    }

    /// Reports all of a partition's leases as lost, including those with an unconfirmed report.
    fn drop_leases(&mut self, index: usize) {
        let partition = &mut self.partitions[index];
        let tokens = partition.inbox.tokens();
        for &token in &tokens {
            partition.abandoned_through = partition.abandoned_through.max(token);
            let lost = partition.inbox.remove(token);
            self.allocator.on_lost(index, lost.leases, lost.events);
        }
        self.allocator.close(index);
        self.unconfirmed_bytes -= partition.unconfirmed.drain(..).map(|it| it.bytes).sum::<usize>();
        partition.resume.abandon();
        self.report_lost(tokens);
    }

    /// Tells the worker about lost leases, together with any request that has become confirmed.
    pub(super) fn report_lost(&mut self, lost: Vec<u64>) {
        if self.grace.is_none() {
            // The first response must have the grace, and only a partition knows that.
            return self.lost_early.extend(lost);
        }
        let response =
            WorkResponse { lost, confirmed: self.take_confirmed(), ..Default::default() };
        if response != WorkResponse::default() {
            self.outgoing.push_back(WithLeases::new(Default::default(), response));
        }
    }

    /// The last of the worker's sequences that all partitions have confirmed since the last call, or 0.
    fn take_confirmed(&mut self) -> u64 {
        let oldest =
            self.partitions.iter().filter_map(|it| Some(it.unconfirmed.front()?.round)).min();
        let is_confirmed =
            |(round, _): &mut (u64, u64)| oldest.is_none_or(|oldest| *round < oldest);
        let confirmed = std::iter::from_fn(|| self.unconfirmed.pop_front_if(is_confirmed));
        confirmed.last().map_or(0, |(_, sequence)| sequence)
    }
}
