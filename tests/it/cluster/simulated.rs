//! Whole nodes on a simulated network, disk and clock, where power can be lost. Needs the feature
//! `simulation`; `KEYLANE_SEEDS=100` sets how many seeds.
//!
//! A seed fixes the faults, the network, the disks and the clients. It does not fix openraft's
//! election timeouts, so a failure may take a few runs of its seed to come again.

use std::{
    cell::Cell,
    io,
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use fastrand::Rng;
use hyper_util::rt::TokioIo;
use keylane::{
    cluster::{Node, NodeOptions, endpoint},
    proto::{
        Acks, admin_service_server::AdminServiceServer,
        producer_service_server::ProducerServiceServer, worker_service_server::WorkerServiceServer,
    },
    server::grpc::{Admin, Producer, Worker},
    storage::{Storage, simulated::SimulatedDisk},
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::{Channel, Server, server::Connected};
use turmoil::{
    Sim,
    net::{TcpListener, TcpStream},
};

use super::clients::{Clients, Tally};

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
    let mut options = NodeOptions::new("");
    (options.seeds, options.dialer) = (addresses(), Arc::new(dial));
    // Checkpoints, compaction and snapshots all the time.
    (options.storage.segment_bytes, options.log_kept) = (8 << 10, 0);
    let (storage, mut work) = Storage::without_threads(disk.mount(), options.storage.clone())?;
    tokio::spawn(async move {
        for turn in 0u64.. {
            // Now and then the disk is much slower than the network.
            let longest = if rng.u8(..50) == 0 { 200 } else { 6 };
            tokio::time::sleep(Duration::from_millis(rng.u64(1..longest))).await;
            work(turn % 50 == 0);
        }
    });
    let node = Node::spawn(storage, options).await?;
    let listener = TcpListener::bind("0.0.0.0:7420").await?;
    let sockets = futures_util::stream::unfold(listener, async |listener| {
        Some((listener.accept().await.map(|(socket, _)| Socket(socket)), listener))
    });
    let server = Server::builder()
        .add_service(node.replication().into_server())
        .add_service(ProducerServiceServer::new(Producer::new(node.handle())))
        .add_service(WorkerServiceServer::new(Worker::new(node.handle())))
        .add_service(AdminServiceServer::new(Admin::new(node.handle())))
        .serve_with_incoming(sockets);
    tokio::select! {
        failure = node.failed() => Err(failure.into()),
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

fn run(seed: u64, acks: Acks) -> turmoil::Result<Tally> {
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
    let (calm, tally) = (Rc::new(Cell::new(false)), Rc::new(Cell::new(Tally::default())));
    let (is_calm, result) = (calm.clone(), tally.clone());
    sim.client("clients", async move {
        let nodes = addresses().iter().map(|address| dial(address)).collect::<Result<_, _>>()?;
        let clients = Clients::start(nodes, "q", acks, Duration::from_millis(40), seed).await;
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
    Ok(tally.get())
}

#[test]
fn power_loss_on_one_node_or_all_and_partitions_break_no_promise() {
    let seeds = std::env::var("KEYLANE_SEEDS").map_or(1, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let tally =
            run(seed, Acks::Quorum).unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
        println!("seed {seed}: {FAULTS} faults, {tally:?}");
        assert!(tally.confirmed > 0);
    }
}

#[test]
fn simulation_catches_a_confirmation_that_comes_before_the_majority() {
    let verdict =
        (0..20).find_map(|seed| run(seed, Acks::Leader).err()).expect("a loss").to_string();
    assert!(verdict.starts_with("lost"), "{verdict}");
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
