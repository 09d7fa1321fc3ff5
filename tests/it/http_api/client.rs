//! An HTTP client with one connection, so that a test fails if the server closes it.

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, Request, Version};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use crate::support::within;

pub const VERSIONS: [Version; 2] = [Version::HTTP_11, Version::HTTP_2];
pub const JSON: (&str, &str) = ("content-type", "application/json");
pub const PROTOBUF: (&str, &str) = ("content-type", "application/proto");

pub struct Http {
    sender: Sender,
    /// The name that requests are addressed to.
    pub host: String,
}

enum Sender {
    One(http1::SendRequest<Body>),
    Two(http2::SendRequest<Body>),
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Http {
    pub async fn connect(address: &str) -> Self {
        Self::connect_as(Version::HTTP_11, address).await
    }

    pub async fn connect_as(version: Version, address: &str) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self::over(socket, version, address).await
    }

    pub async fn over(
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        version: Version,
        host: &str,
    ) -> Self {
        let socket = TokioIo::new(socket);
        let sender = if version == Version::HTTP_2 {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), socket).await.unwrap();
            tokio::spawn(connection);
            Sender::Two(sender)
        } else {
            let (sender, connection) = http1::handshake(socket).await.unwrap();
            tokio::spawn(connection);
            Sender::One(sender)
        };
        Self { sender, host: host.into() }
    }

    pub async fn send(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Body>,
    ) -> Reply {
        let mut request = Request::builder().method(method);
        for &(name, value) in headers {
            request = request.header(HeaderName::try_from(name).unwrap(), value);
        }
        let response = async {
            match &mut self.sender {
                Sender::One(sender) => {
                    let request = request.uri(path).header("host", &self.host);
                    sender.ready().await?;
                    sender.send_request(request.body(body.into()).unwrap()).await
                }
                Sender::Two(sender) => {
                    let request = request.uri(format!("http://{}{path}", self.host));
                    sender.send_request(request.body(body.into()).unwrap()).await
                }
            }
        };
        let (head, body) = within("a response", response).await.unwrap().into_parts();
        let body = within("its body", axum::body::to_bytes(Body::new(body), usize::MAX)).await;
        Reply { status: head.status.as_u16(), headers: head.headers, body: body.unwrap() }
    }

    pub async fn post(&mut self, path: &str, json: impl ToString) -> Reply {
        self.send("POST", path, &[JSON], json.to_string()).await
    }

    /// A call that must succeed.
    pub async fn call(&mut self, path: &str, json: impl ToString) -> Value {
        self.post(path, json).await.ok()
    }
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.headers["content-type"], "application/json", "{self:?}");
        serde_json::from_slice(&self.body).unwrap()
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{self:?}");
        self.json()
    }

    /// Asserts that it is an error with this status, whose message contains `words`.
    #[track_caller]
    pub fn refused(&self, status: u16, words: &str) -> Value {
        let error = self.json();
        let message = error["message"].as_str().unwrap_or_default();
        assert!(self.status == status && message.contains(words), "not {status} {words}: {self:?}");
        error
    }
}
