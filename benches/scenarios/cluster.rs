//! Three nodes on this machine: their failover, and a large snapshot.

use std::sync::Arc;
use std::time::{Duration, Instant};

use keylane::admin::{Cluster, Role};
use keylane::{Client, Stop};
use parking_lot::Mutex;

use crate::site::{Crew, Site, ms, sized};
use crate::support::Process;

struct Trio {
    nodes: Vec<Process>,
    /// Its server is not running: it is here for its client.
    site: Arc<Site>,
}

impl Trio {
    async fn start() -> Self {
        let mut nodes: Vec<_> = (0..3).map(|_| Process::reserve()).collect();
        let addresses = nodes.iter().map(Process::address).collect::<Vec<_>>().join(",");
        for node in &mut nodes {
            node.args = vec!["--cluster".into(), addresses.clone()];
            node.restart().await;
        }
        let client = Client::connect(&addresses).await.unwrap();
        let trio = Self { nodes, site: Arc::new(Site { server: Process::reserve(), client }) };
        trio.until(is_whole).await;
        trio
    }

    async fn until(&self, reached: impl Fn(&Cluster) -> bool) -> Cluster {
        loop {
            match self.site.client.admin().cluster().await {
                Ok(cluster) if reached(&cluster) => return cluster,
                _ => tokio::time::sleep(ms(20)).await,
            }
        }
    }

    fn leader(&self, cluster: &Cluster) -> usize {
        let leader = cluster.members.iter().find(|member| member.role() == Role::Leader).unwrap();
        self.nodes.iter().position(|node| node.address() == leader.address).unwrap()
    }

    /// Runs 5,000 events a second through while `disturb` runs, and gives it a gauge of the longest
    /// time without a handled event since the gauge was last read.
    async fn under_load(&mut self, disturb: impl AsyncFnOnce(&mut Self, &dyn Fn() -> Duration)) {
        let (site, mut crew, stop) = (self.site.clone(), Crew::default(), Stop::new());
        site.create("load", &[]).await;
        let gap = Arc::new(Mutex::new((Instant::now(), Duration::ZERO)));
        let noted = gap.clone();
        site.hire(&mut crew, "load", 16, Duration::ZERO, move |_, _| {
            let mut gap = noted.lock();
            *gap = (Instant::now(), gap.1.max(gap.0.elapsed()));
            Ok(())
        });
        let (producer, stopped) = (site.client.producer("load").build(), stop.clone());
        let producing = tokio::spawn(async move {
            while tokio::time::timeout(ms(9), stopped.draining()).await.is_err() {
                let events: Vec<_> = (0..50).map(|_| sized(fastrand::u32(..1000), 128)).collect();
                producer.send_batch(events).await.unwrap();
            }
            producer.close().await.unwrap();
        });
        let longest = || {
            let mut gap = gap.lock();
            std::mem::take(&mut gap.1).max(gap.0.elapsed())
        };
        disturb(self, &longest).await;
        stop.drain();
        producing.await.unwrap();
        crew.stop().await;
    }
}

fn is_whole(cluster: &Cluster) -> bool {
    let sound = cluster
        .members
        .iter()
        .filter(|it| it.in_sync && it.lag.is_some() && it.role() != Role::Learner);
    cluster.members.len() == 3 && sound.count() == 3
}

/// How long no event is handled after the leader is killed, and after it is told to stop.
pub async fn failover() {
    let disturb = async |trio: &mut Trio, longest_gap: &dyn Fn() -> Duration| {
        for (how, clean) in [("kill -9", false), ("SIGTERM", true)] {
            let mut gaps = Vec::new();
            for _ in 0..9 {
                let before = trio.until(is_whole).await;
                let leader = trio.leader(&before);
                tokio::time::sleep(ms(800)).await;
                longest_gap();
                match clean {
                    true => assert!(trio.nodes[leader].terminate().await.success()),
                    false => trio.nodes[leader].kill().await,
                }
                trio.until(|now| now.term > before.term && now.problem.is_empty()).await;
                let acked = async || trio.site.queue("load").await.counters.unwrap().acked;
                while acked().await == 0 {
                    tokio::time::sleep(ms(5)).await;
                }
                tokio::time::sleep(ms(300)).await;
                gaps.push(longest_gap());
                trio.nodes[leader].restart().await;
            }
            gaps.sort();
            println!(
                "  {how}, 9 times: events stopped for {:.2?} at the median, {:.2?} at worst",
                gaps[4], gaps[8]
            );
        }
    };
    Trio::start().await.under_load(disturb).await;
}

/// A follower loses its disk while 2 GiB wait, and other events go on.
pub async fn snapshot() {
    let mut trio = Trio::start().await;
    trio.site.push("q", (0..2 << 20).map(|n| sized(n % 10_000, 1024))).await;
    let disturb = async |trio: &mut Trio, longest_gap: &dyn Fn() -> Duration| {
        let before = trio.until(is_whole).await;
        let node = (trio.leader(&before) + 1) % 3;
        trio.nodes[node].kill().await;
        std::fs::remove_dir_all(trio.nodes[node].data()).unwrap();
        let (started, _) = (Instant::now(), longest_gap());
        trio.nodes[node].restart().await;
        let replaced =
            |now: &Cluster| now.members.iter().zip(&before.members).any(|(a, b)| a.id != b.id);
        let after = trio.until(|now| is_whole(now) && replaced(now)).await;
        assert!(trio.nodes[node].log().contains("installed a snapshot"));
        println!(
            "  a voter again after {:.1?}, with {} elections; other events stopped for at most {:.2?}",
            started.elapsed(),
            after.term - before.term,
            longest_gap()
        );
    };
    trio.under_load(disturb).await;
}
