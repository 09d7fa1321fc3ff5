//! Runs the benchmark in rounds. Each round measures every system on a fresh server, so that a slow
//! period of the machine affects them all.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::time::sleep;

use crate::figures::{Figures, Measure};
use crate::systems::{Kind, Server};
use crate::workloads::{Bench, ThroughputLoad};
use crate::{Args, Workload, machine};

/// For throughput, each system uses whichever of these consumer counts made it fastest.
const CONSUMERS: [usize; 3] = [1, 2, 4];

pub struct Rounds<'a> {
    args: &'a Args,
    figures: Figures,
    /// Each system's best consumer count, and its last rate, which sets the size of its next run.
    plans: HashMap<(Kind, ThroughputLoad), (usize, f64)>,
}

fn milliseconds(sorted: &[Duration], part: f64) -> f64 {
    sorted[((sorted.len() - 1) as f64 * part) as usize].as_secs_f64() * 1e3
}

impl<'a> Rounds<'a> {
    pub async fn run(args: &'a Args) -> Result<Figures> {
        let mut rounds = Self { args, figures: Figures::default(), plans: HashMap::new() };
        let began = Instant::now();
        for round in 1..=args.rounds {
            eprintln!("round {round} of {}, after {:.0?}", args.rounds, began.elapsed());
            rounds.machine().await?;
            if args.workloads.contains(&Workload::Idle) {
                rounds.idle().await?;
            }
            for &kind in &args.systems {
                rounds.turn(kind).await.with_context(|| kind.title())?;
            }
        }
        Ok(rounds.figures)
    }

    async fn machine(&mut self) -> Result<()> {
        let (dir, span) = (&self.args.dir, self.args.span() / 2);
        let syncs = machine::syncs(dir, span)?;
        self.figures.add(None, Measure::SyncMedian, milliseconds(&syncs, 0.5));
        self.figures.add(None, Measure::SyncTail, milliseconds(&syncs, 0.99));
        self.figures.add(None, Measure::DiskRate, machine::disk_rate(dir, span)? / 1e6);
        self.figures.add(None, Measure::StreamRate, machine::stream_rate(span).await? / 1e6);
        Ok(())
    }

    /// Measures all idle servers at once, since they do not disturb each other.
    async fn idle(&mut self) -> Result<()> {
        let mut servers = Vec::new();
        for &kind in &self.args.systems {
            servers.push(self.start(kind).await?);
        }
        sleep(self.args.span()).await;
        let before: Vec<_> = servers.iter().map(|it| it.processes[0].cpu_time()).collect();
        let began = Instant::now();
        sleep(2 * self.args.span()).await;
        for (Server { kind, processes, .. }, before) in servers.iter().zip(before) {
            let busy = processes[0].cpu_time().saturating_sub(before);
            let (busy, memory) = (busy.div_duration_f64(began.elapsed()), processes[0].memory());
            self.figures.add(Some(*kind), Measure::IdleMemory, memory as f64 / f64::from(1 << 20));
            self.figures.add(Some(*kind), Measure::IdleCpu, 100.0 * busy);
        }
        Ok(())
    }

    async fn turn(&mut self, kind: Kind) -> Result<()> {
        let (server, of) = (self.start(kind).await?, Some(kind));
        let bench = Bench { server: &server, span: self.args.span(), fault: self.args.fault };
        for workload in &self.args.workloads {
            match workload {
                Workload::Steady => {
                    let latencies = bench.steady().await?;
                    self.figures.add(of, Measure::SteadyMedian, milliseconds(&latencies, 0.5));
                    self.figures.add(of, Measure::SteadyTail, milliseconds(&latencies, 0.99));
                }
                Workload::Skewed => {
                    self.figures.add(of, Measure::Skewed, 100.0 * bench.skewed().await?)
                }
                Workload::Killed => {
                    self.figures.add(of, Measure::Killed, bench.killed().await?.as_secs_f64() * 1e3)
                }
                Workload::ThroughputLoad => self.flat(&bench, ThroughputLoad::ManyKeys).await?,
                Workload::OneKey => self.flat(&bench, ThroughputLoad::OneKey).await?,
                Workload::NewKeys => self.flat(&bench, ThroughputLoad::NewKeys).await?,
                Workload::Large => self.flat(&bench, ThroughputLoad::Large).await?,
                Workload::Idle => {}
            }
        }
        Ok(())
    }

    async fn flat(&mut self, bench: &Bench<'_>, shape: ThroughputLoad) -> Result<()> {
        let kind = bench.server.kind;
        let (consumers, rate) = match self.plans.get(&(kind, shape)) {
            Some(plan) => *plan,
            None => self.plan(bench, shape).await?,
        };
        let events = (rate * bench.span.as_secs_f64()) as u32;
        let rate = bench.flat(shape, events.max(100), consumers).await?;
        self.plans.insert((kind, shape), (consumers, rate));
        self.figures.add(Some(kind), Measure::Rate(shape), rate);
        Ok(())
    }

    async fn plan(&self, bench: &Bench<'_>, shape: ThroughputLoad) -> Result<(usize, f64)> {
        let kind = bench.server.kind;
        let choices = match (shape, self.plans.get(&(kind, ThroughputLoad::ManyKeys))) {
            (ThroughputLoad::OneKey, _) => &[1][..],
            (_, Some((consumers, _))) => std::slice::from_ref(consumers),
            (_, None) => &CONSUMERS,
        };
        let mut best = (1, 0.0);
        for &consumers in choices {
            let rate = bench.try_out(shape, consumers).await?;
            if choices.len() > 1 {
                eprintln!("  {:<15} tries {consumers} consumers: {rate:.0}", kind.name());
            }
            best = if rate > best.1 { (consumers, rate) } else { best };
        }
        Ok(best)
    }

    async fn start(&self, kind: Kind) -> Result<Server> {
        let server = Server::start(kind, &self.args.keylane, &self.args.dir).await?;
        // Flush earlier writes now, so that this measurement does not wait for them.
        rustix::fs::syncfs(std::fs::File::open(&self.args.dir)?)?;
        Ok(server)
    }
}
