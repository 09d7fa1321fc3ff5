//! The plainest calls, for tests that are about something else.

use keylane::proto::{
    self as pb, producer_service_client::ProducerServiceClient,
    worker_service_client::WorkerServiceClient,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::mpsc,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Status, Streaming, transport::Channel};

use super::within;

pub fn with_token<T>(message: T, token: Option<&str>) -> Request<T> {
    let mut request = Request::new(message);
    if let Some(token) = token {
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    request
}

/// A push of one event for each key.
pub fn push_of(queue: &str, keys: &[&str]) -> pb::PushRequest {
    let event = |&key: &&str| pb::Event {
        key: key.into(),
        payload: "payload".into(),
        ..Default::default()
    };
    pb::PushRequest {
        queue: queue.into(),
        events: keys.iter().map(event).collect(),
        ..Default::default()
    }
}

pub async fn push(channel: &Channel, queue: &str, keys: &[&str]) -> Result<(), Status> {
    ProducerServiceClient::new(channel.clone()).push(push_of(queue, keys)).await.map(drop)
}

/// Waits for one lease.
pub async fn pull(channel: &Channel, queue: &str, worker: &str) -> pb::Lease {
    let wait = Some(prost_types::Duration { seconds: 120, nanos: 0 });
    let request =
        pb::PullRequest { queue: queue.into(), worker: worker.into(), wait, ..Default::default() };
    let pulled = within("a lease", WorkerServiceClient::new(channel.clone()).pull(request)).await;
    pulled.unwrap().into_inner().leases.pop().expect("a lease")
}

/// A worker's stream, which stays open for as long as this is kept.
pub struct OpenWorker {
    pub responses: Streaming<pb::WorkResponse>,
    _requests: mpsc::UnboundedSender<pb::WorkRequest>,
}

impl OpenWorker {
    pub async fn greeted(channel: Channel, queue: &str, token: Option<&str>) -> Self {
        let (requests, stream) = mpsc::unbounded_channel();
        let hello =
            Some(pb::Hello { queue: queue.into(), worker: "open".into(), ..Default::default() });
        requests.send(pb::WorkRequest { hello, ..Default::default() }).unwrap();
        let request = with_token(UnboundedReceiverStream::new(stream), token);
        let mut responses =
            WorkerServiceClient::new(channel).work(request).await.unwrap().into_inner();
        within("the greeting", responses.message()).await.unwrap();
        Self { responses, _requests: requests }
    }

    /// Connects, and waits until it holds a lease.
    pub async fn with_lease(channel: Channel, queue: &str, token: Option<&str>) -> Self {
        let mut worker = Self::greeted(channel, queue, token).await;
        while within("a lease", worker.responses.message())
            .await
            .unwrap()
            .unwrap()
            .leases
            .is_empty()
        {}
        worker
    }

    pub async fn ended(mut self) {
        while let Ok(Some(_)) = within("the stream to end", self.responses.message()).await {}
    }
}

pub struct HttpResponse {
    pub status: u16,
    pub head: String,
    pub body: String,
}

/// `headers` are whole lines, without their ends.
pub async fn http_get(address: &str, path: &str, headers: &[&str]) -> HttpResponse {
    http_get_on(TcpStream::connect(address).await.unwrap(), path, headers).await
}

pub async fn http_get_on(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    path: &str,
    headers: &[&str],
) -> HttpResponse {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n{headers}\r\n").as_bytes()).await.unwrap();
    let mut response = String::new();
    within("an HTTP response", stream.read_to_string(&mut response)).await.unwrap();
    let (head, body) = response.split_once("\r\n\r\n").expect("an HTTP response");
    HttpResponse { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
}
