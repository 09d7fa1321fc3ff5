//! `keylane queue`: creates, shows, changes and deletes queues.

use std::time::Duration;

use anyhow::Result;
use keylane::admin::{Admin, Growth, OutboxTarget, Queue};
use serde_json::json;

use super::{
    connection::Connection,
    output::{self, Column, Format, ListItem},
    prompt::Confirm,
    render,
};
use crate::text::{self, count, number};

const GROWTH_POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List the queues
    List(Format),
    /// Create a queue
    Create(Settings),
    /// Change a queue's settings while it runs
    Update {
        #[command(flatten)]
        settings: Settings,
        /// If the queue is getting more shards, show the progress until it has them
        #[arg(long)]
        wait: bool,
    },
    /// Show a queue's figures and settings
    Show {
        queue: String,
        #[command(flatten)]
        format: Format,
    },
    /// Stop deliveries. Pushes and acks go on
    Pause { queue: String },
    /// Let deliveries go on, after a pause or a throttle
    Resume { queue: String },
    /// Destroy every unfinished event and timer. Settings, key state, schedules, dead letters and the
    /// outbox stay
    Purge(Destroy),
    /// Destroy a queue and all that is in it
    Delete(Destroy),
}

#[derive(clap::Args)]
pub struct Settings {
    queue: String,
    /// A setting, such as lease_timeout=10s; `queue show` lists them. The value `default` resets one
    #[arg(long, value_name = "NAME=VALUE", value_parser = text::pair)]
    set: Vec<(String, String)>,
}

impl Settings {
    fn pairs(&self) -> Vec<(&str, &str)> {
        self.set.iter().map(|(name, value)| (&**name, &**value)).collect()
    }
}

#[derive(clap::Args)]
pub struct Destroy {
    queue: String,
    #[command(flatten)]
    confirm: Confirm,
}

impl Verb {
    pub async fn run(self, connection: Connection) -> Result<()> {
        let admin = connection.admin().await?;
        let done = match self {
            Self::List(format) => {
                return output::list(format, admin.queues(), "there are no queues").await;
            }
            Self::Show { queue, format } => {
                return show(&admin.partial_queue(&queue).await?, format);
            }
            Self::Create(settings) => {
                admin.create_queue(&settings.queue, &settings.pairs()).await?;
                format!("created queue {:?}", settings.queue)
            }
            Self::Update { settings, wait } => {
                let (name, changed) =
                    (&settings.queue, count(settings.set.len() as u64, "setting"));
                let queue = admin.update_queue(name, &settings.pairs()).await?;
                output::line(format!("updated {changed} of queue {name:?}"))?;
                match queue.growth {
                    _ if wait => follow_growth(&admin, queue).await?,
                    None => return Ok(()),
                    Some(_) => format!(
                        "it is getting more shards: `keylane queue show {name}` has the progress"
                    ),
                }
            }
            Self::Pause { queue } => {
                admin.pause_queue(&queue).await?;
                format!("paused queue {queue:?}")
            }
            Self::Resume { queue } => {
                admin.resume_queue(&queue).await?;
                format!("resumed queue {queue:?}")
            }
            Self::Purge(Destroy { queue, confirm }) => {
                if !confirm.yes {
                    let Queue { pending, timers, .. } = admin.queue(&queue).await?;
                    let (events, timers) = (count(pending, "event"), count(timers, "timer"));
                    confirm
                        .ask(&format!("destroy the {events} and {timers} of queue {queue:?}"))?;
                }
                format!("purged {}", count(admin.purge_queue(&queue).await?, "event"))
            }
            Self::Delete(Destroy { queue, confirm }) => {
                if !confirm.yes {
                    let Queue { pending, dead, timers, schedules, outbox, .. } =
                        admin.queue(&queue).await?;
                    let (events, dead) = (count(pending, "event"), count(dead, "dead letter"));
                    let (timers, schedules) =
                        (count(timers, "timer"), count(schedules, "schedule"));
                    let outbox = match outbox {
                        0 => String::new(),
                        events => format!(", and the {} in its outbox", count(events, "event")),
                    };
                    confirm.ask(&format!(
                        "destroy queue {queue:?} with its {events}, {timers}, {schedules}, {dead} and key state{outbox}"
                    ))?;
                }
                admin.delete_queue(&queue).await?;
                format!("deleted queue {queue:?}")
            }
        };
        output::line(done)
    }
}

