//! What happens under pressure, measured on the real binary through the Rust SDK.
//!
//! `cargo bench --bench scenarios` runs them all; `cargo bench --bench scenarios -- NAME...` runs some.
//! `KEYLANE_BACKLOGS=1,10,100` sets the sizes for `backlog`, in millions of events (each takes 100 MB of disk).

mod backlog;
mod bounded;
mod cluster;
mod flow;
mod growth;
mod overload;
mod pipelines;
mod postgres;
mod shards;
mod site;
mod sqs;
#[allow(unused_imports)]
#[path = "../../tests/it/support/mod.rs"]
mod support;
mod tenants;
mod timers;
mod webhooks;

// The generated code in `support::internal` expects it here.
use keylane::proto;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    macro_rules! run {
        ($($module:ident::$name:ident),*) => {
            let names = [$(stringify!($name)),*];
            assert!(chosen.iter().all(|it| names.contains(&it.as_str())), "the scenarios are {names:?}");
            $(if chosen.is_empty() || chosen.iter().any(|it| it == stringify!($name)) {
                println!("{}", stringify!($name));
                $module::$name().await;
            })*
        };
    }
    run!(
        flow::shares,
        flow::affinity,
        flow::nobody_waits,
        flow::urgent,
        flow::skewed,
        flow::plain,
        bounded::keys_used_once,
        bounded::endless_nacks,
        bounded::deaf_clients,
        bounded::held_event,
        overload::dense_requests,
        overload::unread_replies,
        backlog::backlog,
        cluster::failover,
        cluster::snapshot,
        pipelines::pipelines,
        shards::shard_rate,
        shards::idle_shards,
        shards::many_queues,
        shards::crowd,
        growth::growth,
        postgres::postgres_outbox,
        sqs::sqs,
        tenants::noisy_tenant,
        tenants::weights,
        tenants::rate_limits,
        tenants::many_tenants,
        timers::pending_timers,
        timers::timer_flood,
        webhooks::webhooks
    );
}
