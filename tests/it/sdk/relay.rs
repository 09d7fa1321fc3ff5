//! A TCP proxy in front of a test's server. It can drop replies, and break or stall connections.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use keylane::Client;
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::Notify,
};

pub struct Relay {
    pub address: String,
    pub client: Client,
    faults: Arc<Faults>,
}

#[derive(Default)]
struct Faults {
    loses_replies: AtomicBool,
    is_down: AtomicBool,
    /// If not 0, a connection is cut when its requests pass this size.
    max_bytes: AtomicUsize,
    cut: Notify,
    stall: Notify,
}

impl Relay {
    pub async fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let client = Client::builder(&address).connect_lazy().unwrap();
        let relay = Self { address, client, faults: Arc::default() };
        let (faults, server) = (relay.faults.clone(), server.to_owned());
        tokio::spawn(async move {
            while let Ok((downstream, _)) = listener.accept().await {
                if !faults.is_down.load(SeqCst) {
                    tokio::spawn(forward_connection(downstream, server.clone(), faults.clone()));
                }
            }
        });
        relay
    }

    /// Drops replies from now on. Requests still reach the server.
    pub fn lose_replies(&self) {
        self.faults.loses_replies.store(true, SeqCst);
    }

    /// While the relay is down, it breaks every connection.
    pub fn set_down(&self, is_down: bool) {
        self.faults.is_down.store(is_down, SeqCst);
        if is_down {
            self.cut();
        }
    }

    /// Stops forwarding on the open connections, without closing them. New connections work.
    pub fn stall(&self) {
        self.faults.stall.notify_waiters();
    }

    pub fn limit_requests(&self, bytes: usize) {
        self.faults.max_bytes.store(bytes, SeqCst);
    }

    /// Breaks the open connections. New ones work.
    pub fn cut(&self) {
        self.faults.cut.notify_waiters();
        self.faults.loses_replies.store(false, SeqCst);
    }
}

async fn forward_connection(
    mut downstream: TcpStream,
    server: String,
    faults: Arc<Faults>,
) -> io::Result<()> {
    let (cut, stall) = (faults.cut.notified(), faults.stall.notified());
    let mut upstream = TcpStream::connect(server).await?;
    downstream.set_nodelay(true).and(upstream.set_nodelay(true))?;
    let ((mut requests, mut to_client), (mut replies, mut to_server)) =
        (downstream.split(), upstream.split());
    let replies_side = async {
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = replies.read(&mut buffer).await? {
            if !faults.loses_replies.load(SeqCst) {
                to_client.write_all(&buffer[..length]).await?;
            }
        }
        Ok(())
    };
    let requests_side = async {
        let (mut buffer, mut carried) = (vec![0; 1 << 16], 0);
        while let length @ 1.. = requests.read(&mut buffer).await? {
            carried += length;
            if (1..carried).contains(&faults.max_bytes.load(SeqCst)) {
                break;
            }
            to_server.write_all(&buffer[..length]).await?;
        }
        Ok(())
    };
    tokio::select! {
        biased;
        () = cut => Ok(()),
        () = stall => std::future::pending().await,
        ended = requests_side => ended,
        ended = replies_side => ended,
    }
}
