//! Takes a request to the [HTTP/JSON API](crate::api::http) through authentication and the server's limits.

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use keylane_core::limits::PAYLOAD_BYTES;

use super::{
    exchange::Exchange,
    layers::method::{Method, Need},
    slots::Purpose,
};
use crate::{
    api::http::{Failure, Format, RawPush, Route, Rpc, gzip, openapi},
    broker::Broker,
    proto::{PushRequest, Rpc as _},
    wire::{Result, meter::Meter, shape::PROTOCOL},
};

pub(super) async fn answer(exchange: &mut Exchange) -> Response {
    try_answer(exchange).await.into_response()
}

async fn try_answer(exchange: &mut Exchange) -> Result<Response, Failure> {
    exchange.check_site()?;
    Ok(match Route::of(&exchange.head)? {
        Route::Rpc(rpc) => call(exchange, rpc).await?,
        Route::RawPush => {
            let broker = admit(exchange, PushRequest::PATH)?;
            let push = RawPush::parse(&exchange.head)?;
            push.send(&broker, read_body(exchange, PAYLOAD_BYTES).await?).await?
        }
        Route::OpenApi => {
            let Exchange { shared, peer, head, .. } = exchange;
            shared.access.admit_bearer(peer, &head.headers, Need::AnyToken)?;
            openapi::response()
        }
    })
}

fn admit(exchange: &mut Exchange, path: &'static str) -> Result<Broker> {
    exchange.name(path);
    let purpose = Method::purpose(path).unwrap_or(Purpose::Control);
    let caller = exchange.admit_bearer(Method::at(path), purpose)?;
    Ok(exchange.shared.broker.on_behalf_of(caller))
}

async fn call(exchange: &mut Exchange, rpc: Rpc) -> Result<Response> {
    let broker = admit(exchange, rpc.path())?;
    let request = read_request(exchange, rpc).await?;
    let mut reply = rpc.call(broker, request).await?;
    if rpc.format == Format::Json {
        // A reply that waits for its conversion counts as unread.
        let encoded = exchange.shared.replies.budget.hold(reply);
        let memory = &exchange.reservation.memory;
        reply = memory.convert(encoded.len(), move || rpc.reply_to_json(&encoded)).await?;
    }
    Ok(rpc.format.response(reply))
}

/// Returns the request as protobuf, once it is known to be within its limits and there is memory to decode it.
async fn read_request(exchange: &mut Exchange, rpc: Rpc) -> Result<Bytes> {
    let mut request = read_body(exchange, Method::at(rpc.path()).request_limit()).await?;
    if rpc.format == Format::Json {
        let (json, memory) = (request, &exchange.reservation.memory);
        request = memory.convert(json.len(), move || rpc.request_from_json(&json)).await?;
    }
    if let Some(input) = PROTOCOL.input(rpc.path()) {
        let mut meter = Meter::new(&input.shape, request.len());
        meter.read(&request)?;
        if meter.excess() > 0 {
            exchange.reservation.clone().wait_to_decode(meter.excess()).await;
        }
    }
    Ok(request)
}

/// Reads and decompresses the body. It may have `limit` bytes, both before and after.
async fn read_body(exchange: &mut Exchange, limit: usize) -> Result<Bytes> {
    let is_compressed = gzip::is_compressed(&exchange.head.headers)?;
    let body = exchange.read_body(limit).await?;
    // Connect lets a client send an empty message as an empty body, whatever its encoding.
    if !is_compressed || body.is_empty() {
        return Ok(body);
    }
    let reservation = &exchange.reservation;
    let body = reservation.memory.convert(limit, move || gzip::decompress(&body, limit)).await?;
    reservation.grow(body.len(), body.len())?;
    Ok(body)
}
