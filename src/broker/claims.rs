//! The calls behind the SQS API: send, receive, and change or delete what was received.
//!
//! They are a push and a pull with other rules. A receive takes [claims](keylane_core::ledger::Claims) in place of
//! leases.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
pub use keylane_core::balancer::{ClaimAction, ClaimOutcome};
use prost::Message;

use super::{Broker, partition_of};
pub use crate::wire::DedupScope;
use crate::{
    cluster::LocalShard,
    proto as pb,
    wire::{
        Error, PushBatch, Result, field,
        internal::{self, ChangeClaims, ClaimTerms},
    },
};

pub struct Receive {
    pub queue: String,
    pub max_events: u32,
    pub wait: Duration,
    pub visibility: Duration,
    /// If an earlier receive with this id has claims in flight that are unchanged, this one gets the same. It may be
    /// empty.
    pub attempt_id: String,
}

pub struct Received {
    pub key: String,
    pub token: u64,
    pub first_receive: SystemTime,
    /// Its `attempt` is the number of times that it has been received.
    pub event: pb::LeasedEvent,
}

#[derive(Clone)]
pub struct ClaimChange {
    pub key: String,
    pub id: u64,
    pub token: u64,
    pub action: ClaimAction,
}

impl Received {
    pub fn change(&self, action: ClaimAction) -> ClaimChange {
        ClaimChange { key: self.key.clone(), id: self.event.id, token: self.token, action }
    }
}

impl Broker {
    /// Like [`Self::push`], but it never creates the queue, and an event's payload and headers share one limit.
    pub async fn send(
        &self,
        queue: &str,
        events: Vec<pb::Event>,
        scope: DedupScope,
    ) -> Result<Vec<pb::PushResult>> {
        self.caller.check(queue)?;
        let partitions = self.partitions(queue).await?;
        if scope == DedupScope::Queue && partitions.len() > 1 {
            return Err(Error::invalid(
                "a queue with several shards finds duplicates only within a key: set sqs.dedup_scope to key",
            ));
        }
        let request = pb::PushRequest { queue: queue.into(), events, ..Default::default() };
        let batch = PushBatch::of_messages(request.encode_to_vec().into(), scope)?;
        Ok(self.push_to(partitions, batch).await?.results)
    }

    /// Returns each key's events in order.
    pub async fn receive(&self, request: Receive) -> Result<Vec<Received>> {
        let Receive { queue, max_events, wait, visibility, attempt_id } = request;
        let (wait, visibility) = (field::wire_duration(wait), field::wire_duration(visibility));
        let pull =
            pb::PullRequest { queue, max_keys: max_events, wait: Some(wait), ..Default::default() };
        let terms = ClaimTerms { visibility: Some(visibility), attempt_id, repeat_only: false };
        let leases = self.pull_or_claim(pull, Some(&terms)).await?;

        let unreadable =
            |cause| Error::unavailable(format!("a shard's response is damaged: {cause}"));
        let response = pb::PullResponse::decode(leases.encoded).map_err(unreadable)?;
        let events =
            response.leases.into_iter().flat_map(|pb::Lease { key, token, events, .. }| {
                events.into_iter().map(move |event| (key.clone(), token, event))
            });
        let received =
            events.zip(leases.receives).map(|((key, token, event), receives)| Received {
                key,
                token,
                first_receive: SystemTime::UNIX_EPOCH
                    + Duration::from_micros(receives.first_micros),
                event: pb::LeasedEvent { attempt: receives.count, ..event },
            });
        Ok(received.collect())
    }

    /// Returns an outcome for each change, once it is durable. If only some partitions fail, their changes have errors.
    pub async fn change_claims(
        &self,
        queue: &str,
        changes: Vec<ClaimChange>,
    ) -> Result<Vec<Result<ClaimOutcome>>> {
        self.caller.check(queue)?;
        let partitions = self.partitions(queue).await?;
        let mut outcomes = vec![Ok(ClaimOutcome::Superseded); changes.len()];
        let mut shares = vec![(Vec::new(), Vec::new()); partitions.len()];
        for (position, ClaimChange { key, id, token, action }) in changes.into_iter().enumerate() {
            let (positions, changes) = &mut shares[partition_of(token, partitions.len())];
            positions.push(position);
            changes.push(internal::ClaimChange { key, id, token, action: Some(action.into()) });
        }
        let shares = shares.into_iter().zip(partitions).filter(|((it, _), _)| !it.is_empty());
        let calls = shares.map(|((positions, changes), target)| async move {
            let request = ChangeClaims { queue: queue.into(), changes };
            (positions, self.call(target, request, LocalShard::change_claims).await)
        });
        for (positions, response) in join_all(calls.collect::<Vec<_>>()).await {
            match response {
                Ok(response) => (positions.into_iter().zip(response.outcomes()))
                    .for_each(|(at, outcome)| outcomes[at] = Ok(outcome.into())),
                Err(error) => {
                    positions.into_iter().for_each(|at| outcomes[at] = Err(error.clone()))
                }
            }
        }
        match outcomes.first() {
            Some(Err(error)) if outcomes.iter().all(Result::is_err) => Err(error.clone()),
            _ => Ok(outcomes),
        }
    }
}
