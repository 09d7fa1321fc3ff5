//! Who is calling, and whether they may: the same check for gRPC and HTTP.
//!
//! The layer knows the method but not the queue, which is inside the message. So it refuses those
//! who could use the method on no queue at all, and leaves a [`Caller`] for the method to ask.

use std::{fmt, net::SocketAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use tonic::Status;

use super::{
    Config, Error,
    connection::Peer,
    grpc,
    method::{Method, Need},
    tokens::{Right, Token, Tokens},
    watched::Watched,
};
use crate::{cluster::Permit, proto::ErrorCode};

/// Whoever made a request.
#[derive(Clone)]
pub(crate) struct Caller {
    pub address: Option<SocketAddr>,
    /// `None` on a server without tokens, where everybody may do everything.
    token: Option<Arc<Token>>,
    /// The method needs one of these.
    rights: &'static [Right],
}

impl Caller {
    /// A request that has passed no layer was made by the server itself.
    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        let itself = Self { address: None, token: None, rights: &[] };
        request.extensions().get().cloned().unwrap_or(itself)
    }

    /// A request in this caller's name, for a service in this process.
    pub fn request<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        request.extensions_mut().insert(self.clone());
        request
    }

    pub fn token_name(&self) -> Option<&str> {
        self.token.as_ref().map(|token| &*token.grant.name)
    }

    pub fn may_use(&self, queue: &str) -> bool {
        let Some(token) = &self.token else { return true };
        self.rights.iter().any(|&right| token.grant.allows(right, queue))
    }

    /// Every method that names a queue calls this first.
    pub fn check(&self, queue: &str) -> Result<(), Status> {
        if self.may_use(queue) {
            return Ok(());
        }
        let queue: String = queue.chars().take(keylane_core::limits::QUEUE_NAME_BYTES).collect();
        Err(self.forbidden(&format!("queue {queue:?}")))
    }

    fn forbidden(&self, queues: &str) -> Status {
        let name = self.token_name().unwrap_or_default();
        let right = self.rights.first().unwrap_or(&Right::Admin);
        let message = format!(
            "token {name:?} lacks the {right} right on {queues}: add it in the server's tokens file"
        );
        grpc::status(ErrorCode::Forbidden, message, None)
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.token_name(), self.address) {
            (Some(name), Some(address)) => write!(f, "{name} at {}", address.ip()),
            (None, Some(address)) => write!(f, "{}", address.ip()),
            (_, None) => f.write_str("the server"),
        }
    }
}

#[derive(Clone)]
pub(super) struct Access {
    pub tokens: Option<Arc<Watched<Tokens>>>,
    needs_certificate: bool,
    encrypted: bool,
}

impl Access {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let tokens = config.tokens.clone().map(|path| Watched::load(vec![path])).transpose()?;
        Ok(Self {
            tokens,
            needs_certificate: config.tls_client_ca.is_some(),
            encrypted: config.tls_cert.is_some(),
        })
    }

    /// Whether a caller has to prove anything.
    fn is_guarded(&self) -> bool {
        self.tokens.is_some() || self.needs_certificate
    }

    /// Lets a request from `peer` that carries `secret` go on, or says why not.
    pub fn admit(&self, peer: &Peer, secret: Option<&[u8]>, need: Need) -> Result<Caller, Status> {
        let rights = match need {
            Need::OnQueue(rights) => rights,
            Need::AdminOfAll => &[Right::Admin],
            Need::Nothing | Need::AnyToken | Need::Node => &[],
        };
        let mut caller = Caller { address: Some(peer.activity.address), token: None, rights };
        if need == Need::Nothing {
            return Ok(caller);
        }
        let stranger = |message: &str| grpc::status(ErrorCode::Unauthenticated, message, None);
        if need == Need::Node {
            return match peer.is_node || !(self.encrypted || self.is_guarded()) {
                true => Ok(caller),
                false => Err(stranger("a node needs a certificate that --tls-cluster-ca signed")),
            };
        }
        if self.needs_certificate && !peer.certified {
            return Err(stranger("this server needs a client certificate"));
        }
        let Some(tokens) = &self.tokens else { return Ok(caller) };
        let secret = secret.ok_or_else(|| {
            stranger("this server needs a token: set KEYLANE_ACCESS_TOKEN, or send `authorization: Bearer TOKEN`")
        })?;
        let token = tokens.get().find(secret).ok_or_else(|| {
            stranger("this server does not know that token: it is mistyped, or has been revoked")
        })?;
        peer.close_when_revoked(&token);

        let mut patterns = rights.iter().flat_map(|&right| token.grant.patterns(right));
        let lacking = match need {
            Need::OnQueue(_) if patterns.next().is_none() => Some("any queue"),
            Need::AdminOfAll if !patterns.any(|pattern| pattern == "*") => Some("\"*\""),
            _ => None,
        };
        drop(patterns);
        caller.token = Some(token);
        lacking.map_or(Ok(()), |queues| Err(caller.forbidden(queues)))?;
        Ok(caller)
    }
}

/// The credentials in an `authorization` header of this scheme.
pub(super) fn credentials<'a>(headers: &'a http::HeaderMap, scheme: &str) -> Option<&'a [u8]> {
    let (given, rest) = headers.get(http::header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then(|| rest.trim().as_bytes())
}

/// The layer for gRPC.
pub(super) async fn layer(
    State(access): State<Access>,
    axum::Extension(peer): axum::Extension<Arc<Peer>>,
    mut request: Request,
    next: Next,
) -> Response {
    let need = Method::at(request.uri().path()).need;
    match access.admit(&peer, credentials(request.headers(), "bearer"), need) {
        Ok(caller) => {
            if request.uri().path().starts_with("/keylane.v1.ClusterService/") {
                let caller = caller.clone();
                request.extensions_mut().insert(Permit(Arc::new(move |queue| caller.check(queue))));
            }
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(status) => status.into_http(),
    }
}
