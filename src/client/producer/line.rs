//! The producer's stream to a server: opened when it is wanted, and again after a pause when it ends.

use std::{future::pending, time::Duration};

use bytes::{Buf, BufMut, Bytes};
use futures_util::{FutureExt, future::BoxFuture};
use http::uri::PathAndQuery;
use prost::{
    DecodeError, Message,
    encoding::{DecodeContext, WireType, skip_field},
};
use tokio::time::sleep;

use crate::{
    Client, Error,
    client::{backoff::Backoff, connection::Link, duplex::Duplex},
    proto as pb,
};

const PATH: PathAndQuery = PathAndQuery::from_static("/keylane.v1.ProducerService/PushStream");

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
    client: Client,
    state: State,
    backoff: Backoff,
}

enum State {
    /// With the pause to make first, and the connection if it is still good.
    Down(Duration, Option<Link>),
    Opening(BoxFuture<'static, Result<(Stream, pb::PushStreamResponse), Error>>),
    Up {
        stream: Box<Stream>,
        credit: usize,
    },
}

impl Line {
    pub fn new(client: Client) -> Self {
        Self { client, state: State::Down(Duration::ZERO, None), backoff: Backoff::default() }
    }

    /// How many batches may be unanswered.
    pub fn credit(&self) -> usize {
        match self.state {
            State::Up { credit, .. } => credit,
            _ => 0,
        }
    }

    pub fn send(&self, push: Push) {
        if let State::Up { stream, .. } = &self.state {
            stream.send(push);
        }
    }

    pub fn hang_up(&mut self) {
        self.state = State::Down(self.backoff.next(), None);
    }

    /// The next answer, or `None` when a stream has opened. Safe to cancel.
    pub async fn next(&mut self, wanted: bool) -> Result<Option<pb::PushStreamResponse>, Error> {
        if let State::Down(pause, link) = &mut self.state {
            if !wanted {
                return pending().await;
            }
            let (client, pause, link) = (self.client.clone(), *pause, link.take());
            let open = async move {
                if !pause.is_zero() {
                    sleep(pause).await;
                }
                Duplex::open(client, link, PATH, None).await
            };
            self.state = State::Opening(open.boxed());
        }
        let (error, link) = match &mut self.state {
            State::Down(..) => unreachable!("it has just begun to open"),
            State::Opening(opening) => match opening.await {
                Ok((stream, first)) => {
                    let credit = first.credit.max(1) as usize;
                    self.state = State::Up { stream: Box::new(stream), credit };
                    return Ok(None);
                }
                Err(error) => (error, None),
            },
            State::Up { stream, credit } => match stream.next().await {
                Ok(answer) => {
                    *credit = if answer.credit == 0 { *credit } else { answer.credit as usize };
                    self.backoff = Backoff::default();
                    return Ok((answer.sequence != 0).then_some(answer));
                }
                Err(error) => {
                    let link = (!error.is_outage()).then(|| stream.link().clone());
                    (error, link)
                }
            },
        };
        self.state = State::Down(self.backoff.after(&error), link);
        Err(error)
    }
}
