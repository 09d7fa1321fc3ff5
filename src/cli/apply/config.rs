//! What `apply` and `export` manage of a queue: its settings, its tenants' settings and its schedules.
//!
//! Values are in the form that the server prints, and defaults are left out. So two configurations that mean the same
//! are equal, whether they come from a file or from a server.

use std::{collections::BTreeMap, sync::LazyLock};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::TryStreamExt;
use keylane::{
    Admin, ErrorKind,
    admin::{Queue, Schedule},
    proto::ListTenantsRequest,
};
use keylane_core::{ledger::Settings, limits::PAGE_SIZE};

/// Names and their values, as text.
pub type Fields = BTreeMap<String, String>;

/// What the SQS API records about a queue as it runs. These are no part of a configuration.
pub const SQS_RECORDS: [&str; 2] = ["sqs.modified", "sqs.move_tasks"];
/// Makes a queue an SQS standard queue, and is part of its messages' ids. So it is set once, and never changed.
pub const SQS_CREATED: &str = "sqs.created";

pub const DEFAULT_ZONE: &str = "UTC";

pub static DEFAULTS: LazyLock<Fields> =
    LazyLock::new(|| Settings::default().list().into_iter().collect());

#[derive(Default)]
pub struct QueueConfig {
    pub settings: Settings,
    /// The tenants that have settings of their own.
    pub tenants: BTreeMap<String, Fields>,
    pub schedules: BTreeMap<String, Schedule>,
}

impl QueueConfig {
    /// Reads a queue's tenants and schedules from the server.
    pub async fn fetch(admin: &Admin, queue: &Queue) -> Result<Self> {
        let mut config = Self { settings: settings_of(queue)?, ..Self::default() };
        let mut tenants = admin.list(ListTenantsRequest {
            queue: queue.name.clone(),
            tracked_only: true,
            page_size: PAGE_SIZE as u32,
            ..Default::default()
        });
        while let Some(mut tenant) = tenants.try_next().await? {
            tenant.settings.retain(|name, _| tenant.overridden.contains(name));
            if !tenant.settings.is_empty() {
                config.tenants.insert(tenant.name, tenant.settings);
            }
        }
        let schedules = admin.schedules(&queue.name).all().await?;
        config.schedules = schedules.into_iter().map(|it| (it.name.clone(), it)).collect();
        Ok(config)
    }

    /// The settings that differ from their defaults.
    pub fn setting_fields(&self) -> Fields {
        let all = self.settings.list().into_iter();
        all.filter(|(name, value)| {
            DEFAULTS.get(name) != Some(value) && !SQS_RECORDS.contains(&&**name)
        })
        .collect()
    }
}

/// Returns `None` if there is no such queue.
pub async fn find_queue(admin: &Admin, name: &str) -> Result<Option<Queue>, keylane::Error> {
    match admin.queue(name).await {
        Err(error) if error.kind() == ErrorKind::QueueNotFound => Ok(None),
        found => found.map(Some),
    }
}

pub fn settings_of(queue: &Queue) -> Result<Settings> {
    Settings::default().with(&Vec::from_iter(queue.settings.clone())).with_context(|| {
        format!("use a keylane command as new as the server to read queue {:?}", queue.name)
    })
}

/// A schedule as a file has it.
pub fn schedule_fields(schedule: &Schedule) -> Fields {
    let Schedule { cron, time_zone, key, payload, r#type, .. } = schedule.clone();
    let payload = match str::from_utf8(&payload) {
        Ok(text) => ("payload", text.to_owned()),
        Err(_) => ("payload_base64", BASE64_STANDARD.encode(&payload)),
    };
    let zone = if time_zone == DEFAULT_ZONE { String::new() } else { time_zone };
    let fields = [("cron", cron), ("time_zone", zone), ("key", key), ("type", r#type), payload];
    let given = fields.into_iter().filter(|(_, value)| !value.is_empty());
    given.map(|(name, value)| (name.to_owned(), value)).collect()
}
