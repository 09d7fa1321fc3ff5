//! `AdminService` as callers meet it: each call is checked against their rights, and each that
//! changes something goes to the log and the history, with who made it.

use std::collections::BTreeMap;

use keylane_core::limits;
use tonic::{Request, Response, Status};

use super::{access::Caller, gateway::Gateway};
use crate::{
    history::{self, Entry, History, Record, What},
    proto::{self as pb, admin_service_server::AdminService, dead_letter_selection::Which},
};

#[derive(Clone)]
pub(super) struct Operator {
    pub gateway: Gateway,
    pub history: Option<History>,
}

/// An action's entry is made from its request and its response.
macro_rules! admin_service {
    (
        reads { $($read:ident($Question:ident) -> $Answer:ident;)* }
        actions { $($act:ident($Order:ident) -> $Done:ident |$order:pat_param, $done:pat_param| $entry:expr;)* }
    ) => {
        #[tonic::async_trait]
        impl AdminService for Operator {
            async fn list_queues(
                &self,
                request: Request<pb::ListQueuesRequest>,
            ) -> Result<Response<pb::ListQueuesResponse>, Status> {
                let _turn = self.gateway.replies().turn_to_list(request.extensions()).await?;
                self.visible_queues(&Caller::of(&request), request.into_inner()).await.map(Response::new)
            }

            async fn get_queue(
                &self,
                request: Request<pb::GetQueueRequest>,
            ) -> Result<Response<pb::GetQueueResponse>, Status> {
                Caller::of(&request).check(&request.get_ref().queue)?;
                self.gateway.get_queue(request).await
            }

            $(async fn $read(&self, request: Request<pb::$Question>) -> Result<Response<pb::$Answer>, Status> {
                Caller::of(&request).check(&request.get_ref().queue)?;
                let _turn = self.gateway.replies().turn_to_list(request.extensions()).await?;
                self.gateway.$read(request).await
            })*

            $(async fn $act(&self, request: Request<pb::$Order>) -> Result<Response<pb::$Done>, Status> {
                let (this, caller, order) = (self.clone(), Caller::of(&request), request.get_ref().clone());
                caller.check(&order.queue)?;
                // In a task of its own: a caller who hangs up must not leave the action unrecorded.
                let action = tokio::spawn(async move {
                    let response = this.gateway.$act(request).await?;
                    let (queue, $order, $done) = (order.queue.clone(), order, response.get_ref());
                    this.record(&caller, queue, stringify!($act), $entry);
                    Ok(response)
                });
                action.await.map_err(|cause| Status::internal(cause.to_string()))?
            })*
        }
    };
}

