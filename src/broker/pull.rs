//! A pull from all of a queue's partitions.
//!
//! The partitions are asked one at a time, so that together they grant no more than the caller wants. To wait for
//! work, the pull joins each partition as a worker with no credit, which is told when keys are ready.

use std::{pin::pin, time::Duration};

use bytes::BytesMut;
use futures_util::{StreamExt, TryStreamExt, stream};
use keylane_core::limits::{INBOX_EVENTS, PULL_WAIT, RESPONSE_BYTES};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Broker;
use crate::{
    cluster::{LEADER_WAIT, LocalShard, ShardClient},
    proto as pb,
    wire::{
        Error, Result, field,
        internal::{ClaimPart, ClaimTerms, Leases, PullPart, Target},
    },
};

/// How long to wait for a partition to have a leader. It is short, because other partitions may have work.
const LEADER_TIMEOUT: Duration = Duration::from_millis(30);
/// The pause before a partition is asked again, if it has keys waiting but granted none.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// All partitions are asked this often, in case a connection had no room for the streams that watch them.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

impl Broker {
    pub async fn pull(&self, pull: pb::PullRequest) -> Result<Leases> {
        self.pull_or_claim(pull, None).await
    }

    /// With `terms`, the pull takes claims, and its `max_keys` counts events.
    pub(super) async fn pull_or_claim(
        &self,
        mut pull: pb::PullRequest,
        terms: Option<&ClaimTerms>,
    ) -> Result<Leases> {
        self.caller.check(&pull.queue)?;
        let mut partitions = self.partitions(&pull.queue).await?;
        if let [only] = partitions[..] {
            // The shard does the waiting.
            let pull = PullPart { pull: Some(pull), accompanied: false };
            return pull_part(self.client(only, LEADER_WAIT).await?, pull, terms).await;
        }
        let wait = field::duration("wait", pull.wait.take())?.unwrap_or_default().min(PULL_WAIT);
        let deadline = Instant::now() + wait;
        fastrand::shuffle(&mut partitions);
        if let Some(terms) = terms.filter(|terms| !terms.attempt_id.is_empty()) {
            // The earlier attempt may have claims on any partition, so ask all before one grants new claims.
            let repeat = ClaimTerms { repeat_only: true, ..terms.clone() };
            let leases = self.pull_from(&partitions, &pull, Some(&repeat)).await?;
            if leases.count > 0 {
                return Ok(leases);
            }
        }
        let leases = self.pull_from(&partitions, &pull, terms).await?;
        if leases.count > 0 || wait.is_zero() {
            return Ok(leases);
        }

        let mut changes = stream::select_all(partitions.iter().map(|it| self.watch(*it, &pull)));
        let mut with_work = Vec::new();
        let mut grown = pin!(self.growth_beyond(&pull.queue, partitions.len()));
        while Instant::now() < deadline {
            let interval = if with_work.is_empty() { POLL_INTERVAL } else { RETRY_INTERVAL };
            let until = deadline.min(Instant::now() + interval);
            let change = tokio::select! {
                change = timeout_at(until, changes.next()) => change.ok().flatten(),
                _ = &mut grown => break,
            };
            if let Some((target, has_work)) = change {
                with_work.retain(|other| *other != target);
                with_work.extend(has_work.then_some(target));
            }
            if self.shared.options.stopping.is_cancelled()
                || self.partitions(&pull.queue).await?[0].generation != partitions[0].generation
            {
                break;
            }
            let polling = change.is_none() && with_work.is_empty();
            let candidates = if polling { &partitions } else { &with_work };
            let leases = self.pull_from(candidates, &pull, terms).await.unwrap_or_default();
            if leases.count > 0 {
                return Ok(leases);
            }
        }
        Ok(Leases::default())
    }

    /// Fails only if it has no lease, and a partition refuses or none can be reached.
    async fn pull_from(
        &self,
        partitions: &[Target],
        pull: &pb::PullRequest,
        terms: Option<&ClaimTerms>,
    ) -> Result<Leases> {
        let wanted = pull.max_keys.clamp(1, INBOX_EVENTS);
        let (mut encoded, mut count, mut failures) = (BytesMut::new(), 0, Vec::new());
        let mut receives = Vec::new();
        for target in partitions {
            // Below this size, one more partition's leases still leave the response under 4 MiB.
            if count >= wanted || encoded.len() > RESPONSE_BYTES / 4 {
                break;
            }
            let pull = Some(pb::PullRequest { max_keys: wanted - count, ..pull.clone() });
            let pull = PullPart { pull, accompanied: count > 0 };
            let call =
                async { pull_part(self.client(*target, LEADER_TIMEOUT).await?, pull, terms).await };
            // The leases that other partitions have granted must not expire while one leader hangs.
            let silent = |_| Err(Error::unavailable("a shard's leader does not answer: try again"));
            match timeout(LEADER_WAIT, call).await.unwrap_or_else(silent) {
                Ok(leases) => {
                    encoded.extend(leases.encoded);
                    receives.extend(leases.receives);
                    count += leases.count;
                    // An event that has failed before may have to be tried alone.
                    if leases.retried && count == 1 {
                        break;
                    }
                }
                Err(error) if !error.is_unavailable() && count == 0 => return Err(error),
                Err(error) => failures.push(error),
            }
        }
        match failures.pop() {
            Some(failure) if failures.len() + 1 == partitions.len() => Err(failure),
            _ => Ok(Leases { encoded: encoded.freeze(), count, retried: false, receives }),
        }
    }

    /// Yields whether the partition has keys waiting, each time that changes. It continues across elections.
    fn watch(
        &self,
        target: Target,
        pull: &pb::PullRequest,
    ) -> stream::BoxStream<'static, (Target, bool)> {
        let (queue, min_priority) = (pull.queue.clone(), pull.min_priority);
        let hello = Some(pb::Hello { queue, min_priority, ..Default::default() });
        let first = pb::WorkRequest { hello, ..Default::default() };
        let changes = stream::repeat((self.clone(), first)).flat_map(move |(broker, first)| {
            let joined = broker.join(target, LEADER_WAIT, first.into(), stream::pending());
            let responses = stream::once(joined).try_flatten();
            let changes = responses.filter_map(async |it| Some(it.ok()?.appetite?.waiting));
            let pause = stream::once(sleep(5 * RETRY_INTERVAL)).map(|()| false);
            changes.chain(stream::iter([false])).chain(pause)
        });
        changes.map(move |has_work| (target, has_work)).boxed()
    }
}

async fn pull_part(
    shard: ShardClient,
    part: PullPart,
    terms: Option<&ClaimTerms>,
) -> Result<Leases> {
    match terms.cloned() {
        None => shard.call(part, LocalShard::pull).await,
        terms => shard.call(ClaimPart { part: Some(part), terms }, LocalShard::claim).await,
    }
}
