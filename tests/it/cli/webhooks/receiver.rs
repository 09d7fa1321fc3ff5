//! An HTTP server on loopback that records requests, and replies in ways that no real server would.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpListener,
    task::JoinSet,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
use tokio_util::task::AbortOnDropHandle;

use crate::{encryption::Authority, support::eventually};

#[derive(Clone, Debug)]
pub struct Request {
    /// Such as `POST /path HTTP/1.1`.
    pub line: String,
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn path(&self) -> &str {
        self.line.split(' ').nth(1).unwrap()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).unwrap_or_else(|| panic!("no {name} in {self:?}"))
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }
}

pub enum Reply {
    Raw(String),
    /// The first text, and then the second again and again.
    Endless(&'static str, &'static str),
    /// This text, and then nothing until the client closes the connection.
    Stall(&'static str),
    Close,
}

impl Reply {
    pub fn status(status: u16) -> Self {
        Self::with(status, "", "")
    }

    /// Each of `headers` ends with CRLF.
    pub fn with(status: u16, headers: &str, body: &str) -> Self {
        let length = body.len();
        Self::Raw(format!("HTTP/1.1 {status} X\r\n{headers}content-length: {length}\r\n\r\n{body}"))
    }
}

pub struct Receiver {
    pub port: u16,
    pub url: String,
    state: Arc<State>,
    _task: AbortOnDropHandle<()>,
}

struct State {
    reply: Box<dyn Fn(&Request) -> Reply + Send + Sync>,
    requests: Mutex<Vec<Request>>,
    accepted: AtomicUsize,
    closed: AtomicUsize,
}

impl Receiver {
    pub async fn accepting() -> Self {
        Self::start(|_| Reply::status(200)).await
    }

    pub async fn start(reply: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::listen(None, Box::new(reply)).await
    }

    /// Accepts every request over TLS, with a certificate that is valid for 127.0.0.1.
    pub async fn https(authority: &Authority) -> Self {
        let (certificate, key) = authority.issue();
        let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
        #[allow(deprecated, reason = "the server uses this provider too")]
        let builder = ServerConfig::builder_with_provider(ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let config = builder.with_no_client_auth().with_single_cert(chain, key);
        Self::listen(Some(Arc::new(config.unwrap()).into()), Box::new(|_| Reply::status(200))).await
    }

    async fn listen(
        tls: Option<TlsAcceptor>,
        reply: Box<dyn Fn(&Request) -> Reply + Send + Sync>,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let url = format!("{}://127.0.0.1:{port}", if tls.is_some() { "https" } else { "http" });
        let (requests, accepted, closed) = Default::default();
        let state = Arc::new(State { reply, requests, accepted, closed });
        let task = AbortOnDropHandle::new(tokio::spawn(accept(listener, tls, state.clone())));
        Self { port, url, state, _task: task }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.requests.lock().unwrap().clone()
    }

    /// Waits until there have been at least `count` requests.
    pub async fn wait_for(&self, count: usize) -> Vec<Request> {
        eventually("requests", async || Some(self.requests()).filter(|it| it.len() >= count)).await
    }

    /// How many connections it has accepted in all.
    pub fn connections(&self) -> usize {
        self.state.accepted.load(SeqCst)
    }

    pub fn open_connections(&self) -> usize {
        let closed = self.state.closed.load(SeqCst);
        self.connections() - closed
    }
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, state: Arc<State>) {
    let mut connections = JoinSet::new();
    loop {
        let (stream, _) = listener.accept().await.unwrap();
        state.accepted.fetch_add(1, SeqCst);
        let (tls, state) = (tls.clone(), state.clone());
        connections.spawn(async move {
            let served = async {
                match tls {
                    Some(tls) => serve(tls.accept(stream).await?, &state).await,
                    None => serve(stream, &state).await,
                }
            };
            // The client may break a connection at any point.
            let _ = served.await;
            state.closed.fetch_add(1, SeqCst);
        });
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, state: &State) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut lines = (&mut stream).lines();
        let Some(line) = lines.next_line().await? else { return Ok(()) };
        let mut headers = HashMap::new();
        while let Some(header) = lines.next_line().await?.filter(|it| !it.is_empty()) {
            let (name, value) = header.split_once(':').unwrap();
            assert!(headers.insert(name.to_owned(), value.trim().to_owned()).is_none(), "{name}");
        }
        let is_tunnel = line.starts_with("CONNECT ");
        let mut body =
            vec![0; if is_tunnel { 0 } else { headers["content-length"].parse().unwrap() }];
        stream.read_exact(&mut body).await?;
        let request = Request { line, headers, body };
        let reply = (state.reply)(&request);
        state.requests.lock().unwrap().push(request);
        match reply {
            Reply::Raw(text) => stream.write_all(text.as_bytes()).await?,
            Reply::Endless(start, part) => {
                stream.write_all(start.as_bytes()).await?;
                let part = part.repeat(100);
                loop {
                    stream.write_all(part.as_bytes()).await?;
                }
            }
            Reply::Stall(text) => {
                stream.write_all(text.as_bytes()).await?;
                return stream.read_to_end(&mut Vec::new()).await.map(drop);
            }
            Reply::Close => return Ok(()),
        }
        stream.flush().await?;
    }
}
