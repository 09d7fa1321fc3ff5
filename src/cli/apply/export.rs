//! `keylane export`: prints the file that `keylane apply` reads.

use anyhow::Result;
use keylane::admin::Queue;
use keylane_core::limits::APPLY_FILE_BYTES;

use super::config::{Fields, QueueConfig, find_queue, schedule_fields};
use crate::{
    cli::{connection::Connection, exit::Exit, output},
    text,
};

#[derive(clap::Args)]
pub struct Args {
    /// Only these queues [default: all that the token may read]
    #[arg(value_name = "QUEUE")]
    queues: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Args {
    /// Prints nothing unless it has read everything, because applying a part would delete the rest.
    pub async fn run(mut self) -> Result<()> {
        let admin = self.connection.admin().await?;
        let is_all = self.queues.is_empty();
        if is_all {
            self.queues = admin.queues().all().await?.into_iter().map(|it| it.name).collect();
        }
        self.queues.sort();
        self.queues.dedup();
        let mut tables = Vec::new();
        for name in &self.queues {
            // The list has no settings for a queue whose shards are down, so each is read again.
            let queue: Option<Queue> = match is_all {
                true => find_queue(&admin, name).await?,
                false => Some(admin.queue(name).await?),
            };
            if let Some(queue) = queue {
                tables.extend(queue_tables(name, &QueueConfig::fetch(&admin, &queue).await?));
            }
        }
        let file = if tables.is_empty() { "[queues]\n".to_owned() } else { tables.join("\n") };
        if file.len() > APPLY_FILE_BYTES {
            return Err(Exit::Invalid.error(format!(
                "the file would be larger than the {} that `keylane apply` reads: name fewer queues",
                text::size(APPLY_FILE_BYTES as u64)
            )));
        }
        output::bytes(file.as_bytes())
    }
}

fn queue_tables(name: &str, config: &QueueConfig) -> Vec<String> {
    let queue = format!("queues.{}", key(name));
    let tenants = (config.tenants.iter())
        .map(|(name, settings)| table(&format!("{queue}.tenants.{}", key(name)), settings, value));
    let schedules = config.schedules.iter().map(|(name, schedule)| {
        table(&format!("{queue}.schedules.{}", key(name)), &schedule_fields(schedule), string)
    });
    [table(&queue, &config.setting_fields(), value)]
        .into_iter()
        .chain(tenants)
        .chain(schedules)
        .collect()
}

fn table(header: &str, fields: &Fields, write: fn(&str) -> String) -> String {
    let lines = fields.iter().map(|(name, text)| format!("{} = {}\n", key(name), write(text)));
    format!("[{header}]\n{}", lines.collect::<String>())
}

fn key(name: &str) -> String {
    let is_bare = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if is_bare { name.into() } else { string(name) }
}

/// A setting's value. A whole number needs no quotes, if it is read back as the same text.
fn value(text: &str) -> String {
    let is_number = text.parse::<i64>().is_ok_and(|number| number.to_string() == text);
    if is_number { text.into() } else { string(text) }
}

/// A TOML string on one line. Unlike those of the `toml` crate, it has no character that an editor
/// would convert or a terminal would act on.
fn string(text: &str) -> String {
    if text.contains('"') && !text.contains('\'') && text::escape(text) == text {
        return format!("'{text}'");
    }
    // Each of the escapes that JSON is written with means the same in TOML.
    text::escape_json(&serde_json::Value::from(text).to_string()).into_owned()
}
