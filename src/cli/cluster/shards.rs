//! `keylane cluster shards`, `rebalance` and `drain`.

use std::time::Duration;

use anyhow::Result;
use keylane::{
    Admin,
    admin::{Shard, ShardMove},
};
use serde_json::json;

use super::{
    exit::Exit,
    output::{self, Format, Listed},
    prompt::Confirm,
    text::{count, number},
};

const LOOK: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Moving {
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

impl Moving {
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
            followed = follow(admin) => followed?,
            _ = tokio::signal::ctrl_c() => {
                return Err(Exit::Interrupted.because("stopped watching: the shards go on moving"));
            }
        }
        drain.into_iter().try_for_each(|address| {
            output::line(format_args!("{address} holds none of the pool, and can be removed"))
        })
    }
}

fn describe(ShardMove { number, before, after, .. }: &ShardMove) -> Vec<String> {
    let only = |these: &[String], not: &[String]| {
        nodes(&these.iter().filter(|node| !not.contains(node)).cloned().collect::<Vec<_>>())
    };
    let leader = after.first().filter(|leader| Some(*leader) != before.first()).cloned();
    vec![number.to_string(), only(after, before), only(before, after), nodes(leader.as_slice())]
}

/// Says how far the shards are whenever that changes, until all are in place.
async fn follow(admin: &Admin) -> Result<()> {
    let mut said = String::new();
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
        if std::mem::replace(&mut said, progress) != said {
            output::note(format_args!("{said}"));
        }
        tokio::time::sleep(LOOK).await;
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

impl Listed for Shard {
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
