//! The heartbeats of all a node's groups to one other node, on one stream.
//!
//! A call for each would cost more than all else that an idle shard does. Worse, a late one is given up, and
//! HTTP/2 takes many calls that are given up at once for an attack, and closes the connection.

use std::{collections::BTreeMap, time::Duration};

use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{
    connection_pool::{ConnectionPool, Traffic},
    convert::pb::{AppendRequest, AppendResponse, BeatRequest},
    network::Client,
};

/// Heartbeats that are unsent, and that are unanswered. Beyond this they are dropped.
pub const BEATS: usize = 1024;
/// A stream that has carried nothing for this long is closed.
const IDLE: Duration = Duration::from_secs(3);

pub type Beat = (AppendRequest, oneshot::Sender<AppendResponse>);

/// Runs until the stream breaks or falls idle.
pub async fn run(connections: ConnectionPool, address: String, mut beats: mpsc::Receiver<Beat>) {
    let carry = async {
        let (requests, unsent) = mpsc::channel(BEATS);
        let mut client = Client::new(connections.to(&address, Traffic::Control)?);
        let mut answers = client.beat(ReceiverStream::new(unsent)).await?.into_inner();
        let (mut waiting, mut number) = (BTreeMap::new(), 0);
        loop {
            tokio::select! {
                biased;
                answer = answers.message() => {
                    let Some(answer) = answer? else { return Ok::<_, Status>(()) };
                    let reply: Option<oneshot::Sender<_>> = waiting.remove(&answer.number);
                    reply.zip(answer.append).map(|(reply, answer)| reply.send(answer));
                }
                beat = tokio::time::timeout(IDLE, beats.recv()) => {
                    let Ok(Some((append, reply))) = beat else { return Ok(()) };
                    number += 1;
                    let request = BeatRequest { number, append: Some(append) };
                    if !reply.is_closed() && requests.try_send(request).is_ok() {
                        waiting.insert(number, reply);
                    }
                    if waiting.len() > BEATS {
                        waiting.pop_first();
                    }
                }
            }
        }
    };
    if let Err(status) = carry.await {
        connections.failed(&address, status);
    }
}
