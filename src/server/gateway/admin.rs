//! `AdminService` over all of a queue's parts.

use std::cmp::Reverse;

use futures_util::future::join_all;
use keylane_core::routing::Route;
use tonic::{Request, Response, Status};

use super::{Gateway, calls::Call, index_of, lists::reachable, merge};
use crate::server::grpc::refused;
use crate::{
    cluster::pb::Target,
    proto::{self as pb, admin_service_server::AdminService, dead_letter_selection::Which},
    server::grpc::page,
};

/// The parts that a call concerns.
#[derive(Clone, Copy)]
enum Scope<'a> {
    All,
    /// All, if it is empty.
    Key(&'a str),
    Id(u64),
}

impl<'a> Scope<'a> {
    fn of(selection: &'a Option<pb::DeadLetterSelection>) -> Self {
        match selection.as_ref().and_then(|selection| selection.which.as_ref()) {
            Some(Which::Id(id)) => Self::Id(*id),
            Some(Which::Key(key)) => Self::Key(key),
            _ => Self::All,
        }
    }
}

impl Gateway {
    async fn within(&self, queue: &str, scope: Scope<'_>) -> Result<Vec<Target>, Status> {
        let parts = self.parts(queue).await?;
        let index = match scope {
            Scope::All => None,
            Scope::Key(key) => Route { key: key.as_bytes(), ..Route::default() }
                .shard(parts.len() as u32)
                .map(|index| index as usize),
            Scope::Id(id) => Some(index_of(id, parts.len())),
        };
        Ok(index.map_or(parts.clone(), |index| vec![parts[index]]))
    }

    async fn ask<C: Call>(
        &self,
        queue: &str,
        scope: Scope<'_>,
        request: &C,
    ) -> Result<Vec<C::Answer>, Status> {
        self.call_all(&self.within(queue, scope).await?, request.clone()).await
    }

    /// For a call that one part answers, or all answer alike.
    async fn ask_one<C: Call>(
        &self,
        queue: &str,
        scope: Scope<'_>,
        request: &C,
    ) -> Answer<C::Answer> {
        Ok(self.ask(queue, scope, request).await?.swap_remove(0).into())
    }

