//! Webhooks: a handler that POSTs each event to a URL, signed as Standard Webhooks specifies.
//!
//! The worker supplies the order and the retries. Every step here has a limit in time and in size,
//! because receivers may be run by strangers. A failure's reason names only a URL's origin, since
//! the other parts of a URL can hold credentials.

mod address;
mod connector;
mod endpoint;
mod limiter;
mod options;
mod pool;
mod proxy;
mod request;
mod resolver;
mod response;
mod secrets;
mod throttle;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use keylane::{Delivery, Failure};
use keylane_core::routing;
use tokio::time::timeout;

pub use self::options::Options;
use self::{
    address::AddressPolicy,
    connector::Connector,
    endpoint::Endpoint,
    limiter::Limiter,
    pool::Pool,
    proxy::Proxy,
    response::Outcome,
    secrets::{SecretFile, Signer},
    throttle::Throttle,
};
use crate::text;

/// With `--url-header`, the concurrency is divided by these to give the limit for one endpoint, and
/// the limit for all the endpoints of one origin.
const ENDPOINT_DIVISOR: usize = 8;
const ORIGIN_DIVISOR: usize = 2;

pub struct Sender {
    target: Target,
    secrets: Option<SecretFile>,
    pool: Pool,
    throttle: Throttle,
    queue: String,
    timeout: Duration,
    response_in_reason: bool,
}

enum Target {
    /// `--url`
    Fixed(Endpoint),
    /// `--url-header`
    FromHeader { name: String, per_endpoint: Limiter, per_origin: Limiter },
}

impl Sender {
    /// Checks the options, and reads the files that they name.
    pub fn new(options: &Options, queue: &str, concurrency: usize) -> Result<Self> {
        let (target, policy) = match &options.url_header {
            Some(name) => (
                Target::FromHeader {
                    name: name.clone(),
                    per_endpoint: Limiter::new(concurrency.div_ceil(ENDPOINT_DIVISOR)),
                    per_origin: Limiter::new(concurrency.div_ceil(ORIGIN_DIVISOR)),
                },
                AddressPolicy::PublicAnd(options.allow_network.clone()),
            ),
            None => {
                let url = options.url.as_deref().unwrap_or_default();
                let endpoint = Endpoint::parse(url).context("--url is not valid")?;
                (Target::Fixed(endpoint), AddressPolicy::Any)
            }
        };
        let secrets = options.secret_file.as_deref().map(SecretFile::watch).transpose()?;
        if options.url_header.is_some() && secrets.as_ref().is_some_and(SecretFile::has_shared) {
            tracing::warn!(
                "--secret-file has a secret without a tenant, so receivers that know it can forge \
                 each other's webhooks: give each tenant a line of its own"
            );
        }
        let proxy = options.url_proxy.as_deref().map(Proxy::parse).transpose();
        let proxy = proxy.context("--url-proxy is not valid")?;
        Ok(Self {
            target,
            secrets,
            pool: Pool::new(Connector::new(policy, proxy, options.url_ca.as_deref())?),
            throttle: Throttle::default(),
            queue: queue.into(),
            timeout: options.timeout,
            response_in_reason: options.response_in_reason,
        })
    }

    pub async fn send(self: Arc<Self>, event: Delivery) -> Result<(), Failure> {
        self.throttle.check(self.receiver_of(&event)).map_err(Failure::postpone)?;
        let signer = self.secrets.as_ref().map(|it| it.signer(routing::tenant(event.key())));
        let signer = signer.transpose().map_err(|error| Failure::new(warn(&event, &error)))?;
        match &self.target {
            Target::Fixed(endpoint) => self.post(&event, endpoint, signer.as_deref()).await,
            Target::FromHeader { name, per_endpoint, per_origin } => {
                // An event's headers never change, so a retry would not help.
                let endpoint = endpoint_from_header(&event, name)
                    .map_err(|error| Failure::give_up(warn(&event, &error)))?;
                let _permits = (
                    per_endpoint.acquire(endpoint.name()).await.map_err(Failure::postpone)?,
                    per_origin
                        .acquire(endpoint.origin.to_string())
                        .await
                        .map_err(Failure::postpone)?,
                );
                self.post(&event, &endpoint, signer.as_deref()).await
            }
        }
    }

    /// Names the events that wait together after an overload. One `--url` serves all tenants and may
    /// limit each by itself, so one tenant's overload must not stop the others.
    fn receiver_of<'a>(&self, event: &'a Delivery) -> &'a str {
        match &self.target {
            Target::Fixed(_) => routing::tenant(event.key()),
            Target::FromHeader { name, .. } => request::event_header(event, name).unwrap_or(""),
        }
    }

    async fn post(
        &self,
        event: &Delivery,
        endpoint: &Endpoint,
        signer: Option<&Signer>,
    ) -> Result<(), Failure> {
        let origin = &endpoint.origin;
        let describe =
            |error: anyhow::Error| warn(event, &error.context(format!("POST to {origin}")));
        let is_trusted = matches!(self.target, Target::Fixed(_));
        let request = || request::build(&self.queue, event, endpoint, signer, is_trusted);
        let (response, mut connection) = timeout(self.timeout, self.pool.send(origin, request))
            .await
            .unwrap_or_else(|_| {
                Err(anyhow!("no response in {}", humantime::format_duration(self.timeout)))
            })
            .map_err(|error| Failure::new(describe(error)))?;
        let (head, body) = response.into_parts();
        let body = response::read_body(body, &mut connection).await;
        if body.is_complete {
            self.pool.put_back(origin, connection);
        }
        match response::outcome(&head, self.response_in_reason.then_some(&body.start[..])) {
            Outcome::Accepted => Ok(()),
            Outcome::Gone { reason } => Err(Failure::give_up(describe(anyhow!(reason)))),
            Outcome::Refused { reason, retry_after, is_overloaded } => {
                if is_overloaded {
                    self.throttle.start(self.receiver_of(event), retry_after);
                }
                let failure = Failure::new(describe(anyhow!(reason)));
                Err(match retry_after {
                    Some(delay) => failure.retry_in(delay),
                    None => failure,
                })
            }
        }
    }
}

fn endpoint_from_header(event: &Delivery, name: &str) -> Result<Endpoint> {
    let url = request::event_header(event, name)
        .with_context(|| format!("the event has no header {name:?} to give its URL"))?;
    Endpoint::parse(url).with_context(|| format!("the URL in the header {name:?} is not valid"))
}

/// Logs a failure, and returns its reason. The reason is escaped, since it can quote a receiver.
fn warn(event: &Delivery, error: &anyhow::Error) -> String {
    let reason = text::escape(&format!("{error:#}")).into_owned();
    let (id, key, attempt) = (event.id(), event.key(), event.attempt());
    tracing::warn!("event {id} of key {key:?}, attempt {attempt}: {reason}");
    reason
}
