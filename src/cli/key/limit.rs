//! Explains which limit of its tenant or queue a key waits for, and the command that lifts it.

use keylane::admin::{Key, Limit, Queue, Tenant};

use super::remedy::Remedy;
use crate::cli::{connection::Connection, render};

/// The setting behind a limit on a rate or on concurrency.
struct Setting<'a> {
    name: &'static str,
    value: &'a str,
    /// It is the tenant's own, and not the queue's.
    is_override: bool,
}

/// Returns `None` if the limit is no setting, or is a tenant's and `tenant` is unknown.
fn setting<'a>(queue: &'a Queue, key: &Key, tenant: Option<&'a Tenant>) -> Option<Setting<'a>> {
    let (own, default) = match key.limit() {
        Limit::TenantRate => (Some("rate"), "rate_per_tenant"),
        Limit::TenantConcurrency => (Some("concurrency"), "concurrency_per_tenant"),
        Limit::QueueRate => (None, "rate_per_queue"),
        Limit::QueueConcurrency => (None, "concurrency_per_queue"),
        _ => return None,
    };
    Some(match own {
        Some(name) if tenant?.overridden.iter().any(|it| it == name) => {
            Setting { name, value: tenant?.settings.get(name)?, is_override: true }
        }
        _ => Setting { name: default, value: queue.settings.get(default)?, is_override: false },
    })
}

/// Completes the sentence "Key ... is ready, but".
pub fn clause(queue: &Queue, key: &Key, tenant: Option<&Tenant>) -> String {
    let (name, wait) = (&key.tenant, render::duration(key.wait));
    let mut clause = match key.limit() {
        Limit::TenantPaused => return format!("its tenant {name:?} is paused"),
        Limit::TenantThrottled => {
            return format!("a handler has throttled its tenant {name:?} for {wait} more");
        }
        Limit::QueueThrottled => {
            return format!("a handler has throttled the queue for {wait} more");
        }
        Limit::TenantRate => format!("its tenant {name:?} is at its rate limit"),
        Limit::TenantConcurrency => format!("its tenant {name:?} is at its concurrency limit"),
        Limit::QueueRate => "the queue is at its rate limit".into(),
        Limit::QueueConcurrency => "the queue is at its concurrency limit".into(),
        _ => "it waits for a limit that this version does not know".into(),
    };
    if let Some(Setting { name, value, is_override }) = setting(queue, key, tenant) {
        let owner = if is_override { "the tenant's " } else { "" };
        clause.push_str(&format!(": {owner}{name} is {value}"));
    }
    if key.wait.is_some() {
        clause.push_str(&format!(", which allows more in {wait}"));
    }
    clause
}

pub fn remedy(
    connection: &Connection,
    queue: &Queue,
    key: &Key,
    tenant: Option<&Tenant>,
) -> Option<Remedy> {
    let on_queue = |verb: &str| connection.shell_command(verb, &[&queue.name]);
    let on_tenant = |verb: &str| connection.shell_command(verb, &[&queue.name, &key.tenant]);
    let (purpose, command) = match key.limit() {
        Limit::TenantPaused => ("let the tenant's deliveries go on", on_tenant("tenant resume")),
        Limit::TenantThrottled => ("end the throttle", on_tenant("tenant resume")),
        Limit::QueueThrottled => ("end the throttle", on_queue("queue resume")),
        _ => {
            let Setting { name, is_override, .. } = setting(queue, key, tenant)?;
            let command = match is_override {
                true => on_tenant(&format!("tenant update --set {name}=off")),
                false => on_queue(&format!("queue update --set {name}=off")),
            };
            ("lift the limit", command)
        }
    };
    Some(Remedy { purpose, command })
}
