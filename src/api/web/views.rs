//! The JSON that the page is drawn from. It is not a public interface.
//!
//! Each view calls the broker in the visitor's name, so that it checks the rights. None
//! shows a payload or a key's state.

use axum::{Extension, Json, extract::Query};
use keylane_core::limits;
use prost_types::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    broker::Broker,
    history,
    proto::{self as pb, KeyOrder},
    wire::{Result, field::seconds},
};

const TOP_KEYS: u32 = 10;
const WORKERS: u32 = 200;
const ENTRIES: u32 = 30;

type View = Result<Json<Value>>;

#[derive(Deserialize)]
pub(super) struct Subject {
    queue: String,
    #[serde(default)]
    key: String,
    /// How far back the minutes go.
    #[serde(default)]
    hours: u8,
}

pub(super) async fn queues(Extension(broker): Extension<Broker>) -> View {
    Ok(Json(broker.all_queues().await?.iter().map(figures).collect()))
}

pub(super) async fn queue(
    Extension(broker): Extension<Broker>,
    Query(Subject { queue, .. }): Query<Subject>,
) -> View {
    let request = pb::GetQueueRequest { queue: queue.clone(), partial: true };
    let found = broker.read_here(request).await?;
    let found = found.queue.unwrap_or_default();
    let request =
        pb::ListWorkersRequest { queue: queue.clone(), page_size: WORKERS, ..Default::default() };
    let workers = broker.read_here(request).await?.workers;
    Ok(Json(json!({
        "figures": figures(&found),
        "settings": found.settings,
        "workers": workers.iter().map(worker).collect::<Value>(),
        "history": entries(&broker, queue, None).await,
    })))
}

/// This is a separate view, because ranking visits every key, and so the page asks for it less often.
pub(super) async fn keys(
    Extension(broker): Extension<Broker>,
    Query(Subject { queue, .. }): Query<Subject>,
) -> View {
    let mut view = json!({});
    for (name, order) in [("deepest", KeyOrder::Depth), ("oldest", KeyOrder::Age)] {
        let (queue, order) = (queue.clone(), order.into());
        let request =
            pb::ListKeysRequest { queue, order, page_size: TOP_KEYS, ..Default::default() };
        let keys = broker.read_here(request).await?.keys;
        view[name] = keys.iter().filter(|key| key.pending > 0).map(lane).collect();
    }
    Ok(Json(view))
}

pub(super) async fn minutes(
    Extension(broker): Extension<Broker>,
    Query(Subject { queue, hours, .. }): Query<Subject>,
) -> View {
    let since = (history::now() / 1_000_000) as i64 - 3600 * i64::from(hours.clamp(1, 24));
    let mut request = pb::ListMinutesRequest {
        queue,
        since: Some(Timestamp { seconds: since, nanos: 0 }),
        page_size: limits::PAGE_SIZE as u32,
        ..Default::default()
    };
    let mut minutes = Vec::new();
    loop {
        let page = broker.read_here(request.clone()).await?;
        minutes.extend(page.minutes);
        if page.next_page_token.is_empty() {
            return Ok(Json(minutes.iter().rev().map(minute).collect()));
        }
        request.page_token = page.next_page_token;
    }
}

pub(super) async fn key(
    Extension(broker): Extension<Broker>,
    Query(Subject { queue, key, .. }): Query<Subject>,
) -> View {
    let request = pb::GetKeyRequest { queue: queue.clone(), key: key.clone() };
    let found = broker.read_here(request).await?;
    Ok(Json(json!({
        "key": lane(&found.key.unwrap_or_default()),
        "history": entries(&broker, queue, Some(key)).await,
    })))
}

/// Null if the history cannot be read, which is no reason to hide the rest.
async fn entries(broker: &Broker, queue: String, key: Option<String>) -> Value {
    let request = pb::ListHistoryRequest { queue, key, page_size: ENTRIES, ..Default::default() };
    let entry = |entry: pb::HistoryEntry| {
        json!({
            "time": millis(entry.time), "kind": entry.kind, "key": entry.key,
            "worker": entry.worker, "detail": entry.detail, "actor": entry.actor,
        })
    };
    let page = broker.read_here(request).await;
    page.map_or(Value::Null, |page| page.entries.into_iter().map(entry).collect())
}

fn figures(queue: &pb::Queue) -> Value {
    let counters = queue.counters.unwrap_or_default();
    json!({
        "time": history::now() / 1000, "name": queue.name, "paused": queue.paused,
        "shardsDown": queue.unavailable_shards,
        "pending": queue.pending, "dead": queue.dead, "age": seconds(queue.oldest_age),
        "ready": queue.ready_keys, "leased": queue.leased_keys, "held": queue.held_keys,
        "workers": queue.workers, "pushed": counters.pushed, "acked": counters.acked,
    })
}

fn worker(worker: &pb::Worker) -> Value {
    json!({
        "name": worker.name, "status": status(worker.status().as_str_name()),
        "concurrency": worker.concurrency, "inbox": worker.inbox, "capacity": worker.inbox_capacity,
        "leased": worker.leased_keys, "assigned": worker.assigned_keys, "acked": worker.acked,
        "pace": worker.pace, "age": seconds(worker.age),
    })
}

fn lane(key: &pb::Key) -> Value {
    json!({
        "key": key.key, "status": status(key.status().as_str_name()), "pending": key.pending,
        // As text, because JavaScript's integers end at 2^53.
        "first": key.first_id.to_string(), "age": seconds(key.age),
        "failures": key.failures, "failure": key.last_failure, "worker": key.worker,
        "wait": key.wait.map(|wait| seconds(Some(wait))), "banned": key.banned,
        "leasedFor": key.lease.map(|lease| seconds(lease.age)), "limit": key.limit().as_str_name(),
    })
}

fn minute(minute: &pb::Minute) -> Value {
    json!({
        "time": millis(minute.time), "pushed": minute.pushed as f64 / 60., "acked": minute.acked as f64 / 60.,
        "pending": minute.pending, "age": seconds(minute.oldest_age),
    })
}

/// `KEY_STATUS_NO_WORKER` becomes `no-worker`.
fn status(name: &str) -> String {
    name.split("_STATUS_").last().unwrap_or(name).to_ascii_lowercase().replace('_', "-")
}

fn millis(time: Option<Timestamp>) -> i64 {
    time.map_or(0, |time| time.seconds * 1000 + i64::from(time.nanos / 1_000_000))
}
