//! `keylane cluster`: shows a cluster's state, and changes its members or its leader.

mod shards;

use std::path::PathBuf;

use anyhow::Result;
use keylane::admin::{Cluster, Member, Role};
use serde_json::json;

use self::shards::MoveFlags;
use super::{
    connection::Connection,
    output::{self, Column, Format, ListItem},
    prompt::Confirm,
    render,
};
use crate::text;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Show the leader, the term, the versions, and how far each member is
    Status(Format),
    /// Take in a node that was started with --cluster and an empty data directory
    Add {
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Remove a member. One that runs and holds shards of the pool must be drained first
    Remove {
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Make another member the leader
    Transfer {
        /// The next leader [default: the voter that is furthest along]
        #[arg(value_name = "HOST:PORT")]
        address: Option<String>,
    },
    /// List the pool's shards, with their leaders and replicas
    Shards(Format),
    /// Spread the pool's replicas and leaders evenly over the members
    Rebalance(MoveFlags),
    /// Move every shard of the pool off a member
    Drain {
        #[arg(value_name = "HOST:PORT")]
        address: String,
        #[command(flatten)]
        flags: MoveFlags,
    },
    /// When the majority is lost for good: make a stopped node a single server, with its data
    Recover {
        /// The node's data directory
        #[arg(long, value_name = "DIR")]
        data: PathBuf,
        #[command(flatten)]
        confirm: Confirm,
    },
}

impl Verb {
    pub async fn run(self, connection: Connection) -> Result<()> {
        let admin = async || connection.admin().await;
        match self {
            Self::Status(format) => status(&admin().await?.cluster().await?, format),
            Self::Add { address } => {
                admin().await?.add_member(&address).await?;
                output::line(format_args!(
                    "added {address}: it votes once it has caught up (see `keylane cluster status`)"
                ))
            }
            Self::Remove { address } => {
                admin().await?.remove_member(&address).await?;
                output::line(format_args!("removed {address}: it can be stopped"))
            }
            Self::Transfer { address } => {
                let leader = admin().await?.transfer_leadership(address.as_deref()).await?;
                output::line(format_args!("{leader} leads"))
            }
            Self::Shards(format) => shards::list(&admin().await?, format).await,
            Self::Rebalance(flags) => flags.run(&admin().await?, None).await,
            Self::Drain { address, flags } => flags.run(&admin().await?, Some(&address)).await,
            Self::Recover { data, confirm } => {
                confirm.ask("take the node out of its cluster for good, without what only the others stored")?;
                keylane::server::recover_cluster(&data).await?;
                output::line(format_args!(
                    "{} is now a single server's: empty the other nodes, then start them all",
                    data.display()
                ))
            }
        }
    }
}

fn status(cluster: &Cluster, format: Format) -> Result<()> {
    let leader = cluster.members.iter().find(|member| member.role() == Role::Leader);
    // Nodes of version 1 do not report a version.
    let version = cluster.version.max(1);
    if format.json {
        return output::json(&json!({
            "id": cluster.id,
            "term": cluster.term,
            "version": version,
            "leader": leader.map(|leader| &leader.address),
            "problem": Some(&cluster.problem).filter(|problem| !problem.is_empty()),
            "members": cluster.members.iter().map(Member::json).collect::<Vec<_>>(),
        }));
    }
    let leader = leader.map_or_else(|| format!("none: {}", cluster.problem), address);
    let id = if cluster.id.is_empty() { "none yet".into() } else { cluster.id.clone() };
    output::fields([
        ("cluster", id),
        ("term", cluster.term.to_string()),
        ("leader", leader),
        ("version", version.to_string()),
    ])?;
    if !cluster.members.is_empty() {
        output::line("")?;
        output::table(Member::COLUMNS, &cluster.members)?;
    }
    Ok(())
}

fn address(member: &Member) -> String {
    shards::nodes(std::slice::from_ref(&member.address))
}

impl ListItem for Member {
    const COLUMNS: &[Column<Self>] = &[
        ("ADDRESS", address),
        ("ID", |it| it.id.clone()),
        ("ROLE", role),
        ("IN SYNC", |it| if it.in_sync { "yes" } else { "no" }.into()),
        ("LAG", |it| it.lag.map_or("-".into(), text::number)),
        ("SILENT FOR", |it| render::duration(it.silence)),
        ("VERSION", |it| it.version.map_or("-".into(), |version| version.to_string())),
    ];

    fn json(&self) -> serde_json::Value {
        json!({
            "address": self.address,
            "id": self.id,
            "role": role(self),
            "in_sync": self.in_sync,
            "lag": self.lag,
            "silence_seconds": render::seconds(self.silence),
            "version": self.version,
        })
    }
}

fn role(member: &Member) -> String {
    member.role().as_str_name().trim_start_matches("ROLE_").to_lowercase()
}
