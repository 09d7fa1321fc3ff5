//! Runs the benchmark in rounds. Each round measures every system, so that a slow period of the
//! machine affects them all.
//!
//! A round starts fresh servers and measures them idle. Then each takes its turn while the others
//! are paused. A server that needs a warm-up is kept for all rounds.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tokio::time::{sleep, timeout};

use crate::crowd::Crowd;
use crate::figures::{Figures, Measure};
use crate::schedule::{FAST_RATE, STEADY_RATE, Workload};
use crate::systems::{Kind, Server};
use crate::workloads::{Bench, ThroughputLoad};
use crate::{Args, echo, machine, python};

/// For throughput, each system uses whichever of these consumer counts made it fastest.
const CONSUMERS: [usize; 3] = [1, 2, 4];
/// A workload that takes this long, besides the time that it should take, is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(90);
/// The wait before a system's latency is measured. A virtual machine can stall for 100 ms some seconds
/// after the files and memory of the previous turn were freed.
const SETTLING_TIME: Duration = Duration::from_secs(5);

pub struct Rounds<'a> {
    args: &'a Args,
    figures: Figures,
    /// Each system's best consumer count, and its last rate, which sets the size of its next run.
    plans: HashMap<(Kind, ThroughputLoad), (usize, f64)>,
    /// The servers that wait for their turn.
    paused: HashMap<Kind, Server>,
}

fn percentiles(sorted: &[Duration]) -> [f64; 2] {
    [0.5, 0.99].map(|part| sorted[((sorted.len() - 1) as f64 * part) as usize].as_secs_f64() * 1e3)
}

impl<'a> Rounds<'a> {
    pub fn new(args: &'a Args) -> Self {
        Self { args, figures: Figures::default(), plans: HashMap::new(), paused: HashMap::new() }
    }

    /// Stops the servers that are left.
    pub fn into_figures(self) -> Figures {
        self.figures
    }

    /// A failed workload is recorded in the figures, and is left out of later rounds.
    pub async fn run(&mut self) -> Result<()> {
        for round in 1..=self.args.rounds {
            eprintln!("round {round} of {}", self.args.rounds);
            self.machine().await.context("cannot measure the machine")?;
            self.idle().await;
            for &kind in &self.args.systems {
                self.turn(kind, round).await;
            }
        }
        Ok(())
    }

    fn wants(&self, kind: Kind, workload: Workload) -> bool {
        self.args.workloads.contains(&workload)
            && workload.runs_on(kind)
            && !self.figures.has_failed(Some(kind), workload.measures()[0])
    }

    async fn machine(&mut self) -> Result<()> {
        let (dir, span) = (&self.args.dir, self.args.span() / 2);
        self.flush()?;
        let [median, tail] = percentiles(&machine::syncs(dir, span)?);
        self.figures.add(None, Measure::SyncMedian, median);
        self.figures.add(None, Measure::SyncTail, tail);
        self.figures.add(None, Measure::DiskRate, machine::disk_rate(dir, span)? / 1e6);
        self.figures.add(None, Measure::StreamRate, machine::stream_rate(span).await? / 1e6);
        if self.args.workloads.contains(&Workload::Connections) {
            self.figures.add(None, Measure::TcpEcho, echo::tcp_rate(span * 3 / 2).await?);
            self.figures.add(None, Measure::GrpcEcho, echo::grpc_rate(span * 3 / 2).await?);
        }
        Ok(())
    }

    /// Measures all new servers at once, since idle ones do not disturb each other.
    async fn idle(&mut self) {
        let (mut cluster, mut servers) = (None, Vec::new());
        if self.args.systems.contains(&Kind::Keylane)
            && self.wants(Kind::Keylane, Workload::IdleShards)
        {
            match self.limited(self.idle_cluster()).await {
                Ok(started) => cluster = Some(started),
                Err(error) => self.figures.fail(Kind::Keylane, Workload::IdleShards, &error),
            }
        }
        for &kind in &self.args.systems {
            if self.wants(kind, Workload::Idle) && !self.paused.contains_key(&kind) {
                match Server::start(kind, self.args).await {
                    Ok(server) => servers.push(server),
                    Err(error) => self.figures.fail(kind, Workload::Idle, &error),
                }
            }
        }
        if cluster.is_none() && servers.is_empty() {
            return;
        }
        sleep(2 * self.args.span()).await;
        let nodes = cluster.iter().flat_map(|cluster| &cluster.processes);
        let processes = servers.iter().map(|server| &server.processes[0]).chain(nodes);
        let (clocks, began) =
            (processes.map(|it| it.cpu_clock()).collect::<Vec<_>>(), Instant::now());
        sleep(2 * self.args.span()).await;
        let percent = |busy: Duration| 100.0 * busy.div_duration_f64(began.elapsed());
        let mut busy =
            clocks.iter().map(|it| percent(it.elapsed())).collect::<Vec<_>>().into_iter();
        for (server, busy) in servers.into_iter().zip(&mut busy) {
            let memory = server.processes[0].memory() as f64 / f64::from(1 << 20);
            self.figures.record(server.kind, Workload::Idle, &[memory, busy]);
            self.pause(server);
        }
        if let Some(busiest) = busy.reduce(f64::max) {
            self.figures.record(Kind::Keylane, Workload::IdleShards, &[busiest]);
        }
    }

    async fn idle_cluster(&self) -> Result<Server> {
        let cluster = Server::start_cluster(self.args).await?;
        self.bench(&cluster).use_shards(64).await?;
        cluster.system.settle().await?;
        Ok(cluster)
    }

