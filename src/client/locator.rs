//! Finding out how many shards a queue has, and connecting to the node that leads one of them.
//!
//! Any node would pass a stream on, but at the cost of a hop and of one more node that can fail.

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
    connection::{CONNECT_TIMEOUT, Connection, Link},
};
use crate::proto::{LocateQueueRequest, cluster_service_client::ClusterServiceClient};

/// So few streams share a connection that those that the server has stopped reading cannot use up
/// the window of the others.
const STREAMS_PER_LINK: usize = (CONNECTION_WINDOW / STREAM_WINDOW) as usize;
/// When nodes race to answer, how much earlier one that leads no shard must be in order to win.
const HANDICAP: Duration = Duration::from_millis(100);

/// The connections of one producer or worker.
pub(super) struct Locator {
    pub client: Client,
    queue: String,
    /// For each of the client's addresses. Each stream keeps its connection alive.
    links: Vec<Mutex<Vec<Weak<Connection>>>>,
}

pub(super) struct Located {
    pub link: Link,
    /// The number of shards, if a server said it.
    pub count: Option<usize>,
    /// Whether asking again could not give a better connection.
    pub is_best: bool,
}

impl Locator {
    pub fn new(client: Client, queue: String) -> Self {
        let links = (0..client.address_count()).map(|_| Mutex::default()).collect();
        Self { client, queue, links }
    }

    /// A connection to this shard's leader or, with `None`, to that of any shard. If no such leader
    /// is among the client's addresses, or it does not accept, one to some other node.
    pub async fn dial(&self, shard: Option<usize>) -> Result<Located, Error> {
        let reach = |index| async move { Ok(self.onward(self.link(index).await?, shard).await) };
        let located = self.client.first_to_accept(reach).await?;
        self.client.prefer(&located.link);
        Ok(located)
    }

    /// Asks all addresses at once, so that a node that hangs costs no time. It prefers a shard's
    /// leader, and takes the address at the place `avoided` last.
    pub async fn dial_fastest(&self, avoided: Option<usize>) -> Result<Link, Error> {
        let reach = |index| async move {
            let link = self.link(index).await?;
            let request = LocateQueueRequest { queue: self.queue.clone() };
            let mut service = ClusterServiceClient::new(link.transport.clone());
            let leaders = service.locate_queue(request).await.map(|it| it.into_inner().leaders);
            let is_here = |leader: &String| self.client.index_of(leader) == Some(index);
            match leaders {
                Err(_) => sleep(3 * HANDICAP).await,
                Ok(_) if avoided == Some(index) => sleep(2 * HANDICAP).await,
                Ok(leaders) if !leaders.iter().any(is_here) => sleep(HANDICAP).await,
                Ok(_) => {}
            }
            Ok::<_, String>(link)
        };
        let fastest = select_ok((0..self.links.len()).map(|index| Box::pin(reach(index)))).await;
        fastest.map(|(link, _)| link).map_err(|cause| {
            Error::new(ErrorKind::Unavailable, format!("cannot connect to any address ({cause})"))
        })
    }

    /// As `dial`, from a connection that is open. If its server cannot say, the stream will tell why.
    pub async fn onward(&self, link: Link, shard: Option<usize>) -> Located {
        let request = LocateQueueRequest { queue: self.queue.clone() };
        let mut service = ClusterServiceClient::new(link.transport.clone());
        let Ok(Ok(answer)) = timeout(CONNECT_TIMEOUT * 2, service.locate_queue(request)).await
        else {
            return Located { link, count: None, is_best: false };
        };
        let leaders = answer.into_inner().leaders;
        let count = Some(leaders.len()).filter(|count| *count > 0);
        let wanted = shard.map_or(&leaders[..], |shard| leaders.get(shard..=shard).unwrap_or(&[]));
        let listed: Vec<_> = wanted.iter().filter_map(|it| self.client.index_of(it)).collect();
        let (link, is_best) = match fastrand::choice(listed) {
            None => (link, self.links.len() == 1 || wanted.iter().all(|it| !it.is_empty())),
            Some(index) if index == link.index => (link, true),
            Some(index) => match timeout(CONNECT_TIMEOUT / 6, self.link(index)).await {
                Ok(Ok(direct)) => (direct, true),
                _ => (link, false),
            },
        };
        Located { link, count, is_best }
    }

    async fn link(&self, index: usize) -> Result<Link, String> {
        let mut links = self.links[index].lock().await;
        links.retain(|link| link.upgrade().is_some_and(|link| !link.is_retired()));
        let has_room = |link: &&Weak<Connection>| link.strong_count() < STREAMS_PER_LINK;
        if let Some(link) = links.iter().filter(has_room).find_map(Weak::upgrade) {
            return Ok(link);
        }
        let link = self.client.link(index).await?;
        links.push(Arc::downgrade(&link));
        Ok(link)
    }
}
