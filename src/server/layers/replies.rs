//! Counts replies until they have been written to their socket, and disconnects clients that do not read them
//! when the memory is needed.
//!
//! HTTP/2 buffers a reply for as long as the client's flow-control window is closed. Only closing the connection
//! frees that memory.

use std::{
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::{
    Extension,
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use bytes::Bytes;
use http_body::Frame;
use keylane_core::{
    ledger::Size,
    limits::{FRAME_BYTES, STREAM_WINDOW, UNREAD_REPLY_TIMEOUT},
    reply_budget::{ReplyBudget, with_guard},
};
use tokio::time::Instant;

use super::method::{Method, Need};
use crate::server::{
    connection::Peer,
    slots::{Activity, Call, Purpose, Slots},
};

/// How often stalled connections are looked for.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Replies {
    pub budget: ReplyBudget,
    slots: Arc<Slots>,
}

impl Replies {
    pub fn new(budget: ReplyBudget, slots: Arc<Slots>) -> Self {
        Self { budget, slots }
    }

    /// Counts a reply of the HTTP APIs, and keeps `call` open, until the reply has been written.
    pub fn count(&self, body: Body, activity: Arc<Activity>, call: Option<Call>) -> Body {
        ResponseBody::wrap(body, Some(self.budget.clone()), activity, call)
    }

    /// Runs until the future is dropped.
    pub async fn disconnect_stalled(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if self.budget.used() == 0 {
                continue;
            }
            let (now, mut stalled, mut streams) = (Instant::now(), self.slots.activities(), 0);
            stalled.retain(|activity| {
                let own = stalled_replies(activity, now);
                streams += own;
                own > 0 && !activity.closed.is_cancelled()
            });
            // A stalled stream may also hold up to a window of data that is not counted: answers to pushes, or what
            // another node has sent.
            let used = self.budget.used() + streams * STREAM_WINDOW as usize;
            let Some(first) = stalled.first().filter(|_| used > self.budget.limit() / 2) else {
                continue;
            };
            tracing::warn!(
                connections = stalled.len(),
                first = %first.address,
                "disconnecting clients that do not read their replies, for which the server has {}",
                Size(self.budget.limit() as u64),
            );
            self.slots.counters.closed_unread.fetch_add(stalled.len() as u64, Relaxed);
            stalled.iter().for_each(|activity| activity.closed.cancel());
        }
    }
}

fn stalled_replies(activity: &Activity, now: Instant) -> usize {
    activity
        .unwritten
        .lock()
        .iter()
        .filter(|(_, moved)| **moved + UNREAD_REPLY_TIMEOUT <= now)
        .count()
}

/// Keeps a call's connection from counting as idle, and its reply counted, until the reply has ended.
pub async fn layer(
    State(replies): State<Arc<Replies>>,
    Extension(peer): Extension<Arc<Peer>>,
    request: Request,
    next: Next,
) -> Response {
    let path = request.uri().path();
    let (method, purpose) = (Method::at(path), Method::purpose(path));
    let call = purpose.map(|purpose| replies.slots.begin_call(&peer.activity, purpose));
    let call = match call.transpose() {
        Ok(call) => call,
        Err(status) => return status.into_http(),
    };
    // Raft's replies are not counted. They are tiny, and a node must never be disconnected because of what clients
    // do.
    let counted = method.need != Need::Node || purpose != Some(Purpose::Control);
    next.run(request).await.map(|body| {
        let budget = counted.then(|| replies.budget.clone());
        ResponseBody::wrap(body, budget, peer.activity.clone(), call)
    })
}

/// A reply's body. It goes to HTTP/2 in pieces, and a piece is dropped when it has been written, which shows
/// progress.
struct ResponseBody {
    body: Body,
    budget: Option<ReplyBudget>,
    activity: Arc<Activity>,
    /// What is left of the last frame from `body`.
    rest: Bytes,
    progress: std::sync::Weak<Progress>,
    _call: Option<Call>,
}

/// A reply's entry in [`Activity::unwritten`], which lasts for as long as HTTP/2 holds a piece of it.
struct Progress {
    activity: Arc<Activity>,
    entry: usize,
}

struct Piece(Arc<Progress>);

impl ResponseBody {
    fn wrap(
        body: Body,
        budget: Option<ReplyBudget>,
        activity: Arc<Activity>,
        call: Option<Call>,
    ) -> Body {
        let (rest, progress) = Default::default();
        Body::new(Self { body, budget, activity, rest, progress, _call: call })
    }

    fn next_piece(&mut self) -> Bytes {
        let progress = self.progress.upgrade().unwrap_or_else(|| {
            let entry = self.activity.unwritten.lock().insert(Instant::now());
            Arc::new(Progress { activity: self.activity.clone(), entry })
        });
        self.progress = Arc::downgrade(&progress);
        let piece = match self.rest.len() > FRAME_BYTES as usize {
            true => self.rest.split_to(FRAME_BYTES as usize),
            false => std::mem::take(&mut self.rest),
        };
        with_guard(Piece(progress), piece)
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.0.activity.unwritten.lock()[self.0.entry] = Instant::now();
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.activity.unwritten.lock().remove(self.entry);
    }
}

impl http_body::Body for ResponseBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.rest.is_empty() {
            let mut frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
            let data = frame.as_mut().and_then(|frame| frame.as_mut().ok()?.data_mut());
            let Some((data, budget)) = data.zip(self.budget.as_ref()) else {
                return Poll::Ready(frame);
            };
            self.rest = budget.hold(std::mem::take(data));
        }
        Poll::Ready(Some(Ok(Frame::data(self.next_piece()))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }
}
