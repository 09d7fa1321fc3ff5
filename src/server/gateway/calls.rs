//! The unary calls that one shard can answer, and what it does with each.

use bytes::Bytes;
use keylane_core::{
    catalog::Floor,
    ledger::Refusal,
    shard::{self, Command, PartitionCommand},
};
use prost::Message;
use tonic::{Request, Status};

use super::Gateway;
use crate::server::grpc::refused;
use crate::{
    cluster::pb::{self as inner, Target},
    codec::{Decode, Encode},
    proto::{
        self as pb, admin_service_server::AdminService, history_service_server::HistoryService,
    },
    server::{
        grpc::{
            self,
            hot::{producer_service_server::ProducerService, worker_service_server::WorkerService},
        },
        meter,
    },
};

pub(super) trait Call: Encode + Decode + Clone + Send + Sync + 'static {
    /// Names it to another node.
    const KIND: &str;
    type Answer: Message + Default + 'static;

    /// On this node's replica.
    fn run(
        self,
        gateway: &Gateway,
        part: Target,
    ) -> impl Future<Output = Result<Self::Answer, Status>> + Send;
}

/// A call is either a method of one shard's service, or a function of its own.
macro_rules! calls {
    (
        $($service:ident { $($method:ident($Question:ident) -> $Answer:ident;)* })*
        ; $($function:ident($module:ident::$Order:ident) -> $Done:ty;)*
    ) => {
        $($(impl Call for pb::$Question {
            const KIND: &str = stringify!($Question);
            type Answer = pb::$Answer;

            async fn run(self, gateway: &Gateway, part: Target) -> Result<pb::$Answer, Status> {
                Ok($service(gateway, part).map_err(refused)?.$method(Request::new(self)).await?.into_inner())
            }
        })*)*

        $(impl Call for $module::$Order {
            const KIND: &str = stringify!($Order);
            type Answer = $Done;

            fn run(self, gateway: &Gateway, part: Target) -> impl Future<Output = Result<$Done, Status>> + Send {
                $function(gateway, part, self)
            }
        })*

        /// Answers a call from another node.
        pub(super) async fn dispatch(gateway: &Gateway, part: Target, kind: &str, request: Bytes) -> Result<Bytes, Status> {
            match kind {
                $($(stringify!($Question) => answer::<pb::$Question>(gateway, part, request).await,)*)*
                $(stringify!($Order) => answer::<$module::$Order>(gateway, part, request).await,)*
                _ => Err(refused(Refusal::invalid("a node runs an older release, which lacks this call: upgrade it"))),
            }
        }
    };
}

calls! {
    worker {
        ack(AckRequest) -> AckResponse;
        nack(NackRequest) -> NackResponse;
        renew(RenewRequest) -> RenewResponse;
        release(ReleaseRequest) -> ReleaseResponse;
    }
    historian {
        list_history(ListHistoryRequest) -> ListHistoryResponse;
    }
    admin {
        create_queue(CreateQueueRequest) -> CreateQueueResponse;
        update_queue(UpdateQueueRequest) -> UpdateQueueResponse;
        get_queue(GetQueueRequest) -> GetQueueResponse;
        list_queues(ListQueuesRequest) -> ListQueuesResponse;
        delete_queue(DeleteQueueRequest) -> DeleteQueueResponse;
        pause_queue(PauseQueueRequest) -> PauseQueueResponse;
        resume_queue(ResumeQueueRequest) -> ResumeQueueResponse;
        purge_queue(PurgeQueueRequest) -> PurgeQueueResponse;
        peek(PeekRequest) -> PeekResponse;
        get_key(GetKeyRequest) -> GetKeyResponse;
        list_keys(ListKeysRequest) -> ListKeysResponse;
        resume_key(ResumeKeyRequest) -> ResumeKeyResponse;
        skip_key(SkipKeyRequest) -> SkipKeyResponse;
        purge_key(PurgeKeyRequest) -> PurgeKeyResponse;
        ban_key(BanKeyRequest) -> BanKeyResponse;
        unban_key(UnbanKeyRequest) -> UnbanKeyResponse;
        move_key(MoveKeyRequest) -> MoveKeyResponse;
        clear_key_state(ClearKeyStateRequest) -> ClearKeyStateResponse;
        list_assignments(ListAssignmentsRequest) -> ListAssignmentsResponse;
        list_workers(ListWorkersRequest) -> ListWorkersResponse;
        drain_worker(DrainWorkerRequest) -> DrainWorkerResponse;
        evict_worker(EvictWorkerRequest) -> EvictWorkerResponse;
        list_dead_letters(ListDeadLettersRequest) -> ListDeadLettersResponse;
        get_dead_letter(GetDeadLetterRequest) -> GetDeadLetterResponse;
        list_sources(ListSourcesRequest) -> ListSourcesResponse;
        redrive_dead_letters(RedriveDeadLettersRequest) -> RedriveDeadLettersResponse;
        purge_dead_letters(PurgeDeadLettersRequest) -> PurgeDeadLettersResponse;
    }
    ;
    push(grpc::PushRequest) -> pb::PushResponse;
    pull(inner::PullPart) -> inner::Leases;
    ensure_queue(inner::EnsureQueue) -> inner::Nothing;
    find_queue(inner::FindQueue) -> inner::Generation;
    create_part(inner::CreatePart) -> inner::Nothing;
    retire_part(inner::RetirePart) -> inner::Floor;
    delete_part(inner::DeletePart) -> inner::Nothing;
}

