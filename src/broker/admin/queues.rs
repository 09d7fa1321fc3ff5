//! The admin calls that concern a whole queue, and the list of queues.

use std::{collections::BTreeMap, ops::Bound, time::Duration};

use futures_util::future::join_all;
use keylane_core::{
    catalog::Stage,
    limits::{PAGE_SIZE, RESPONSE_BYTES},
    shard::Command,
};
use prost::Message;
use tokio::time::timeout;

use super::{Scope, audit, describe, growth::with_progress, page, reachable};
use crate::{
    broker::{Broker, SHARD_ZERO},
    cluster::LocalShard,
    history::Entry,
    proto::*,
    wire::{Result, field, internal::Target},
};

/// The list of queues leaves out a shard of the pool that takes longer than this. The metrics are built from that
/// list, and they matter most when a shard is down.
const LIST_TIMEOUT: Duration = Duration::from_secs(2);

impl Broker {
    pub(super) async fn create_queue(
        &self,
        request: CreateQueueRequest,
    ) -> Result<CreateQueueResponse> {
        self.check_sqs_settings(&request.queue, &request.settings).await?;
        let _lock = self.check_fan_out(&request.queue, &request.settings).await?;
        self.create(&request).await?;
        let queue = self.describe_queue(&request.queue).await?;
        self.audit(&request, audit::detail(audit::settings(&request.settings)));
        Ok(CreateQueueResponse { queue })
    }

    pub(super) async fn update_queue(
        &self,
        request: UpdateQueueRequest,
    ) -> Result<UpdateQueueResponse> {
        let (mut _lock, mut shards, mut others) = (None, None, request.clone());
        if self.pinned.is_none() {
            shards = self.take_shards(&request.queue, &mut others.settings).await?;
            self.shards().shard_zero()?.check_version(&field::settings(&request.settings)?)?;
            self.check_sqs_settings(&request.queue, &request.settings).await?;
            _lock = self.check_fan_out(&request.queue, &request.settings).await?;
        }
        let update = async |shard: LocalShard, request: UpdateQueueRequest| {
            let settings = field::settings(&request.settings)?;
            shard.command(request.queue, Command::Configure(settings)).await?;
            Ok(UpdateQueueResponse::default())
        };
        self.all_responses(&others, Scope::All, update).await?;
        if let Some(shards) = shards {
            self.grow(&request.queue, shards).await?;
        }
        let queue = self.describe_queue(&request.queue).await?;
        self.audit(&request, audit::detail(audit::settings(&request.settings)));
        Ok(UpdateQueueResponse { queue })
    }

    pub(super) async fn delete_queue(
        &self,
        request: DeleteQueueRequest,
    ) -> Result<DeleteQueueResponse> {
        self.delete(&request.queue).await?;
        self.audit(&request, Entry::default());
        Ok(DeleteQueueResponse {})
    }

    pub(super) async fn pause_queue(
        &self,
        request: PauseQueueRequest,
    ) -> Result<PauseQueueResponse> {
        let paused = self.first_response(&request, Scope::All, async |shard, request| {
            shard.command(request.queue, Command::Pause(true)).await.map(|_| PauseQueueResponse {})
        });
        paused.await.inspect(|_| self.audit(&request, Entry::default()))
    }

    pub(super) async fn resume_queue(
        &self,
        request: ResumeQueueRequest,
    ) -> Result<ResumeQueueResponse> {
        let resumed = self.first_response(&request, Scope::All, async |shard, request| {
            shard.command(request.queue, Command::Pause(false)).await?;
            Ok(ResumeQueueResponse {})
        });
        resumed.await.inspect(|_| self.audit(&request, Entry::default()))
    }

