//! `keylane dead`: lists, shows, redrives and purges dead letters.

use anyhow::Result;
use futures_util::TryStreamExt;
use keylane::{
    Admin,
    admin::{DeadLetter, DeadLetters, StoredEvent},
};
use serde_json::json;

use super::{
    connection::Connection,
    output::{self, Column, Format, ListItem},
    prompt::Confirm,
    render,
};
use crate::text::{self, count};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List dead letters by id
    List {
        queue: String,
        /// Only this key's
        #[arg(long, allow_hyphen_values = true)]
        key: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Show one dead letter, with its payload
    Show {
        queue: String,
        id: u64,
        #[command(flatten)]
        format: Format,
    },
    /// Put dead letters back at the tails of their lanes, under new ids
    #[command(override_usage = "keylane dead redrive [OPTIONS] <QUEUE> <ID|--key <KEY>|--all>")]
    Redrive {
        queue: String,
        #[command(flatten)]
        selection: Selection,
    },
    /// Destroy dead letters
    #[command(override_usage = "keylane dead purge [OPTIONS] <QUEUE> <ID|--key <KEY>|--all>")]
    Purge {
        queue: String,
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        confirm: Confirm,
    },
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Selection {
    /// The one with this id
    id: Option<u64>,
    /// Those of this key
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// All of the queue's
    #[arg(long)]
    all: bool,
}

impl Selection {
    fn into_request(self) -> DeadLetters {
        let by_key = || self.key.map_or(DeadLetters::All, DeadLetters::Key);
        self.id.map_or_else(by_key, DeadLetters::Id)
    }

    async fn describe(&self, admin: &Admin, queue: &str) -> Result<String> {
        Ok(match (self.id, &self.key) {
            (Some(id), _) => format!("dead letter {id}"),
            (_, Some(key)) => {
                let letters = admin.dead_letters(queue, Some(key));
                let found = letters.try_fold(0, async |found, _| Ok(found + 1)).await?;
                format!("the {} of key {key:?}", count(found, "dead letter"))
            }
            _ => format!("the {}", count(admin.queue(queue).await?.dead, "dead letter")),
        })
    }
}

impl Verb {
    pub async fn run(self, connection: Connection) -> Result<()> {
        let admin = connection.admin().await?;
        match self {
            Self::List { queue, key, format } => {
                let letters = admin.dead_letters(&queue, key.as_deref());
                output::list(format, letters, "there are no dead letters").await
            }
            Self::Show { queue, id, format } => {
                let (letter, event) = admin.dead_letter(&queue, id).await?;
                show(&letter, &event, format)
            }
            Self::Redrive { queue, selection } => {
                let redriven = admin.redrive_dead_letters(&queue, selection.into_request()).await?;
                output::line(format_args!("redrove {}", count(redriven, "dead letter")))
            }
            Self::Purge { queue, selection, confirm } => {
                if !confirm.yes {
                    let letters = selection.describe(&admin, &queue).await?;
                    confirm.ask(&format!("destroy {letters} in queue {queue:?}"))?;
                }
                let purged = admin.purge_dead_letters(&queue, selection.into_request()).await?;
                output::line(format_args!("purged {}", count(purged, "dead letter")))
            }
        }
    }
}

fn show(letter: &DeadLetter, event: &StoredEvent, format: Format) -> Result<()> {
    if format.json {
        let mut json = letter.json();
        json["event"] = event.json();
        return output::json(&json);
    }
    let mut fields = vec![
        ("id", letter.id.to_string()),
        ("key", letter.key.clone()),
        ("type", event.r#type.clone()),
        ("dedup id", event.dedup_id.clone()),
        ("pushed", render::time(event.push_time).unwrap_or_default()),
        ("died", render::time(letter.dead_time).unwrap_or_default()),
        ("attempts", letter.attempts.to_string()),
        ("reason", letter.reason.clone()),
    ];
    fields.extend(event.headers.iter().map(|(name, value)| ("header", format!("{name}={value}"))));
    output::fields(fields.into_iter().filter(|(_, value)| !value.is_empty()))?;
    output::line("")?;
    output::line(render::bytes(&event.payload))
}

impl ListItem for DeadLetter {
    const COLUMNS: &[Column<Self>] = &[
        ("ID", |it| it.id.to_string()),
        ("KEY", |it| it.key.clone()),
        ("ATTEMPTS", |it| it.attempts.to_string()),
        ("DIED", |it| render::time(it.dead_time).unwrap_or_default()),
        ("SIZE", |it| text::size(it.bytes.into())),
        ("REASON", |it| text::truncate(&it.reason, 80).into()),
    ];

    fn json(&self) -> serde_json::Value {
        json!({
            "id": self.id,
            "key": self.key,
            "attempts": self.attempts,
            "reason": self.reason,
            "dead_time": render::time(self.dead_time),
            "bytes": self.bytes,
        })
    }
}
