//! The admin calls: `AdminService`, `HistoryService`, `ClusterService` and `ConsoleService`.
//!
//! Each RPC has one method here, with the RPC's name in snake case. To add one:
//!
//! 1. Declare it in its `.proto` file. If its name starts with `Get`, `List`, `Locate` or `Peek`, it needs the `read`
//!    right, and otherwise `admin`. The few exceptions are in `src/server/layers/method.rs`.
//! 2. Write the method. `pause_queue` in `queues.rs` is a short example. The gRPC adapter, the HTTP route, the OpenAPI
//!    document and the forwarding between nodes follow from the `.proto` file.
//! 3. If it changes state, handle it in the core: a `Command` in `shard/command.rs`, and a record in
//!    `ledger/record.rs` if the change must survive a restart.
//! 4. Add its command in `src/cli/`. Send the request with `Admin::call`, or with `Admin::call_once` if it must not
//!    take effect twice.
//!
//! A method runs on the controller, the node that leads shard 0. It passes a handler for one partition to
//! [`Broker::all_responses`], [`Broker::first_response`] or [`Broker::page`], and merges the responses. For a partition on another
//! node, that node runs the same method on a [pinned](Broker::pinned_to) broker, for which the queue has only that
//! partition.

mod audit;
mod cluster;
mod console;
mod dead_letters;
mod describe;
mod fan_out;
mod growth;
mod history;
mod keys;
mod merge;
mod page;
mod peek;
mod queues;
mod replace;
mod schedules;
mod tenants;
mod timers;
mod workers;

use bytes::Bytes;
use futures_util::{TryStreamExt, future::BoxFuture};
use prost::Message;

pub(super) use self::merge::Totals;
use super::{
    Broker, SHARD_ZERO, moving_keys::until_routed, node_calls::answer, partition_of,
    partition_of_key,
};
use crate::{
    cluster::{LEADER_WAIT, LocalShard, RemoteShard, ShardClient, leader_changed},
    proto::{self as pb, with_admin_calls},
    wire::{self, Call, Error, Result, internal::Target},
};

/// The request of an admin RPC.
pub trait AdminCall: Call + Message {
    /// `/keylane.v1.AdminService/PauseQueue`
    const PATH: &str;
    /// `PauseQueue`
    const NAME: &str;
    /// `pause_queue`
    const METHOD: &str;

    /// The queue that the request names, if it has that field.
    fn queue(&self) -> Option<&str> {
        None
    }

    /// Calls the broker's method for this request.
    fn run(self, broker: Broker) -> BoxFuture<'static, Result<Self::Response>>;
}

macro_rules! admin_calls {
    ($($module:ident::$Service:ident {
        $($method:ident $name:literal ($Request:ident) -> $Response:ident [$($queue:ident)?] $token:tt;)*
    })*) => {
        $($(impl AdminCall for pb::$Request {
            const PATH: &str = <Self as pb::Rpc>::PATH;
            const NAME: &str = $name;
            const METHOD: &str = stringify!($method);

            $(fn queue(&self) -> Option<&str> {
                Some(&self.$queue)
            })?

            fn run(self, broker: Broker) -> BoxFuture<'static, Result<pb::$Response>> {
                Box::pin(async move { broker.$method(self).await })
            }
        })*)*

        impl Broker {
            pub(super) async fn answer_admin_call(&self, kind: &str, request: Bytes) -> Result<Bytes> {
                match kind {
                    $($(pb::$Request::KIND => answer(request, |it: pb::$Request| it.run(self.clone())).await,)*)*
                    _ => Err(Error::invalid("a node runs an older release, which lacks this call: upgrade it")),
                }
            }
        }
    };
}

with_admin_calls!(admin_calls);