    pub(super) async fn purge_queue(
        &self,
        request: PurgeQueueRequest,
    ) -> Result<PurgeQueueResponse> {
        let responses = self.change_all_keys(&request, async |shard, request| {
            Ok(PurgeQueueResponse { purged: shard.command(request.queue, Command::Purge).await? })
        });
        let purged = responses.await?.iter().map(|response| response.purged).sum();
        self.audit(&request, audit::detail(audit::count(purged, "event")));
        Ok(PurgeQueueResponse { purged })
    }

    pub(super) async fn get_queue(&self, request: GetQueueRequest) -> Result<GetQueueResponse> {
        let targets = self.partitions(&request.queue).await?;
        let get = async |shard: LocalShard, request: GetQueueRequest| {
            let queue = shard.inspect_queue(request.queue, describe::queue).await?;
            Ok(GetQueueResponse { queue: Some(queue) })
        };
        // In this order, an event that moves meanwhile may be counted twice, but is never missed.
        let (parents, others) = targets.split_at(self.parent_count(&request.queue, &targets));
        let mut responses = self.call_each(parents, &request, get).await;
        responses.extend(self.call_each(others, &request, get).await);
        // The old partitions alone would miss what has moved meanwhile.
        let catalog = self.shards().catalog();
        let layout = catalog.queues.get(&*request.queue).filter(|_| self.pinned.is_none());
        if layout.is_some_and(|layout| layout.shards.len() > targets.len()) {
            return Box::pin(self.get_queue(request)).await;
        }
        let found = responses.into_iter().zip(&targets);
        let found = found.map(|(it, target)| Ok((target.shard, it?.queue.unwrap_or_default())));
        let found = if request.partial { reachable(found.collect()) } else { found.collect() };
        let (generation, count) = (targets[0].generation, targets.len() as u32);
        let merge = |partitions| self.shared.totals.queue(generation, count, partitions);
        let queue = match self.pinned {
            Some(_) => merge(found?),
            None => with_progress(&catalog, found?, merge),
        };
        Ok(GetQueueResponse { queue })
    }

    async fn describe_queue(&self, name: &str) -> Result<Option<Queue>> {
        Ok(self.get_queue(GetQueueRequest { queue: name.into(), partial: false }).await?.queue)
    }

    /// A page token is the name of the first source on the page.
    pub(super) async fn list_sources(
        &self,
        request: ListSourcesRequest,
    ) -> Result<ListSourcesResponse> {
        let page = self.page(&request, Scope::All, async |shard, request| {
            let ListSourcesRequest { queue, prefix, page_size, page_token } = request;
            let shards = shard.layout().count;
            let page = shard.inspect_queue(queue, move |queue, _, _| {
                let shard = queue.partition().index();
                let from = Bound::Included(page_token.as_str().max(prefix.as_str()));
                let all = queue.sources().range::<str, _>((from, Bound::Unbounded));
                let mut matching =
                    all.take_while(|(name, _)| name.starts_with(&prefix)).map(|(name, offset)| {
                        Source { name: name.to_string(), offset: *offset, shard, shards }
                    });
                let sources = matching.by_ref().take(page::size(page_size)).collect();
                let next_page_token = matching.next().map(|next| next.name).unwrap_or_default();
                ListSourcesResponse { sources, next_page_token }
            });
            page.await
        });
        page.await
    }

    /// Every queue that the caller may see.
    pub async fn all_queues(&self) -> Result<Vec<Queue>> {
        let (mut queues, mut page_token) = (Vec::new(), String::new());
        loop {
            let request = ListQueuesRequest { page_size: PAGE_SIZE as u32, page_token };
            let page = self.list_queues(request).await?;
            queues.extend(page.queues);
            if page.next_page_token.is_empty() {
                return Ok(queues);
            }
            page_token = page.next_page_token;
        }
    }

    /// A page token is the name of the queue before the page, so it must be a queue that the caller may see.
    pub(super) async fn list_queues(
        &self,
        mut request: ListQueuesRequest,
    ) -> Result<ListQueuesResponse> {
        let _permit = self.permit_to_list().await?;
        loop {
            let mut page = self.page_of_queues(&request).await?;
            page.queues.retain(|queue| self.caller.may_use(&queue.name));
            match page.queues.last() {
                _ if page.next_page_token.is_empty() => return Ok(page),
                Some(last) => {
                    return Ok(ListQueuesResponse { next_page_token: last.name.clone(), ..page });
                }
                None => request.page_token = page.next_page_token,
            }
        }
    }

