//! Only a cluster's own nodes may replicate.

use std::{fs, path::Path};

use keylane::{Client, Event, Tls, admin::Role};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tonic::{
    Code,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity},
};

use super::harness::{QUEUE, TestCluster};
use crate::support::internal::{self as pb, replication_service_client::ReplicationServiceClient};
use crate::{
    encryption::Authority,
    support::{Process, calls::with_token, eventually},
};

const TOKEN: &str = "may do everything";

fn write(directory: &Path, name: &str, text: &str) -> String {
    fs::write(directory.join(name), text).unwrap();
    directory.join(name).to_str().unwrap().into()
}

fn tokens(directory: &Path) -> String {
    let hash: String = Sha256::digest(TOKEN).iter().map(|byte| format!("{byte:02x}")).collect();
    write(directory, "tokens", &format!("[[token]]\nname = 'a'\nsha256 = '{hash}'\nadmin = ['*']"))
}

#[tokio::test]
async fn nodes_know_each_other_by_certificate_and_no_client_passes_for_one() {
    let files = TempDir::new().unwrap();
    let (nodes, clients) = (Authority::new("nodes"), Authority::new("clients"));
    let (cert, key) = nodes.issue();
    let file = |name, text: &str| format!("--tls-{name}={}", write(files.path(), name, text));
    let flags = [
        file("cert", &cert),
        file("key", &key),
        file("cluster-ca", &nodes.0.pem()),
        file("client-ca", &clients.0.pem()),
        format!("--tokens={}", tokens(files.path())),
    ];
    let mut cluster = TestCluster::reserve(3).await;
    for node in 0..3 {
        cluster.seed(node, 0..3, &flags.each_ref().map(String::as_str));
        cluster.restart(node).await;
    }

    let client = clients.issue();
    let connect = |address, tls| Client::builder(address).tls(tls).token(TOKEN).connect_lazy();
    let trusting = || Tls::new().ca(nodes.0.pem());
    for address in &cluster.addresses {
        let certified = connect(address, trusting().identity(&client.0, &client.1)).unwrap();
        eventually("a leader", async || {
            let members = certified.admin().cluster().await.ok()?.members;
            members.iter().any(|member| member.role() == Role::Leader).then_some(())
        })
        .await;
        let producer = certified.producer(QUEUE).build();
        producer.send(Event::new("k", "through any node")).await.unwrap().await.unwrap();
        // A call that a node forwards does not gain the rights of that node's certificate.
        let refusal = connect(address, trusting()).unwrap().admin().queue(QUEUE).await.unwrap_err();
        assert!(refusal.to_string().contains("needs a client certificate"), "{refusal}");
    }

    let refused = Err(Code::Unauthenticated);
    for (identity, expected) in
        [(None, refused), (Some(client), refused), (Some(nodes.issue()), Ok(()))]
    {
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(nodes.0.pem()));
        let tls =
            identity.into_iter().fold(tls, |tls, it| tls.identity(Identity::from_pem(it.0, it.1)));
        let endpoint = Endpoint::from_shared(format!("https://{}", cluster.addresses[0])).unwrap();
        let mut service =
            ReplicationServiceClient::new(endpoint.tls_config(tls).unwrap().connect_lazy());
        let answer = service.hello(with_token(pb::HelloRequest::default(), Some(TOKEN))).await;
        assert_eq!(answer.map(drop).map_err(|status| status.code()), expected);
    }
}

#[tokio::test]
async fn token_gives_no_right_to_replicate_without_tls_either() {
    let files = TempDir::new().unwrap();
    let server = Process::start_with(&["--tokens", &tokens(files.path())]).await;
    let mut service = ReplicationServiceClient::new(server.channel().await);
    let refusal =
        service.hello(with_token(pb::HelloRequest::default(), Some(TOKEN))).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Unauthenticated);
}

#[tokio::test]
async fn requests_for_another_node_or_cluster_are_refused() {
    let server = Process::start().await;
    let mut service = ReplicationServiceClient::new(server.channel().await);
    let pb::HelloResponse { node, cluster: id, .. } =
        service.hello(pb::HelloRequest::default()).await.unwrap().into_inner();
    let vote = Some(pb::Vote { term: 99, node: 1, won: true });
    for (node, id) in [(node ^ 1, id), (node, id ^ 1), (node, 0)] {
        let recipient = Some(pb::Recipient { node, cluster: id, shard: 0 });
        let elect = service.elect(pb::ElectRequest { recipient, vote, ..Default::default() }).await;
        assert_eq!(elect.unwrap_err().code(), Code::FailedPrecondition);
        let append =
            tokio_stream::once(pb::AppendRequest { recipient, vote, ..Default::default() });
        let answer = service.append(append).await.unwrap().into_inner().message().await;
        assert_eq!(answer.unwrap_err().code(), Code::FailedPrecondition);
    }
    let admin = Client::connect(server.address()).await.unwrap().admin();
    assert_eq!(admin.cluster().await.unwrap().term, 1);
}
