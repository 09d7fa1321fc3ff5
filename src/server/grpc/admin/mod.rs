//! `AdminService`: each call is a command to the shard, or a brief look at it.

mod dead;
mod describe;
mod events;
mod keys;
pub mod page;
mod sources;

use keylane_core::balancer::Balancer;
use keylane_core::ledger::{Queue, Refusal, Time};
use keylane_core::limits::{PAGE_SIZE, RESPONSE_BYTES};
use keylane_core::shard::{self, Command, KeyCommand};
use prost::Message;
use tonic::Request;

use super::{Response, field};
use crate::cluster::Handle;
use crate::proto as pb;
use crate::proto::admin_service_server::AdminService;
use crate::server::grpc::refused;

#[derive(Clone)]
pub struct Admin {
    shard: Handle,
}

impl Admin {
    pub fn new(shard: Handle) -> Self {
        Self { shard }
    }

    async fn command(&self, queue: String, command: Command) -> Result<u64, Refusal> {
        field::queue(&queue)?;
        self.shard.call(|reply| shard::Request::Command { queue, command, reply }).await
    }

    async fn key_command(
        &self,
        queue: String,
        key: String,
        command: KeyCommand,
    ) -> Result<u64, Refusal> {
        self.command(queue, Command::Key(named_key(key)?, command)).await
    }

    /// Runs `look` on the shard's thread.
    async fn look<T: Send + 'static>(
        &self,
        queue: String,
        look: impl FnOnce(&Queue, &Balancer, Time) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        field::queue(&queue)?;
        self.shard
            .inspect(move |view| {
                view.queue(&queue).and_then(|(queue, balancer)| look(queue, balancer, view.now))
            })
            .await
    }

    async fn queue(&self, name: String) -> Result<Option<pb::Queue>, Refusal> {
        self.look(name, |queue, balancer, now| Ok(Some(describe::queue(queue, balancer, now))))
            .await
    }
}

fn named_key(key: String) -> Result<String, Refusal> {
    if key.is_empty() {
        return Err(Refusal::invalid(
            "the key is empty, and events without a key have no lane in common: name one",
        ));
    }
    field::key(&key).map(|()| key)
}

pub fn settings(
    given: impl IntoIterator<Item = (String, String)>,
) -> Result<Vec<(String, String)>, Refusal> {
    let given: Vec<_> = given.into_iter().collect();
    field::at_most("the request", given.len(), PAGE_SIZE, "settings", "send fewer at once")
        .map(|()| given)
}

fn worker_name(name: String) -> Result<String, Refusal> {
    field::worker_name(&name).map(|()| name)
}

#[tonic::async_trait]
impl AdminService for Admin {
    async fn create_queue(
        &self,
        request: Request<pb::CreateQueueRequest>,
    ) -> Response<pb::CreateQueueResponse> {
        let request = request.into_inner();
        self.command(
            request.queue.clone(),
            Command::Create(settings(request.settings).map_err(refused)?),
        )
        .await
        .map_err(refused)?;
        Ok(pb::CreateQueueResponse { queue: self.queue(request.queue).await.map_err(refused)? }
            .into())
    }

    async fn update_queue(
        &self,
        request: Request<pb::UpdateQueueRequest>,
    ) -> Response<pb::UpdateQueueResponse> {
        let request = request.into_inner();
        self.command(
            request.queue.clone(),
            Command::Configure(settings(request.settings).map_err(refused)?),
        )
        .await
        .map_err(refused)?;
        Ok(pb::UpdateQueueResponse { queue: self.queue(request.queue).await.map_err(refused)? }
            .into())
    }

    async fn get_queue(
        &self,
        request: Request<pb::GetQueueRequest>,
    ) -> Response<pb::GetQueueResponse> {
        Ok(pb::GetQueueResponse {
            queue: self.queue(request.into_inner().queue).await.map_err(refused)?,
        }
        .into())
    }

    async fn list_queues(
        &self,
        request: Request<pb::ListQueuesRequest>,
    ) -> Response<pb::ListQueuesResponse> {
        let pb::ListQueuesRequest { page_size, page_token } = request.into_inner();
        let page = self.shard.inspect(move |view| {
            let (mut page, mut bytes) = (pb::ListQueuesResponse::default(), 0);
            for queue in view.ledger.queues_after(&page_token) {
                if page.queues.len() == page::size(page_size) || bytes >= RESPONSE_BYTES {
                    page.next_page_token =
                        page.queues.last().map(|last| last.name.clone()).unwrap_or_default();
                    break;
                }
                let described = describe::queue(queue, view.balancer(queue), view.now);
                bytes += described.encoded_len();
                page.queues.push(described);
            }
            Ok(page)
        });
        Ok(page.await.map_err(refused)?.into())
    }

