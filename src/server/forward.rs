//! Lets any node take any request: one that does not lead passes whole calls on, streams too.
//!
//! Once there is a pool, events go through the node's own gateway instead, so that they need not pass one leader.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use http::HeaderValue;
use http_body::Frame;
use keylane_core::ledger::{Code, Refusal};
use tokio::sync::watch;
use tonic::Status;
use tower::ServiceExt;

use super::connection::Peer;
use crate::cluster::{self, Leader, Links, Shards, Traffic};
use crate::server::grpc::refused;

/// On a request: a node has passed it on already, and no other may.
pub(super) const FORWARDED: &str = "keylane-forwarded";
/// How long a call waits for an election to end. A handover takes far less.
const PATIENCE: Duration = Duration::from_millis(1000);
/// A leader that hands over has sent its last answers, which may still be on their way.
const LAST_WORDS: Duration = Duration::from_millis(50);

pub(super) async fn layer(
    State(shards): State<Arc<Shards>>,
    request: Request,
    next: Next,
) -> Response {
    let (path, mut status) = (request.uri().path(), shards.status());
    let Some(method) = path.strip_prefix("/keylane.v1.") else { return next.run(request).await };
    let for_events = ["ProducerService/", "WorkerService/", "ClusterService/LocateQueue"];
    let for_events = for_events.iter().any(|start| method.starts_with(start));
    if status.borrow().leader == Leader::Here || (for_events && shards.has_pool()) {
        return next.run(request).await;
    }
    // Without a majority, this is the one call that an operator needs.
    let answers_anyway = method == "ClusterService/GetCluster";
    let known = status.wait_for(|status| !matches!(status.leader, Leader::Unknown(_)));
    drop(tokio::time::timeout(PATIENCE, known).await);
    let leader = status.borrow().leader.clone();
    let passed_on = match leader {
        Leader::Here => return next.run(request).await,
        Leader::Unknown(_) if answers_anyway => return next.run(request).await,
        Leader::Unknown(why) => Err(unavailable(why)),
        Leader::At(_) if request.headers().contains_key(FORWARDED) => Err(moved()),
        Leader::At(address) => pass_on(request, address, status, shards.links()).await,
    };
    passed_on.unwrap_or_else(Status::into_http)
}

async fn pass_on(
    request: Request,
    address: String,
    mut status: watch::Receiver<cluster::Status>,
    links: &Links,
) -> Result<Response, Status> {
    let (mut head, body) = request.into_parts();
    let peer = std::mem::take(&mut head.extensions).remove::<Arc<Peer>>();
    let channel = peer.expect("the listener adds it").upstream(links).to(&address, Traffic::Calls);
    head.headers.insert(FORWARDED, HeaderValue::from_static("1"));
    let call = channel.map_err(|cause| unavailable(cause.message()))?;
    let call = call.oneshot(http::Request::from_parts(head, tonic::body::Body::new(body)));

    let lost = format!("the leader at {address} cannot be reached");
    // A leader that hangs or is cut off closes nothing, so its calls end when it is given up.
    let leader = Leader::At(address);
    let mut deposed: BoxFuture<'static, ()> = Box::pin(async move {
        drop(status.wait_for(|status| status.leader != leader).await);
        tokio::time::sleep(LAST_WORDS).await;
    });
    let response = tokio::select! {
        response = call => response,
        () = &mut deposed => return Err(moved()),
    };
    let Ok(response) = response else {
        // The client's next try is of no use before the election, and of use right after it.
        drop(tokio::time::timeout(PATIENCE, deposed).await);
        return Err(unavailable(&lost));
    };
    Ok(response
        .map(|body| Body::new(Relay { body: Some(body), partial: BytesMut::new(), deposed })))
}

fn unavailable(why: &str) -> Status {
    let message = format!("{why}: try again, or see `keylane cluster status`");
    refused(Refusal::new(Code::Unavailable, message))
}

fn moved() -> Status {
    unavailable("the leader has changed")
}

/// The leader's response, which ends with UNAVAILABLE if the leader is lost.
struct Relay {
    body: Option<tonic::body::Body>,
    /// Only whole messages are passed on: clients take a stream that ends inside one for a bug.
    partial: BytesMut,
    deposed: BoxFuture<'static, ()>,
}

impl http_body::Body for Relay {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let status = loop {
            let Some(body) = &mut self.body else { return Poll::Ready(None) };
            match Pin::new(body).poll_frame(cx) {
                Poll::Ready(Some(Ok(frame))) if frame.is_data() => {
                    self.partial.extend(frame.into_data());
                    let whole = whole_messages(&self.partial);
                    if whole > 0 {
                        let messages = self.partial.split_to(whole).freeze();
                        return Poll::Ready(Some(Ok(Frame::data(messages))));
                    }
                }
                Poll::Ready(Some(Err(_))) => {
                    break unavailable("the connection to the leader broke");
                }
                Poll::Ready(end) => return Poll::Ready(end),
                Poll::Pending => {
                    ready!(self.deposed.as_mut().poll(cx));
                    break moved();
                }
            }
        };
        self.body = None;
        let mut trailers = http::HeaderMap::new();
        Poll::Ready(Some(status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(http_body::Body::is_end_stream)
    }
}

/// How many of `bytes` are whole gRPC messages: each is a flag, a big-endian length, and so many bytes.
fn whole_messages(bytes: &[u8]) -> usize {
    let mut whole = 0;
    while let Some([_, length @ ..]) = bytes[whole..].first_chunk::<5>()
        && let end = whole + 5 + u32::from_be_bytes(*length) as usize
        && end <= bytes.len()
    {
        whole = end;
    }
    whole
}