    async fn turn(&mut self, kind: Kind, round: u32) {
        let mut running = None;
        for &workload in &self.args.workloads {
            let is_early = workload.runs_once_on(kind) && round < self.args.rounds;
            if is_early || workload.is_idle() || !self.wants(kind, workload) {
                continue;
            }
            // After a failure the server's state is unknown, so the next workload gets a new one.
            let result = async {
                let server = match running.take() {
                    Some(server) => server,
                    None => self.resume(kind).await?,
                };
                let limit = self.limit();
                let measuring = timeout(limit, self.measure(&server, workload));
                let values =
                    measuring.await.with_context(|| format!("it took over {limit:?}"))??;
                running = Some(server);
                anyhow::Ok(values)
            };
            match result.await {
                Ok(values) => self.figures.record(kind, workload, &values),
                Err(error) => self.figures.fail(kind, workload, &error),
            }
        }
        match running {
            Some(server) if kind.needs_warm_up() => self.pause(server),
            None if kind.needs_warm_up() => {}
            _ => drop(self.paused.remove(&kind)),
        }
    }

    fn pause(&mut self, server: Server) {
        server.processes.iter().for_each(|process| process.pause());
        self.paused.insert(server.kind, server);
    }

    /// Gives the system's paused server, or a new one.
    async fn resume(&mut self, kind: Kind) -> Result<Server> {
        let mut server = match self.paused.remove(&kind) {
            Some(server) => server,
            None => Server::start(kind, self.args).await?,
        };
        server.processes.iter().for_each(|process| process.resume());
        if std::mem::take(&mut server.is_cold) {
            self.limited(self.bench(&server).warm_up()).await.context("the warm-up failed")?;
        }
        self.flush()?;
        Ok(server)
    }

    /// The values of the workload's measures.
    async fn measure(&mut self, server: &Server, workload: Workload) -> Result<Vec<f64>> {
        let bench = self.bench(server);
        Ok(match workload {
            Workload::Steady => {
                sleep(SETTLING_TIME).await;
                percentiles(&bench.steady(STEADY_RATE).await?).into()
            }
            Workload::SteadyFast => percentiles(&bench.steady(FAST_RATE).await?).into(),
            Workload::Skewed => vec![100.0 * bench.skewed().await?],
            Workload::Killed => vec![bench.killed().await?.as_secs_f64() * 1e3],
            Workload::Python => python::rates(server.port, bench.span).await?.into(),
            Workload::Connections => bench.crowd(Crowd::Plain).await?.into(),
            Workload::EightShards => bench.crowd(Crowd::EightShards).await?.into(),
            Workload::ManyWorkers => bench.crowd(Crowd::ManyWorkers).await?.into(),
            Workload::ManyKeys => vec![self.flat(server, ThroughputLoad::ManyKeys).await?],
            Workload::Headers => vec![self.flat(server, ThroughputLoad::Headers).await?],
            Workload::OneKey => vec![self.flat(server, ThroughputLoad::OneKey).await?],
            Workload::NewKeys => vec![self.flat(server, ThroughputLoad::NewKeys).await?],
            Workload::Large => vec![self.flat(server, ThroughputLoad::Large).await?],
            Workload::ThreeNodes => {
                let cluster = Server::start_cluster(self.args).await?;
                server.processes[0].pause();
                self.flush()?;
                let rate = self.flat(&cluster, ThroughputLoad::ThreeNodes).await?;
                server.processes[0].resume();
                vec![rate]
            }
            Workload::Idle | Workload::IdleShards => bail!("idle servers are measured together"),
        })
    }

    async fn flat(&mut self, server: &Server, shape: ThroughputLoad) -> Result<f64> {
        let bench = self.bench(server);
        let (consumers, rate) = match self.plans.get(&(server.kind, shape)) {
            Some(plan) => *plan,
            None => self.plan(&bench, shape).await?,
        };
        let events = (rate * bench.span.as_secs_f64()) as u32;
        let rate = bench.flat(shape, events.max(100), consumers).await?;
        self.plans.insert((server.kind, shape), (consumers, rate));
        Ok(rate)
    }

    /// Only the first load is searched for its best consumer count. The others start from its plan.
    async fn plan(&self, bench: &Bench<'_>, shape: ThroughputLoad) -> Result<(usize, f64)> {
        let kind = bench.server.kind;
        let choices = match (shape, self.plans.get(&(kind, ThroughputLoad::ManyKeys))) {
            (ThroughputLoad::OneKey, Some(&(_, rate))) => return Ok((1, rate)),
            (ThroughputLoad::OneKey, None) => &[1][..],
            (ThroughputLoad::Large, Some((consumers, _))) => std::slice::from_ref(consumers),
            (_, Some(plan)) => return Ok(*plan),
            (_, None) => &CONSUMERS,
        };
        let mut best = (1, 0.0);
        for &consumers in choices {
            let rate = bench.try_out(shape, consumers, best.1).await?;
            if choices.len() > 1 {
                eprintln!("        {:<15} tries {consumers} consumers: {rate:.0}", kind.name());
            }
            best = if rate > best.1 { (consumers, rate) } else { best };
        }
        Ok(best)
    }

    fn bench<'s>(&self, server: &'s Server) -> Bench<'s> {
        Bench { server, span: self.args.span(), fault: self.args.fault }
    }

    fn limit(&self) -> Duration {
        STUCK_AFTER + 10 * self.args.span()
    }

    async fn limited<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(self.limit(), work)
            .await
            .with_context(|| format!("it took over {:?}", self.limit()))?
    }

    /// Flushes earlier writes now, so that the next measurement does not wait for them.
    fn flush(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(std::fs::File::open(&self.args.dir)?)?)
    }
}
