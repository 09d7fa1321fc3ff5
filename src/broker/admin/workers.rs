//! The admin calls that concern workers, and the keys that are assigned to them.

use futures_util::future::join_all;
use keylane_core::{
    ledger::{self, Lane},
    limits::PAGE_SIZE,
    shard::Command,
};
use tonic::Code;

use super::{AdminCall, Scope, audit, describe, merge, page, reachable};
use crate::{
    broker::Broker,
    cluster::LocalShard,
    proto::*,
    wire::{Result, field, internal::Target},
};

impl Broker {
    pub(super) async fn drain_worker(
        &self,
        request: DrainWorkerRequest,
    ) -> Result<DrainWorkerResponse> {
        let drained = self.on_worker(&request, &request.worker, async |shard, request| {
            shard.command(request.queue, Command::Drain(request.worker)).await?;
            Ok(DrainWorkerResponse {})
        });
        drained.await
    }

    pub(super) async fn evict_worker(
        &self,
        request: EvictWorkerRequest,
    ) -> Result<EvictWorkerResponse> {
        let evicted = self.on_worker(&request, &request.worker, async |shard, request| {
            shard.command(request.queue, Command::Evict(request.worker)).await?;
            Ok(EvictWorkerResponse {})
        });
        evicted.await
    }

    /// Runs `handler` on every partition, and records the change. A worker that pulls is known only to the
    /// partitions that it has reached, so "not found" is the answer only if all partitions say so.
    async fn on_worker<C: AdminCall>(
        &self,
        request: &C,
        worker: &str,
        handler: impl AsyncFnOnce(LocalShard, C) -> Result<C::Response> + Copy,
    ) -> Result<C::Response> {
        field::worker_name(worker)?;
        let targets = self.targets(request, Scope::All).await?;
        let mut responses = self.call_each(&targets, request, handler).await;
        responses.sort_by_key(|response| match response {
            Err(error) if error.code() != Code::NotFound => 0,
            Ok(_) => 1,
            Err(_) => 2,
        });
        responses.swap_remove(0).inspect(|_| self.audit(request, audit::worker(worker)))
    }

    pub(super) async fn list_workers(
        &self,
        request: ListWorkersRequest,
    ) -> Result<ListWorkersResponse> {
        let _permit = self.permit_to_list().await?;
        let targets = self.partitions(&request.queue).await?;
        if let [only] = targets[..] {
            return self.call(only, request, workers_on_shard).await;
        }
        let (start, size) = (page::position(&request.page_token)?, page::size(request.page_size));
        let lists = join_all(targets.into_iter().map(|it| self.all_workers(it, &request.queue)));
        let merged = merge::workers(reachable(lists.await)?);
        let (workers, next_page_token) = page::slice(merged.into_iter(), start, size);
        Ok(ListWorkersResponse { workers, next_page_token })
    }

    async fn all_workers(&self, target: Target, queue: &str) -> Result<Vec<Worker>> {
        let (mut workers, mut page_token, page_size) =
            (Vec::new(), String::new(), PAGE_SIZE as u32);
        loop {
            let request = ListWorkersRequest { queue: queue.into(), page_size, page_token };
            let page = self.call(target, request, workers_on_shard).await?;
            workers.extend(page.workers);
            if page.next_page_token.is_empty() {
                return Ok(workers);
            }
            page_token = page.next_page_token;
        }
    }

    pub(super) async fn list_assignments(
        &self,
        request: ListAssignmentsRequest,
    ) -> Result<ListAssignmentsResponse> {
        self.page(&request, Scope::Key(&request.key), assignments_on_shard).await
    }
}

async fn workers_on_shard(
    shard: LocalShard,
    request: ListWorkersRequest,
) -> Result<ListWorkersResponse> {
    let (start, size) = (page::position(&request.page_token)?, page::size(request.page_size));
    let page = shard.inspect_queue(request.queue, move |queue, balancer, now| {
        let named = balancer.workers().filter(|worker| !worker.name.is_empty());
        let (workers, next_page_token) = page::slice(named, start, size);
        let workers = workers.into_iter().map(|it| describe::worker(queue, it, now)).collect();
        ListWorkersResponse { workers, next_page_token }
    });
    page.await
}

async fn assignments_on_shard(
    shard: LocalShard,
    request: ListAssignmentsRequest,
) -> Result<ListAssignmentsResponse> {
    let (size, mut next) =
        (page::size(request.page_size), Some(page::position(&request.page_token)?));
    let mut assignments = Vec::new();
    while let Some(start) = next.filter(|_| assignments.len() < size) {
        let ListAssignmentsRequest { queue, worker, key, .. } = request.clone();
        let wanted = size - assignments.len();
        let step = shard.inspect_queue(queue, move |queue, balancer, now| {
            let lowest_taken = balancer.lowest_priority_taken();
            let assignment = |id, lane: &Lane| {
                let owner =
                    balancer.owner(id).filter(|it| worker.is_empty() || it.name == worker)?;
                let status = balancer.key(queue, id, lowest_taken, now).status;
                Some(Assignment {
                    key: lane.key().as_str().to_owned(),
                    worker: owner.name.clone(),
                    status: describe::key_status(status).into(),
                    pending: lane.depth() as u64,
                })
            };
            if key.is_empty() {
                return page::scan_lanes(queue, start, wanted, assignment);
            }
            let lane = queue.lanes().find(ledger::Key::Named(&key));
            (Vec::from_iter(lane.and_then(|id| assignment(id, &queue.lanes()[id]))), None)
        });
        let (found, rest) = step.await?;
        assignments.extend(found);
        next = rest;
    }
    Ok(ListAssignmentsResponse { assignments, next_page_token: page::token(next) })
}
