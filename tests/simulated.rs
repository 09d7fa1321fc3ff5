//! Whole nodes on a simulated network, disk and clock, where power can be lost.
//!
//! `KEYLANE_SEEDS=0..100 cargo test --features simulation --test simulated`
//!
//! A seed replays exactly, because `mad_turmoil` replaces the system's clock and randomness for
//! openraft, tokio and hyper too. It does that for a whole process, once. So this is a binary of its
//! own, which starts itself again for each seed.

// Their own tests, and the parts that only those use, belong to the other binary.
#[allow(dead_code, unused_imports)]
#[path = "../crates/keylane-core/tests/it/checker/mod.rs"]
mod checker;
#[allow(dead_code)]
#[path = "it/cluster/clients.rs"]
mod clients;

use std::{
    cell::Cell,
    io,
    ops::Range,
    pin::Pin,
    process::{Command, ExitCode},
    rc::Rc,
    task::{Context, Poll},
    time::Duration,
};

use fastrand::Rng;
use hyper_util::rt::TokioIo;
use keylane::{
    proto::Acks,
    simulation::{endpoint, start_node},
};
use keylane_storage::{Options, Storage, simulated::SimulatedDisk};
use rand::{SeedableRng, rngs::StdRng};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::{Channel, Server, server::Connected};
use turmoil::{
    Sim,
    net::{TcpListener, TcpStream},
};

use self::clients::{Clients, Counts};

const HOSTS: [&str; 3] = ["n0", "n1", "n2"];
const FAULTS: usize = 12;

fn dial(address: &str) -> Result<Channel, String> {
    let target = address.to_owned();
    let connect = tower::service_fn(move |_| {
        let target = target.clone();
        async move { TcpStream::connect(target).await.map(TokioIo::new) }
    });
    Ok(endpoint(address, None)?.connect_with_connector_lazy(connect))
}

fn addresses() -> Vec<String> {
    HOSTS.map(|host| format!("{host}:7420")).into()
}

async fn serve(disk: SimulatedDisk, mut rng: Rng) -> turmoil::Result {
    // Small segments cause checkpoints and compaction all the time.
    let options = Options { segment_bytes: 8 << 10, ..Options::default() };
    let (storage, mut work) = Storage::without_threads(disk.mount(), options)?;
    tokio::spawn(async move {
        for turn in 0u64.. {
            // Now and then the disk is much slower than the network.
            let longest = if rng.u8(..50) == 0 { 200 } else { 6 };
            tokio::time::sleep(Duration::from_millis(rng.u64(1..longest))).await;
            work(turn % 50 == 0);
        }
    });
    let (routes, failed) = start_node(storage, addresses(), dial).await?;
    let listener = TcpListener::bind("0.0.0.0:7420").await?;
    let sockets = futures_util::stream::unfold(listener, async |listener| {
        Some((listener.accept().await.map(|(socket, _)| Socket(socket)), listener))
    });
    let server = Server::builder().add_routes(routes).serve_with_incoming(sockets);
    tokio::select! {
        failure = failed => Err(failure),
        ended = server => Ok(ended?),
    }
}

fn pass(sim: &mut Sim<'_>, millis: u64) -> turmoil::Result {
    let end = sim.elapsed() + Duration::from_millis(millis);
    while sim.elapsed() < end {
        sim.step()?;
    }
    Ok(())
}

