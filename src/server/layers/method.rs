//! The right that each RPC needs, and how it is treated under overload. A method that no rule matches needs
//! `admin` on every queue.

use keylane_core::limits;

use crate::{
    broker::Right::{self, Admin, Push, Read, Work},
    server::slots::Purpose,
    wire::is_read,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Nothing,
    AnyToken,
    /// One of these rights on the queue that the request names. The broker checks the name.
    OnQueue(&'static [Right]),
    AdminOfAll,
    /// A node's certificate. No token is enough.
    Node,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    /// Refused when the server is overloaded.
    Unary,
    /// Refused when the server is overloaded. Once it is open, its credit limits it.
    Stream,
    /// An ack, nack, renewal or release. Refusing it would cause redeliveries, and so add to the load.
    Settles,
    /// Not a client's work: health, reflection and the cluster's own calls.
    Exempt,
}

#[derive(Clone, Copy, Debug)]
pub struct Method {
    pub need: Need,
    pub load: Load,
}

impl Method {
    /// `path` is `/package.Service/Method`.
    pub fn at(path: &str) -> Self {
        let (service, name) = path.rsplit_once('/').unwrap_or_default();
        let on_queue = |rights, load| (Need::OnQueue(rights), load);
        let (need, load) = match (service.strip_prefix("/keylane.v1.").unwrap_or(service), name) {
            ("/grpc.health.v1.Health", _) => (Need::Nothing, Load::Exempt),
            ("/grpc.reflection.v1.ServerReflection", _)
            | ("/grpc.reflection.v1alpha.ServerReflection", _) => (Need::AnyToken, Load::Exempt),

            (
                "/keylane.replication.v1.ReplicationService"
                | "/keylane.replication.v1.ShardService",
                _,
            ) => (Need::Node, Load::Exempt),
            // Every client asks it, to find the leader.
            ("ClusterService", "GetCluster") => (Need::AnyToken, Load::Exempt),
            ("ClusterService", "LocateQueue") => on_queue(&[Push, Work, Read], Load::Exempt),

            ("ProducerService", "Push" | "CancelTimer") => on_queue(&[Push], Load::Unary),
            ("ProducerService", "PushStream") => on_queue(&[Push], Load::Stream),

            ("WorkerService", "Pull") => on_queue(&[Work], Load::Unary),
            ("WorkerService", "Work") => on_queue(&[Work], Load::Stream),
            ("WorkerService", "Ack" | "Nack" | "Renew" | "Release") => {
                on_queue(&[Work], Load::Settles)
            }

            // A worker that stops when the queue is empty must be able to see that it is.
            ("AdminService", "GetQueue") => on_queue(&[Read, Work], Load::Unary),
            // A source connector must be able to ask where to continue.
            ("AdminService", "ListSources") => on_queue(&[Read, Push], Load::Unary),
            ("AdminService" | "HistoryService", _) if is_read(name) => {
                on_queue(&[Read], Load::Unary)
            }
            ("AdminService" | "HistoryService" | "ConsoleService", _) => {
                on_queue(&[Admin], Load::Unary)
            }

            _ => (Need::AdminOfAll, Load::Exempt),
        };
        Self { need, load }
    }

    /// The size of the largest request.
    pub fn request_limit(self) -> usize {
        match self {
            Self { need: Need::Node, .. } => limits::REPLICATION_BYTES,
            Self { load: Load::Exempt, .. } => limits::CONTROL_REQUEST_BYTES,
            _ => limits::REQUEST_BYTES,
        }
    }

    /// `None` for health and reflection, which do not keep a connection from counting as idle.
    pub fn purpose(path: &str) -> Option<Purpose> {
        let (service, name) = path.strip_prefix("/keylane.")?.split_once('/')?;
        Some(match (service, name) {
            ("replication.v1.ShardService", _) => Purpose::Forwarded,
            ("v1.ProducerService", _) | ("v1.WorkerService", "Pull" | "Work") => Purpose::Events,
            _ => Purpose::Control,
        })
    }
}
