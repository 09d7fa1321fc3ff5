//! `keylane key`: shows why a key waits, and resumes, repairs, skips, purges, bans or moves it.

pub(super) mod explain;
mod limit;
mod list;
mod remedy;
mod replace;
mod show;
mod skip;

use std::time::Duration;

use anyhow::Result;
use futures_util::TryStreamExt;
use keylane::Admin;
use serde_json::json;

use super::{
    connection::Connection,
    output::{self, Format},
    payload::{self, PayloadFlags},
    prompt::Confirm,
    render,
};
use crate::text::{self, count};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Say what a key is waiting for, and what would move it
    Show {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        payload: PayloadFlags,
        #[command(flatten)]
        format: Format,
    },
    /// List the keys that have unfinished events, state or a ban
    List(list::Args),
    /// Try a key that is held or backing off again now
    Resume {
        queue: String,
        #[arg(required_unless_present = "all", allow_negative_numbers = true)]
        key: Option<String>,
        /// Every held key of the queue
        #[arg(long, conflicts_with = "key")]
        all: bool,
        /// Accepted for scripts that pass it to every verb; nothing is asked
        #[arg(long, short, hide = true)]
        yes: bool,
    },
    /// Give a key's first event a new payload where it stands, and try it again now
    Replace(replace::Args),
    /// Send a key's first event to the dead letters, so that the next can go
    Skip(skip::Args),
    /// Destroy a key's unfinished events and timers. Its state stays
    Purge {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        confirm: Confirm,
    },
    /// Refuse a key's pushes. What was accepted is still handled
    Ban {
        #[command(flatten)]
        target: Target,
        /// For how long, such as 10m [default: until it is unbanned]
        #[arg(long = "for", value_name = "DURATION", value_parser = humantime::parse_duration)]
        duration: Option<Duration>,
    },
    /// Accept a key's pushes again
    Unban(Target),
    /// Assign a key to a worker. A lease that is out runs to its end first
    Move {
        #[command(flatten)]
        target: Target,
        worker: String,
    },
    /// Show or clear the state that handlers keep for a key
    State {
        #[command(flatten)]
        target: Target,
        /// Destroy the state, and end the key's lease if it has one
        #[arg(long, conflicts_with = "json")]
        clear: bool,
        #[command(flatten)]
        confirm: Confirm,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(clap::Args)]
pub struct Target {
    queue: String,
    #[arg(allow_negative_numbers = true)]
    key: String,
}

impl Verb {
    pub async fn run(self, connection: Connection) -> Result<()> {
        let admin = connection.admin().await?;
        let done = match self {
            Self::Show { target, payload: PayloadFlags { raw: true, .. }, .. } => {
                return payload::print_raw(&admin, &target.queue, Some(&target.key)).await;
            }
            Self::Show { target, payload, format } => {
                return show::run(&admin, &connection, &target, payload.full, format).await;
            }
            Self::List(args) => return args.run(&admin).await,
            Self::Resume { queue, key: None, .. } => {
                format!("resumed {}", count(admin.resume_all_keys(&queue).await?, "key"))
            }
            Self::Resume { queue, key: Some(key), .. } => {
                match admin.resume_key(&queue, &key).await? {
                    true => format!("resumed key {key:?}"),
                    false => {
                        format!("key {key:?} is neither held nor backing off: nothing was changed")
                    }
                }
            }
            Self::Replace(args) => args.run(&admin).await?,
            Self::Skip(args) => args.run(&admin).await?,
            Self::Purge { target: Target { queue, key }, confirm } => {
                if !confirm.yes {
                    let events = count(admin.key(&queue, &key).await?.pending, "event");
                    let timers = admin.timers(&queue, Some(&key));
                    let timers = timers.try_fold(0, async |seen, _| Ok(seen + 1)).await?;
                    let timers = count(timers, "timer");
                    confirm.ask(&format!("destroy the {events} and {timers} of key {key:?}"))?;
                }
                format!("purged {}", count(admin.purge_key(&queue, &key).await?, "event"))
            }
            Self::Ban { target: Target { queue, key }, duration } => {
                admin.ban_key(&queue, &key, duration).await?;
                match duration {
                    Some(duration) => {
                        format!("banned key {key:?} for {}", text::duration(duration))
                    }
                    None => format!("banned key {key:?} until it is unbanned"),
                }
            }
            Self::Unban(Target { queue, key }) => {
                admin.unban_key(&queue, &key).await?;
                format!("unbanned key {key:?}")
            }
            Self::Move { target: Target { queue, key }, worker } => {
                admin.move_key(&queue, &key, &worker).await?;
                format!("assigned key {key:?} to worker {worker:?}")
            }
            Self::State { target, clear: false, format, .. } => {
                return show_state(&admin, &target, format).await;
            }
            Self::State { target: Target { queue, key }, confirm, .. } => {
                confirm.ask(&format!("destroy the state of key {key:?}"))?;
                admin.clear_key_state(&queue, &key).await?;
                format!("cleared the state of key {key:?}")
            }
        };
        output::line(done)
    }
}

async fn show_state(admin: &Admin, Target { queue, key }: &Target, format: Format) -> Result<()> {
    let state = admin.key(queue, key).await?.state;
    if format.json {
        let mut json = json!(render::JsonBytes("state", &state));
        json.as_object_mut().expect("it is a map").shift_insert(0, "key".into(), json!(key));
        return output::json(&json);
    }
    if state.is_empty() {
        output::stderr_line(format_args!("key {key:?} has no state"));
        return Ok(());
    }
    output::line(render::bytes(&state))
}
