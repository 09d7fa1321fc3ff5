//! `keylane key skip`: sends a key's first event to the dead letters.
//!
//! It asks before it skips an event that never failed, in case the command was run twice by
//! mistake.

use anyhow::Result;
use keylane::{Admin, admin::KeyStatus};

use super::Target;
use crate::cli::prompt::Confirm;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Only if this is the key's first event. Without it, skipping one that never failed asks first
    #[arg(long)]
    id: Option<u64>,
    #[command(flatten)]
    confirm: Confirm,
}

impl Args {
    /// Returns the message for the user.
    pub async fn run(self, admin: &Admin) -> Result<String> {
        let Target { queue, key } = &self.target;
        let found = admin.key(queue, key).await?;
        if found.pending == 0 {
            return Ok(format!("key {key:?} has no unfinished events: nothing was changed"));
        }
        let id = self.id.unwrap_or(found.first_id);
        // A damaged event is held without having failed.
        if self.id.is_none() && found.failures == 0 && found.status() != KeyStatus::Held {
            self.confirm.ask(&format!(
                "send event {id} of key {key:?}, which has never failed, to the dead letters"
            ))?;
        }
        // The server checks the id too, because the first event may have changed by now.
        Ok(if id == found.first_id && admin.skip_event(queue, key, id).await? {
            format!("sent event {id} of key {key:?} to the dead letters")
        } else {
            format!("event {id} is not the first event of key {key:?}: nothing was changed")
        })
    }
}
