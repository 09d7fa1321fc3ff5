//! Real processes under random faults, with the simulator's checker on what their clients saw.
//!
//! `KEYLANE_FAULTS=1000` sets how many faults, `KEYLANE_FAULTS_SEED` which ones, and
//! `KEYLANE_FAULTS_NETWORK=namespaces` puts each node in a network namespace, which needs root.

use std::{collections::BTreeMap, env, time::Duration};

use fastrand::Rng;
use keylane::{ErrorKind, proto::Acks};
use rustix::process::Signal;
use tokio::time::sleep;

use super::{
    clients::{Clients, Counts},
    harness::TestCluster,
};
use crate::shards::growth::{await_growth, begin_growth};
use crate::support::{eventually, within};

/// The number of faults between two checks. Each such round uses a new queue.
const FAULTS_PER_ROUND: usize = 24;
const CALL_INTERVAL: Duration = Duration::from_millis(25);
/// With these flags, a node that is down even briefly needs a snapshot.
const ARGS: [&str; 4] = ["--log-kept", "0B", "--history-retention", "0s"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    KillAll,
    Stop,
    Pause,
    Isolate,
    Mute,
    Deafen,
    CutOneLink,
    Transfer,
    Wipe,
    ChangeMembers,
    /// Moves the pool's replicas. The move continues during the next faults.
    Move,
}

const FAULTS: [Fault; 11] = {
    use Fault::*;
    [Kill, KillAll, Stop, Pause, Isolate, Mute, Deafen, CutOneLink, Transfer, Wipe, ChangeMembers]
};

struct Nemesis {
    cluster: TestCluster,
    rng: Rng,
    shards: u32,
    members: Vec<usize>,
    drained: Option<usize>,
    /// The faults that are still in effect. At most two overlap.
    open: Vec<(Fault, usize)>,
}

impl Nemesis {
    async fn start(seed: u64, members: usize, shards: u32) -> Self {
        // So that there is a node to add.
        let nodes = members + 1;
        let mut cluster = match env::var("KEYLANE_FAULTS_NETWORK").as_deref() {
            Ok("namespaces") => TestCluster::reserve_in_namespaces(nodes),
            Ok(other) => panic!("KEYLANE_FAULTS_NETWORK is {other:?}: only `namespaces` is known"),
            Err(_) => TestCluster::reserve(nodes).await,
        };
        cluster.form(members, &ARGS).await;
        (0..nodes).for_each(|node| cluster.seed(node, 0..nodes, &ARGS));
        let (rng, members) = (Rng::with_seed(seed), (0..members).collect());
        Self { cluster, rng, shards, members, drained: None, open: Vec::new() }
    }

    async fn clients(&mut self, queue: &str, acks: Acks) -> Clients {
        let nodes = (0..self.cluster.nodes.len()).map(|node| self.cluster.channel(node)).collect();
        // Go slower with several shards, because an overloaded machine holds elections instead of serving.
        let pace = CALL_INTERVAL * self.shards.div_ceil(2);
        within("a queue", Clients::start(nodes, queue, self.shards, acks, pace, self.rng.u64(..)))
            .await
    }

    /// Chooses the node for the next fault, usually the leader.
    async fn victim(&mut self) -> usize {
        let mut free = self.members.clone();
        free.retain(|node| self.open.iter().all(|(_, other)| other != node));
        let any = free[self.rng.usize(..free.len())];
        let view = tokio::time::timeout(Duration::from_millis(200), self.cluster.view(any)).await;
        let leader = view.ok().flatten().and_then(|view| self.cluster.leader_in(&view));
        leader.filter(|leader| free.contains(leader) && self.rng.bool()).unwrap_or(any)
    }

    async fn inflict(&mut self, fault: Fault, clients: &Clients) {
        // The cluster survives only one lost disk at a time, and an operator's command needs a majority.
        if matches!(
            fault,
            Fault::KillAll | Fault::Wipe | Fault::ChangeMembers | Fault::Transfer | Fault::Move
        ) {
            self.heal().await;
        } else if self.open.len() > usize::from(self.rng.u8(..3) == 0) {
            self.undo().await;
        }
        // Most faults strike a cluster that is at work, and the rest one that is still recovering.
        if self.open.is_empty() && self.rng.u8(..4) > 0 {
            let before = clients.confirmed();
            eventually("pushes to go on", async || {
                (clients.confirmed() > before + 20).then_some(())
            })
            .await;
        }
        self.strike(fault).await;
    }

