//! Carries the heartbeats of all groups from this node to one other node, on a single stream.
//!
//! A call for each heartbeat would be most of the cost of an idle shard. Late calls would also be cancelled, and HTTP/2
//! treats many cancellations at once as an attack and closes the connection.

use std::{collections::BTreeMap, time::Duration};

use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, transport::Channel};

use super::convert::pb::{
    BeatRequest, BeatResponse, replication_service_client::ReplicationServiceClient,
};

/// The limit on unsent heartbeats, and on unanswered ones. Heartbeats beyond it are dropped.
pub const MAX_PENDING: usize = 1024;
/// A stream that has carried nothing for this long is closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

pub type Heartbeat = (BeatRequest, oneshot::Sender<BeatResponse>);

/// Sends heartbeats and returns their responses, until the stream breaks or becomes idle.
pub async fn run(channel: Channel, pending: &mut mpsc::Receiver<Heartbeat>) -> Result<(), Status> {
    let (requests, unsent) = mpsc::channel(MAX_PENDING);
    let mut client = ReplicationServiceClient::new(channel);
    let mut responses = client.beat(ReceiverStream::new(unsent)).await?.into_inner();
    let (mut waiting, mut number) = (BTreeMap::new(), 0);
    loop {
        tokio::select! {
            biased;
            response = responses.message() => {
                let Some(response) = response? else { return Ok(()) };
                let reply: Option<oneshot::Sender<_>> = waiting.remove(&response.number);
                reply.map(|reply| reply.send(response));
            }
            beat = tokio::time::timeout(IDLE_TIMEOUT, pending.recv()) => {
                let Ok(Some((request, reply))) = beat else { return Ok(()) };
                number += 1;
                let request = BeatRequest { number, ..request };
                if !reply.is_closed() && requests.try_send(request).is_ok() {
                    waiting.insert(number, reply);
                }
                if waiting.len() > MAX_PENDING {
                    waiting.pop_first();
                }
            }
        }
    }
}