admin_service! {
    reads {
        peek(PeekRequest) -> PeekResponse;
        get_key(GetKeyRequest) -> GetKeyResponse;
        list_keys(ListKeysRequest) -> ListKeysResponse;
        list_assignments(ListAssignmentsRequest) -> ListAssignmentsResponse;
        list_workers(ListWorkersRequest) -> ListWorkersResponse;
        list_dead_letters(ListDeadLettersRequest) -> ListDeadLettersResponse;
        get_dead_letter(GetDeadLetterRequest) -> GetDeadLetterResponse;
        list_sources(ListSourcesRequest) -> ListSourcesResponse;
    }
    actions {
        create_queue(CreateQueueRequest) -> CreateQueueResponse
            |order, _| of_queue(settings(&order.settings));
        update_queue(UpdateQueueRequest) -> UpdateQueueResponse
            |order, _| of_queue(settings(&order.settings));
        delete_queue(DeleteQueueRequest) -> DeleteQueueResponse |_, _| Entry::default();
        pause_queue(PauseQueueRequest) -> PauseQueueResponse |_, _| Entry::default();
        resume_queue(ResumeQueueRequest) -> ResumeQueueResponse |_, _| Entry::default();
        purge_queue(PurgeQueueRequest) -> PurgeQueueResponse
            |_, done| of_queue(count(done.purged, "event"));
        resume_key(ResumeKeyRequest) -> ResumeKeyResponse
            |order, done| Entry { key: (!order.all).then_some(order.key), ..of_queue(count(done.resumed, "key")) };
        skip_key(SkipKeyRequest) -> SkipKeyResponse
            |order, done| of_key(order.key, match done.id { 0 => "no event".into(), id => format!("event {id}") });
        purge_key(PurgeKeyRequest) -> PurgeKeyResponse
            |order, done| of_key(order.key, count(done.purged, "event"));
        ban_key(BanKeyRequest) -> BanKeyResponse
            |order, _| of_key(order.key, order.duration.map_or("until it is unbanned".into(), |span| format!("for {span}")));
        unban_key(UnbanKeyRequest) -> UnbanKeyResponse |order, _| of_key(order.key, String::new());
        move_key(MoveKeyRequest) -> MoveKeyResponse
            |order, _| Entry { key: Some(order.key), ..of_worker(order.worker) };
        clear_key_state(ClearKeyStateRequest) -> ClearKeyStateResponse
            |order, _| of_key(order.key, String::new());
        drain_worker(DrainWorkerRequest) -> DrainWorkerResponse |order, _| of_worker(order.worker);
        evict_worker(EvictWorkerRequest) -> EvictWorkerResponse |order, _| of_worker(order.worker);
        redrive_dead_letters(RedriveDeadLettersRequest) -> RedriveDeadLettersResponse
            |order, done| of_dead_letters(order.selection, done.redriven);
        purge_dead_letters(PurgeDeadLettersRequest) -> PurgeDeadLettersResponse
            |order, done| of_dead_letters(order.selection, done.purged);
    }
}

impl Operator {
    /// A page token is the name of the queue before the page, so it must be one that `caller` may see.
    async fn visible_queues(
        &self,
        caller: &Caller,
        mut request: pb::ListQueuesRequest,
    ) -> Result<pb::ListQueuesResponse, Status> {
        loop {
            let mut page =
                self.gateway.list_queues(Request::new(request.clone())).await?.into_inner();
            page.queues.retain(|queue| caller.may_use(&queue.name));
            match page.queues.last() {
                _ if page.next_page_token.is_empty() => return Ok(page),
                Some(last) => {
                    return Ok(pb::ListQueuesResponse {
                        next_page_token: last.name.clone(),
                        ..page
                    });
                }
                None => request.page_token = page.next_page_token,
            }
        }
    }

    fn record(&self, caller: &Caller, queue: String, method: &str, mut entry: Entry) {
        entry.kind = method.replace('_', "-");
        entry.actor = Some(caller.to_string());
        entry.detail.truncate(entry.detail.floor_char_boundary(limits::REASON_BYTES));
        let detail = Some(&entry.detail).filter(|detail| !detail.is_empty());
        let Entry { kind, key, worker, actor, .. } = &entry;
        tracing::info!(queue, key, worker, detail, actor, "{kind}");
        if let Some(history) = &self.history {
            history.add(Record { at: history::now(), queue, what: What::Entry(entry) });
        }
    }
}

fn of_queue(detail: String) -> Entry {
    Entry { detail, ..Entry::default() }
}

fn of_key(key: String, detail: String) -> Entry {
    Entry { key: Some(key), ..of_queue(detail) }
}

fn of_worker(worker: String) -> Entry {
    Entry { worker: Some(worker), ..Entry::default() }
}

fn of_dead_letters(selection: Option<pb::DeadLetterSelection>, events: u64) -> Entry {
    match selection.and_then(|selection| selection.which) {
        Some(Which::Id(id)) => of_queue(format!("event {id}")),
        Some(Which::Key(key)) => of_key(key, count(events, "event")),
        _ => of_queue(count(events, "event")),
    }
}

fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn settings(settings: &BTreeMap<String, String>) -> String {
    settings.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}