    async fn strike(&mut self, fault: Fault) {
        let (node, cluster) = (self.victim().await, &mut self.cluster);
        println!("  {fault:?} {}", cluster.addresses[node]);
        match fault {
            Fault::Kill => cluster.nodes[node].kill().await,
            Fault::Stop => assert!(cluster.nodes[node].terminate().await.success()),
            Fault::Pause => cluster.nodes[node].signal(Signal::STOP),
            Fault::Isolate => cluster.isolate(node, true, true),
            Fault::Mute => cluster.isolate(node, true, false),
            Fault::Deafen => cluster.isolate(node, false, true),
            Fault::CutOneLink => {
                let other = self.members.iter().find(|other| **other != node).unwrap();
                cluster.cut(node, *other, true);
            }
            Fault::KillAll => {
                self.members.iter().for_each(|node| cluster.nodes[*node].signal(Signal::KILL));
                for node in &self.members {
                    cluster.restart(*node).await;
                }
                return;
            }
            Fault::Transfer => {
                return drop(cluster.client().admin().transfer_leadership(None).await);
            }
            Fault::Wipe => {
                cluster.wipe(node).await;
                return cluster.restart(node).await;
            }
            Fault::ChangeMembers => return self.change_members(node).await,
            Fault::Move => return self.move_replicas(node).await,
        }
        self.open.push((fault, node));
    }

    /// Fills the node that was drained last, and drains `victim`.
    async fn move_replicas(&mut self, victim: usize) {
        let (admin, addresses) = (self.cluster.client().admin(), &self.cluster.addresses);
        if let Some(node) = self.drained.replace(victim).filter(|it| self.members.contains(it)) {
            eventually("a node to be let in", async || {
                admin.add_member(&addresses[node]).await.ok()
            })
            .await;
        }
        eventually("a plan", async || admin.rebalance(Some(&addresses[victim])).await.ok()).await;
    }

    /// Adds the spare node or, if there is none, removes `victim`.
    async fn change_members(&mut self, victim: usize) {
        let admin = self.cluster.client().admin();
        if let Some(spare) = (0..self.cluster.nodes.len()).find(|node| !self.members.contains(node))
        {
            self.cluster.restart(spare).await;
            let add = async || admin.add_member(&self.cluster.addresses[spare]).await.ok();
            eventually("a member to be added", add).await;
            self.members.push(spare);
        } else {
            let address = &self.cluster.addresses[victim];
            eventually("a member to be removed", async || {
                if self.shards > 1 {
                    let _ = admin.rebalance(Some(address)).await;
                }
                let _ = admin.remove_member(address).await;
                let cluster = admin.cluster().await.ok().filter(|it| it.problem.is_empty())?;
                cluster.members.iter().all(|member| member.address != *address).then_some(())
            })
            .await;
            self.members.retain(|node| *node != victim);
            self.heal().await;
            self.cluster.wipe(victim).await;
        }
    }

    async fn undo(&mut self) {
        match self.open.remove(0) {
            (Fault::Kill | Fault::Stop, node) => self.cluster.restart(node).await,
            (Fault::Pause, node) => self.cluster.nodes[node].signal(Signal::CONT),
            (_, node) => self.cluster.isolate(node, false, false),
        }
    }

    async fn undo_all(&mut self) {
        while !self.open.is_empty() {
            self.undo().await;
        }
    }

    async fn heal(&mut self) {
        self.undo_all().await;
        self.cluster.settled(self.members.len()).await;
        self.cluster.placed().await;
    }
}

fn number(variable: &str) -> Option<u64> {
    Some(env::var(variable).ok()?.parse().unwrap_or_else(|_| panic!("{variable} is not a number")))
}

