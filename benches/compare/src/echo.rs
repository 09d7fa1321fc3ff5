//! What the machine can do with many connections that each send a small message and wait for it to
//! come back. No queue that confirms single events over the same transport can be faster.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;
use tonic::body::Body;
use tonic::codegen::http;
use tonic::transport::{Endpoint, Server, server::TcpIncoming};
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::crowd::CONNECTIONS;

const MESSAGE: [u8; 200] = [1; 200];

/// Round trips a second over bare TCP.
pub async fn tcp_rate(span: Duration) -> Result<f64> {
    let (address, _server) = serve(|listener| async move {
        loop {
            let (mut socket, _) = listener.accept().await?;
            socket.set_nodelay(true)?;
            tokio::spawn(async move {
                let mut message = MESSAGE;
                while socket.read_exact(&mut message).await.is_ok() {
                    let _ = socket.write_all(&message).await;
                }
            });
        }
    })?;
    let mut sockets = Vec::new();
    for _ in 0..CONNECTIONS {
        let mut socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        tcp_round_trip(&mut socket).await?;
        sockets.push(socket);
    }
    rate(sockets, span, |mut socket, end| async move {
        let mut trips = 0;
        while Instant::now() < end {
            tcp_round_trip(&mut socket).await?;
            trips += 1;
        }
        Ok((trips, socket))
    })
    .await
}

async fn tcp_round_trip(socket: &mut TcpStream) -> Result<()> {
    socket.write_all(&MESSAGE).await?;
    socket.read_exact(&mut [0; MESSAGE.len()]).await?;
    Ok(())
}

/// Round trips a second over one gRPC stream on each connection.
pub async fn grpc_rate(span: Duration) -> Result<f64> {
    let codec = ProstCodec::<Bytes, Bytes>::default;
    let (address, _server) = serve(move |listener| async move {
        let echo = |request: Request<Streaming<Bytes>>| async {
            Ok::<_, Status>(Response::new(request.into_inner()))
        };
        let service = tower::service_fn(move |request: http::Request<Body>| async move {
            let mut grpc = tonic::server::Grpc::new(codec());
            Ok::<_, Infallible>(grpc.streaming(tower::service_fn(echo), request).await)
        });
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        Ok(Server::builder().serve_with_incoming(service, incoming).await?)
    })?;
    let (endpoint, mut streams) = (Endpoint::from_shared(format!("http://{address}"))?, Vec::new());
    for _ in 0..CONNECTIONS {
        let mut client = tonic::client::Grpc::new(endpoint.connect().await?);
        client.ready().await?;
        let (sender, messages) = mpsc::channel(1);
        let request = Request::new(ReceiverStream::new(messages));
        let replies = client.streaming(request, "/probe/Echo".parse()?, codec()).await?;
        streams.push((sender, replies.into_inner(), client));
    }
    rate(streams, span, |(sender, mut replies, client), end| async move {
        let mut trips = 0;
        while Instant::now() < end {
            sender.send(Bytes::from_static(&MESSAGE)).await?;
            replies.message().await?.context("the stream ended")?;
            trips += 1;
        }
        Ok((trips, (sender, replies, client)))
    })
    .await
}

/// Runs a server on threads of its own, as if it were another process, until the sender is dropped.
fn serve<F: Future<Output = Result<()>>>(
    server: impl FnOnce(TcpListener) -> F + Send + 'static,
) -> Result<(SocketAddr, oneshot::Sender<()>)> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    let (address, (stop, stopped)) = (listener.local_addr()?, oneshot::channel());
    std::thread::spawn(move || {
        Runtime::new()?.block_on(async {
            tokio::select! {
                ended = server(TcpListener::from_std(listener)?) => ended,
                _ = stopped => Ok(()),
            }
        })
    });
    Ok((address, stop))
}

/// `run` returns its connection, so that closing it is not timed.
async fn rate<C, F>(
    connections: Vec<C>,
    span: Duration,
    run: impl Fn(C, Instant) -> F,
) -> Result<f64>
where
    C: Send + 'static,
    F: Future<Output = Result<(u64, C)>> + Send + 'static,
{
    let began = Instant::now();
    let tasks: JoinSet<_> = connections.into_iter().map(|it| run(it, began + span)).collect();
    let (results, took) = (tasks.join_all().await, began.elapsed());
    let trips: Result<u64> = results.into_iter().map(|result| Ok(result?.0)).sum();
    Ok(trips? as f64 / took.as_secs_f64())
}
