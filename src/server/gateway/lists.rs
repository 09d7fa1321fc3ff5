//! Figures and lists that are gathered from several shards.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use keylane_core::{
    catalog::Stage,
    limits::{PAGE_SIZE, RESPONSE_BYTES},
};
use prost::Message;
use tokio::time::timeout;
use tonic::{Code, Response, Status};

use super::{Gateway, calls::Call, catalog::HOME};
use crate::server::grpc::refused;
use crate::{cluster::pb::Target, proto as pb, server::grpc::page};

/// A list of queues goes without a shard of the pool that takes longer: metrics matter most when one is down.
const LISTING: Duration = Duration::from_secs(2);

impl Gateway {
    /// With `partial`, parts that cannot be reached are left out.
    pub(super) async fn describe(
        &self,
        queue: String,
        partial: bool,
    ) -> Result<Option<pb::Queue>, Status> {
        let parts = self.parts(&queue).await?;
        let request = pb::GetQueueRequest { queue, partial };
        let answers = self.call_each(&parts, request).await.into_iter().zip(&parts);
        let found = answers.map(|(it, part)| Ok((part.shard, it?.queue.unwrap_or_default())));
        let found =
            if partial { reachable(found.collect())? } else { found.collect::<Result<_, _>>()? };
        Ok(self.common.totals.queue(parts[0].generation, parts[0].count, found))
    }

    /// Lists one part after another. A token is a part's index, and that part's own token.
    pub(super) async fn page<C: Call>(
        &self,
        parts: &[Target],
        mut request: C,
        token: fn(&mut C) -> &mut String,
        next: fn(&mut C::Answer) -> &mut String,
    ) -> Result<Response<C::Answer>, Status> {
        if let [only] = parts {
            return self.call(*only, request).await.map(Response::new);
        }
        let given = std::mem::take(token(&mut request));
        let (index, own) = given.split_once(':').unwrap_or((&given, ""));
        let mut index =
            page::position(index).map_err(refused)?.min(parts.len() as u64 - 1) as usize;
        *token(&mut request) = own.to_owned();
        loop {
            let mut answer = self.call(parts[index], request.clone()).await?;
            let is_empty = answer.encoded_len() == 0;
            let next = next(&mut answer);
            index += usize::from(next.is_empty());
            if index < parts.len() {
                *next = format!("{index}:{next}");
            }
            if !is_empty || index == parts.len() {
                return Ok(answer.into());
            }
            token(&mut request).clear();
        }
    }

    pub(super) async fn queues(
        &self,
        request: pb::ListQueuesRequest,
    ) -> Result<pb::ListQueuesResponse, Status> {
        let (map, home) = (self.shards.map(), HOME);
        if map.queues.is_empty() {
            return self.call(home, request).await;
        }
        let pooled = join_all(map.pool.plan.keys().map(async |shard| {
            let listed =
                self.call_within(LISTING / 8, Target { shard: *shard, ..home }, request.clone());
            Some((*shard, timeout(LISTING, listed).await.ok()?.ok()?))
        }));
        let (pooled, at_home) = tokio::join!(pooled, self.call(home, request.clone()));
        let pages = pooled.into_iter().flatten().chain([(0, at_home?)]);

        // Names beyond the end of any shard's page may still lack a part.
        let (mut found, mut end) = (BTreeMap::<String, Vec<_>>::new(), None::<String>);
        for (shard, pb::ListQueuesResponse { queues, next_page_token }) in pages {
            end = end.into_iter().chain(Some(next_page_token).filter(|it| !it.is_empty())).min();
            for queue in queues {
                let layout = map.queues.get(&*queue.name).filter(|it| it.stage == Stage::Ready);
                if shard == 0 || layout.is_some_and(|it| it.shards.contains(&shard)) {
                    found.entry(queue.name.clone()).or_default().push((shard, queue));
                }
            }
        }
        let later = map.queues.iter().filter(|(name, _)| ***name > *request.page_token);
        for (name, _) in later.filter(|(_, it)| it.stage == Stage::Ready).take(PAGE_SIZE + 1) {
            found.entry(name.to_string()).or_default();
        }
        found.retain(|name, _| end.as_ref().is_none_or(|end| name <= end));

        let (mut queues, mut bytes) = (Vec::<pb::Queue>::new(), 0);
        for (name, parts) in found {
            if queues.len() == page::size(request.page_size) || bytes >= RESPONSE_BYTES {
                end = queues.last().map(|last| last.name.clone());
                break;
            }
            let (generation, count) =
                map.queues.get(&*name).map_or((0, 1), |it| (it.generation, it.count()));
            let unknown = || pb::Queue { name, unavailable_shards: count, ..Default::default() };
            let queue = self.common.totals.queue(generation, count, parts).unwrap_or_else(unknown);
            bytes += queue.encoded_len();
            queues.push(queue);
        }
        Ok(pb::ListQueuesResponse { queues, next_page_token: end.unwrap_or_default() })
    }

    pub(super) async fn workers_of(
        &self,
        part: Target,
        queue: &str,
    ) -> Result<Vec<pb::Worker>, Status> {
        let (mut workers, mut page_token) = (Vec::new(), String::new());
        loop {
            let request = pb::ListWorkersRequest {
                queue: queue.into(),
                page_size: PAGE_SIZE as u32,
                page_token,
            };
            let page = self.call(part, request).await?;
            workers.extend(page.workers);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(workers);
            }
        }
    }
}

/// The answers of the parts that can be reached, if any can.
pub(super) fn reachable<T>(mut answers: Vec<Result<T, Status>>) -> Result<Vec<T>, Status> {
    if answers.iter().any(Result::is_ok) {
        answers.retain(|it| !it.as_ref().is_err_and(|status| status.code() == Code::Unavailable));
    }
    answers.into_iter().collect()
}
