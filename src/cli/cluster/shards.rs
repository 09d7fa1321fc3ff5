//! `keylane cluster shards`, `rebalance` and `drain`: shows the pool's shards, and moves them.

use std::time::Duration;

use anyhow::Result;
use keylane::{
    Admin,
    admin::{Shard, ShardMove},
};
use serde_json::json;

use crate::{
    cli::{
        exit::Exit,
        output::{self, Column, Format, ListItem},
        prompt::Confirm,
    },
    text::{count, number},
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct MoveFlags {
    /// Only show the plan
    #[arg(long)]
    dry_run: bool,
    /// Do not wait until the shards have moved
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    confirm: Confirm,
}

pub async fn list(admin: &Admin, format: Format) -> Result<()> {
    let pool = admin.pool().await?;
    if format.json {
        let shards: Vec<_> = pool.shards.iter().map(Shard::json).collect();
        return output::json(&json!({ "shards": shards, "drained": pool.drained }));
    }
    if pool.shards.is_empty() {
        return output::line(
            "the pool is empty: every queue is on shard 0, which every member holds",
        );
    }
    output::table(Shard::COLUMNS, &pool.shards)?;
    pool.drained.iter().try_for_each(|address| output::line(format_args!("{address} is drained")))
}

impl MoveFlags {
    pub async fn run(self, admin: &Admin, drain: Option<&str>) -> Result<()> {
        let moves = admin.plan_rebalance(drain).await?;
        if moves.is_empty() {
            output::line("the plan stays as it is")?;
        } else {
            output::table(MOVE_COLUMNS, &moves)?;
        }
        if self.dry_run {
            return Ok(());
        }
        if !moves.is_empty() {
            let shards = count(moves.len() as u64, "shard");
            self.confirm
                .ask(&format!("move {shards}, and end the leases of those that change leader"))?;
        }
        admin.rebalance(drain).await?;
        if self.no_wait {
            return output::line("the nodes carry the plan out: see `keylane cluster shards`");
        }
        tokio::select! {
            moved = wait_until_moved(admin) => moved?,
            _ = tokio::signal::ctrl_c() => {
                return Err(Exit::Interrupted.error("stopped watching: the shards go on moving"));
            }
        }
        drain.into_iter().try_for_each(|address| {
            output::line(format_args!("{address} holds none of the pool, and can be removed"))
        })
    }
}

/// The first node of a shard is its leader.
const MOVE_COLUMNS: &[Column<ShardMove>] = &[
    ("SHARD", |it| it.number.to_string()),
    ("COPIED TO", |it| nodes(&without(&it.after, &it.before))),
    ("REMOVED FROM", |it| nodes(&without(&it.before, &it.after))),
    ("NEW LEADER", |it| match it.after.first() == it.before.first() {
        true => nodes(&[]),
        false => nodes(it.after.first().cloned().as_slice()),
    }),
];

fn without(nodes: &[String], others: &[String]) -> Vec<String> {
    nodes.iter().filter(|node| !others.contains(node)).cloned().collect()
}

/// Prints the progress whenever it changes, until every shard is in place.
async fn wait_until_moved(admin: &Admin) -> Result<()> {
    let mut last_printed = String::new();
    loop {
        let shards = admin.pool().await?.shards;
        let moving: Vec<_> = shards.iter().filter(|shard| !shard.settled).collect();
        let (done, all) = (shards.len() - moving.len(), count(shards.len() as u64, "shard"));
        let progress = match moving.first() {
            Some(next) => {
                format!("{done} of {all} in place; shard {} is {}", next.number, state(next))
            }
            None => return output::line(format_args!("{done} of {all} in place")),
        };
        if std::mem::replace(&mut last_printed, progress) != last_printed {
            output::stderr_line(format_args!("{last_printed}"));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub fn nodes(addresses: &[String]) -> String {
    match addresses {
        [] => "-".into(),
        [only] if only.is_empty() => "(a single server)".into(),
        _ => addresses.join(" "),
    }
}

fn state(shard: &Shard) -> String {
    let missing = without(&shard.planned, &shard.voters);
    match &shard.leader {
        _ if shard.settled => "in place".into(),
        None => "without a leader".into(),
        Some(_) if !missing.is_empty() => format!("being copied to {}", nodes(&missing)),
        Some(leader) if shard.planned.first().is_some_and(|first| first != leader) => {
            format!("to be led by {}", shard.planned[0])
        }
        Some(_) => "waiting for a replica".into(),
    }
}

impl ListItem for Shard {
    const COLUMNS: &[Column<Self>] = &[
        ("SHARD", |it| it.number.to_string()),
        ("QUEUES", |it| number(it.queues.into())),
        ("LEADER", |it| nodes(it.leader.as_slice())),
        ("VOTERS", |it| nodes(&it.voters)),
        ("LAG", |it| number(it.lag)),
        ("STATE", state),
    ];

    fn json(&self) -> serde_json::Value {
        let Self { number, leader, voters, learners, lag, planned, settled, queues, .. } = self;
        json!({
            "number": number,
            "queues": queues,
            "leader": leader,
            "voters": voters,
            "learners": learners,
            "planned": planned,
            "lag": lag,
            "settled": settled,
        })
    }
}
