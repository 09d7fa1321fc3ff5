//! A bidirectional gRPC stream to one server, used by producers and workers.

use std::sync::Arc;

use http::uri::PathAndQuery;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use super::{Client, Error, connection::Connection};
use crate::codec::{Codec, Decode, Encode};

pub(super) struct BidiStream<Out, In> {
    client: Client,
    pub connection: Arc<Connection>,
    /// The protocol bounds this channel, by the producer's credit or the size of the worker's inbox.
    requests: mpsc::UnboundedSender<Out>,
    responses: Streaming<In>,
}

impl<Out: Encode + Send + Sync + 'static, In: Decode + Send + Sync + 'static> BidiStream<Out, In> {
    /// Opens a stream, sends `first`, and returns the stream with its first response.
    pub async fn open(
        client: Client,
        connection: Arc<Connection>,
        path: PathAndQuery,
        first: Option<Out>,
    ) -> Result<(Self, In), Error> {
        let (requests, outgoing) = mpsc::unbounded_channel();
        if let Some(first) = first {
            let _ = requests.send(first);
        }
        let open = async {
            let request = connection.request(UnboundedReceiverStream::new(outgoing));
            let mut grpc = connection.grpc().await?;
            let mut responses = grpc.streaming(request, path, Codec::default()).await?.into_inner();
            Ok((read(&mut responses).await?, responses))
        };
        let (first, responses) = client.await_response(&connection, open).await?;
        Ok((Self { client, connection, requests, responses }, first))
    }

    /// Does nothing if the stream has ended. `next` then returns the cause.
    pub fn send(&self, request: Out) {
        let _ = self.requests.send(request);
    }

    /// Ends the requests, and waits for the server to end its responses.
    pub async fn close(mut self) {
        drop(self.requests);
        while read(&mut self.responses).await.is_ok() {}
    }

    /// Returns the next response. A clean end of the stream is an error too. Cancel safe.
    pub async fn next(&mut self) -> Result<In, Error> {
        let response = read(&mut self.responses).await;
        response.map_err(|status| self.client.handle_status(&self.connection, &status))
    }
}

async fn read<T>(responses: &mut Streaming<T>) -> Result<T, Status> {
    responses.message().await?.ok_or_else(|| Status::unavailable("the stream has ended"))
}
