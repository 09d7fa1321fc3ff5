//! A pull from a queue with several parts. They are tried one at a time, so that none grants more than is wanted.
//! To wait, it joins each as a worker with no room, which is told when keys are ready.

use std::time::Duration;

use bytes::BytesMut;
use futures_util::{StreamExt, TryStreamExt, stream};
use keylane_core::limits::{INBOX_EVENTS, PULL_WAIT, RESPONSE_BYTES};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::{Code, Status};

use super::{ELECTION, Gateway};
use crate::server::grpc::refused;
use crate::{
    cluster::pb::{Leases, PullPart, Target},
    proto as pb,
    server::grpc::field,
};

/// For a leader to be found. Other parts may have work meanwhile.
const HASTE: Duration = Duration::from_millis(30);
/// Between tries of a part that says it has keys, and gives none.
const AGAIN: Duration = Duration::from_millis(20);
/// Between tries of all parts, in case a connection has no room for more streams that watch them.
const UNTOLD: Duration = Duration::from_secs(2);

impl Gateway {
    pub(super) async fn lease(&self, mut pull: pb::PullRequest) -> Result<Leases, Status> {
        let mut parts = self.parts(&pull.queue).await?;
        if let [only] = parts[..] {
            return self.call(only, PullPart { pull: Some(pull), accompanied: false }).await;
        }
        let wait = field::duration("wait", pull.wait.take())
            .map_err(refused)?
            .unwrap_or_default()
            .min(PULL_WAIT);
        let deadline = Instant::now() + wait;
        fastrand::shuffle(&mut parts);
        let leases = self.gather(&parts, &pull).await?;
        if leases.count > 0 || wait.is_zero() {
            return Ok(leases);
        }

        let mut signs = stream::select_all(parts.iter().map(|part| self.watch(*part, &pull)));
        let mut promising = Vec::new();
        while Instant::now() < deadline {
            let until =
                deadline.min(Instant::now() + if promising.is_empty() { UNTOLD } else { AGAIN });
            let mut candidates = parts.clone();
            if let Ok(Some((part, waiting))) = timeout_at(until, signs.next()).await {
                promising.retain(|it| *it != part);
                promising.extend(waiting.then_some(part));
                candidates.clone_from(&promising);
            } else if !promising.is_empty() {
                candidates.clone_from(&promising);
            }
            if self.common.stopping.is_cancelled()
                || targets_differ(&parts, &self.parts(&pull.queue).await?)
            {
                break;
            }
            let leases = self.gather(&candidates, &pull).await.unwrap_or_default();
            if leases.count > 0 {
                return Ok(leases);
            }
        }
        Ok(Leases::default())
    }

    /// Fails only if it has nothing, and a part refuses or none can be reached.
    async fn gather(&self, parts: &[Target], pull: &pb::PullRequest) -> Result<Leases, Status> {
        let wanted = pull.max_keys.clamp(1, INBOX_EVENTS);
        let (mut encoded, mut count, mut failures) = (BytesMut::new(), 0, Vec::new());
        for part in parts {
            // One more part's answer still leaves the whole under 4 MiB.
            if count >= wanted || encoded.len() > RESPONSE_BYTES / 4 {
                break;
            }
            let pull = Some(pb::PullRequest { max_keys: wanted - count, ..pull.clone() });
            let pull = PullPart { pull, accompanied: count > 0 };
            // A leader that hangs must not use up the leases that others have granted.
            match timeout(ELECTION, self.call_within(HASTE, *part, pull)).await {
                Ok(Ok(leases)) => {
                    encoded.extend(leases.encoded);
                    count += leases.count;
                    if leases.retried && count == 1 {
                        break;
                    }
                }
                Ok(Err(status)) if status.code() != Code::Unavailable && count == 0 => {
                    return Err(status);
                }
                Ok(Err(status)) => failures.push(status),
                Err(_) => {
                    failures.push(super::unavailable("a shard's leader does not answer: try again"))
                }
            }
        }
        match failures.pop() {
            Some(failure) if failures.len() + 1 == parts.len() => Err(failure),
            _ => Ok(Leases { encoded: encoded.freeze(), count, retried: false }),
        }
    }

    /// Whether a part has keys waiting, each time that changes. It goes on through elections.
    fn watch(
        &self,
        part: Target,
        pull: &pb::PullRequest,
    ) -> stream::BoxStream<'static, (Target, bool)> {
        let hello = pb::Hello {
            queue: pull.queue.clone(),
            min_priority: pull.min_priority,
            ..Default::default()
        };
        let (this, first) =
            (self.clone(), pb::WorkRequest { hello: Some(hello), ..Default::default() });
        let tries = stream::repeat(()).flat_map(move |()| {
            let news = stream::once(this.clone().join(
                part,
                ELECTION,
                (first.clone(), 0),
                stream::pending(),
            ));
            let news =
                news.try_flatten().filter_map(async |news| Some(news.ok()?.appetite?.waiting));
            news.chain(stream::iter([false])).chain(stream::once(sleep(5 * AGAIN)).map(|()| false))
        });
        tries.map(move |waiting| (part, waiting)).boxed()
    }
}

/// Whether the queue has been deleted or made again.
fn targets_differ(before: &[Target], now: &[Target]) -> bool {
    before[0].generation != now[0].generation
}
