//! The client's TLS settings.

use tonic::transport::{Certificate, ClientTlsConfig, Identity};

/// TLS settings for [`ClientBuilder::tls`](crate::ClientBuilder::tls).
#[derive(Clone, Default)]
pub struct Tls {
    ca: Option<Certificate>,
    config: ClientTlsConfig,
}

impl Tls {
    /// Trusts the system's root certificates, and presents no client certificate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Trusts the certificates in this PEM text instead of the system's.
    pub fn ca(self, pem: impl AsRef<[u8]>) -> Self {
        Self { ca: Some(Certificate::from_pem(pem)), ..self }
    }

    /// Presents this client certificate, for mutual TLS. Both arguments are PEM text.
    pub fn identity(self, certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self { config: self.config.identity(Identity::from_pem(certificate, key)), ..self }
    }

    /// The name to expect in the server's certificate, if it is not the address's host.
    pub fn domain(self, name: impl Into<String>) -> Self {
        Self { config: self.config.domain_name(name), ..self }
    }

    pub(super) fn into_config(self) -> ClientTlsConfig {
        match self.ca {
            Some(ca) => self.config.ca_certificate(ca),
            None => self.config.with_native_roots(),
        }
    }
}
