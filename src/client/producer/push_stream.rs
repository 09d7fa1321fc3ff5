//! The producer's `PushStream` to one shard. It is opened on demand, and reopened with backoff.

use std::{future::pending, mem::take, sync::Arc, time::Duration};

use bytes::{BufMut, Bytes};
use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use http::uri::PathAndQuery;
use tokio::time::sleep;

use crate::{
    Error,
    client::{
        backoff::Backoff,
        bidi_stream::BidiStream,
        connection::Connection,
        locator::{Location, Locator},
    },
    codec::Encode,
    proto as pb,
};

const PATH: PathAndQuery = PathAndQuery::from_static("/keylane.v1.ProducerService/PushStream");
/// How often the shard is located again while the server forwards the stream or splits its batches.
const RELOCATE_INTERVAL: Duration = Duration::from_secs(1);

/// A `PushStreamRequest` whose events are already encoded.
pub(super) struct Push {
    pub header: pb::PushStreamRequest,
    pub events: Bytes,
}

impl Encode for Push {
    fn size(&self) -> usize {
        self.header.size() + self.events.len()
    }

    fn write(&self, buffer: &mut impl BufMut) {
        self.header.write(buffer);
        buffer.put_slice(&self.events);
    }
}

pub(super) struct PushStream {
    locator: Arc<Locator>,
    shard: usize,
    /// The next stream needs no lookup: a server has reported the shard count, no stream has been
    /// tried since, and the client has only one address.
    is_located: bool,
    state: State,
    backoff: Backoff,
}

pub(super) enum Update {
    Response(pb::PushStreamResponse),
    /// The shard has been located. If `moved`, the stream was abandoned for one to another node.
    Located {
        shard_count: Option<usize>,
        moved: bool,
    },
}

enum State {
    /// Holds the delay before the next attempt, and the connection if it can be reused.
    Closed(Duration, Option<Arc<Connection>>),
    Opening(BoxFuture<'static, Result<Opened, Error>>),
    Open(Box<Open>),
}

/// A new stream, and the queue's shard count.
type Opened = (Box<Open>, Option<usize>);

struct Open {
    stream: BidiStream<Push, pb::PushStreamResponse>,
    credit: usize,
    /// See [`Location::is_best`].
    is_best: bool,
    relocating: Option<BoxFuture<'static, Location>>,
}

impl PushStream {
    pub fn new(
        locator: Arc<Locator>,
        shard: usize,
        shard_count: usize,
        delay: Duration,
        connection: Option<Arc<Connection>>,
    ) -> Self {
        let is_located = shard_count > 1 && locator.client.address_count() == 1;
        let (state, backoff) = (State::Closed(delay, connection), Backoff::default());
        Self { locator, shard, is_located, state, backoff }
    }

    /// Closes a stream that has nothing in flight, and returns its connection for another to use.
    pub fn into_spare_connection(self) -> Option<Arc<Connection>> {
        let State::Open(open) = self.state else { return None };
        Some(open.stream.connection).filter(|connection| !connection.is_retired())
    }

    /// How many batches may be in flight.
    pub fn credit(&self) -> usize {
        if let State::Open(open) = &self.state { open.credit } else { 0 }
    }

    pub fn send(&self, push: Push) {
        if let State::Open(open) = &self.state {
            open.stream.send(push);
        }
    }

    /// Abandons the stream and its connection.
    pub fn abort(&mut self) {
        let delay = self.backoff.next();
        self.abandon(delay, None);
    }

    /// Closes a stream that has nothing in flight. The next stream uses the same connection.
    pub fn reopen(&mut self) {
        if let State::Open(open) = &self.state {
            self.state = State::Closed(Duration::ZERO, Some(open.stream.connection.clone()));
        }
    }

    fn abandon(&mut self, delay: Duration, next: Option<Arc<Connection>>) {
        if let State::Open(open) = &self.state {
            // Requests that the server has not read can keep occupying the connection's window.
            open.stream.connection.retire();
        }
        self.state = State::Closed(delay, next);
    }

    /// Waits for the next update, and opens the stream first if it is `needed`. Cancel safe.
    pub async fn next(&mut self, needed: bool) -> Result<Update, Error> {
        let (error, reusable) = loop {
            let open = match &mut self.state {
                State::Closed(..) if !needed => return pending().await,
                State::Closed(delay, connection) => {
                    let (locator, is_located) = (self.locator.clone(), take(&mut self.is_located));
                    let opening = open(locator, self.shard, is_located, *delay, connection.take());
                    self.state = State::Opening(opening.boxed());
                    continue;
                }
                State::Opening(opening) => match opening.await {
                    Ok((open, shard_count)) => {
                        self.state = State::Open(open);
                        return Ok(Update::Located { shard_count, moved: false });
                    }
                    Err(error) => break (error, None),
                },
                State::Open(open) => open,
            };
            let response = tokio::select! {
                biased;
                Some(location) = OptionFuture::from(open.relocating.as_mut()) => {
                    let moved = location.connection.index != open.stream.connection.index;
                    (open.relocating, open.is_best) = (None, location.is_best);
                    if moved {
                        self.abandon(Duration::ZERO, Some(location.connection));
                    }
                    return Ok(Update::Located { shard_count: location.shard_count, moved });
                }
                response = open.stream.next() => response,
            };
            match response {
                Ok(response) => {
                    self.backoff = Backoff::default();
                    return Ok(open.on_response(response, &self.locator, self.shard));
                }
                Err(error) if error.is_outage() => break (error, None),
                Err(error) => break (error, Some(open.stream.connection.clone())),
            }
        };
        self.state = State::Closed(self.backoff.after(&error), reusable);
        Err(error)
    }
}

impl Open {
    fn on_response(
        &mut self,
        response: pb::PushStreamResponse,
        locator: &Arc<Locator>,
        shard: usize,
    ) -> Update {
        if response.credit != 0 {
            self.credit = response.credit as usize;
        }
        // An ordinary stored event is listed as an exception only if the server split the batch.
        let mut results = response.exceptions.iter().filter_map(|it| it.result.as_ref());
        let was_split = results.any(|result| !result.duplicate && result.error.is_none());
        if (was_split || !self.is_best) && self.relocating.is_none() {
            let (locator, connection) = (locator.clone(), self.stream.connection.clone());
            self.relocating = Some(Box::pin(async move {
                sleep(RELOCATE_INTERVAL).await;
                locator.locate(connection, Some(shard)).await
            }));
        }
        match response.sequence {
            0 => Update::Located { shard_count: None, moved: false },
            _ => Update::Response(response),
        }
    }
}

async fn open(
    locator: Arc<Locator>,
    shard: usize,
    is_located: bool,
    delay: Duration,
    connection: Option<Arc<Connection>>,
) -> Result<Opened, Error> {
    if !delay.is_zero() {
        sleep(delay).await;
    }
    let only_node = |connection| Location { connection, shard_count: None, is_best: true };
    let Location { connection, shard_count, is_best } = match connection {
        Some(connection) if is_located => only_node(connection),
        None if is_located => only_node(locator.connect_to_any().await?),
        Some(connection) => locator.locate(connection, Some(shard)).await,
        None => locator.connect(Some(shard)).await?,
    };
    let (stream, first): (_, pb::PushStreamResponse) =
        BidiStream::open(locator.client.clone(), connection, PATH, None).await?;
    let credit = first.credit.max(1) as usize;
    Ok((Box::new(Open { stream, credit, is_best, relocating: None }), shard_count))
}
