//! TLS to PostgreSQL, with libpq's meaning of `sslmode`, `sslrootcert`, `sslcert` and `sslkey`.
//!
//! One default differs. Without an `sslmode`, a server on another machine must pass `verify-full`.

use std::{path::Path, sync::Arc};

use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::{
    self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

use super::{Error, parameters::Parameters};

/// What is checked of the server's certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Check {
    Nothing,
    Issuer,
    IssuerAndName,
}

pub(super) fn configure(server: &Parameters) -> Result<(SslMode, MakeRustlsConnect), Error> {
    let (mode, check) = policy(server)?;
    let certificates = match (check, server.file("sslrootcert", ".postgresql/root.crt")) {
        (Check::Nothing, _) => Vec::new(),
        (_, Some(path)) if path != Path::new("system") => read_certificates(&path)?,
        _ => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.iter().cloned());
    #[allow(deprecated, reason = "only one provider is built")]
    let builder = ClientConfig::builder();
    let algorithms = builder.crypto_provider().signature_verification_algorithms;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(Verifier {
        check,
        certificates,
        roots,
        algorithms,
    }));
    let identity = server.file("sslcert", ".postgresql/postgresql.crt");
    let mut config = match identity.filter(|_| mode != SslMode::Disable) {
        None => builder.with_no_client_auth(),
        Some(certificate) => {
            let path = server.file("sslkey", ".postgresql/postgresql.key");
            let path = path.ok_or_else(|| Error::Setting("sslcert needs an sslkey".into()))?;
            let key = PrivateKeyDer::from_pem_file(&path).map_err(|it| unusable(&path, it))?;
            let chain = read_certificates(&certificate)?;
            builder.with_client_auth_cert(chain, key).map_err(|it| unusable(&path, it))?
        }
    };
    config.alpn_protocols = vec![b"postgresql".into()];
    Ok((mode, MakeRustlsConnect::new(config)))
}

fn policy(server: &Parameters) -> Result<(SslMode, Check), Error> {
    let root = server.file("sslrootcert", ".postgresql/root.crt");
    let is_system = server.get("sslrootcert") == Some("system");
    let is_relaxed = server.is_local() && server.get("sslrootcert").is_none();
    let default = if is_relaxed { "prefer" } else { "verify-full" };
    let issuer = if root.is_some() { Check::Issuer } else { Check::Nothing };
    let invalid = |message: &str| Err(Error::Setting(message.into()));
    match server.get("sslmode").unwrap_or(default) {
        _ if server.is_unix_socket() => Ok((SslMode::Disable, Check::Nothing)),
        "disable" => Ok((SslMode::Disable, Check::Nothing)),
        "verify-full" => Ok((SslMode::Require, Check::IssuerAndName)),
        // Anyone can get a certificate from a public authority, so only the name proves something.
        _ if is_system => invalid("sslrootcert=system needs sslmode=verify-full"),
        "allow" | "prefer" => Ok((SslMode::Prefer, Check::Nothing)),
        "verify-ca" if root.is_none() => invalid("sslmode=verify-ca needs an sslrootcert"),
        "require" | "verify-ca" => Ok((SslMode::Require, issuer)),
        _ => invalid("sslmode must be disable, allow, prefer, require, verify-ca or verify-full"),
    }
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(all) if all.is_empty() => Err(unusable(path, "it has no PEM certificate")),
        read => read.map_err(|error| unusable(path, error)),
    }
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::Setting(format!("cannot use {path:?} for TLS: {cause}"))
}

#[derive(Debug)]
struct Verifier {
    check: Check,
    /// The certificates behind `roots`. A self-signed server presents one of these itself.
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.check != Check::Nothing && !self.certificates.contains(certificate) {
            let (parsed, all) = (ParsedCertificate::try_from(certificate)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                all,
            )?;
        }
        if self.check == Check::IssuerAndName {
            verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_only_a_server_on_this_machine_goes_unverified() {
        let of = |text| policy(&Parameters::new(text, |_| None).unwrap()).unwrap();
        for remote in ["host=db", "host=10.0.0.1", "host=localhost hostaddr=10.0.0.1"] {
            assert_eq!(of(remote), (SslMode::Require, Check::IssuerAndName), "{remote}");
        }
        assert_eq!(of("host=127.0.0.1"), (SslMode::Prefer, Check::Nothing));
        assert_eq!(of("host=/run/postgresql"), (SslMode::Disable, Check::Nothing));
    }
}
