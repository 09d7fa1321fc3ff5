//! A TCP relay in front of a test's own server, which can lose replies, and break or stall connections.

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
    pub client: Client,
    faults: Arc<Faults>,
}

#[derive(Default)]
struct Faults {
    loses_replies: AtomicBool,
    is_down: AtomicBool,
    /// If not 0, a connection is cut when its requests pass this size.
    most_bytes: AtomicUsize,
    cut: Notify,
    stall: Notify,
}

impl Relay {
    pub async fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = Client::builder(listener.local_addr().unwrap().to_string()).connect_lazy();
        let relay = Self { client: client.unwrap(), faults: Arc::default() };
        let (faults, server) = (relay.faults.clone(), server.to_owned());
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                if !faults.is_down.load(SeqCst) {
                    tokio::spawn(carry(near, server.clone(), faults.clone()));
                }
            }
        });
        relay
    }

    /// Requests still reach the server.
    pub fn lose_replies(&self) {
        self.faults.loses_replies.store(true, SeqCst);
    }

    /// While it is down, it breaks every connection.
    pub fn set_down(&self, is_down: bool) {
        self.faults.is_down.store(is_down, SeqCst);
        if is_down {
            self.cut();
        }
    }

    /// The open connections stay open, and carry nothing more. New ones work.
    pub fn stall(&self) {
        self.faults.stall.notify_waiters();
    }

    pub fn limit_requests(&self, bytes: usize) {
        self.faults.most_bytes.store(bytes, SeqCst);
    }

    /// Breaks the open connections. New ones work.
    pub fn cut(&self) {
        self.faults.cut.notify_waiters();
        self.faults.loses_replies.store(false, SeqCst);
    }
}

async fn carry(mut near: TcpStream, server: String, faults: Arc<Faults>) -> io::Result<()> {
    let (cut, stall) = (faults.cut.notified(), faults.stall.notified());
    let mut far = TcpStream::connect(server).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let ((mut requests, mut to_client), (mut replies, mut to_server)) = (near.split(), far.split());
    let back = async {
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = replies.read(&mut buffer).await? {
            if !faults.loses_replies.load(SeqCst) {
                to_client.write_all(&buffer[..length]).await?;
            }
        }
        Ok(())
    };
    let forth = async {
        let (mut buffer, mut carried) = (vec![0; 1 << 16], 0);
        while let length @ 1.. = requests.read(&mut buffer).await? {
            carried += length;
            if (1..carried).contains(&faults.most_bytes.load(SeqCst)) {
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
        ended = forth => ended,
        ended = back => ended,
    }
}
