//! The server's side of TLS, for both ports.

use std::sync::Arc;

use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        self, RootCertStore, ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};

use super::{
    Config, Error,
    listener::Port,
    watched::{FromFiles, Loaded, Watched},
};

pub(super) struct Tls {
    grpc: TlsAcceptor,
    http: TlsAcceptor,
}

impl Tls {
    pub fn watch(config: &Config) -> Result<Option<Arc<Watched<Self>>>, Error> {
        match (&config.tls_cert, &config.tls_key, &config.tls_client_ca) {
            (None, None, None) => Ok(None),
            (Some(cert), Some(key), ca) => {
                Watched::load([cert, key].into_iter().chain(ca).cloned().collect()).map(Some)
            }
            _ => Err(Error::Config("TLS needs both --tls-cert and --tls-key".into())),
        }
    }

    pub fn acceptor(&self, port: Port) -> &TlsAcceptor {
        match port {
            Port::Grpc => &self.grpc,
            Port::Http => &self.http,
        }
    }
}

impl FromFiles for Tls {
    const WHAT: &str = "the TLS files";

    fn from_files(files: &[Loaded], _: Option<&Self>) -> Result<Self, String> {
        let acceptor = |port| acceptor(&files[0], &files[1], files.get(2), port);
        Ok(Self { grpc: acceptor(Port::Grpc)?, http: acceptor(Port::Http)? })
    }
}

#[allow(deprecated, reason = "it lacks post-quantum key exchange, but is what tonic is built with")]
pub(super) fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn acceptor(
    cert: &Loaded,
    key: &Loaded,
    client_ca: Option<&Loaded>,
    port: Port,
) -> Result<TlsAcceptor, String> {
    let provider = Arc::new(provider());
    let verifier = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(ca) => {
            let mut roots = RootCertStore::empty();
            for root in certificates(ca)? {
                roots.add(root).map_err(|cause| format!("{}: {cause}", ca.path.display()))?;
            }
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            // Probes have no certificate, so on the HTTP port each route asks for itself.
            let verifier = match port {
                Port::Grpc => verifier,
                Port::Http => verifier.allow_unauthenticated(),
            };
            verifier.build().map_err(|cause| format!("{}: {cause}", ca.path.display()))?
        }
    };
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
    config.alpn_protocols = vec![match port {
        Port::Grpc => b"h2".to_vec(),
        Port::Http => b"http/1.1".to_vec(),
    }];
    Ok(Arc::new(config).into())
}

fn certificates(file: &Loaded) -> Result<Vec<CertificateDer<'static>>, String> {
    CertificateDer::pem_slice_iter(&file.bytes)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|certificates| !certificates.is_empty())
        .ok_or_else(|| format!("{} holds no certificate in PEM", file.path.display()))
}
