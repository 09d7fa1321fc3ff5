//! The layer that sheds load: it limits each caller's rate, and the calls and request bytes that
//! wait for an answer. A refusal here stores nothing, and says when to try again.

use std::{
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Extension,
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use dashmap::DashMap;
use keylane_core::limits;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    method::{Load, Method},
    request_body::RequestBody,
    request_memory::{RequestMemory, Reservation},
};
use crate::{
    broker::Caller,
    proto::ErrorCode,
    server::{Config, connection::Peer, rate_limit::RateLimit},
    wire::{Error, Result},
};

pub struct Admission {
    calls: Arc<Semaphore>,
    pub memory: Arc<RequestMemory>,
    rate: Option<NonZeroU32>,
    limiters: DashMap<String, RateLimit>,
}

impl Admission {
    pub fn new(config: &Config) -> Self {
        Self {
            calls: Arc::new(Semaphore::new(config.max_calls)),
            memory: Arc::new(RequestMemory::new(config)),
            rate: config.max_call_rate,
            limiters: DashMap::new(),
        }
    }

    /// Lets a call in. It counts as waiting until the permit is dropped.
    pub fn admit(&self, caller: &Caller, load: Load) -> Result<Option<OwnedSemaphorePermit>> {
        if matches!(load, Load::Exempt | Load::Settles) {
            return Ok(None);
        }
        self.check_rate(caller)?;
        let full = |_| Error::overloaded("as many calls are waiting as --max-calls allows");
        self.calls.clone().try_acquire_owned().map(Some).map_err(full)
    }

    pub fn check_rate(&self, caller: &Caller) -> Result<()> {
        let Some(rate) = self.rate else { return Ok(()) };
        let now = Instant::now();
        let mut name = caller.token_name().map_or_else(|| caller.to_string(), str::to_owned);
        if self.limiters.len() >= limits::RATE_LIMITED_CALLERS && !self.limiters.contains_key(&name)
        {
            // When the table is full, further callers share one limit.
            name.clear();
        }
        let mut limiter = self.limiters.entry(name).or_insert_with(|| RateLimit::new(now));
        limiter.take(now, rate.get(), Duration::from_secs(1)).map_err(|wait| {
            let message = format!(
                "more than {rate} calls a second: send larger batches, or raise the server's --max-call-rate"
            );
            Error::new(ErrorCode::ServerFull, message, Some(wait))
        })
    }

    /// Forgets callers who have gone quiet.
    pub fn sweep(&self) {
        let now = Instant::now();
        self.limiters.retain(|_, limiter| !limiter.is_idle(now));
    }
}

pub async fn layer(
    State(admission): State<Arc<Admission>>,
    Extension(caller): Extension<Caller>,
    Extension(peer): Extension<Arc<Peer>>,
    request: Request,
    next: Next,
) -> Response {
    let _waiting = match admission.admit(&caller, Method::at(request.uri().path()).load) {
        Ok(waiting) => waiting,
        Err(error) => return error.into_http(),
    };
    // The reservation outlives the body, because the decoded message uses memory until the call is answered.
    let reservation = Arc::new(Reservation::new(admission.memory.clone()));
    let (head, body) = request.into_parts();
    let body = Body::new(RequestBody::new(
        body,
        head.uri.path(),
        peer.activity.clone(),
        reservation.clone(),
    ));
    next.run(Request::from_parts(head, body)).await
}
