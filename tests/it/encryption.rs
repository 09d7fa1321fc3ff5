//! TLS and mutual TLS, on both ports, with certificates that change while the server runs.

use std::{fs, sync::Arc};

use keylane::{
    Client, Tls,
    server::{Config, Http, Server},
};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use crate::support::{Embedded, calls::http_get_on, eventually};

pub struct Authority(pub CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A certificate for 127.0.0.1 and queue.example, and its key, in PEM.
    pub fn issue(&self) -> (String, String) {
        let (key, params) = (
            KeyPair::generate().unwrap(),
            CertificateParams::new(["127.0.0.1".into(), "queue.example".into()]),
        );
        (params.unwrap().signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    /// Writes a server's files into `directory`.
    fn equip(&self, directory: &TempDir) {
        let (cert, key) = self.issue();
        for (name, pem) in [("cert.pem", cert), ("key.pem", key), ("ca.pem", self.0.pem())] {
            fs::write(directory.path().join(name), pem).unwrap();
        }
    }

    fn trusted(&self) -> Tls {
        Tls::new().ca(self.0.pem())
    }

    async fn https_status(
        &self,
        address: &str,
        path: &str,
        identity: Option<(String, String)>,
    ) -> u16 {
        self.https_status_as("127.0.0.1", address, path, identity).await
    }

    async fn https_status_as(
        &self,
        host: &str,
        address: &str,
        path: &str,
        identity: Option<(String, String)>,
    ) -> u16 {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        #[allow(deprecated, reason = "only one provider is built")]
        let config = ClientConfig::builder().with_root_certificates(roots);
        let config = match identity {
            None => config.with_no_client_auth(),
            Some((cert, key)) => {
                let chain = vec![CertificateDer::from_pem_slice(cert.as_bytes()).unwrap()];
                config
                    .with_client_auth_cert(
                        chain,
                        PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap(),
                    )
                    .unwrap()
            }
        };
        let socket = TcpStream::connect(address).await.unwrap();
        let stream = TlsConnector::from(Arc::new(config))
            .connect("127.0.0.1".try_into().unwrap(), socket)
            .await;
        http_get_on(stream.unwrap(), path, &[&format!("host: {host}")]).await.status
    }
}

fn use_files(config: &mut Config, directory: &TempDir) {
    config.tls_cert = Some(directory.path().join("cert.pem"));
    config.tls_key = Some(directory.path().join("key.pem"));
    config.http = Http::Auto;
}

async fn is_served(server: &Embedded, tls: Option<Tls>) -> bool {
    let client =
        tls.into_iter().fold(Client::builder(server.address()), |client, tls| client.tls(tls));
    client.connect_lazy().unwrap().admin().queues().all().await.is_ok()
}

#[tokio::test]
async fn new_certificate_is_served_without_a_restart() {
    let (old, new, files) = (Authority::new("old"), Authority::new("new"), TempDir::new().unwrap());
    old.equip(&files);
    let server = Embedded::start_with(|config| use_files(config, &files)).await;
    let _stalled_handshake = TcpStream::connect(server.address()).await.unwrap();
    assert!(!is_served(&server, None).await && !is_served(&server, Some(new.trusted())).await);
    let connected = Client::builder(server.address()).tls(old.trusted()).connect().await.unwrap();
    assert_eq!(old.https_status(&server.http_address(), "/metrics", None).await, 200);

    new.equip(&files);
    eventually("the new certificate", async || {
        is_served(&server, Some(new.trusted())).await.then_some(())
    })
    .await;
    assert!(!is_served(&server, Some(old.trusted())).await);
    assert_eq!(new.https_status(&server.http_address(), "/metrics", None).await, 200);
    connected.admin().create_queue("q", &[]).await.unwrap();
}

#[tokio::test]
async fn mutual_tls_admits_only_the_authoritys_clients() {
    let (ours, theirs, files) =
        (Authority::new("ours"), Authority::new("theirs"), TempDir::new().unwrap());
    ours.equip(&files);
    let server = Embedded::start_with(|config| {
        use_files(config, &files);
        config.tls_client_ca = Some(files.path().join("ca.pem"));
    })
    .await;
    let showing = |(cert, key): (String, String)| Some(ours.trusted().identity(cert, key));
    assert!(is_served(&server, showing(ours.issue())).await);
    assert!(!is_served(&server, showing(theirs.issue())).await);
    assert!(!is_served(&server, Some(ours.trusted())).await);

    let http = server.http_address();
    assert_eq!(ours.https_status(&http, "/metrics", Some(ours.issue())).await, 200);
    for (host, status) in [("queue.example", 200), ("site.example", 403)] {
        assert_eq!(ours.https_status_as(host, &http, "/", Some(ours.issue())).await, status);
    }
    assert_eq!(ours.https_status(&http, "/metrics", None).await, 401);
    assert_eq!(ours.https_status(&http, "/readyz", None).await, 200);
}

#[tokio::test]
async fn unusable_tls_files_are_named() {
    let (authority, files) = (Authority::new("ours"), TempDir::new().unwrap());
    for (name, text, expected) in [
        ("key.pem", authority.issue().1, "key.pem is not a usable key for"),
        ("key.pem", authority.issue().0, "key.pem holds no unencrypted private key"),
        ("cert.pem", String::new(), "cert.pem holds no certificate"),
    ] {
        authority.equip(&files);
        fs::write(files.path().join(name), text).unwrap();
        let mut config = Config::new(files.path().join("data"));
        config.listen = "127.0.0.1:0".into();
        use_files(&mut config, &files);
        let error = Server::start(config).await.err().expect("a refusal").to_string();
        assert!(error.contains(expected), "{error}");
    }
}