/// Prints the progress of a queue's growth whenever it changes, and returns the last line.
async fn follow_growth(admin: &Admin, mut queue: Queue) -> Result<String> {
    let mut shown = String::new();
    while let Some(line) = queue.growth.as_ref().map(growth) {
        if line != shown {
            output::line(&line)?;
            shown = line;
        }
        tokio::time::sleep(GROWTH_POLL_INTERVAL).await;
        match admin.partial_queue(&queue.name).await {
            Err(error) if error.is_retryable() => {}
            found => queue = found?,
        }
    }
    Ok(format!(
        "queue {:?} has {} shards",
        queue.name,
        queue.settings.get("shards").map_or("its", |it| it)
    ))
}

fn growth(growth: &Growth) -> String {
    let Growth { from_shards, to_shards, moving, percent, waits_for } = growth;
    let stage = if *moving { format!("{percent}% moved") } else { "preparing".into() };
    let waits =
        if waits_for.is_empty() { String::new() } else { format!(", waiting: {waits_for}") };
    format!("from {from_shards} to {to_shards} shards: {stage}{waits}")
}

fn show(queue: &Queue, format: Format) -> Result<()> {
    if format.json {
        return output::json(&queue.json());
    }
    let counters = queue.counters.unwrap_or_default();
    let parts = |parts: &[(u64, &str)]| {
        let parts: Vec<_> =
            parts.iter().map(|(n, what)| format!("{} {what}", number(*n))).collect();
        parts.join(", ")
    };
    let keys =
        [(queue.ready_keys, "ready"), (queue.leased_keys, "leased"), (queue.held_keys, "held")];
    let pushes = [
        (counters.pushed, "stored"),
        (counters.duplicates, "duplicates"),
        (counters.refused, "refused"),
        (counters.fired, "fired"),
        (counters.superseded, "superseded"),
    ];
    let deliveries = [
        (counters.delivered, "sent"),
        (counters.acked, "acked"),
        (counters.nacked, "nacked"),
        (counters.lost, "leases lost"),
        (counters.throttles, "throttles"),
    ];
    let outbox = [
        (queue.outbox, "waiting"),
        (counters.emitted, "emitted"),
        (counters.forwarded, "forwarded"),
    ];
    let waiting = match (queue.in_flight, queue.delayed) {
        (0, 0) => String::new(),
        (in_flight, delayed) => {
            format!(" ({})", parts(&[(in_flight, "in flight"), (delayed, "delayed")]))
        }
    };
    let head = [("queue", queue.name.clone()), ("status", status(queue))];
    let growing = queue.growth.as_ref().map(|it| ("growing", growth(it)));
    output::fields(head.into_iter().chain(growing).chain([
        ("pending", count(queue.pending, "event") + &waiting),
        ("oldest", oldest(queue)),
        ("keys", format!("{} ({})", number(queue.keys), parts(&keys))),
        ("tenants", number(queue.tenants)),
        ("timers", number(queue.timers)),
        ("schedules", number(queue.schedules)),
        ("dead letters", number(queue.dead)),
        ("size", text::size(queue.bytes)),
        ("workers", number(queue.workers.into())),
        ("pushes", parts(&pushes)),
        ("deliveries", parts(&deliveries)),
        ("outbox", parts(&outbox)),
    ]))?;
    if !queue.targets.is_empty() {
        output::line("")?;
        output::table(OutboxTarget::COLUMNS, &queue.targets)?;
    }
    output::line("")?;
    let settings = queue.settings.iter().map(|(name, value)| (name.as_str(), value.clone()));
    output::fields([("SETTING", "VALUE".into())].into_iter().chain(settings))
}

