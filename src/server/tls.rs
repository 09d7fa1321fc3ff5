//! The server's side of TLS, for both ports.

use std::sync::Arc;

use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        self, RootCertStore, ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
        server::{ParsedCertificate, WebPkiClientVerifier, danger::ClientCertVerifier},
    },
};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};

use super::{
    Config, Error,
    connection::Port,
    watched::{FromFiles, Loaded, Watched},
};
use crate::raft;

pub(super) struct Tls {
    api: TlsAcceptor,
    http: TlsAcceptor,
    certificate: CertificateDer<'static>,
    /// The verifier for other nodes' certificates, and the settings for connecting to them.
    nodes: Option<(Arc<dyn ClientCertVerifier>, ClientTlsConfig)>,
}

impl Tls {
    pub fn watch(config: &Config) -> Result<Option<Arc<Watched<Self>>>, Error> {
        let (clients, nodes) = (config.tls_client_ca.as_ref(), config.tls_cluster_ca.as_ref());
        match (&config.tls_cert, &config.tls_key, clients.or(nodes)) {
            (None, None, None) => Ok(None),
            // The files are the certificate, its key, the authority of clients (or else of nodes), and the authority
            // of nodes.
            (Some(cert), Some(key), ca) => {
                let files = [cert, key].into_iter().chain(ca).chain(nodes);
                Watched::load(files.cloned().collect()).map(Some)
            }
            _ => Err(Error::Config("TLS needs both --tls-cert and --tls-key".into())),
        }
    }

    pub fn is_node(&self, chain: &[CertificateDer<'_>]) -> bool {
        self.nodes.as_ref().zip(chain.split_first()).is_some_and(|((nodes, _), (own, rest))| {
            nodes.verify_client_cert(own, rest, UnixTime::now()).is_ok()
        })
    }

    /// Whether the server's own certificate names `host`.
    pub fn is_valid_for(&self, host: &str) -> bool {
        let certificate = ParsedCertificate::try_from(&self.certificate).ok();
        let both = certificate.zip(ServerName::try_from(host).ok());
        both.is_some_and(|(own, name)| rustls::client::verify_server_name(&own, &name).is_ok())
    }

    pub fn dial(&self, address: &str) -> Result<Channel, String> {
        let tls = self.nodes.as_ref().map(|(_, tls)| tls.clone());
        Ok(raft::endpoint(address, tls)?.connect_lazy())
    }

    pub fn acceptor(&self, port: Port) -> &TlsAcceptor {
        match port {
            Port::Api => &self.api,
            Port::Http => &self.http,
        }
    }
}

impl FromFiles for Tls {
    const WHAT: &str = "the TLS files";

    fn from_files(files: &[Loaded], _: Option<&Self>) -> Result<Self, String> {
        let acceptor = |port| acceptor(&files[0], &files[1], &files[2..], port);
        let nodes = files.get(3).map(|ca| {
            let tls = ClientTlsConfig::new()
                .ca_certificate(Certificate::from_pem(&ca.bytes))
                .identity(Identity::from_pem(&files[0].bytes, &files[1].bytes));
            verifier(&files[3..], true).map(|verifier| (verifier, tls))
        });
        Ok(Self {
            api: acceptor(Port::Api)?,
            http: acceptor(Port::Http)?,
            certificate: certificates(&files[0])?.swap_remove(0),
            nodes: nodes.transpose()?,
        })
    }
}

#[allow(deprecated, reason = "it lacks post-quantum key exchange, but is what tonic is built with")]
pub(super) fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn acceptor(
    cert: &Loaded,
    key: &Loaded,
    authorities: &[Loaded],
    port: Port,
) -> Result<TlsAcceptor, String> {
    let provider = Arc::new(provider());
    // The handshake requires a certificate only on a single server's API port. Probes have none, and a cluster's
    // clients may have none, so elsewhere each call checks for itself.
    let verifier = verifier(authorities, port == Port::Api && authorities.len() == 1)?;
    let chain = certificates(cert)?;
    let private = PrivateKeyDer::from_pem_slice(&key.bytes)
        .map_err(|_| format!("{} holds no unencrypted private key in PEM", key.path.display()))?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|config| {
            config.with_client_cert_verifier(verifier).with_single_cert(chain, private)
        })
        .map_err(|cause| {
            format!(
                "{} is not a usable key for {}: {cause}",
                key.path.display(),
                cert.path.display()
            )
        })?;
    config.alpn_protocols = match port {
        Port::Api => vec![b"h2".to_vec(), b"http/1.1".to_vec()],
        Port::Http => vec![b"http/1.1".to_vec()],
    };
    Ok(Arc::new(config).into())
}

fn verifier(authorities: &[Loaded], required: bool) -> Result<Arc<dyn ClientCertVerifier>, String> {
    let Some(first) = authorities.first() else {
        return Ok(WebPkiClientVerifier::no_client_auth());
    };
    let mut roots = RootCertStore::empty();
    for ca in authorities {
        for root in certificates(ca)? {
            roots.add(root).map_err(|cause| format!("{}: {cause}", ca.path.display()))?;
        }
    }
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::new(provider()));
    let verifier = if required { verifier } else { verifier.allow_unauthenticated() };
    verifier.build().map_err(|cause| format!("{}: {cause}", first.path.display()))
}

fn certificates(file: &Loaded) -> Result<Vec<CertificateDer<'static>>, String> {
    CertificateDer::pem_slice_iter(&file.bytes)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|certificates| !certificates.is_empty())
        .ok_or_else(|| format!("{} holds no certificate in PEM", file.path.display()))
}
