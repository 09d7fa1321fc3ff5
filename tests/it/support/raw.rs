//! gRPC calls made of bytes, for requests that no generated client would send, and replies that are never read.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use prost::encoding::{WireType, encode_key, encode_varint};
use tonic::{Status, body::Body, transport::Channel};
use tower::ServiceExt;

/// A field that holds text or a message.
pub fn field(number: u32, value: impl AsRef<[u8]>) -> Vec<u8> {
    let mut field = Vec::new();
    encode_key(number, WireType::LengthDelimited, &mut field);
    encode_varint(value.as_ref().len() as u64, &mut field);
    field.extend(value.as_ref());
    field
}

/// A message with gRPC's prefix.
pub fn framed(message: impl AsRef<[u8]>) -> Bytes {
    let message = message.as_ref();
    [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat().into()
}

/// Returns once the reply's headers have come. `method` is without `/keylane.`.
pub async fn open(
    channel: &Channel,
    method: &str,
    chunks: impl Stream<Item = Bytes> + Send + 'static,
) -> Result<http::Response<Body>, tonic::transport::Error> {
    let body = axum::body::Body::from_stream(chunks.map(Ok::<_, Infallible>));
    let request = http::Request::post(format!("/keylane.{method}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers");
    channel.clone().oneshot(request.body(Body::new(body)).unwrap()).await
}

/// Reads a reply to its end.
pub async fn status_of(reply: http::Response<Body>) -> Status {
    let (head, mut body) = reply.into_parts();
    let mut headers = head.headers;
    while let Some(Ok(frame)) =
        std::future::poll_fn(|cx| http_body::Body::poll_frame(std::pin::Pin::new(&mut body), cx))
            .await
    {
        headers.extend(frame.into_trailers().unwrap_or_default());
    }
    Status::from_header_map(&headers).unwrap_or_else(|| Status::unknown("the call broke"))
}

/// Sends one message, and says how the call ended.
pub async fn call(channel: &Channel, method: &str, message: impl AsRef<[u8]>) -> Status {
    status_of(open(channel, method, stream::iter([framed(message)])).await.unwrap()).await
}

/// A connection whose windows are so small that what is not read stays in the server.
pub async fn narrow_channel(url: String) -> Channel {
    let endpoint = Channel::from_shared(url).unwrap().initial_stream_window_size(1024);
    endpoint.connect().await.unwrap()
}
