//! A network that needs no root: each node is reached through a relay, which asks `/proc` which
//! process is calling, and holds back the bytes of a link that is cut or slow.

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, Ipv4Addr},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{RwLock, mpsc, watch},
    task::JoinSet,
    time::Instant,
};

use crate::support::Process;

/// Clients connect from this address, so the relay can skip the slow search for the calling process.
pub const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));

type Link = (usize, usize);

pub struct Relays {
    shared: Arc<Shared>,
    _tasks: JoinSet<()>,
}

struct Shared {
    cuts: watch::Sender<BTreeSet<Link>>,
    delay: Mutex<Duration>,
    /// Each node's process. Locked while one starts, since it may call before its id is known.
    pids: RwLock<Vec<u32>>,
}

impl Relays {
    /// Also returns the relays' addresses.
    pub async fn start(nodes: &[Process]) -> (Self, Vec<String>) {
        let pids = RwLock::new(vec![0; nodes.len()]);
        let shared = Arc::new(Shared { cuts: Default::default(), delay: Mutex::default(), pids });
        let (mut tasks, mut addresses) = (JoinSet::new(), Vec::new());
        for (node, process) in nodes.iter().enumerate() {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            addresses.push(listener.local_addr().unwrap().to_string());
            let (shared, target) = (shared.clone(), process.address().to_owned());
            tasks.spawn(async move {
                let mut connections = JoinSet::new();
                loop {
                    let (caller, _) = listener.accept().await.unwrap();
                    connections.spawn(relay(shared.clone(), caller, node, target.clone()));
                    while connections.try_join_next().is_some() {}
                }
            });
        }
        (Self { shared, _tasks: tasks }, addresses)
    }

    pub async fn restart(&self, node: usize, process: &mut Process) {
        let mut pids = self.shared.pids.write().await;
        process.restart().await;
        pids[node] = process.pid();
    }

    pub fn delay(&self, one_way: Duration) {
        *self.shared.delay.lock().unwrap() = one_way;
    }

    pub fn cut(&self, from: usize, to: usize, cut: bool) {
        self.shared.cuts.send_modify(|cuts| {
            _ = if cut { cuts.insert((from, to)) } else { cuts.remove(&(from, to)) };
        });
    }
}

async fn relay(shared: Arc<Shared>, caller: TcpStream, to: usize, target: String) -> Option<()> {
    let callee = TcpStream::connect(target).await.ok()?;
    let ports = (caller.peer_addr().ok()?.port(), caller.local_addr().ok()?.port());
    let pids = shared.pids.read().await.clone();
    let from = match caller.peer_addr().ok()?.ip() {
        CLIENT => None,
        _ => tokio::task::spawn_blocking(move || owner(ports, &pids)).await.ok()?,
    };
    caller.set_nodelay(true).and(callee.set_nodelay(true)).ok()?;
    let (caller, callee) = (caller.into_split(), callee.into_split());
    tokio::select! {
        ended = forward(&shared, caller.0, callee.1, from.map(|from| (from, to))) => ended,
        ended = forward(&shared, callee.0, caller.1, from.map(|from| (to, from))) => ended,
    }
}

async fn forward(
    shared: &Shared,
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    link: Option<Link>,
) -> Option<()> {
    let (mut buffer, mut cuts) = (vec![0; 64 << 10], shared.cuts.subscribe());
    let delay = *shared.delay.lock().unwrap();
    if link.is_some() && !delay.is_zero() {
        return forward_delayed(from, to, delay).await;
    }
    loop {
        let read = from.read(&mut buffer).await;
        cuts.wait_for(|cuts| link.is_none_or(|link| !cuts.contains(&link))).await.ok()?;
        to.write_all(&buffer[..read.ok().filter(|read| *read > 0)?]).await.ok()?;
    }
}

/// Forwards each read `delay` later, however many are in flight. Such a link cannot be cut.
async fn forward_delayed(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    delay: Duration,
) -> Option<()> {
    let (send, mut on_their_way) = mpsc::channel(1024);
    let read = async move {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(read @ 1..) = from.read(&mut buffer).await
            && send.send((Instant::now() + delay, buffer[..read].to_vec())).await.is_ok()
        {}
    };
    let write = async move {
        loop {
            let (due, piece): (_, Vec<u8>) = on_their_way.recv().await?;
            tokio::time::sleep_until(due).await;
            to.write_all(&piece).await.ok()?;
        }
    };
    tokio::join!(read, write).1
}

/// Which of `pids` has the connection between these two local ports.
fn owner((from, to): (u16, u16), pids: &[u32]) -> Option<usize> {
    let ends = format!(":{from:04X} 0100007F:{to:04X} 01 ");
    // The table can skip a row while it changes.
    let inode = (0..3).find_map(|_| {
        let table = fs::read_to_string("/proc/net/tcp").ok()?;
        Some(table.lines().find(|row| row.contains(&ends))?.split_whitespace().nth(9)?.to_owned())
    });
    let socket = format!("socket:[{}]", inode?);
    pids.iter().position(|pid| {
        let mut files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        files.any(|file| fs::read_link(file.path()).is_ok_and(|link| link.as_os_str() == &*socket))
    })
}
