//! One request to an HTTP API, under the same rules that the [layers](super::layers) apply to gRPC.
//!
//! The HTTP APIs differ in how they authenticate and in how they report an error. So each API takes these steps itself,
//! in the order that it needs, and gives a refusal its own format.

use std::sync::Arc;

use axum::{
    body::{Body, BodyDataStream, HttpBody},
    response::Response,
};
use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderValue, Request, header, request::Parts};
use keylane_core::{ledger::Size, limits::DISCARD_TIMEOUT};
use tokio::{sync::OwnedSemaphorePermit, time::timeout};
use tonic::Code;

use super::{
    Shared,
    connection::Peer,
    hosts,
    layers::{
        access::unauthenticated,
        method::{Load, Method},
        metrics::CallTimer,
        request_memory::{Arriving, Reservation},
    },
    slots::{Call, Purpose},
    tokens::Token,
};
use crate::{
    broker::Caller,
    wire::{Error, Result},
};

pub(super) struct Exchange {
    pub head: Parts,
    pub shared: Arc<Shared>,
    pub peer: Arc<Peer>,
    /// The request's memory. It is kept until the answer, because the decoded request uses memory too.
    pub reservation: Arc<Reservation>,
    body: BodyDataStream,
    /// Whether the client is sending a body that has not been read to its end.
    sending: bool,
    load: Load,
    timer: Option<CallTimer>,
    call: Option<Call>,
    waiting: Option<OwnedSemaphorePermit>,
}

impl Exchange {
    pub fn new(shared: Arc<Shared>, request: Request<tonic::body::Body>) -> Self {
        let (mut head, body) = request.into_parts();
        Self {
            peer: head.extensions.remove().expect("the connection adds it to each request"),
            reservation: Arc::new(Reservation::new(shared.admission.memory.clone())),
            // After `Expect: 100-continue`, a client sends nothing until the server starts to read.
            sending: !body.is_end_stream() && !head.headers.contains_key(header::EXPECT),
            body: Body::new(body).into_data_stream(),
            load: Load::Unary,
            timer: None,
            call: None,
            waiting: None,
            head,
            shared,
        }
    }

    /// The `HOST[:PORT]` that the client sent the request to.
    pub fn host(&self) -> Option<&str> {
        str::from_utf8(hosts::authority(&self.head.uri, &self.head.headers)?).ok()
    }

    pub fn scheme(&self) -> &'static str {
        if self.shared.access.encrypted { "https" } else { "http" }
    }

    /// On a server without tokens, refuses a request to a name that another site may own.
    pub fn check_host(&self) -> Result<()> {
        let Some(hosts) = &self.shared.hosts else { return Ok(()) };
        hosts.check(&self.head.uri, &self.head.headers)
    }

    /// On a server without tokens, refuses a request that a page of another site may have caused.
    pub fn check_site(&self) -> Result<()> {
        self.check_host()?;
        self.shared.hosts.as_ref().map_or(Ok(()), |_| hosts::check_origin(&self.head))
    }

    /// Has the call counted and traced under `name`.
    pub fn name(&mut self, name: &'static str) {
        self.timer = Some(CallTimer::start(name, "http", &self.head.headers));
    }

    /// Checks the rights of a caller who has proved to own `token`, and lets the call in unless the server is full.
    pub fn admit(
        &mut self,
        token: Option<Arc<Token>>,
        method: Method,
        purpose: Purpose,
    ) -> Result<Caller> {
        let token = token.ok_or_else(|| unauthenticated("this server needs a token"));
        let caller = self.shared.access.admit_with(&self.peer, method.need, |_| token)?;
        self.begin_call(caller, method.load, purpose)
    }

    /// Like [`admit`](Self::admit), with the token in the request's `authorization` header.
    pub fn admit_bearer(&mut self, method: Method, purpose: Purpose) -> Result<Caller> {
        let caller =
            self.shared.access.admit_bearer(&self.peer, &self.head.headers, method.need)?;
        self.begin_call(caller, method.load, purpose)
    }

    fn begin_call(&mut self, caller: Caller, load: Load, purpose: Purpose) -> Result<Caller> {
        self.check_site()?;
        if self.shared.hosts.is_some() {
            hosts::check_browser_get(&self.head)?;
        }
        self.call = Some(self.shared.slots.begin_call(&self.peer.activity, purpose)?);
        self.waiting = self.shared.admission.admit(&caller, load)?;
        self.load = load;
        Ok(Caller { connection: Some(self.peer.clone()), ..caller })
    }

    /// Reads the whole body, which may have `limit` bytes.
    pub async fn read_body(&mut self, limit: usize) -> Result<Bytes> {
        self.check_site()?;
        let declared = self.head.headers.get(header::CONTENT_LENGTH);
        let declared = declared.and_then(|it| it.to_str().ok()?.parse::<u64>().ok());
        if declared.is_some_and(|declared| declared > limit as u64) {
            return Err(too_large(limit));
        }
        let memory = self.reservation.memory.clone();
        let mut arriving = Arriving::new(memory.clone(), self.peer.activity.clone());
        let mut body = Vec::new();
        self.sending = true;
        loop {
            let next = timeout(memory.longest_pause, self.body.next()).await;
            let Some(chunk) = next.map_err(|_| memory.paused_too_long())? else { break };
            let chunk = chunk.map_err(|_| Error::invalid("the body broke off: send it again"))?;
            let received = body.len() + chunk.len();
            match self.load {
                _ if received > limit => return Err(too_large(limit)),
                Load::Unary => self.reservation.grow(chunk.len(), received)?,
                _ => arriving.set(received)?,
            }
            body.extend_from_slice(&chunk);
        }
        self.sending = false;
        Ok(body.into())
    }

    /// Counts the call and its reply. A failed call's response should have its [`Code`] as an extension.
    pub fn finish(self, response: Response) -> Response {
        let (mut head, mut body) = response.into_parts();
        if let Some(timer) = self.timer {
            let by_status = if head.status.is_success() { Code::Ok } else { Code::Unknown };
            self.shared.calls.record(timer, head.extensions.remove().unwrap_or(by_status));
        }
        if self.sending {
            // Closing the connection now would show the client a reset, instead of the refusal.
            tokio::spawn(timeout(DISCARD_TIMEOUT, self.body.all(async |chunk| chunk.is_ok())));
        }
        if let Some(length) = body.size_hint().exact() {
            head.headers.insert(header::CONTENT_LENGTH, length.into());
        }
        head.headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        if self.head.method == http::Method::HEAD {
            body = Body::empty();
        }
        let body = self.shared.replies.count(body, self.peer.activity.clone(), self.call);
        Response::from_parts(head, body)
    }
}

fn too_large(limit: usize) -> Error {
    Error::invalid(format!(
        "the request's body is over the limit of {}: send smaller batches, or store a large \
         payload elsewhere and push a reference",
        Size(limit as u64)
    ))
}
