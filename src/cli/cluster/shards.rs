//! `keylane cluster shards`, `rebalance` and `drain`: shows the pool's shards, and moves them.

use std::time::Duration;

use anyhow::Result;
use keylane::{
    Admin,
    admin::{Shard, ShardMove},
};
use serde_json::json;

use crate::cli::{
    exit::Exit,
    output::{self, Format, ListItem},
    prompt::Confirm,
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
    output::table(Shard::HEADING, pool.shards.iter().map(Shard::row))?;
    pool.drained.iter().try_for_each(|address| output::line(format_args!("{address} is drained")))
}

impl MoveFlags {
    pub async fn run(self, admin: &Admin, drain: Option<&str>) -> Result<()> {
        let moves = admin.plan_rebalance(drain).await?;
        if moves.is_empty() {
            output::line("the plan stays as it is")?;
        } else {
            let heading = ["SHARD", "COPIED TO", "REMOVED FROM", "NEW LEADER"];
            output::table(&heading, moves.iter().map(describe))?;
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

fn describe(ShardMove { number, before, after, .. }: &ShardMove) -> Vec<String> {
    let difference = |nodes_in: &[String], nodes_out: &[String]| {
        nodes(
            &nodes_in.iter().filter(|node| !nodes_out.contains(node)).cloned().collect::<Vec<_>>(),
        )
    };
    let leader = after.first().filter(|leader| Some(*leader) != before.first()).cloned();
    vec![
        number.to_string(),
        difference(after, before),
        difference(before, after),
        nodes(leader.as_slice()),
    ]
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

fn nodes(addresses: &[String]) -> String {
    match addresses {
        [] => "-".into(),
        [only] if only.is_empty() => "(a single server)".into(),
        _ => addresses.join(" "),
    }
}

fn state(shard: &Shard) -> String {
    let missing: Vec<_> =
        shard.planned.iter().filter(|it| !shard.voters.contains(it)).cloned().collect();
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
    const HEADING: &[&str] = &["SHARD", "QUEUES", "LEADER", "VOTERS", "LAG", "STATE"];

    fn row(&self) -> Vec<String> {
        vec![
            self.number.to_string(),
            number(self.queues.into()),
            nodes(self.leader.as_slice()),
            nodes(&self.voters),
            number(self.lag),
            state(self),
        ]
    }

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