pub(super) fn status(queue: &Queue) -> String {
    match queue.unavailable_shards {
        0 if queue.paused => "paused".into(),
        0 if queue.growth.is_some() => "growing".into(),
        0 => "running".into(),
        down => format!("{} down", count(down.into(), "shard")),
    }
}

pub(super) fn oldest(queue: &Queue) -> String {
    if queue.pending == 0 { "-".into() } else { render::duration(queue.oldest_age) }
}

/// Whether the queue passes all its events on to other queues, and so has no workers. With only
/// `fan_out.TYPE`, it needs workers for its other types.
pub(super) fn fans_out(queue: &Queue) -> bool {
    queue.settings.get("fan_out").is_some_and(|targets| targets != "off")
}

impl ListItem for OutboxTarget {
    const COLUMNS: &[Column<Self>] = &[
        ("TARGET", |it| it.queue.clone()),
        ("WAITING", |it| number(it.events)),
        ("SIZE", |it| text::size(it.bytes)),
        ("OLDEST", |it| render::duration(it.oldest_age)),
        ("LAST ERROR", |it| it.last_error.clone()),
    ];

    fn json(&self) -> serde_json::Value {
        json!({
            "queue": self.queue,
            "events": self.events,
            "bytes": self.bytes,
            "oldest_age_seconds": render::seconds(self.oldest_age),
            "last_error": (!self.last_error.is_empty()).then_some(&self.last_error),
        })
    }
}

impl ListItem for Queue {
    const COLUMNS: &[Column<Self>] = &[
        ("QUEUE", |it| it.name.clone()),
        ("STATUS", status),
        ("PENDING", |it| number(it.pending)),
        ("OLDEST", oldest),
        ("KEYS", |it| number(it.keys)),
        ("READY", |it| number(it.ready_keys)),
        ("LEASED", |it| number(it.leased_keys)),
        ("HELD", |it| number(it.held_keys)),
        ("DEAD", |it| number(it.dead)),
        ("WORKERS", |it| number(it.workers.into())),
        ("SIZE", |it| text::size(it.bytes)),
    ];

    fn json(&self) -> serde_json::Value {
        let counters = self.counters.unwrap_or_default();
        json!({
            "name": self.name,
            "paused": self.paused,
            "pending": self.pending,
            "in_flight": self.in_flight,
            "delayed": self.delayed,
            "timers": self.timers,
            "schedules": self.schedules,
            "tenants": self.tenants,
            "outbox": self.outbox,
            "targets": self.targets.iter().map(ListItem::json).collect::<Vec<_>>(),
            "bytes": self.bytes,
            "dead": self.dead,
            "keys": self.keys,
            "ready_keys": self.ready_keys,
            "leased_keys": self.leased_keys,
            "held_keys": self.held_keys,
            "held_events": self.held_events,
            "workers": self.workers,
            "unavailable_shards": self.unavailable_shards,
            "growth": self.growth.as_ref().map(|it| json!({
                "from_shards": it.from_shards,
                "to_shards": it.to_shards,
                "moving": it.moving,
                "percent": it.percent,
                "waits_for": (!it.waits_for.is_empty()).then_some(&it.waits_for),
            })),
            "oldest_age_seconds": render::seconds(self.oldest_age),
            "counters": {
                "pushed": counters.pushed,
                "duplicates": counters.duplicates,
                "refused": counters.refused,
                "delivered": counters.delivered,
                "acked": counters.acked,
                "nacked": counters.nacked,
                "lost": counters.lost,
                "dead_lettered": counters.dead_lettered,
                "leases": counters.leases,
                "moves": counters.moves,
                "sweep_wakes": counters.sweep_wakes,
                "fired": counters.fired,
                "superseded": counters.superseded,
                "throttles": counters.throttles,
                "emitted": counters.emitted,
                "forwarded": counters.forwarded,
            },
            "settings": self.settings,
        })
    }
}
