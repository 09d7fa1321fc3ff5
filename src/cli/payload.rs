//! Prints whole payloads for `peek` and `key show`, either for people or byte for byte.

use std::io::{self, IsTerminal};

use anyhow::Result;
use keylane::{Admin, admin::StoredEvent, proto::PeekRequest};

use super::{exit::Exit, output, render};
use crate::text;

#[derive(clap::Args, Clone, Copy)]
pub struct PayloadFlags {
    /// Show headers and whole payloads
    #[arg(long, conflicts_with = "json")]
    pub full: bool,
    /// Print only the first event's payload, byte for byte, to save it in a file
    #[arg(long, conflicts_with_all = ["json", "full"])]
    pub raw: bool,
}

/// The first event of a key or of the whole queue. It reads no other, which might be damaged.
pub async fn first_event(
    admin: &Admin,
    queue: &str,
    key: Option<&str>,
) -> Result<Option<StoredEvent>, keylane::Error> {
    let (queue, key) = (queue.into(), key.map(Into::into));
    let request = PeekRequest { queue, key, page_size: 1, ..Default::default() };
    Ok(admin.list(request).first(1).await?.pop())
}

/// Writes the first event's payload unchanged, except to a terminal, which its bytes could control.
pub async fn print_raw(admin: &Admin, queue: &str, key: Option<&str>) -> Result<()> {
    let event = first_event(admin, queue, key).await?.ok_or_else(|| {
        let owner = key.map_or(format!("queue {queue:?}"), |key| format!("key {key:?}"));
        Exit::NotFound.error(format!("{owner} has no unfinished events, so there is no payload"))
    })?;
    match io::stdout().is_terminal() {
        true => print_lines(&event.payload),
        false => output::bytes(&event.payload),
    }
}

/// Prints a payload for people. Its lines are indented, so that none can pass for other output.
fn print_lines(payload: &[u8]) -> Result<()> {
    let payload = render::bytes(payload);
    let lines = payload.split_terminator('\n').map(|line| format!("    {}\n", text::escape(line)));
    output::bytes(lines.collect::<String>().as_bytes())
}

/// Prints all of an event.
pub fn print_event(event: &StoredEvent) -> Result<()> {
    let mut fields = vec![
        ("key", event.key.clone()),
        ("id", event.id.to_string()),
        ("attempt", event.attempt.to_string()),
        ("type", event.r#type.clone()),
        ("dedup id", event.dedup_id.clone()),
        ("pushed", render::time(event.push_time).unwrap_or_default()),
    ];
    fields.extend(event.headers.iter().map(|(name, value)| ("header", format!("{name}={value}"))));
    fields.push(("payload", text::size(event.payload.len() as u64)));
    output::fields(fields.into_iter().filter(|(_, value)| !value.is_empty()))?;
    print_lines(&event.payload)
}
