//! A two-way stream to one server, as producers and workers both use.

use http::uri::PathAndQuery;
use keylane_core::limits::REQUEST_BYTES;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Status, Streaming, client::Grpc};

use super::{Client, Error, connection::Link};
use crate::codec::{Codec, Decode, Encode};

pub(super) struct Duplex<Out, In> {
    client: Client,
    link: Link,
    /// Bounded by the protocol: a producer's credit, or a worker's inbox.
    requests: Option<mpsc::UnboundedSender<Out>>,
    responses: Streaming<In>,
}

impl<Out: Encode + Send + Sync + 'static, In: Decode + Send + Sync + 'static> Duplex<Out, In> {
    /// Opens a stream, and reads its first response.
    pub async fn open(
        client: Client,
        link: Link,
        path: PathAndQuery,
        first: Option<Out>,
    ) -> Result<(Self, In), Error> {
        let (requests, outgoing) = mpsc::unbounded_channel();
        if let Some(first) = first {
            let _ = requests.send(first);
        }
        let open = async {
            // The answer to a batch of refused events may be larger than gRPC's default allows.
            let mut grpc =
                Grpc::new(link.transport.clone()).max_decoding_message_size(4 * REQUEST_BYTES);
            grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
            let request = Request::new(UnboundedReceiverStream::new(outgoing));
            let codec = Codec::<Out, In>::default();
            let mut responses = grpc.streaming(request, path, codec).await?.into_inner();
            let first = responses.message().await?.ok_or_else(ended)?;
            Ok((responses, first))
        };
        let (responses, first) = client.answer(&link, open).await?;
        Ok((Self { client, link, requests: Some(requests), responses }, first))
    }

    pub fn link(&self) -> &Link {
        &self.link
    }

    /// If the stream has ended, `next` says why.
    pub fn send(&self, request: Out) {
        if let Some(requests) = &self.requests {
            let _ = requests.send(request);
        }
    }

    pub fn close_sending(&mut self) {
        self.requests = None;
    }

    /// The end of the stream is an error too. Safe to cancel.
    pub async fn next(&mut self) -> Result<In, Error> {
        let response = self.responses.message().await.and_then(|next| next.ok_or_else(ended));
        response.map_err(|status| self.client.failed(&self.link, &status))
    }
}

fn ended() -> Status {
    Status::unavailable("the stream has ended")
}
