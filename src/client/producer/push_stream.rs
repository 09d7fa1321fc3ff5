//! The producer's stream to one shard: opened when it is wanted, and again after a pause when it ends.

use std::{future::pending, sync::Arc, time::Duration};

use bytes::{Buf, BufMut, Bytes};
use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use http::uri::PathAndQuery;
use keylane_core::limits::SHARDS;
use prost::{
    DecodeError, Message,
    encoding::{DecodeContext, WireType, skip_field},
};
use tokio::time::sleep;

use crate::{
    Error,
    client::{
        backoff::Backoff,
        connection::Link,
        duplex::Duplex,
        locator::{Located, Locator},
    },
    proto as pb,
};

const PATH: PathAndQuery = PathAndQuery::from_static("/keylane.v1.ProducerService/PushStream");
/// While a server passes the stream on or splits its batches, the queue is located this often.
const RELOCATE_WAIT: Duration = Duration::from_secs(1);

/// A `PushStreamRequest` whose events are encoded already.
pub(super) struct Push {
    pub head: pb::PushStreamRequest,
    pub events: Bytes,
}

impl Message for Push {
    fn encode_raw(&self, buf: &mut impl BufMut) {
        self.head.encode_raw(buf);
        buf.put_slice(&self.events);
    }

    fn encoded_len(&self) -> usize {
        self.head.encoded_len() + self.events.len()
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buf: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        skip_field(wire_type, tag, buf, context)
    }

    fn clear(&mut self) {}
}

type Stream = Duplex<Push, pb::PushStreamResponse>;

pub(super) struct Line {
    locator: Arc<Locator>,
    shard: usize,
    state: State,
    backoff: Backoff,
}

pub(super) enum Heard {
    Answer(pb::PushStreamResponse),
    /// How many shards the queue has, if a server has said so, and whether the stream was given up for a
    /// better one.
    Located {
        count: Option<usize>,
        hung_up: bool,
    },
}

enum State {
    /// With the pause to make first, and the connection if it is still good.
    Down(Duration, Option<Link>),
    Opening(BoxFuture<'static, Result<Opened, Error>>),
    Up(Box<Up>),
}

/// With the count of shards.
type Opened = (Box<Up>, Option<usize>);

struct Up {
    stream: Stream,
    credit: usize,
    is_best: bool,
    relocating: Option<BoxFuture<'static, Located>>,
}

impl Line {
    pub fn new(locator: Arc<Locator>, shard: usize, pause: Duration) -> Self {
        Self { locator, shard, state: State::Down(pause, None), backoff: Backoff::default() }
    }

    /// How many batches may be unanswered.
    pub fn credit(&self) -> usize {
        match &self.state {
            State::Up(up) => up.credit,
            _ => 0,
        }
    }

    pub fn send(&self, push: Push) {
        if let State::Up(up) = &self.state {
            up.stream.send(push);
        }
    }

    pub fn hang_up(&mut self) {
        let pause = self.backoff.next();
        self.leave_for(pause, None);
    }

    /// Ends a stream that has no request unanswered. The next one uses the same connection.
    pub fn reopen(&mut self) {
        if let State::Up(up) = &self.state {
            self.state = State::Down(Duration::ZERO, Some(up.stream.link().clone()));
        }
    }

    fn leave_for(&mut self, pause: Duration, link: Option<Link>) {
        if let State::Up(up) = &self.state {
            // What the server has not read of the stream may go on taking up the connection's window.
            up.stream.link().retire();
        }
        self.state = State::Down(pause, link);
    }

    /// Safe to cancel.
    pub async fn next(&mut self, wanted: bool) -> Result<Heard, Error> {
        if let State::Down(pause, link) = &mut self.state {
            if !wanted {
                return pending().await;
            }
            let opening = open(self.locator.clone(), self.shard, *pause, link.take());
            self.state = State::Opening(opening.boxed());
        }
        let (error, link) = match &mut self.state {
            State::Down(..) => unreachable!("it has just begun to open"),
            State::Opening(opening) => match opening.await {
                Ok((up, count)) => {
                    self.state = State::Up(up);
                    return Ok(located(count, false));
                }
                Err(error) => (error, None),
            },
            State::Up(up) => {
                let answer = tokio::select! {
                    biased;
                    Some(found) = OptionFuture::from(up.relocating.as_mut()) => {
                        let moves = found.link.index != up.stream.link().index;
                        (up.relocating, up.is_best) = (None, found.is_best);
                        if moves {
                            self.leave_for(Duration::ZERO, Some(found.link));
                        }
                        return Ok(located(found.count, moves));
                    }
                    answer = up.stream.next() => answer,
                };
                match answer {
                    Ok(answer) => {
                        self.backoff = Backoff::default();
                        return Ok(up.heard(answer, &self.locator, self.shard));
                    }
                    Err(error) => {
                        let link = (!error.is_outage()).then(|| up.stream.link().clone());
                        (error, link)
                    }
                }
            }
        };
        self.state = State::Down(self.backoff.after(&error), link);
        Err(error)
    }
}

impl Up {
    fn heard(
        &mut self,
        answer: pb::PushStreamResponse,
        locator: &Arc<Locator>,
        shard: usize,
    ) -> Heard {
        if answer.credit != 0 {
            self.credit = answer.credit as usize;
        }
        // Only the answer to a split batch lists an event that was simply stored.
        let mut results = answer.exceptions.iter().filter_map(|it| it.result.as_ref());
        let was_split = results.any(|result| !result.duplicate && result.error.is_none());
        if (was_split || !self.is_best) && self.relocating.is_none() {
            let (locator, link) = (locator.clone(), self.stream.link().clone());
            let relocate = async move {
                sleep(RELOCATE_WAIT).await;
                locator.onward(link, Some(shard)).await
            };
            self.relocating = Some(relocate.boxed());
        }
        if answer.sequence == 0 { located(None, false) } else { Heard::Answer(answer) }
    }
}

/// A queue with more shards than the producer can sort for is left to the server to split.
fn located(count: Option<usize>, hung_up: bool) -> Heard {
    let count = count.map(|count| if count > SHARDS as usize { 1 } else { count });
    Heard::Located { count, hung_up }
}

async fn open(
    locator: Arc<Locator>,
    shard: usize,
    pause: Duration,
    link: Option<Link>,
) -> Result<Opened, Error> {
    if !pause.is_zero() {
        sleep(pause).await;
    }
    let Located { link, count, is_best } = match link {
        Some(link) => locator.onward(link, Some(shard)).await,
        None => locator.dial(Some(shard)).await?,
    };
    let (stream, first) = Stream::open(locator.client.clone(), link, PATH, None).await?;
    let credit = first.credit.max(1) as usize;
    Ok((Box::new(Up { stream, credit, is_best, relocating: None }), count))
}