    /// Asks every shard for a page, and merges each queue's partitions.
    async fn page_of_queues(&self, request: &ListQueuesRequest) -> Result<ListQueuesResponse> {
        let (catalog, shard_zero) =
            (self.shards().catalog(), self.call(SHARD_ZERO, request.clone(), on_shard));
        if self.pinned.is_some() || catalog.queues.is_empty() {
            return shard_zero.await;
        }
        let pooled = join_all(catalog.pool.plan.keys().copied().map(|shard| async move {
            let client =
                self.client(Target { shard, ..SHARD_ZERO }, LIST_TIMEOUT / 8).await.ok()?;
            let page = timeout(LIST_TIMEOUT, client.call(request.clone(), on_shard)).await;
            Some((shard, page.ok()?.ok()?))
        }));
        let (pooled, shard_zero) = tokio::join!(pooled, shard_zero);

        // A name beyond the end of any shard's page may lack that shard's partition, so this page ends there too.
        let (mut found, mut end) = (BTreeMap::<String, Vec<_>>::new(), None::<String>);
        for (shard, page) in pooled.into_iter().flatten().chain([(0, shard_zero?)]) {
            end =
                end.into_iter().chain(Some(page.next_page_token).filter(|it| !it.is_empty())).min();
            for queue in page.queues {
                let layout = catalog.queues.get(&*queue.name).filter(|it| it.stage == Stage::Ready);
                if shard == 0 || layout.is_some_and(|layout| layout.shards.contains(&shard)) {
                    found.entry(queue.name.clone()).or_default().push((shard, queue));
                }
            }
        }
        // A queue is listed even if none of its shards answered.
        let later = catalog.queues.iter().filter(|(name, _)| ***name > *request.page_token);
        for (name, _) in later.filter(|(_, it)| it.stage == Stage::Ready).take(PAGE_SIZE + 1) {
            found.entry(name.to_string()).or_default();
        }
        found.retain(|name, _| end.as_ref().is_none_or(|end| name <= end));

        let queues = found.into_iter().map(|(name, partitions)| {
            let layout = catalog.queues.get(&*name);
            let (generation, count) = layout.map_or((0, 1), |it| (it.generation, it.count()));
            let unknown = || Queue { name, unavailable_shards: count, ..Default::default() };
            let merge = |partitions| self.shared.totals.queue(generation, count, partitions);
            with_progress(&catalog, partitions, merge).unwrap_or_else(unknown)
        });
        let mut page = fill_page(queues, request.page_size);
        if page.next_page_token.is_empty() {
            page.next_page_token = end.unwrap_or_default();
        }
        Ok(page)
    }
}

/// A page of the partitions that one shard holds.
async fn on_shard(shard: LocalShard, request: ListQueuesRequest) -> Result<ListQueuesResponse> {
    let page = shard.inspect(move |view| {
        let queues = view.ledger.queues_after(&request.page_token);
        let queues = queues.map(|queue| describe::queue(queue, view.balancer(queue), view.now));
        Ok(fill_page(queues, request.page_size))
    });
    page.await
}

fn fill_page(queues: impl Iterator<Item = Queue>, page_size: u32) -> ListQueuesResponse {
    let (mut page, mut bytes) = (ListQueuesResponse::default(), 0);
    for queue in queues {
        if page.queues.len() == page::size(page_size) || bytes >= RESPONSE_BYTES {
            page.next_page_token = page.queues.last().map(|it| it.name.clone()).unwrap_or_default();
            break;
        }
        bytes += queue.encoded_len();
        page.queues.push(queue);
    }
    page
}
