//! Runs Keylane and its peers on the same work, checks what each delivers, and prints the figures.
//! `docs/performance.md` describes the method. It reads `/proc`, so it needs Linux.

mod checker;
mod crowd;
mod echo;
mod event;
mod figures;
mod load;
mod machine;
mod metadata;
mod plot;
mod process;
mod python;
mod recorder;
mod report;
mod rounds;
mod schedule;
mod systems;
mod workloads;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use self::{load::Fault, rounds::Rounds, schedule::Workload, systems::Kind};

/// The most are needed by 1,100 of Kafka's clients, which each have several sockets and pipes.
const OPEN_FILES: u64 = 16_000;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Compares Keylane with PostgreSQL, Redis Streams, NATS JetStream, RabbitMQ and Kafka, which it starts itself
#[derive(Parser)]
#[command(name = "benches/compare/run", args_override_self = true)]
struct Args {
    /// Only these systems
    #[arg(long, value_delimiter = ',', default_values_t = Kind::value_variants().to_vec(), value_enum)]
    systems: Vec<Kind>,
    /// Only these workloads
    #[arg(long, value_delimiter = ',', default_values_t = Workload::value_variants().to_vec(), value_enum)]
    workloads: Vec<Workload>,
    /// How often to measure everything
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// About how long one workload takes
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// Where the servers keep their data. It must be on a real disk
    #[arg(long, default_value = "/var/tmp")]
    dir: PathBuf,
    /// The server to measure
    #[arg(long, default_value = "target/dist/keylane")]
    keylane: PathBuf,
    /// The folder with Kafka's jars, which `tests/kafka/fetch` fills
    #[arg(long, default_value = "target/kafka")]
    kafka: PathBuf,
    /// Draw the figures in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Damage what is sent, to see the check fail
    #[arg(long)]
    fault: Option<Fault>,
    /// Be the worker that gets killed
    #[arg(long, hide = true, num_args = 3, value_names = ["SYSTEM", "PORT", "QUEUE"])]
    victim: Vec<String>,
}

impl Args {
    fn span(&self) -> Duration {
        Duration::from_secs_f64(self.seconds)
    }

    /// Reports every missing program before anything is measured.
    fn check(&mut self) -> Result<()> {
        ensure!((0.1..=20.0).contains(&self.seconds), "--seconds must be from 0.1 to 20");
        let dir = self.dir.display();
        self.dir = self.dir.canonicalize().with_context(|| format!("cannot use --dir {dir}"))?;
        let mut missing = Vec::new();
        for kind in &self.systems {
            let (programs, package) = kind.needs();
            if let Some(program) = programs.iter().find(|it| process::find(it).is_none()) {
                missing
                    .push(format!("{} needs `{program}` on PATH: install {package}", kind.name()));
            }
        }
        match self.keylane.canonicalize() {
            Ok(path) => self.keylane = path,
            Err(_) if !self.systems.contains(&Kind::Keylane) => {}
            Err(_) => missing.push(format!(
                "keylane needs {}: run `cargo build --profile dist`, or set --keylane",
                self.keylane.display()
            )),
        }
        match self.kafka.canonicalize() {
            Ok(path) => self.kafka = path,
            Err(_)
                if !self.systems.iter().any(|it| matches!(it, Kind::KafkaSync | Kind::Kafka)) => {}
            Err(_) => missing.push(format!(
                "kafka needs its jars in {}: run `tests/kafka/fetch`, or set --kafka",
                self.kafka.display()
            )),
        }
        ensure!(missing.is_empty(), "{}\nOr choose others with --systems.", missing.join("\n"));
        Ok(())
    }
}

/// The servers inherit the limit.
fn raise_file_limit() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let is_enough = maximum.is_none_or(|maximum| maximum >= OPEN_FILES);
    ensure!(is_enough, "it needs {OPEN_FILES} open files: raise `ulimit -Hn`");
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(OPEN_FILES), maximum })?)
}

#[tokio::main]
async fn main() {
    let result = run(Args::parse()).await.inspect_err(|error| eprintln!("error: {error:#}"));
    // The runtime would wait for Kafka's clients, which can take long to close without their broker.
    std::process::exit(result.is_err().into());
}

async fn run(mut args: Args) -> Result<()> {
    if let [kind, port, queue] = &args.victim[..] {
        let kind = Kind::from_str(kind, false).map_err(|error| anyhow!(error))?;
        return workloads::victim(kind.client(port.parse()?), queue.clone()).await;
    }
    args.check()?;
    raise_file_limit()?;
    for kind in &args.systems {
        println!("- {}: {}", kind.title(), kind.version(&args)?);
    }
    // Return instead of exiting, so that destructors stop the servers and remove their files.
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut rounds = Rounds::new(&args);
    let ended = tokio::select! {
        ended = rounds.run() => ended,
        _ = interrupt.recv() => Err(anyhow!("interrupted, so the figures are incomplete")),
        _ = terminate.recv() => Err(anyhow!("terminated, so the figures are incomplete")),
    };
    let figures = rounds.into_figures();
    report::print(&figures, &args.systems);
    if let Some(file) = &args.plot {
        let written = std::fs::write(file, plot::draw(&figures, &args.systems));
        written.with_context(|| format!("cannot write {}", file.display()))?;
    }
    ended?;
    let failures = figures.failures();
    ensure!(failures.is_empty(), "some workloads failed:\n{}", failures.join("\n"));
    Ok(())
}
