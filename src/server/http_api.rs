//! Routes each request on the `--listen` port that is not gRPC to its API, or to the console.

use std::sync::Arc;

use axum::response::Response;
use tonic::body::Body;

use super::{Shared, connect, console, exchange::Exchange, sqs};
use crate::api;

pub(super) async fn serve(shared: Arc<Shared>, request: http::Request<Body>) -> Response<Body> {
    let mut exchange = Exchange::new(shared, request);
    let response = answer(&mut exchange).await;
    exchange.finish(response).map(Body::new)
}

async fn answer(exchange: &mut Exchange) -> Response {
    if api::sqs::is_request(&exchange.head) {
        return sqs::answer(exchange).await;
    }
    if let Some(response) = console::answer(exchange) {
        return response;
    }
    connect::answer(exchange).await
}
