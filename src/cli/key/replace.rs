//! `keylane key replace`: gives a key's first event a new payload.
//!
//! The old payload is not kept. So the command refuses an empty input, which is what a failed
//! command leaves in a pipe, and asks before it replaces an event that never failed.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use anyhow::Result;
use keylane::{Admin, ErrorKind, admin::KeyStatus, proto::ReplaceEventRequest};

use super::Target;
use crate::{
    cli::{exit::Exit, file::read_payload, payload, prompt::Confirm},
    text,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The new payload
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "data_file")]
    data: Option<OsString>,
    /// Take this whole file as the new payload [default: -, standard input]
    #[arg(long, value_name = "FILE")]
    data_file: Option<PathBuf>,
    /// Only if this is the key's first event. Without it, replacing one that never failed asks first
    #[arg(long)]
    id: Option<u64>,
    /// For a damaged event, whose own type is lost: its type
    #[arg(long = "type", value_name = "TYPE")]
    event_type: Option<String>,
    /// For a damaged event, whose own headers are lost: a header. May be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = text::pair)]
    header: Vec<(String, String)>,
    #[command(flatten)]
    confirm: Confirm,
}

impl Args {
    /// Returns the message for the user.
    pub async fn run(self, admin: &Admin) -> Result<String> {
        let Target { queue, key } = &self.target;
        let payload = self.payload()?;
        let id = match self.id {
            Some(id) => id,
            None => self.confirm_first_event(admin).await?,
        };
        if self.event_type.is_none() && self.header.is_empty() && !self.confirm.yes {
            let first = payload::first_event(admin, queue, Some(key)).await;
            if first.is_err_and(|error| error.kind() == ErrorKind::Damaged) {
                self.confirm.ask(&format!(
                    "leave event {id}, which is damaged, with no type and no headers (--type and --header set them)"
                ))?;
            }
        }
        let size = text::size(payload.len() as u64);
        let request = ReplaceEventRequest {
            queue: queue.clone(),
            key: key.clone(),
            id,
            payload: payload.into(),
            r#type: self.event_type.unwrap_or_default(),
            headers: self.header.into_iter().collect(),
        };
        admin.call(request).await?;
        Ok(format!("replaced the payload of event {id} with {size}, and resumed key {key:?}"))
    }

    fn payload(&self) -> Result<Vec<u8>> {
        let path = match (&self.data, &self.data_file) {
            (Some(data), _) => return Ok(data.as_encoded_bytes().to_vec()),
            (_, Some(path)) => path,
            _ if io::stdin().is_terminal() => {
                let message = "give the new payload with --data or --data-file, or through a pipe";
                return Err(Exit::Invalid.error(message));
            }
            _ => Path::new("-"),
        };
        Some(read_payload(path)?).filter(|payload| !payload.is_empty()).ok_or_else(|| {
            Exit::BadInput.error("the new payload is empty: if you mean that, use --data ''")
        })
    }

    /// The id of the key's first event, unless that looks healthy and the user does not want it replaced.
    async fn confirm_first_event(&self, admin: &Admin) -> Result<u64> {
        let Target { queue, key } = &self.target;
        let found = admin.key(queue, key).await?;
        if found.pending == 0 {
            return Err(Exit::NotFound.error(format!(
                "key {key:?} has no unfinished events: `keylane key list` shows the keys that have"
            )));
        }
        let id = found.first_id;
        // A damaged event is held without having failed.
        if found.failures == 0 && found.status() != KeyStatus::Held {
            self.confirm.ask(&format!(
                "replace the payload of event {id} of key {key:?}, which has never failed"
            ))?;
        }
        Ok(id)
    }
}
