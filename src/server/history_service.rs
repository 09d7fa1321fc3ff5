//! `HistoryService`: the history over gRPC.

use keylane_core::limits;
use prost_types::Timestamp;
use tonic::{Request, Response, Status};

use super::{access::Caller, grpc};
use crate::{
    history::{History, Query, Record, Subject, What},
    proto::{self, ErrorCode, history_service_server::HistoryService},
};

/// `None` if the history is turned off.
#[derive(Clone)]
pub(super) struct Historian(pub Option<History>);

/// What both lists are asked with.
struct Paging {
    queue: String,
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    page_size: u32,
    page_token: String,
}

impl Historian {
    /// The records, and the token of the next page.
    async fn list(
        &self,
        caller: &Caller,
        paging: Paging,
        subject: Subject,
    ) -> Result<(Vec<Record>, String), Status> {
        caller.check(&paging.queue)?;
        let invalid = |message: &str| grpc::status(ErrorCode::Invalid, message, None);
        if paging.queue.is_empty() {
            return Err(invalid("the request names no queue"));
        }
        let token = Some(&paging.page_token).filter(|token| !token.is_empty());
        let before = token.map(|token| token.parse()).transpose();
        let query = Query {
            subject,
            during: paging.since.map_or(0, micros)..paging.until.map_or(u64::MAX, micros),
            before: before.map_err(|_| invalid("page_token is not one that this list gave out"))?,
            limit: match paging.page_size as usize {
                0 => limits::DEFAULT_PAGE_SIZE,
                size => size.min(limits::PAGE_SIZE),
            },
            queue: paging.queue,
        };
        let Some(history) = &self.0 else { return Ok(Default::default()) };
        let page = history.query(query).await;
        let page =
            page.map_err(|cause| grpc::status(ErrorCode::Unavailable, cause.to_string(), None))?;
        Ok((page.records, page.next.map(|next| next.to_string()).unwrap_or_default()))
    }
}

#[tonic::async_trait]
impl HistoryService for Historian {
    async fn list_history(
        &self,
        request: Request<proto::ListHistoryRequest>,
    ) -> Result<Response<proto::ListHistoryResponse>, Status> {
        let caller = Caller::of(&request);
        let proto::ListHistoryRequest { queue, key, worker, since, until, page_size, page_token } =
            request.into_inner();
        let subject =
            Subject::Entries { key, worker: Some(worker).filter(|name| !name.is_empty()) };
        let paging = Paging { queue, since, until, page_size, page_token };
        let (records, next_page_token) = self.list(&caller, paging, subject).await?;
        let entries = records.into_iter().filter_map(entry).collect();
        Ok(Response::new(proto::ListHistoryResponse { entries, next_page_token }))
    }

    async fn list_minutes(
        &self,
        request: Request<proto::ListMinutesRequest>,
    ) -> Result<Response<proto::ListMinutesResponse>, Status> {
        let caller = Caller::of(&request);
        let proto::ListMinutesRequest { queue, since, until, page_size, page_token } =
            request.into_inner();
        let paging = Paging { queue, since, until, page_size, page_token };
        let (records, next_page_token) = self.list(&caller, paging, Subject::Minutes).await?;
        let minutes = records.into_iter().filter_map(minute).collect();
        Ok(Response::new(proto::ListMinutesResponse { minutes, next_page_token }))
    }
}

fn entry(record: Record) -> Option<proto::HistoryEntry> {
    let What::Entry(entry) = record.what else { return None };
    Some(proto::HistoryEntry {
        time: Some(timestamp(record.at)),
        kind: entry.kind,
        key: entry.key,
        worker: entry.worker.unwrap_or_default(),
        detail: entry.detail,
        actor: entry.actor.unwrap_or_default(),
    })
}

fn minute(record: Record) -> Option<proto::Minute> {
    let What::Minute(minute) = record.what else { return None };
    Some(proto::Minute {
        time: Some(timestamp(record.at)),
        pushed: minute.pushed,
        acked: minute.acked,
        nacked: minute.nacked,
        lost: minute.lost,
        dead_lettered: minute.dead_lettered,
        pending: minute.pending,
        oldest_age: minute.oldest_age.try_into().ok(),
        workers: minute.workers,
    })
}

fn micros(time: Timestamp) -> u64 {
    let micros = i128::from(time.seconds) * 1_000_000 + i128::from(time.nanos / 1000);
    micros.clamp(0, u64::MAX.into()) as u64
}

fn timestamp(micros: u64) -> Timestamp {
    Timestamp { seconds: (micros / 1_000_000) as i64, nanos: (micros % 1_000_000) as i32 * 1000 }
}