    async fn delete_queue(
        &self,
        request: Request<pb::DeleteQueueRequest>,
    ) -> Response<pb::DeleteQueueResponse> {
        self.command(request.into_inner().queue, Command::Delete).await.map_err(refused)?;
        Ok(pb::DeleteQueueResponse {}.into())
    }

    async fn pause_queue(
        &self,
        request: Request<pb::PauseQueueRequest>,
    ) -> Response<pb::PauseQueueResponse> {
        self.command(request.into_inner().queue, Command::Pause(true)).await.map_err(refused)?;
        Ok(pb::PauseQueueResponse {}.into())
    }

    async fn resume_queue(
        &self,
        request: Request<pb::ResumeQueueRequest>,
    ) -> Response<pb::ResumeQueueResponse> {
        self.command(request.into_inner().queue, Command::Pause(false)).await.map_err(refused)?;
        Ok(pb::ResumeQueueResponse {}.into())
    }

    async fn purge_queue(
        &self,
        request: Request<pb::PurgeQueueRequest>,
    ) -> Response<pb::PurgeQueueResponse> {
        Ok(pb::PurgeQueueResponse {
            purged: self
                .command(request.into_inner().queue, Command::Purge)
                .await
                .map_err(refused)?,
        }
        .into())
    }

    async fn peek(&self, request: Request<pb::PeekRequest>) -> Response<pb::PeekResponse> {
        Ok(self.peek_events(request.into_inner()).await.map_err(refused)?.into())
    }

    async fn get_key(&self, request: Request<pb::GetKeyRequest>) -> Response<pb::GetKeyResponse> {
        let pb::GetKeyRequest { queue, key } = request.into_inner();
        Ok(pb::GetKeyResponse {
            key: Some(self.key(queue, named_key(key).map_err(refused)?).await.map_err(refused)?),
        }
        .into())
    }

    async fn list_keys(
        &self,
        request: Request<pb::ListKeysRequest>,
    ) -> Response<pb::ListKeysResponse> {
        Ok(self.keys(request.into_inner()).await.map_err(refused)?.into())
    }

    async fn resume_key(
        &self,
        request: Request<pb::ResumeKeyRequest>,
    ) -> Response<pb::ResumeKeyResponse> {
        let pb::ResumeKeyRequest { queue, key, all } = request.into_inner();
        let command = if all {
            Command::ResumeAll
        } else {
            Command::Key(named_key(key).map_err(refused)?, KeyCommand::Resume)
        };
        Ok(pb::ResumeKeyResponse { resumed: self.command(queue, command).await.map_err(refused)? }
            .into())
    }

    async fn skip_key(
        &self,
        request: Request<pb::SkipKeyRequest>,
    ) -> Response<pb::SkipKeyResponse> {
        let pb::SkipKeyRequest { queue, key, id } = request.into_inner();
        let id = match id {
            None => self.key_command(queue, key, KeyCommand::Skip).await.map_err(refused)?,
            Some(id) => match self
                .key_command(queue, key, KeyCommand::SkipEvent(id))
                .await
                .map_err(refused)?
            {
                0 => 0,
                _ => id,
            },
        };
        Ok(pb::SkipKeyResponse { id }.into())
    }

    async fn purge_key(
        &self,
        request: Request<pb::PurgeKeyRequest>,
    ) -> Response<pb::PurgeKeyResponse> {
        let pb::PurgeKeyRequest { queue, key } = request.into_inner();
        Ok(pb::PurgeKeyResponse {
            purged: self.key_command(queue, key, KeyCommand::Purge).await.map_err(refused)?,
        }
        .into())
    }

    async fn ban_key(&self, request: Request<pb::BanKeyRequest>) -> Response<pb::BanKeyResponse> {
        let pb::BanKeyRequest { queue, key, duration } = request.into_inner();
        self.key_command(
            queue,
            key,
            KeyCommand::Ban(field::duration("the ban's duration", duration).map_err(refused)?),
        )
        .await
        .map_err(refused)?;
        Ok(pb::BanKeyResponse {}.into())
    }

    async fn unban_key(
        &self,
        request: Request<pb::UnbanKeyRequest>,
    ) -> Response<pb::UnbanKeyResponse> {
        let pb::UnbanKeyRequest { queue, key } = request.into_inner();
        self.key_command(queue, key, KeyCommand::Unban).await.map_err(refused)?;
        Ok(pb::UnbanKeyResponse {}.into())
    }

