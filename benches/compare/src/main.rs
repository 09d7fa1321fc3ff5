//! Runs Keylane and its peers on the same work, checks what each delivers, and prints the figures.
//! `docs/performance.md` describes the method. It reads `/proc`, so it needs Linux.

mod checker;
mod event;
mod figures;
mod load;
mod machine;
mod plot;
mod process;
mod recorder;
mod report;
mod rounds;
mod systems;
mod workloads;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Parser, ValueEnum};
use tokio::signal::unix::{SignalKind, signal};

use self::{load::Fault, rounds::Rounds, systems::Kind};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Compares Keylane with PostgreSQL, Redis Streams, NATS JetStream and RabbitMQ, which it starts from PATH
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
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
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

/// The light ones are first, so that they do not pay for tidying up after the heavy ones.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Workload {
    Idle,
    Steady,
    Skewed,
    Killed,
    ThroughputLoad,
    OneKey,
    NewKeys,
    Large,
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
        ensure!(missing.is_empty(), "{}\nOr choose others with --systems.", missing.join("\n"));
        Ok(())
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let result = run(Args::parse()).await.inspect_err(|error| eprintln!("error: {error:#}"));
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn run(mut args: Args) -> Result<()> {
    if let [kind, port, queue] = &args.victim[..] {
        let kind = Kind::from_str(kind, false).map_err(|error| anyhow!(error))?;
        return workloads::victim(kind.client(port.parse()?), queue.clone()).await;
    }
    args.check()?;
    for kind in &args.systems {
        println!("- {}: {}", kind.title(), kind.version(&args.keylane)?);
    }
    // Return instead of exiting, so that destructors stop the servers and remove their files.
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let figures = tokio::select! {
        figures = Rounds::run(&args) => figures?,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    };
    report::print(&figures, &args.systems);
    if let Some(file) = &args.plot {
        let written = std::fs::write(file, plot::draw(&figures, &args.systems));
        written.with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}
