//! Opens HTTP/1.1 connections to receivers.
//!
//! This is the only code that connects. It connects to the very addresses that the policy has
//! checked, with no second lookup. A proxy is given those addresses, and not the name.

use std::{net::IpAddr, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use http_body_util::Full;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use keylane_core::limits::WEBHOOK_RESPONSE_BYTES;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::sleep,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::ring,
        pki_types::{CertificateDer, ServerName, pem::PemObject},
    },
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    address::AddressPolicy,
    endpoint::{Host, Origin},
    proxy::Proxy,
    resolver::Resolver,
};

/// How long an address may stay silent before the next is tried as well, as RFC 8305 recommends.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);

pub struct Connector {
    policy: AddressPolicy,
    proxy: Option<Proxy>,
    resolver: Resolver,
    tls: TlsConnector,
}

/// An open connection. Dropping it closes the socket.
pub struct Connection {
    pub sender: SendRequest<Full<Bytes>>,
    _task: AbortOnDropHandle<hyper::Result<()>>,
}

impl Connector {
    /// Trusts the certificate authorities in the file `ca`, or else the system's.
    pub fn new(policy: AddressPolicy, proxy: Option<Proxy>, ca: Option<&Path>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        match ca {
            Some(path) => add_roots(&mut roots, path)
                .with_context(|| format!("cannot use --url-ca {}", path.display()))?,
            None => {
                _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs)
            }
        }
        #[allow(deprecated, reason = "the server uses this provider too")]
        let config = ClientConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { policy, proxy, resolver: Resolver::system(), tls: Arc::new(config).into() })
    }

    pub async fn connect(&self, origin: &Origin) -> Result<Connection> {
        let stream = self.open_stream(origin).await?;
        stream.set_nodelay(true)?;
        if !origin.is_https {
            return start_http(stream).await;
        }
        let name = match &origin.host {
            Host::Address(address) => ServerName::from(*address),
            Host::Name(name) => ServerName::try_from(name.clone())?,
        };
        start_http(self.tls.connect(name, stream).await.context("TLS failed")?).await
    }

    async fn open_stream(&self, &Origin { ref host, port, .. }: &Origin) -> Result<TcpStream> {
        // There is no address to check, and a network behind a proxy may have no DNS for public names.
        if let (Some(proxy), AddressPolicy::Any) = (&self.proxy, &self.policy) {
            return proxy.connect(host, port).await;
        }
        let addresses = match host {
            Host::Address(address) => vec![*address],
            Host::Name(name) => self.resolver.resolve(name).await?,
        };
        let connect = |address| async move {
            match &self.proxy {
                Some(proxy) => proxy.connect(&Host::Address(address), port).await,
                None => TcpStream::connect((address, port)).await.context("cannot connect"),
            }
        };
        connect_to_any(&self.policy.select(&addresses)?, connect).await
    }
}

fn add_roots(roots: &mut RootCertStore, path: &Path) -> Result<()> {
    for certificate in CertificateDer::pem_file_iter(path)? {
        roots.add(certificate?)?;
    }
    ensure!(!roots.is_empty(), "it has no certificate in PEM format");
    Ok(())
}

/// Returns the first connection that succeeds, or the last error.
async fn connect_to_any<F>(addresses: &[IpAddr], connect: impl Fn(IpAddr) -> F) -> Result<TcpStream>
where
    F: Future<Output = Result<TcpStream>>,
{
    let mut attempts = FuturesUnordered::new();
    let mut error = anyhow!("the host has no address");
    for &address in addresses {
        attempts.push(connect(address));
        tokio::select! {
            Some(result) = attempts.next() => match result {
                Ok(stream) => return Ok(stream),
                Err(failed) => error = failed,
            },
            () = sleep(NEXT_ADDRESS_DELAY) => {}
        }
    }
    while let Some(result) = attempts.next().await {
        match result {
            Ok(stream) => return Ok(stream),
            Err(failed) => error = failed,
        }
    }
    Err(error)
}

async fn start_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<Connection> {
    let (sender, connection) = http1::Builder::new()
        .max_buf_size(WEBHOOK_RESPONSE_BYTES)
        .handshake(TokioIo::new(stream))
        .await?;
    Ok(Connection { sender, _task: AbortOnDropHandle::new(tokio::spawn(connection)) })
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpSocket;

    use super::*;

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn the_next_address_is_tried_when_one_refuses() {
        let (closed, open) = (TcpSocket::new_v4().unwrap(), TcpSocket::new_v4().unwrap());
        closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let port = closed.local_addr().unwrap().port();
        open.bind(([127, 0, 0, 2], port).into()).unwrap();
        let listener = open.listen(1).unwrap();
        let addresses = [[127, 0, 0, 1].into(), [127, 0, 0, 2].into()];
        let connect = |address| async move { Ok(TcpStream::connect((address, port)).await?) };
        let stream = connect_to_any(&addresses, connect).await.unwrap();
        assert_eq!(stream.peer_addr().unwrap(), listener.local_addr().unwrap());
        assert!(connect_to_any(&addresses[..1], connect).await.is_err());
    }
}
