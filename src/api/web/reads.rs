//! What the page can read on the `--http` port: `GET /page/read/METHOD?request=JSON`, for the RPCs listed here.
//!
//! None of them changes anything, and none returns a payload, a header or a key's state.

use axum::{
    Extension, Json, Router,
    extract::{Path, Query},
    response::{IntoResponse, Response},
    routing::get,
};
use http::{Method, StatusCode, Uri};
use prost::Message;
use serde::Deserialize;
use serde_json::json;

use super::{SESSION_PATH, file};
use crate::{
    api::http::Rpc,
    broker::{AdminCall, Broker},
    proto as pb,
    wire::{Error, Result},
};

/// The page and its reads. A layer in front of them must add the visitor's [`Broker`] to each request.
pub fn read_only_routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new()
        .route(SESSION_PATH, get(Json(json!({ "readOnlyPort": true, "name": null, "admin": [] }))))
        .route("/page/read/{method}", get(read))
        .fallback(async |method: Method, uri: Uri| {
            let file = file(uri.path()).filter(|_| method.is_safe());
            file.ok_or(StatusCode::NOT_FOUND)
        })
}

#[derive(Deserialize)]
struct Parameters {
    request: String,
}

async fn read(
    Extension(broker): Extension<Broker>,
    Path(method): Path<String>,
    Query(Parameters { request }): Query<Parameters>,
) -> Result<Response> {
    let read = Read { broker, request };
    match &*method {
        "GetCluster" => read.whole::<pb::GetClusterRequest>().await,
        "GetQueue" => read.whole::<pb::GetQueueRequest>().await,
        "GetTenant" => read.whole::<pb::GetTenantRequest>().await,
        "ListDeadLetters" => read.whole::<pb::ListDeadLettersRequest>().await,
        "ListHistory" => read.whole::<pb::ListHistoryRequest>().await,
        "ListKeys" => read.whole::<pb::ListKeysRequest>().await,
        "ListMinutes" => read.whole::<pb::ListMinutesRequest>().await,
        "ListQueues" => read.whole::<pb::ListQueuesRequest>().await,
        "ListTenants" => read.whole::<pb::ListTenantsRequest>().await,
        "ListTimers" => read.whole::<pb::ListTimersRequest>().await,
        "ListWorkers" => read.whole::<pb::ListWorkersRequest>().await,
        "LocateQueue" => read.whole::<pb::LocateQueueRequest>().await,
        "GetKey" => read.redacted::<pb::GetKeyRequest>(remove_state).await,
        "ListSchedules" => read.redacted::<pb::ListSchedulesRequest>(remove_payloads).await,
        _ => Ok(StatusCode::NOT_FOUND.into_response()),
    }
}

fn remove_state(response: &mut pb::GetKeyResponse) {
    response.key.iter_mut().for_each(|key| key.state.clear());
}

fn remove_payloads(response: &mut pb::ListSchedulesResponse) {
    response.schedules.iter_mut().for_each(|schedule| schedule.payload.clear());
}

struct Read {
    broker: Broker,
    /// In JSON.
    request: String,
}

impl Read {
    async fn whole<C: AdminCall + Default>(self) -> Result<Response> {
        self.redacted::<C>(|_| {}).await
    }

    async fn redacted<C: AdminCall + Default>(
        self,
        redact: fn(&mut C::Response),
    ) -> Result<Response> {
        let rpc = Rpc::in_json::<C>();
        let request = C::decode(rpc.request_from_json(self.request.as_bytes())?);
        let request = request.map_err(|cause| Error::invalid(cause.to_string()))?;
        let mut response = self.broker.read_here(request).await?;
        redact(&mut response);
        // A long list takes too long to convert on a thread that carries events.
        let encoded = response.encode_to_vec();
        let json = tokio::task::spawn_blocking(move || rpc.reply_to_json(&encoded)).await??;
        Ok(rpc.format.response(json))
    }
}