async fn answer<C: Call>(gateway: &Gateway, part: Target, request: Bytes) -> Result<Bytes, Status> {
    meter::check(C::KIND, &request).map_err(refused)?;
    let request =
        C::read(request).map_err(|cause| Refusal::invalid(cause.to_string())).map_err(refused)?;
    // Boxed, or the future of every call would be as large as the largest.
    Ok(Box::pin(request.run(gateway, part)).await?.encode_to_vec().into())
}

pub(super) fn producer(gateway: &Gateway, part: Target) -> Result<grpc::Producer, Refusal> {
    Ok(grpc::Producer::of_part(gateway.shards.handle(part.shard)?, part))
}

pub(super) fn worker(gateway: &Gateway, part: Target) -> Result<grpc::Worker, Refusal> {
    gateway.shards.handle(part.shard).map(grpc::Worker::new)
}

fn admin(gateway: &Gateway, part: Target) -> Result<grpc::Admin, Refusal> {
    gateway.shards.handle(part.shard).map(grpc::Admin::new)
}

fn historian(gateway: &Gateway, _: Target) -> Result<&impl HistoryService, Refusal> {
    Ok(&gateway.common.historian)
}

async fn push(
    gateway: &Gateway,
    part: Target,
    batch: grpc::PushRequest,
) -> Result<pb::PushResponse, Status> {
    Ok(producer(gateway, part).map_err(refused)?.push(Request::new(batch)).await?.into_inner())
}

async fn pull(
    gateway: &Gateway,
    part: Target,
    inner::PullPart { pull, accompanied }: inner::PullPart,
) -> Result<inner::Leases, Status> {
    worker(gateway, part)
        .map_err(refused)?
        .lease(pull.unwrap_or_default(), accompanied)
        .await
        .map_err(refused)
}

async fn ensure_queue(
    gateway: &Gateway,
    _: Target,
    inner::EnsureQueue { queue }: inner::EnsureQueue,
) -> Result<inner::Nothing, Status> {
    match gateway.create(pb::CreateQueueRequest { queue, ..Default::default() }).await {
        Err(status) if status.code() != tonic::Code::AlreadyExists => Err(status),
        _ => Ok(inner::Nothing {}),
    }
}

async fn find_queue(
    gateway: &Gateway,
    _: Target,
    inner::FindQueue { queue }: inner::FindQueue,
) -> Result<inner::Generation, Status> {
    let map = gateway.shards.current_map().await.map_err(refused)?;
    Ok(inner::Generation { number: map.queues.get(&*queue).map_or(0, |it| it.generation) })
}

async fn change(
    gateway: &Gateway,
    part: Target,
    queue: &str,
    change: PartitionCommand,
) -> Result<(), Refusal> {
    let (queue, command) = (queue.to_owned(), Command::Partition(part.generation, change));
    let shard = gateway.shards.handle(part.shard)?;
    shard.call(|reply| shard::Request::Command { queue, command, reply }).await.map(drop)
}

async fn create_part(
    gateway: &Gateway,
    part: Target,
    inner::CreatePart { queue, index, settings, floor }: inner::CreatePart,
) -> Result<inner::Nothing, Status> {
    let inner::Floor { id, token } = floor.unwrap_or_default();
    let (floor, settings) = (Floor { id, token }, settings.into_iter().collect());
    let create = PartitionCommand::Create { index, count: part.count, floor, settings };
    change(gateway, part, &queue, create).await.map_err(refused)?;
    Ok(inner::Nothing {})
}

async fn retire_part(
    gateway: &Gateway,
    part: Target,
    inner::RetirePart { queue }: inner::RetirePart,
) -> Result<inner::Floor, Status> {
    // The second time, its record follows every push that was admitted before the first was applied.
    change(gateway, part, &queue, PartitionCommand::Retire).await.map_err(refused)?;
    change(gateway, part, &queue, PartitionCommand::Retire).await.map_err(refused)?;
    let shard = gateway.shards.handle(part.shard).map_err(refused)?;
    let floor = shard.inspect(move |view| {
        let found = view.queue(&queue).ok().map(|(queue, _)| *queue.partition());
        let found = found.filter(|it| it.generation == part.generation);
        Ok(found.map(|it| view.ledger.floor(&it)).unwrap_or_default())
    });
    let Floor { id, token } = floor.await.map_err(refused)?;
    Ok(inner::Floor { id, token })
}

async fn delete_part(
    gateway: &Gateway,
    part: Target,
    inner::DeletePart { queue }: inner::DeletePart,
) -> Result<inner::Nothing, Status> {
    change(gateway, part, &queue, PartitionCommand::Delete).await.map_err(refused)?;
    Ok(inner::Nothing {})
}
