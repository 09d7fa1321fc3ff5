//! `keylane tenant`: ranks and shows tenants, changes their settings, and pauses them.

use anyhow::Result;
use futures_util::{StreamExt, stream};
use keylane::admin::{Tenant, TenantOrder};
use keylane_core::limits::{DEFAULT_PAGE_SIZE, PAGE_SIZE};
use serde_json::json;

use super::{
    connection::Connection,
    output::{self, Column, Format, ListItem},
    render,
};
use crate::text::{self, count, number};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List the top tenants of a queue
    List {
        queue: String,
        /// What to rank the tenants by
        #[arg(long, visible_alias = "sort", default_value = "backlog")]
        by: Rank,
        /// The most tenants to show
        #[arg(long, short = 'n', value_name = "N", default_value_t = DEFAULT_PAGE_SIZE as u32)]
        #[arg(value_parser = clap::value_parser!(u32).range(1..=PAGE_SIZE as i64))]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Show a tenant's backlog and settings
    Show(Target),
    /// Give a tenant its own weight or limits
    Update {
        #[command(flatten)]
        target: Target,
        /// A setting: weight, rate, concurrency or max_pending. The value `default` resets one
        #[arg(long, value_name = "NAME=VALUE", value_parser = text::pair, required = true)]
        set: Vec<(String, String)>,
    },
    /// Stop a tenant's deliveries. Its pushes and acks go on
    Pause(Target),
    /// Let a tenant's deliveries go on, after a pause or a throttle
    Resume(Target),
}

#[derive(clap::Args)]
pub struct Target {
    queue: String,
    /// The NAME of the keys that start with {NAME}, or else a whole key
    #[arg(allow_negative_numbers = true)]
    tenant: String,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Rank {
    /// Most unfinished events first
    Backlog,
    /// Oldest unfinished event first
    Age,
    /// Most deliveries per second first
    Rate,
}

impl Verb {
    pub async fn run(self, connection: Connection) -> Result<()> {
        let admin = connection.admin().await?;
        match self {
            Self::List { queue, by, limit, format } => {
                let order = match by {
                    Rank::Backlog => TenantOrder::Backlog,
                    Rank::Age => TenantOrder::Age,
                    Rank::Rate => TenantOrder::Rate,
                };
                let tenants = stream::iter(admin.top_tenants(&queue, order, limit).await?).map(Ok);
                output::list(format, tenants, "no tenant has events or settings").await
            }
            Self::Show(Target { queue, tenant, format }) => {
                show(&admin.tenant(&queue, &tenant).await?, format)
            }
            Self::Update { target: Target { queue, tenant, format }, set } => {
                let pairs: Vec<_> = set.iter().map(|(name, value)| (&**name, &**value)).collect();
                let updated = admin.update_tenant(&queue, &tenant, &pairs).await?;
                let changed = count(set.len() as u64, "setting");
                format.print(updated.json(), format_args!("updated {changed} of tenant {tenant:?}"))
            }
            Self::Pause(Target { queue, tenant, format }) => {
                admin.pause_tenant(&queue, &tenant).await?;
                let json = json!({"name": tenant, "paused": true});
                format.print(json, format_args!("paused tenant {tenant:?}"))
            }
            Self::Resume(Target { queue, tenant, format }) => {
                admin.resume_tenant(&queue, &tenant).await?;
                let json = json!({"name": tenant, "paused": false});
                format.print(json, format_args!("resumed tenant {tenant:?}"))
            }
        }
    }
}

fn show(tenant: &Tenant, format: Format) -> Result<()> {
    if format.json {
        return output::json(&tenant.json());
    }
    output::fields([
        ("tenant", tenant.name.clone()),
        ("status", status(tenant)),
        ("pending", count(tenant.pending, "event")),
        ("oldest", oldest(tenant)),
        ("keys", format!("{} ({} leased)", number(tenant.keys), number(tenant.leased_keys))),
        ("sent per second", delivery_rate(tenant)),
    ])?;
    output::line("")?;
    let settings = tenant.settings.iter().map(|(name, value)| {
        let origin = if tenant.overridden.contains(name) { "" } else { " (default)" };
        (name.as_str(), format!("{value}{origin}"))
    });
    output::fields([("SETTING", "VALUE".into())].into_iter().chain(settings))
}

fn status(tenant: &Tenant) -> String {
    let limit = render::limit(tenant.limit());
    match limit.as_deref().map(|limit| limit.trim_start_matches("tenant-")) {
        _ if tenant.paused => "paused".into(),
        None => "running".into(),
        Some("throttled") => format!("throttled for {}", render::duration(tenant.wait)),
        Some(setting) => format!("at its {setting} limit"),
    }
}

fn oldest(tenant: &Tenant) -> String {
    if tenant.pending == 0 { "-".into() } else { render::duration(tenant.oldest_age) }
}

fn delivery_rate(tenant: &Tenant) -> String {
    tenant.delivery_rate.map_or_else(|| "-".into(), text::rate)
}

/// The settings that the tenant overrides, as `NAME=VALUE` words.
fn own_settings(tenant: &Tenant) -> String {
    let own = tenant.settings.iter().filter(|(name, _)| tenant.overridden.contains(name));
    own.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

impl ListItem for Tenant {
    const COLUMNS: &[Column<Self>] = &[
        ("TENANT", |it| it.name.clone()),
        ("STATUS", status),
        ("PENDING", |it| number(it.pending)),
        ("OLDEST", oldest),
        ("KEYS", |it| number(it.keys)),
        ("LEASED", |it| number(it.leased_keys)),
        ("SENT/S", delivery_rate),
        ("SETTINGS", own_settings),
    ];

    fn json(&self) -> serde_json::Value {
        json!({
            "name": self.name,
            "paused": self.paused,
            "pending": self.pending,
            "keys": self.keys,
            "leased_keys": self.leased_keys,
            "oldest_age_seconds": render::seconds(self.oldest_age),
            "delivery_rate": self.delivery_rate,
            "limit": render::limit(self.limit()),
            "wait_seconds": render::seconds(self.wait),
            "settings": self.settings,
            "overridden": self.overridden,
        })
    }
}