/// Which of a queue's partitions a call concerns.
#[derive(Clone, Copy)]
enum Scope<'a> {
    All,
    /// The partition with this key's first events, or all of them if the key is empty.
    Key(&'a str),
    /// The same, followed by the key's new partition if it has not moved there yet.
    WholeKey(&'a str),
    /// The partition that takes the pushes of this key or tenant.
    Home(&'a str),
    /// The same for a tenant, followed by the partition that its keys are moving away from.
    Tenant(&'a str),
    /// The partition that has the dead letter with this id.
    Id(u64),
}

impl Broker {
    /// Checks the caller's rights, and runs an admin call on the controller.
    pub async fn admin<C: AdminCall>(&self, request: C) -> Result<C::Response> {
        request.queue().map_or(Ok(()), |queue| self.caller.check(queue))?;
        let changed = request.queue().filter(|_| !wire::is_read(C::NAME));
        let _change = changed.map(|queue| self.shared.sqs.cache.begin_change(queue));
        let controller = match C::NAME {
            // Events in the pool flow without the controller, so clients must be able to route without it.
            "LocateQueue" if self.shards().has_pool() => None,
            // When there is no controller, this is the call that tells an operator why.
            "GetCluster" => self.remote_controller().await.unwrap_or(None),
            _ => self.remote_controller().await?,
        };
        if let Some(controller) = controller {
            let responses = controller.forward(C::PATH, self.caller.forward(request)).await?;
            return responses.try_collect::<Vec<_>>().await?.pop().ok_or_else(leader_changed);
        }
        let (broker, is_growing) =
            (self.clone(), request.queue().is_some_and(|it| self.is_growing(it)));
        let call = until_routed(is_growing, request, move |request| request.run(broker.clone()));
        // A change runs in a task of its own, so that it is finished and recorded even if the caller hangs up.
        if wire::is_read(C::NAME) { call.await } else { tokio::spawn(call).await? }
    }

    /// Checks the caller's rights, and runs a call that only reads on this node. It works without a controller, but
    /// this node's catalog may be behind.
    pub async fn read_here<C: AdminCall>(&self, request: C) -> Result<C::Response> {
        debug_assert!(wire::is_read(C::NAME));
        request.queue().map_or(Ok(()), |queue| self.caller.check(queue))?;
        request.run(self.clone()).await
    }

    /// The controller, unless it is this node.
    pub(super) async fn remote_controller(&self) -> Result<Option<RemoteShard>> {
        match self.client(SHARD_ZERO, LEADER_WAIT).await? {
            ShardClient::Local(_) => Ok(None),
            ShardClient::Remote(_) if self.caller.forwarded => Err(leader_changed()),
            ShardClient::Remote(controller) => Ok(Some(controller)),
        }
    }

    async fn targets(&self, request: &impl AdminCall, scope: Scope<'_>) -> Result<Vec<Target>> {
        let queue = request.queue().unwrap_or_default();
        let partitions = self.partitions(queue).await?;
        let home = |key| partition_of_key(key, partitions.len()).map(|index| partitions[index]);
        Ok(match scope {
            Scope::All | Scope::Key("") => partitions,
            Scope::Key(key) => self.holders_of(queue, key).await?[..1].to_vec(),
            Scope::WholeKey(key) => self.holders_of(queue, key).await?,
            Scope::Home(key) => home(key).map_or(partitions.clone(), |home| vec![home]),
            Scope::Tenant(name) => {
                home(name).into_iter().chain(self.parent_of(queue, &partitions, name)).collect()
            }
            Scope::Id(id) => vec![partitions[partition_of(id, partitions.len())]],
        })
    }

    /// Runs `handler` on every partition in `scope`, and fails if any of them fails.
    async fn all_responses<C: AdminCall>(
        &self,
        request: &C,
        scope: Scope<'_>,
        handler: impl AsyncFnOnce(LocalShard, C) -> Result<C::Response> + Copy,
    ) -> Result<Vec<C::Response>> {
        let targets = self.targets(request, scope).await?;
        let responses: Result<_> =
            self.call_each(&targets, request, handler).await.into_iter().collect();
        let is_missing = |error: &Error| error.code() == tonic::Code::NotFound;
        if !(matches!(scope, Scope::Id(_)) && responses.as_ref().is_err_and(is_missing)) {
            return responses;
        }
        // An id from before the queue grew does not tell its partition.
        let mut others = self.targets(request, Scope::All).await?;
        others.retain(|target| !targets.contains(target));
        let mut found = self.call_each(&others, request, handler).await;
        found.retain(|response| !response.as_ref().is_err_and(is_missing));
        let best = found.into_iter().min_by_key(Result::is_err);
        best.map_or(responses, |response| Ok(vec![response?]))
    }

    /// As [`Self::all_responses`] for all partitions, for a change that must not miss the keys that are moving.
    async fn change_all_keys<C: AdminCall>(
        &self,
        request: &C,
        handler: impl AsyncFnOnce(LocalShard, C) -> Result<C::Response> + Copy,
    ) -> Result<Vec<C::Response>> {
        let (queue, targets) =
            (request.queue().unwrap_or_default(), self.targets(request, Scope::All).await?);
        let (parents, others) = targets.split_at(self.parent_count(queue, &targets));
        let mut responses = self.call_each(parents, request, handler).await;
        self.await_parcels(queue, parents).await?;
        responses.extend(self.call_each(others, request, handler).await);
        responses.into_iter().collect()
    }

    /// As [`Self::all_responses`], for a call that concerns one partition, or that all partitions answer alike.
    async fn first_response<C: AdminCall>(
        &self,
        request: &C,
        scope: Scope<'_>,
        handler: impl AsyncFnOnce(LocalShard, C) -> Result<C::Response> + Copy,
    ) -> Result<C::Response> {
        Ok(self.all_responses(request, scope, handler).await?.swap_remove(0))
    }
}

/// Leaves out the partitions that cannot be reached, unless none can.
fn reachable<T>(mut responses: Vec<Result<T>>) -> Result<Vec<T>> {
    if responses.iter().any(Result::is_ok) {
        responses.retain(|response| !response.as_ref().is_err_and(Error::is_unavailable));
    }
    responses.into_iter().collect()
}
