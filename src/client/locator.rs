//! Finds out how many shards a queue has, and connects to the node that leads one of them.
//!
//! Any node would forward a stream to the leader, but that adds a hop and one more node that can fail.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::select_ok;
use keylane_core::limits::{CONNECTION_WINDOW, STREAM_WINDOW};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use super::{
    Client, Error, ErrorKind,
    backoff::Backoff,
    connection::{CONNECT_TIMEOUT, Connection, REDIRECT_TIMEOUT},
};
use crate::proto::LocateQueueRequest;

/// With no more streams than this, those that the server has stopped reading cannot use up the
/// connection's flow-control window.
const STREAMS_PER_CONNECTION: usize = (CONNECTION_WINDOW / STREAM_WINDOW) as usize;
/// `connect_fastest` delays the answers of less suitable nodes by multiples of this.
const PENALTY: Duration = Duration::from_millis(100);

/// The connection pool of one producer or worker.
pub(super) struct Locator {
    pub client: Client,
    queue: String,
    /// The open connections to each of the client's addresses. Their streams keep them alive.
    pool: Vec<Mutex<Vec<Weak<Connection>>>>,
}

pub(super) struct Location {
    pub connection: Arc<Connection>,
    /// `None` if no server reported it.
    pub shard_count: Option<usize>,
    /// False if locating the shard again later could give a better connection.
    pub is_best: bool,
}

impl Locator {
    pub fn new(client: Client, queue: String) -> Self {
        let pool = (0..client.address_count()).map(|_| Mutex::default()).collect();
        Self { client, queue, pool }
    }

    /// Connects to the leader of `shard`, or with `None` to the leader of a random shard. Falls back
    /// to another node if that leader is unreachable or not among the client's addresses.
    pub async fn connect(&self, shard: Option<usize>) -> Result<Location, Error> {
        let connect = |index| async move { Ok(self.locate(self.get(index).await?, shard).await) };
        let location = self.client.try_addresses(connect).await?;
        self.client.prefer(&location.connection);
        Ok(location)
    }

    /// Connects without asking which node leads.
    pub async fn connect_to_any(&self) -> Result<Arc<Connection>, Error> {
        self.client.try_addresses(|index| self.get(index)).await
    }

    /// Connects to all addresses at once and takes the first to answer, so that a hung node costs no
    /// time. Shard leaders are preferred, and the address at index `avoid` is the last choice.
    pub async fn connect_fastest(&self, avoid: Option<usize>) -> Result<Arc<Connection>, Error> {
        let connect = |index| async move {
            let connection = self.get(index).await?;
            match self.leads(&connection).await {
                None => sleep(3 * PENALTY).await,
                Some(_) if avoid == Some(index) => sleep(2 * PENALTY).await,
                Some(false) => _ = timeout(PENALTY, self.until_it_leads(&connection)).await,
                Some(true) => {}
            }
            Ok::<_, String>(connection)
        };
        let fastest = select_ok((0..self.pool.len()).map(|index| Box::pin(connect(index)))).await;
        fastest.map(|(connection, _)| connection).map_err(|cause| {
            Error::new(ErrorKind::Unavailable, format!("cannot connect to any address ({cause})"))
        })
    }

    /// Like `connect`, starting from an open connection. If the lookup fails, that connection is
    /// returned, and the stream that is opened on it will report the error.
    pub async fn locate(&self, connection: Arc<Connection>, shard: Option<usize>) -> Location {
        let Ok(Some(leaders)) = timeout(CONNECT_TIMEOUT * 2, self.leaders(&connection)).await
        else {
            return Location { connection, shard_count: None, is_best: false };
        };
        let shard_count = Some(leaders.len()).filter(|count| *count > 0);
        let wanted = shard.map_or(&leaders[..], |shard| leaders.get(shard..=shard).unwrap_or(&[]));
        let listed: Vec<_> = wanted.iter().filter_map(|it| self.client.index_of(it)).collect();
        let (connection, is_best) = match fastrand::choice(listed) {
            None => (connection, self.pool.len() == 1 || wanted.iter().all(|it| !it.is_empty())),
            Some(index) if index == connection.index => (connection, true),
            Some(index) => match timeout(REDIRECT_TIMEOUT, self.get(index)).await {
                Ok(Ok(direct)) => (direct, true),
                _ => (connection, false),
            },
        };
        Location { connection, shard_count, is_best }
    }

    /// A stream ends as soon as its leader steps down, which is a moment before the successor is elected.
    async fn until_it_leads(&self, connection: &Connection) {
        let mut backoff = Backoff::default();
        loop {
            sleep(backoff.next()).await;
            if self.leads(connection).await == Some(true) {
                return;
            }
        }
    }

    /// Whether the node leads any of the queue's shards.
    async fn leads(&self, connection: &Connection) -> Option<bool> {
        let is_this_node = |leader: &String| self.client.index_of(leader) == Some(connection.index);
        Some(self.leaders(connection).await?.iter().any(is_this_node))
    }

    async fn leaders(&self, connection: &Connection) -> Option<Vec<String>> {
        Some(connection.unary(LocateQueueRequest { queue: self.queue.clone() }).await.ok()?.leaders)
    }

    /// A connection to the address at `index` that has room for another stream.
    async fn get(&self, index: usize) -> Result<Arc<Connection>, String> {
        let mut open = self.pool[index].lock().await;
        open.retain(|weak| weak.upgrade().is_some_and(|connection| !connection.is_retired()));
        let has_room = |weak: &&Weak<Connection>| weak.strong_count() < STREAMS_PER_CONNECTION;
        if let Some(connection) = open.iter().filter(has_room).find_map(Weak::upgrade) {
            return Ok(connection);
        }
        self.client.connect_to(index).await.inspect(|new| open.push(Arc::downgrade(new)))
    }
}