#[tokio::test(flavor = "multi_thread")]
async fn no_fault_loses_or_reorders_an_event_or_lets_a_stale_ack_in() {
    run_faults(3, 1, &FAULTS).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn eight_shards_on_five_nodes_withstand_faults_while_they_move() {
    let _turn = super::FIVE_NODES.lock().await;
    run_faults(5, 8, &[&FAULTS[..], &[Fault::Move; 3]].concat()).await;
}

async fn run_faults(members: usize, shards: u32, kinds: &[Fault]) {
    let count = number("KEYLANE_FAULTS").map_or(kinds.len(), |count| count as usize);
    let seed = number("KEYLANE_FAULTS_SEED").unwrap_or_else(|| fastrand::u64(..));
    println!("KEYLANE_FAULTS_SEED={seed}");
    let mut nemesis = Nemesis::start(seed, members, shards).await;
    // Each kind comes once before any comes again.
    let shuffled = |_| {
        let mut faults = kinds.to_vec();
        nemesis.rng.shuffle(&mut faults);
        faults
    };
    let plan: Vec<_> = (0..).flat_map(shuffled).take(count).collect();
    let (mut done, mut total) = (BTreeMap::<Fault, usize>::new(), Counts::default());
    for (round, faults) in plan.chunks(FAULTS_PER_ROUND).enumerate() {
        let clients = nemesis.clients(&format!("q{round}"), Acks::Quorum).await;
        for &fault in faults {
            nemesis.inflict(fault, &clients).await;
            *done.entry(fault).or_default() += 1;
            // Some end before an election, and some after.
            let longest = if nemesis.open.is_empty() { 300 } else { 3200 };
            sleep(Duration::from_millis(nemesis.rng.u64(..longest))).await;
        }
        nemesis.heal().await;
        let counts = within("the queue to drain", clients.finish()).await.unwrap();
        assert!(counts.confirmed > 0);
        total = Counts {
            confirmed: total.confirmed + counts.confirmed,
            stale: total.stale + counts.stale,
        };
        println!("{} faults, {total:?}", done.values().sum::<usize>());
    }
    println!("{done:?}");
}

/// Each round grows a new queue twice, with a fault or two in each growth.
#[tokio::test(flavor = "multi_thread")]
async fn queue_grows_from_one_shard_to_sixteen_under_faults() {
    let _turn = super::FIVE_NODES.lock().await;
    let seed = number("KEYLANE_FAULTS_SEED").unwrap_or_else(|| fastrand::u64(..));
    println!("KEYLANE_FAULTS_SEED={seed}");
    let mut nemesis = Nemesis::start(seed, 3, 1).await;
    let (admin, mut faults) = (nemesis.cluster.client().admin(), 0);
    for queue in (0..).map(|round| format!("q{round}")) {
        eventually("a queue", async || {
            let created = admin.create_queue(&queue, &Clients::SETTINGS).await;
            created.err().is_none_or(|it| it.kind() == ErrorKind::QueueExists).then_some(())
        })
        .await;
        let nodes = (0..3).map(|node| nemesis.cluster.channel(node)).collect();
        let mut clients =
            Clients::idle(nodes, &queue, 16, 4 * CALL_INTERVAL, nemesis.rng.u64(..)).await;
        clients.expect_pulls_to_last();
        clients.start_producers(Acks::Quorum);
        eventually("a backlog", async || (clients.confirmed() > 200).then_some(())).await;
        clients.start_workers();
        for shards in [4, 16] {
            begin_growth(&admin, &queue, shards).await;
            for _ in 0..nemesis.rng.u8(1..=2) {
                sleep(Duration::from_millis(nemesis.rng.u64(..1500))).await;
                let fault = [Fault::Kill, Fault::Kill, Fault::KillAll, Fault::Isolate]
                    [nemesis.rng.usize(..4)];
                nemesis.strike(fault).await;
                faults += 1;
                sleep(Duration::from_millis(nemesis.rng.u64(..3200))).await;
                nemesis.undo_all().await;
            }
            await_growth(&admin, &queue).await;
        }
        let counts = within("the queue to drain", clients.finish()).await.unwrap();
        println!("{faults} faults, {counts:?}");
        if faults >= number("KEYLANE_FAULTS").unwrap_or(1) {
            break;
        }
    }
}

/// Shows that the checker can fail: with `acks = leader`, the server confirms before a majority has synced.
#[tokio::test(flavor = "multi_thread")]
async fn harness_catches_a_confirmation_that_comes_before_the_majority() {
    let cluster = TestCluster::start(&[]).await;
    let leader = cluster.settled(3).await;
    let nodes =
        [leader].into_iter().chain(cluster.others(leader)).map(|node| cluster.channel(node));
    let mut clients = Clients::idle(nodes.collect(), "q", 1, CALL_INTERVAL, 1).await;
    cluster.isolate(leader, true, true);
    // The workers start later. A leader proposes only a few batches without a majority, and their records could
    // take them all.
    within("a confirmation", clients.push_once(Acks::Leader)).await;
    cluster.successor(cluster.others(leader)[0], leader).await;
    cluster.isolate(leader, false, false);
    clients.start_workers();
    let verdict = within("the queue to drain", clients.finish()).await.unwrap_err();
    assert!(verdict.starts_with("lost"), "{verdict}");
}
