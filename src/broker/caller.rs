//! Who made a call, and which queues they may use.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use keylane_core::limits::QUEUE_NAME_BYTES;
use tonic::metadata::AsciiMetadataValue;

use super::{Grant, Right};
use crate::{
    proto::ErrorCode,
    raft::ConnectionPool,
    wire::{Error, Result},
};

/// The header of a call that a node has forwarded to the controller. No node forwards such a call again. Its value is
/// the client's address, or `1` if that is unknown.
pub const FORWARDED: &str = "keylane-forwarded";

/// Whoever made a call. The default is the server itself.
#[derive(Clone, Default)]
pub struct Caller {
    pub address: Option<SocketAddr>,
    /// `None` on a server without tokens, where everybody may do everything.
    pub grant: Option<Arc<Grant>>,
    /// The call needs one of these rights.
    pub rights: &'static [Right],
    /// The call's `authorization` header, for forwarding the call to the controller.
    pub authorization: Option<AsciiMetadataValue>,
    pub forwarded: bool,
    /// The client's address, according to whoever has forwarded the call. It is only ever shown beside `address`.
    pub origin: Option<IpAddr>,
    pub connection: Option<Arc<dyn Connection>>,
}

/// What the broker needs to know of a client's connection.
pub trait Connection: Send + Sync {
    /// The connections to other nodes that this client has to itself. Limits and flow control then hold it back as
    /// if it were connected there, and hold back nobody else.
    fn upstream(&self, shared: &ConnectionPool) -> ConnectionPool;

    /// How many responses the client has not read yet.
    fn unread_responses(&self) -> usize;
}

impl Caller {
    pub fn token_name(&self) -> Option<&str> {
        self.grant.as_ref().map(|grant| &*grant.name)
    }

    pub(super) fn may_use(&self, queue: &str) -> bool {
        let Some(grant) = &self.grant else { return true };
        self.rights.iter().any(|&right| grant.allows(right, queue))
    }

    /// Every call that names a queue makes this check first.
    pub(super) fn check(&self, queue: &str) -> Result<()> {
        if self.may_use(queue) {
            return Ok(());
        }
        let queue: String = queue.chars().take(QUEUE_NAME_BYTES).collect();
        Err(self.forbidden(&format!("queue {queue:?}")))
    }

    /// Checks that the caller may have events passed on to a queue, by an ack or by `fan_out`.
    pub(super) fn check_target(&self, queue: &str) -> Result<()> {
        if self.grant.as_ref().is_none_or(|grant| grant.allows(Right::Push, queue)) {
            return Ok(());
        }
        let queue: String = queue.chars().take(QUEUE_NAME_BYTES).collect();
        Err(self.lacks(Right::Push, &format!("queue {queue:?}, which it passes events on to")))
    }

    pub fn forbidden(&self, queues: &str) -> Error {
        self.lacks(self.rights.first().copied().unwrap_or(Right::Admin), queues)
    }

    fn lacks(&self, right: Right, queues: &str) -> Error {
        let name = self.token_name().unwrap_or_default();
        let message = format!(
            "token {name:?} lacks the {right} right on {queues}: add it in the server's tokens file"
        );
        Error::new(ErrorCode::Forbidden, message, None)
    }

    pub(super) fn connections(&self, shared: &ConnectionPool) -> ConnectionPool {
        self.connection.as_ref().map_or_else(|| shared.clone(), |own| own.upstream(shared))
    }

    /// The request to send to the controller in this caller's name.
    pub(super) fn forward<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        let origin = self.address.and_then(|it| it.ip().to_string().parse().ok());
        request.metadata_mut().insert(FORWARDED, origin.unwrap_or_else(|| 1.into()));
        if let Some(authorization) = self.authorization.clone() {
            request.metadata_mut().insert("authorization", authorization);
        }
        request
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(address) = self.address else { return f.write_str("the server") };
        if let Some(name) = self.token_name() {
            write!(f, "{name} at ")?;
        }
        if let Some(origin) = self.origin {
            write!(f, "{origin} via ")?;
        }
        write!(f, "{}", address.ip())
    }
}