    /// A worker that pulls is known only to the parts that it has reached.
    async fn ask_of_worker<C: Call>(&self, queue: &str, request: &C) -> Answer<C::Answer> {
        let mut answers = self.call_each(&self.parts(queue).await?, request.clone()).await;
        answers.sort_by_key(|answer| match answer {
            Err(status) if status.code() != tonic::Code::NotFound => 0,
            Ok(_) => 1,
            Err(_) => 2,
        });
        answers.swap_remove(0).map(Response::new)
    }
}

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl AdminService for Gateway {
    async fn create_queue(
        &self,
        request: Request<pb::CreateQueueRequest>,
    ) -> Answer<pb::CreateQueueResponse> {
        let it = request.into_inner();
        self.create(it.clone()).await?;
        Ok(pb::CreateQueueResponse { queue: self.describe(it.queue, false).await? }.into())
    }

    async fn update_queue(
        &self,
        request: Request<pb::UpdateQueueRequest>,
    ) -> Answer<pb::UpdateQueueResponse> {
        let it = request.into_inner();
        self.shards
            .check_version(&crate::server::grpc::settings(it.settings.clone()).map_err(refused)?)
            .map_err(refused)?;
        self.ask(&it.queue, Scope::All, &it).await?;
        Ok(pb::UpdateQueueResponse { queue: self.describe(it.queue, false).await? }.into())
    }

    async fn get_queue(
        &self,
        request: Request<pb::GetQueueRequest>,
    ) -> Answer<pb::GetQueueResponse> {
        let it = request.into_inner();
        Ok(pb::GetQueueResponse { queue: self.describe(it.queue, it.partial).await? }.into())
    }

    async fn list_queues(
        &self,
        request: Request<pb::ListQueuesRequest>,
    ) -> Answer<pb::ListQueuesResponse> {
        let it = request.into_inner();
        self.queues(it).await.map(Response::new)
    }

    async fn delete_queue(
        &self,
        request: Request<pb::DeleteQueueRequest>,
    ) -> Answer<pb::DeleteQueueResponse> {
        let it = request.into_inner();
        self.delete(it).await.map(|()| pb::DeleteQueueResponse {}.into())
    }

    async fn pause_queue(
        &self,
        request: Request<pb::PauseQueueRequest>,
    ) -> Answer<pb::PauseQueueResponse> {
        let it = request.into_inner();
        self.ask_one(&it.queue, Scope::All, &it).await
    }

    async fn resume_queue(
        &self,
        request: Request<pb::ResumeQueueRequest>,
    ) -> Answer<pb::ResumeQueueResponse> {
        let it = request.into_inner();
        self.ask_one(&it.queue, Scope::All, &it).await
    }

    async fn get_key(&self, request: Request<pb::GetKeyRequest>) -> Answer<pb::GetKeyResponse> {
        let it = request.into_inner();
        self.ask_one(&it.queue, Scope::Key(&it.key), &it).await
    }

    async fn skip_key(&self, request: Request<pb::SkipKeyRequest>) -> Answer<pb::SkipKeyResponse> {
        let it = request.into_inner();
        self.ask_one(&it.queue, Scope::Key(&it.key), &it).await
    }

    async fn purge_key(
        &self,
        request: Request<pb::PurgeKeyRequest>,
    ) -> Answer<pb::PurgeKeyResponse> {
        let it = request.into_inner();
        self.ask_one(&it.queue, Scope::Key(&it.key), &it).await
    }

    async fn ban_key(&self, request: Request<pb::BanKeyRequest>) -> Answer<pb::BanKeyResponse> {
        let it = request.into_inner();
        self.ask_one(&it.queue, Scope::Key(&it.key), &it).await
    }

    async fn unban_key(
        &self,
        request: Request<pb::UnbanKeyRequest>,
    ) -> Answer<pb::UnbanKeyResponse> {
        let it = request.into_inner();
        self.ask_one(&it.queue, Scope::Key(&it.key), &it).await
    }

    async fn move_key(&self, request: Request<pb::MoveKeyRequest>) -> Answer<pb::MoveKeyResponse> {
        let it = request.into_inner();
        self.ask_one(&it.queue, Scope::Key(&it.key), &it).await
    }

    async fn clear_key_state(
        &self,
        request: Request<pb::ClearKeyStateRequest>,
    ) -> Answer<pb::ClearKeyStateResponse> {
        let it = request.into_inner();
        self.ask_one(&it.queue, Scope::Key(&it.key), &it).await
    }

    async fn get_dead_letter(
        &self,
        request: Request<pb::GetDeadLetterRequest>,
    ) -> Answer<pb::GetDeadLetterResponse> {
        let it = request.into_inner();
        self.ask_one(&it.queue, Scope::Id(it.id), &it).await
    }

    async fn purge_queue(
        &self,
        request: Request<pb::PurgeQueueRequest>,
    ) -> Answer<pb::PurgeQueueResponse> {
        let it = request.into_inner();
        let parts = self.ask(&it.queue, Scope::All, &it).await?;
        Ok(pb::PurgeQueueResponse { purged: parts.iter().map(|part| part.purged).sum() }.into())
    }

    async fn resume_key(
        &self,
        request: Request<pb::ResumeKeyRequest>,
    ) -> Answer<pb::ResumeKeyResponse> {
        let it = request.into_inner();
        let parts =
            self.ask(&it.queue, if it.all { Scope::All } else { Scope::Key(&it.key) }, &it).await?;
        Ok(pb::ResumeKeyResponse { resumed: parts.iter().map(|part| part.resumed).sum() }.into())
    }

    async fn redrive_dead_letters(
        &self,
        request: Request<pb::RedriveDeadLettersRequest>,
    ) -> Answer<pb::RedriveDeadLettersResponse> {
        let it = request.into_inner();
        let parts = self.ask(&it.queue, Scope::of(&it.selection), &it).await?;
        Ok(pb::RedriveDeadLettersResponse {
            redriven: parts.iter().map(|part| part.redriven).sum(),
        }
        .into())
    }

    async fn purge_dead_letters(
        &self,
        request: Request<pb::PurgeDeadLettersRequest>,
    ) -> Answer<pb::PurgeDeadLettersResponse> {
        let it = request.into_inner();
        let parts = self.ask(&it.queue, Scope::of(&it.selection), &it).await?;
        Ok(pb::PurgeDeadLettersResponse { purged: parts.iter().map(|part| part.purged).sum() }
            .into())
    }

    async fn peek(&self, request: Request<pb::PeekRequest>) -> Answer<pb::PeekResponse> {
        let it = request.into_inner();
        let parts = self.within(&it.queue, Scope::Key(it.key())).await?;
        self.page(&parts, it, |it| &mut it.page_token, |it| &mut it.next_page_token).await
    }

    async fn list_assignments(
        &self,
        request: Request<pb::ListAssignmentsRequest>,
    ) -> Answer<pb::ListAssignmentsResponse> {
        let it = request.into_inner();
        let parts = self.within(&it.queue, Scope::Key(&it.key)).await?;
        self.page(&parts, it, |it| &mut it.page_token, |it| &mut it.next_page_token).await
    }

    async fn list_dead_letters(
        &self,
        request: Request<pb::ListDeadLettersRequest>,
    ) -> Answer<pb::ListDeadLettersResponse> {
        let it = request.into_inner();
        let parts = self.within(&it.queue, Scope::Key(it.key())).await?;
        self.page(&parts, it, |it| &mut it.page_token, |it| &mut it.next_page_token).await
    }

    async fn list_sources(
        &self,
        request: Request<pb::ListSourcesRequest>,
    ) -> Answer<pb::ListSourcesResponse> {
        let it = request.into_inner();
        let parts = self.parts(&it.queue).await?;
        self.page(&parts, it, |it| &mut it.page_token, |it| &mut it.next_page_token).await
    }

    async fn list_keys(
        &self,
        request: Request<pb::ListKeysRequest>,
    ) -> Answer<pb::ListKeysResponse> {
        let it = request.into_inner();
        let (parts, order, size) =
            (self.parts(&it.queue).await?, it.order(), page::size(it.page_size));
        if order == pb::KeyOrder::Unspecified || parts.len() == 1 {
            return self
                .page(&parts, it, |it| &mut it.page_token, |it| &mut it.next_page_token)
                .await;
        }
        let mut keys: Vec<_> = reachable(self.call_each(&parts, it).await)?
            .into_iter()
            .flat_map(|it| it.keys)
            .collect();
        match order {
            pb::KeyOrder::Age => keys.sort_by_key(|key| Reverse(merge::span(key.age))),
            _ => keys.sort_by_key(|key| Reverse(key.pending)),
        }
        keys.truncate(size);
        Ok(pb::ListKeysResponse { keys, next_page_token: String::new() }.into())
    }

    async fn list_workers(
        &self,
        request: Request<pb::ListWorkersRequest>,
    ) -> Answer<pb::ListWorkersResponse> {
        let it = request.into_inner();
        let parts = self.parts(&it.queue).await?;
        if let [only] = parts[..] {
            return self.call(only, it).await.map(Response::new);
        }
        let (start, size) =
            (page::position(&it.page_token).map_err(refused)?, page::size(it.page_size));
        let lists =
            reachable(join_all(parts.iter().map(|part| self.workers_of(*part, &it.queue))).await)?;
        let mut all = merge::workers(lists).into_iter().skip(start as usize);
        let workers = all.by_ref().take(size).collect();
        let next_page_token = page::token(all.next().map(|_| start + size as u64));
        Ok(pb::ListWorkersResponse { workers, next_page_token }.into())
    }

    async fn drain_worker(
        &self,
        request: Request<pb::DrainWorkerRequest>,
    ) -> Answer<pb::DrainWorkerResponse> {
        let it = request.into_inner();
        self.ask_of_worker(&it.queue, &it).await
    }

    async fn evict_worker(
        &self,
        request: Request<pb::EvictWorkerRequest>,
    ) -> Answer<pb::EvictWorkerResponse> {
        let it = request.into_inner();
        self.ask_of_worker(&it.queue, &it).await
    }
}
