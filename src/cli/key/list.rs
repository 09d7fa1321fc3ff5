//! `keylane key list`, and the table row and JSON of a key.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use futures_util::{StreamExt, stream};
use keylane::{
    Admin,
    admin::{Key, KeyOrder, KeyStatus},
};
use keylane_core::limits::{DEFAULT_PAGE_SIZE, PAGE_SIZE};
use serde_json::json;

use crate::{
    cli::{
        exit::Exit,
        output::{self, Column, Format, ListItem},
        render,
    },
    text,
};

#[derive(clap::Args)]
pub struct Args {
    queue: String,
    /// Only keys with this status
    #[arg(long, value_parser = status_parser())]
    status: Option<KeyStatus>,
    /// Show the top keys of the whole queue, by this measure
    #[arg(long)]
    sort: Option<Sort>,
    /// The most keys to show [default: all, or 100 with --sort]
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Sort {
    /// Most unfinished events first
    Depth,
    /// Oldest first event first
    Age,
}

fn status_parser() -> impl TypedValueParser<Value = KeyStatus> {
    let name = |status: KeyStatus| render::status(status.as_str_name());
    let statuses = || (1..).map_while(|number| KeyStatus::try_from(number).ok());
    // clap needs static strings. This runs once, so the leak is small.
    PossibleValuesParser::new(statuses().map(|status| &*name(status).leak()))
        .map(move |given| statuses().find(|&status| name(status) == given).unwrap_or_default())
}

impl Args {
    pub async fn run(self, admin: &Admin) -> Result<()> {
        let none = "there are no such keys";
        let order = match self.sort {
            Some(Sort::Depth) => KeyOrder::Depth,
            Some(Sort::Age) => KeyOrder::Age,
            None => {
                let limit = self.limit.map_or(usize::MAX, |limit| limit as usize);
                let keys = admin.keys(&self.queue, self.status).take(limit);
                return output::list(self.format, keys, none).await;
            }
        };
        let limit = self.limit.unwrap_or(DEFAULT_PAGE_SIZE as u32);
        if limit as usize > PAGE_SIZE {
            let message = format!("--sort ranks at most {PAGE_SIZE} keys: lower --limit");
            return Err(Exit::Invalid.error(message));
        }
        let keys = admin.top_keys(&self.queue, self.status, order, limit).await?;
        output::list(self.format, stream::iter(keys).map(Ok), none).await
    }
}

impl ListItem for Key {
    const COLUMNS: &[Column<Self>] = &[
        ("KEY", |it| it.key.clone()),
        ("STATUS", |it| {
            render::status(it.status().as_str_name()) + if it.banned { ", banned" } else { "" }
        }),
        ("PENDING", |it| text::number(it.pending)),
        ("AGE", |it| render::duration(it.age)),
        ("WORKER", |it| it.worker.clone()),
        ("FAILURES", |it| it.failures.to_string()),
        ("LAST FAILURE", |it| text::truncate(&it.last_failure, 60).into()),
    ];

    fn json(&self) -> serde_json::Value {
        let lease = self.lease.map(|lease| {
            json!({
                "token": lease.token,
                "events": lease.events,
                "age_seconds": render::seconds(lease.age),
                "expires_in_seconds": render::seconds(lease.expires_in),
            })
        });
        json!({
            "key": self.key,
            "tenant": self.tenant,
            "status": render::status(self.status().as_str_name()),
            "limit": render::limit(self.limit()),
            "pending": self.pending,
            "bytes": self.bytes,
            "first_id": (self.first_id != 0).then_some(self.first_id),
            "age_seconds": render::seconds(self.age),
            "failures": self.failures,
            "last_failure": (!self.last_failure.is_empty()).then_some(&self.last_failure),
            "worker": (!self.worker.is_empty()).then_some(&self.worker),
            "lease": lease,
            "wait_seconds": render::seconds(self.wait),
            "priority": self.priority,
            "banned": self.banned,
            "ban_left_seconds": render::seconds(self.ban_left),
        })
    }
}
