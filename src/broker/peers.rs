//! Carries the messages with which a queue's partitions keep its limits together.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use keylane_core::{
    limits::PEER_MESSAGES,
    shard::{Envelope, PeerMessage},
};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;

use super::Broker;
use crate::{cluster::LocalShard, wire::internal};

/// A message is given up after this time.
const TIMEOUT: Duration = Duration::from_secs(4);

impl Broker {
    /// Sends each of this node's envelopes to its partition's leader. Returns when the shards have stopped.
    pub async fn carry_envelopes(self, envelopes: mpsc::Receiver<Envelope>) {
        let carry = |envelope| timeout(TIMEOUT, self.carry(envelope)).map(drop);
        ReceiverStream::new(envelopes).for_each_concurrent(PEER_MESSAGES, carry).await;
    }

    async fn carry(&self, Envelope { queue, generation, to, message }: Envelope) -> Option<()> {
        let partitions = self.partitions(&queue).await.ok()?;
        let target = *partitions.get(to as usize).filter(|it| it.generation == generation)?;
        let request = internal::PeerMessage { queue, message: message.encode().into() };
        let sent = match message {
            // The partitions repeat every other kind of message by themselves.
            PeerMessage::Throttle(_) => {
                self.call_until_available(target, request, LocalShard::receive).await
            }
            _ => self.call(target, request, LocalShard::receive).await,
        };
        sent.ok().map(drop)
    }
}
