//! `keylane schedule`: creates, lists and deletes the schedules that push events at fixed times.

use std::{ffi::OsString, os::unix::ffi::OsStringExt};

use anyhow::Result;
use keylane::{Admin, admin::Schedule};
use serde::Serialize;
use serde_json::json;

use super::{
    connection::Connection,
    event,
    exit::Exit,
    output::{self, Column, Format, ListItem},
    prompt::Confirm,
    render::{self, JsonBytes},
};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Push an event at each occurrence of a cron expression
    Create(Create),
    /// List a queue's schedules
    List {
        queue: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a schedule. The events that it has pushed are still delivered
    Delete(Delete),
}

#[derive(clap::Args)]
pub struct Create {
    queue: String,
    name: String,
    /// Five fields, such as '0 9 * * MON-FRI', or six with seconds first
    #[arg(long, value_name = "EXPR")]
    cron: String,
    /// The expression's time zone, such as Europe/Berlin
    #[arg(long, value_name = "ZONE", default_value = "UTC")]
    tz: String,
    /// The key of each event
    #[arg(long, allow_hyphen_values = true)]
    key: String,
    /// The payload of each event
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    data: OsString,
    /// The type of each event
    #[arg(long = "type", value_name = "TYPE")]
    event_type: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Delete {
    queue: String,
    name: String,
    #[command(flatten)]
    confirm: Confirm,
    #[command(flatten)]
    format: Format,
}

impl Verb {
    pub async fn run(self, connection: Connection) -> Result<()> {
        let admin = connection.admin().await?;
        match self {
            Self::Create(create) => create.run(&admin).await,
            Self::List { queue, format } => {
                output::list(format, admin.schedules(&queue), "there are no schedules").await
            }
            Self::Delete(delete) => delete.run(&admin).await,
        }
    }
}

impl Create {
    async fn run(self, admin: &Admin) -> Result<()> {
        let schedule = Schedule {
            name: self.name,
            cron: self.cron,
            time_zone: self.tz,
            key: self.key,
            payload: self.data.into_vec().into(),
            r#type: self.event_type.unwrap_or_default(),
            next_time: None,
        };
        let created = admin.create_schedule(&self.queue, schedule).await?;
        let mut line = format!("created schedule {:?}", created.name);
        if let Some(next) = render::time(created.next_time) {
            let wait = render::time_until(created.next_time);
            line.push_str(&format!(": its next occurrence is at {next}, in {wait}"));
        }
        self.format.print(created.json(), line)
    }
}

impl Delete {
    async fn run(self, admin: &Admin) -> Result<()> {
        let Self { queue, name, confirm, format } = self;
        let missing = || {
            Exit::NotFound.error(format!(
                "queue {queue:?} has no schedule {name:?}: `keylane schedule list` shows those it has"
            ))
        };
        if !confirm.yes {
            let Schedule { cron, .. } = admin.schedule(&queue, &name).await?.ok_or_else(missing)?;
            confirm.ask(&format!("delete schedule {name:?} ({cron}) of queue {queue:?}"))?;
        }
        if !admin.delete_schedule(&queue, &name).await? {
            return Err(missing());
        }
        format.print(json!({"deleted": true}), format_args!("deleted schedule {name:?}"))
    }
}

/// A schedule as JSON.
#[derive(Serialize)]
struct Json<'a> {
    name: &'a str,
    cron: &'a str,
    time_zone: &'a str,
    next_time: Option<String>,
    key: &'a str,
    #[serde(rename = "type", skip_serializing_if = "str::is_empty")]
    event_type: &'a str,
    #[serde(flatten)]
    payload: JsonBytes<'a>,
}

impl ListItem for Schedule {
    const COLUMNS: &[Column<Self>] = &[
        ("SCHEDULE", |it| it.name.clone()),
        ("CRON", |it| it.cron.clone()),
        ("ZONE", |it| it.time_zone.clone()),
        ("NEXT", |it| render::time(it.next_time).unwrap_or_default()),
        ("KEY", |it| it.key.clone()),
        ("TYPE", |it| it.r#type.clone()),
        ("PAYLOAD", |it| event::preview(&it.payload)),
    ];

    fn json(&self) -> serde_json::Value {
        json!(Json {
            name: &self.name,
            cron: &self.cron,
            time_zone: &self.time_zone,
            next_time: render::time(self.next_time),
            key: &self.key,
            event_type: &self.r#type,
            payload: JsonBytes("payload", &self.payload),
        })
    }
}