/// Gives a summary that differs if anything went differently.
fn run(seed: u64, acks: Acks) -> turmoil::Result<String> {
    let mut rng = Rng::with_seed(seed);
    let mut sim = turmoil::Builder::new()
        .rng_seed(seed)
        .simulation_duration(Duration::from_secs(300))
        .tick_duration(Duration::from_millis(2))
        .max_message_latency(Duration::from_millis(30))
        .tcp_capacity(4096)
        .enable_random_order()
        .build();
    let disks = HOSTS.map(|_| SimulatedDisk::new(rng.u64(..), 1 << 30));
    for (host, disk) in HOSTS.into_iter().zip(disks.clone()) {
        let rng = rng.fork();
        sim.host(host, move || serve(disk.clone(), rng.clone()));
    }
    let (calm, counts) = (Rc::new(Cell::new(false)), Rc::new(Cell::new(Counts::default())));
    let (is_calm, result) = (calm.clone(), counts.clone());
    sim.client("clients", async move {
        let nodes = addresses().iter().map(|address| dial(address)).collect::<Result<_, _>>()?;
        let clients = Clients::start(nodes, "q", 1, acks, Duration::from_millis(40), seed).await;
        while !is_calm.get() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        result.set(clients.finish().await?);
        Ok(())
    });

    for _ in 0..FAULTS {
        pass(&mut sim, rng.u64(500..4000))?;
        let (one, fault) = (rng.usize(..HOSTS.len()), rng.u8(..5));
        let down: Vec<_> =
            (0..HOSTS.len()).filter(|it| fault == 0 || fault == 1 && *it == one).collect();
        for &node in &down {
            disks[node].lose_power();
            sim.crash(HOSTS[node]);
        }
        let others = || HOSTS.into_iter().filter(|host| *host != HOSTS[one]);
        for other in others() {
            match fault {
                2 => sim.partition(HOSTS[one], other),
                3 => sim.partition_oneway(HOSTS[one], other),
                4 => sim.partition_oneway(other, HOSTS[one]),
                _ => {}
            }
        }
        pass(&mut sim, rng.u64(..5000))?;
        others().for_each(|other| sim.repair(HOSTS[one], other));
        down.into_iter().for_each(|node| sim.bounce(HOSTS[node]));
    }
    calm.set(true);
    sim.run()?;
    let (Counts { confirmed, stale }, time) = (counts.get(), sim.elapsed());
    assert!(confirmed > 0);
    let mut digest = xxhash_rust::xxh3::Xxh3::new();
    for disk in &disks {
        for (name, size) in disk.files() {
            let mut bytes = vec![0; size as usize];
            disk.mount().open(&name)?.read(0, &mut bytes)?;
            digest.update(&bytes);
        }
    }
    let disks = digest.digest();
    Ok(format!(
        "{FAULTS} faults in {time:?}, {confirmed} confirmed, {stale} stale, disks {disks:016x}"
    ))
}

/// What [`run`] says in a process of its own.
fn apart(seed: u64, acks: Acks) -> Result<String, String> {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--alone", &seed.to_string(), acks.as_str_name()]).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

fn alone(seed: u64, acks: Acks) -> ExitCode {
    mad_turmoil::rand::set_rng(StdRng::seed_from_u64(seed));
    fastrand::seed(seed);
    let _clocks = mad_turmoil::time::SimClocksGuard::init();
    let verdict = run(seed, acks).map(|outcome| println!("{outcome}"));
    verdict
        .inspect_err(|broken| eprintln!("{broken}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn seeds() -> Range<u64> {
    let seeds = std::env::var("KEYLANE_SEEDS").unwrap_or("0..3".into());
    let number = |text: &str| text.parse().expect("KEYLANE_SEEDS is a seed, or as in 0..100");
    match seeds.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&seeds)..number(&seeds) + 1,
    }
}

fn main() -> ExitCode {
    if let [_, flag, seed, acks] = &Vec::from_iter(std::env::args())[..]
        && flag == "--alone"
    {
        return alone(seed.parse().unwrap(), Acks::from_str_name(acks).unwrap());
    }
    for seed in seeds() {
        let outcome = apart(seed, Acks::Quorum).unwrap_or_else(|why| panic!("seed {seed}: {why}"));
        println!("seed {seed}: {outcome}");
        if seed == seeds().start || seed % 10 == 0 {
            assert_eq!(apart(seed, Acks::Quorum), Ok(outcome), "seed {seed} does not replay");
        }
    }
    // These confirmations come before the majority has synced, and the clients believe them.
    let verdict = (0..20).find_map(|seed| apart(seed, Acks::Leader).err()).expect("a loss");
    assert!(verdict.starts_with("lost"), "{verdict}");
    println!("an early confirmation is caught: {verdict}");
    ExitCode::SUCCESS
}

struct Socket(TcpStream);

impl Connected for Socket {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
