//! Authenticates a caller, in the same way on both ports.
//!
//! The layer knows the method but not the queue, which is inside the message. So it refuses only callers who may not
//! use the method on any queue. It adds a [`Caller`] to the request, and the broker checks the queue.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http::{HeaderMap, header::AUTHORIZATION};

use super::method::{Method, Need};
use crate::{
    broker::{Caller, FORWARDED, Right},
    proto::ErrorCode,
    server::{
        self, Config,
        connection::Peer,
        tokens::{Token, Tokens},
        watched::Watched,
    },
    wire::{Error, Result},
};

#[derive(Clone)]
pub struct Access {
    pub tokens: Option<Arc<Watched<Tokens>>>,
    needs_certificate: bool,
    pub encrypted: bool,
}

impl Access {
    pub fn new(config: &Config) -> Result<Self, server::Error> {
        let tokens = config.tokens.clone().map(|path| Watched::load(vec![path])).transpose()?;
        Ok(Self {
            tokens,
            needs_certificate: config.tls_client_ca.is_some(),
            encrypted: config.tls_cert.is_some(),
        })
    }

    fn needs_credentials(&self) -> bool {
        self.tokens.is_some() || self.needs_certificate
    }

    /// Authenticates a request from `peer` that carries the token `secret`.
    pub fn admit(&self, peer: &Peer, secret: Option<&[u8]>, need: Need) -> Result<Caller> {
        self.admit_with(peer, need, |tokens| {
            let secret = secret.ok_or_else(|| {
                unauthenticated("this server needs a token: set KEYLANE_ACCESS_TOKEN, or send `authorization: Bearer TOKEN`")
            })?;
            tokens.get().find(secret).ok_or_else(|| {
                unauthenticated(
                    "this server does not know that token: it is mistyped, or has been revoked",
                )
            })
        })
    }

    /// Authenticates a request that may carry a bearer token. The caller keeps it, for calls to the controller.
    pub fn admit_bearer(&self, peer: &Peer, headers: &HeaderMap, need: Need) -> Result<Caller> {
        let caller = self.admit(peer, credentials(headers, "bearer"), need)?;
        let authorization = headers.get(AUTHORIZATION).and_then(|it| it.as_bytes().try_into().ok());
        Ok(Caller { authorization, ..caller })
    }

    /// Authenticates a request from `peer`. `find_token` is called only if the request needs a token.
    pub fn admit_with(
        &self,
        peer: &Peer,
        need: Need,
        find_token: impl FnOnce(&Watched<Tokens>) -> Result<Arc<Token>>,
    ) -> Result<Caller> {
        let rights = match need {
            Need::OnQueue(rights) => rights,
            Need::AdminOfAll => &[Right::Admin],
            Need::Nothing | Need::AnyToken | Need::Node => &[],
        };
        let mut caller =
            Caller { address: Some(peer.activity.address), rights, ..Caller::default() };
        if need == Need::Nothing {
            return Ok(caller);
        }
        if need == Need::Node {
            return match peer.is_node || !(self.encrypted || self.needs_credentials()) {
                true => Ok(caller),
                false => {
                    Err(unauthenticated("a node needs a certificate that --tls-cluster-ca signed"))
                }
            };
        }
        if self.needs_certificate && !peer.certified {
            return Err(unauthenticated("this server needs a client certificate"));
        }
        let Some(tokens) = &self.tokens else { return Ok(caller) };
        let token = find_token(tokens)?;
        peer.close_when_revoked(&token);

        let mut patterns = rights.iter().flat_map(|&right| token.grant.patterns(right));
        let lacking = match need {
            Need::OnQueue(_) if patterns.next().is_none() => Some("any queue"),
            Need::AdminOfAll if !patterns.any(|pattern| pattern == "*") => Some("\"*\""),
            _ => None,
        };
        drop(patterns);
        caller.grant = Some(token.grant.clone());
        lacking.map_or(Ok(()), |queues| Err(caller.forbidden(queues)))?;
        Ok(caller)
    }
}

pub fn unauthenticated(message: &str) -> Error {
    Error::new(ErrorCode::Unauthenticated, message, None)
}

/// The credentials in an `authorization` header of this scheme.
pub fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a [u8]> {
    let (given, rest) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then(|| rest.trim().as_bytes())
}

/// The layer for gRPC.
pub async fn layer(
    State(access): State<Access>,
    axum::Extension(peer): axum::Extension<Arc<Peer>>,
    mut request: Request,
    next: Next,
) -> Response {
    let need = Method::at(request.uri().path()).need;
    match access.admit_bearer(&peer, request.headers(), need) {
        Ok(caller) => {
            let header = request.headers().get(FORWARDED);
            let origin = header.and_then(|value| value.to_str().ok()?.parse().ok());
            let caller =
                Caller { forwarded: header.is_some(), origin, connection: Some(peer), ..caller };
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(error) => error.into_http(),
    }
}