    async fn move_key(
        &self,
        request: Request<pb::MoveKeyRequest>,
    ) -> Response<pb::MoveKeyResponse> {
        let pb::MoveKeyRequest { queue, key, worker } = request.into_inner();
        self.command(
            queue,
            Command::Move {
                key: named_key(key).map_err(refused)?,
                worker: worker_name(worker).map_err(refused)?,
            },
        )
        .await
        .map_err(refused)?;
        Ok(pb::MoveKeyResponse {}.into())
    }

    async fn clear_key_state(
        &self,
        request: Request<pb::ClearKeyStateRequest>,
    ) -> Response<pb::ClearKeyStateResponse> {
        let pb::ClearKeyStateRequest { queue, key } = request.into_inner();
        self.key_command(queue, key, KeyCommand::ClearState).await.map_err(refused)?;
        Ok(pb::ClearKeyStateResponse {}.into())
    }

    async fn list_assignments(
        &self,
        request: Request<pb::ListAssignmentsRequest>,
    ) -> Response<pb::ListAssignmentsResponse> {
        Ok(self.assignments(request.into_inner()).await.map_err(refused)?.into())
    }

    async fn list_workers(
        &self,
        request: Request<pb::ListWorkersRequest>,
    ) -> Response<pb::ListWorkersResponse> {
        let pb::ListWorkersRequest { queue, page_size, page_token } = request.into_inner();
        let (start, size) = (page::position(&page_token).map_err(refused)?, page::size(page_size));
        let page = self.look(queue, move |queue, balancer, now| {
            let mut named =
                balancer.workers().filter(|worker| !worker.name.is_empty()).skip(start as usize);
            let workers = named
                .by_ref()
                .take(size)
                .map(|worker| describe::worker(queue, worker, now))
                .collect();
            Ok(pb::ListWorkersResponse {
                workers,
                next_page_token: page::token(named.next().map(|_| start + size as u64)),
            })
        });
        Ok(page.await.map_err(refused)?.into())
    }

    async fn list_sources(
        &self,
        request: Request<pb::ListSourcesRequest>,
    ) -> Response<pb::ListSourcesResponse> {
        Ok(self.sources(request.into_inner()).await.map_err(refused)?.into())
    }

    async fn drain_worker(
        &self,
        request: Request<pb::DrainWorkerRequest>,
    ) -> Response<pb::DrainWorkerResponse> {
        let pb::DrainWorkerRequest { queue, worker } = request.into_inner();
        self.command(queue, Command::Drain(worker_name(worker).map_err(refused)?))
            .await
            .map_err(refused)?;
        Ok(pb::DrainWorkerResponse {}.into())
    }

    async fn evict_worker(
        &self,
        request: Request<pb::EvictWorkerRequest>,
    ) -> Response<pb::EvictWorkerResponse> {
        let pb::EvictWorkerRequest { queue, worker } = request.into_inner();
        self.command(queue, Command::Evict(worker_name(worker).map_err(refused)?))
            .await
            .map_err(refused)?;
        Ok(pb::EvictWorkerResponse {}.into())
    }

    async fn list_dead_letters(
        &self,
        request: Request<pb::ListDeadLettersRequest>,
    ) -> Response<pb::ListDeadLettersResponse> {
        Ok(self.dead_letters(request.into_inner()).await.map_err(refused)?.into())
    }

    async fn get_dead_letter(
        &self,
        request: Request<pb::GetDeadLetterRequest>,
    ) -> Response<pb::GetDeadLetterResponse> {
        let pb::GetDeadLetterRequest { queue, id } = request.into_inner();
        Ok(self.dead_letter(queue, id).await.map_err(refused)?.into())
    }

    async fn redrive_dead_letters(
        &self,
        request: Request<pb::RedriveDeadLettersRequest>,
    ) -> Response<pb::RedriveDeadLettersResponse> {
        let pb::RedriveDeadLettersRequest { queue, selection } = request.into_inner();
        Ok(pb::RedriveDeadLettersResponse {
            redriven: self.redrive(queue, selection).await.map_err(refused)?,
        }
        .into())
    }

    async fn purge_dead_letters(
        &self,
        request: Request<pb::PurgeDeadLettersRequest>,
    ) -> Response<pb::PurgeDeadLettersResponse> {
        let pb::PurgeDeadLettersRequest { queue, selection } = request.into_inner();
        Ok(pb::PurgeDeadLettersResponse {
            purged: self.purge_dead(queue, selection).await.map_err(refused)?,
        }
        .into())
    }
}
