//! Tokens: nobody gets further than their rights allow, on any method or route.

use std::{fs, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use keylane::{
    Client,
    proto::{self as pb, producer_service_client::ProducerServiceClient},
    server::Http,
};
use prost::Message;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use tonic::{Code, transport::Channel};

use crate::{
    serving::refused_start,
    support::{
        Embedded, Process,
        calls::{OpenWorker, http_get, push_of, with_token},
        eventually, keylane,
    },
};

pub const RIGHTS: [&str; 4] = ["push", "work", "read", "admin"];

/// An entry of the tokens file, for a token whose text is its name.
fn entry(name: &str, right: &str, pattern: &str) -> String {
    let hash: String = Sha256::digest(name).iter().map(|byte| format!("{byte:02x}")).collect();
    format!("[[token]]\nname = {name:?}\nsha256 = {hash:?}\n{right} = [{pattern:?}]\n")
}

/// Has the tokens `root`, `RIGHT` for queues `mine*`, and `RIGHT-elsewhere` for the queue `other`.
pub async fn guarded_server() -> (Embedded, NamedTempFile) {
    let mut text = entry("root", "admin", "*");
    for right in RIGHTS {
        text +=
            &(entry(right, right, "mine*") + &entry(&format!("{right}-elsewhere"), right, "other"));
    }
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let server = Embedded::start_with(|config| {
        (config.tokens, config.http) = (Some(file.path().into()), Http::Auto);
    });
    (server.await, file)
}

async fn admin(server: &Embedded, token: &str) -> keylane::Admin {
    Client::builder(server.address()).token(token).connect().await.unwrap().admin()
}

async fn push_as(channel: &Channel, token: &str) -> Code {
    let request = with_token(push_of("mine", &["a"]), Some(token));
    ProducerServiceClient::new(channel.clone())
        .push(request)
        .await
        .map_or_else(|e| e.code(), |_| Code::Ok)
}

/// Any request, with only its first field set.
#[derive(Clone, Message)]
pub struct Probe {
    #[prost(bytes = "vec", tag = "1")]
    first: Vec<u8>,
}

pub struct Rpc {
    pub service: String,
    pub method: String,
    /// Names the queue `mine`, if the request has a place for a queue.
    pub probe: Probe,
}

pub fn rpcs() -> Vec<Rpc> {
    let files = prost_types::FileDescriptorSet::decode(pb::DESCRIPTORS).unwrap().file;
    let mut rpcs = Vec::new();
    for file in &files {
        for (service, method) in
            file.service.iter().flat_map(|s| s.method.iter().map(move |m| (s, m)))
        {
            let name = method.input_type().rsplit('.').next().unwrap();
            let input = file.message_type.iter().find(|message| message.name() == name).unwrap();
            let first = match input.field.iter().find(|field| field.number() == 1).map(|f| f.name())
            {
                Some("queue") => b"mine".to_vec(),
                Some("hello") => Probe { first: b"mine".to_vec() }.encode_to_vec(),
                _ => Vec::new(),
            };
            let service = format!("{}.{}", file.package(), service.name());
            rpcs.push(Rpc { service, method: method.name().into(), probe: Probe { first } });
        }
    }
    rpcs
}

impl Rpc {
    /// The rights on its queue that should open it. None, if it is for the whole server.
    pub fn opened_by(&self) -> &[&str] {
        let reads = ["Get", "List", "Peek"].iter().any(|verb| self.method.starts_with(verb));
        match (self.service.trim_start_matches("keylane.v1."), &*self.method) {
            (_, "GetCluster" | "LocateQueue") => &RIGHTS,
            (_, "ListQueues") => &["read", "admin"],
            _ if self.probe.first.is_empty() => &[],
            ("ProducerService", _) => &["push", "admin"],
            ("WorkerService", _) => &["work", "admin"],
            (_, "GetQueue") => &["read", "work", "admin"],
            (_, "ListSources") => &["read", "push", "admin"],
            _ if reads => &["read", "admin"],
            _ => &["admin"],
        }
    }

    /// The code that it ends with. On the wire, every call is a stream.
    async fn call(&self, channel: &Channel, token: Option<&str>) -> Code {
        let mut grpc = tonic::client::Grpc::new(channel.clone());
        grpc.ready().await.unwrap();
        let path = format!("/{}/{}", self.service, self.method).parse().unwrap();
        let request = with_token(tokio_stream::once(self.probe.clone()), token);
        let ended = async {
            let codec = tonic_prost::ProstCodec::<Probe, ()>::default();
            let mut responses = grpc.streaming(request, path, codec).await?.into_inner();
            while responses.message().await?.is_some() {}
            Ok(())
        };
        ended.await.map_or_else(|status: tonic::Status| status.code(), |()| Code::Ok)
    }
}

#[tokio::test]
async fn every_rpc_needs_its_right_on_its_queue() {
    let (server, _file) = guarded_server().await;
    let channel = server.channel().await;
    let rpcs = rpcs();
    assert!(rpcs.len() > 35);
    for rpc in rpcs {
        let name = format!("{}/{}", rpc.service, rpc.method);
        for token in [None, Some("wrong"), Some("")] {
            assert_eq!(
                rpc.call(&channel, token).await,
                Code::Unauthenticated,
                "{name} with {token:?}"
            );
        }
        for right in RIGHTS {
            let (code, opens) =
                (rpc.call(&channel, Some(right)).await, rpc.opened_by().contains(&right));
            assert_eq!(code == Code::PermissionDenied, !opens, "{name} with {right}: {code:?}");
            assert!(
                ![Code::Unauthenticated, Code::Unimplemented].contains(&code),
                "{name}: {code:?}"
            );
            // That list is open to every reader, and shows each only their own. Every client
            // asks for the cluster, to find its leader.
            if !["ListQueues", "GetCluster"].contains(&&*rpc.method) {
                let code = rpc.call(&channel, Some(&format!("{right}-elsewhere"))).await;
                assert_eq!(code, Code::PermissionDenied, "{name} with {right} on another queue");
            }
        }
    }
}

#[tokio::test]
async fn health_is_open_and_reflection_needs_a_token() {
    let (server, _file) = guarded_server().await;
    let channel = server.channel().await;
    let rpc = |service: &str, method: &str| Rpc {
        service: service.into(),
        method: method.into(),
        probe: Probe::default(),
    };
    assert_eq!(rpc("grpc.health.v1.Health", "Check").call(&channel, None).await, Code::Ok);
    for version in ["v1", "v1alpha"] {
        let reflect =
            rpc(&format!("grpc.reflection.{version}.ServerReflection"), "ServerReflectionInfo");
        assert_eq!(reflect.call(&channel, None).await, Code::Unauthenticated);
        assert_eq!(reflect.call(&channel, Some("push")).await, Code::InvalidArgument);
    }
}

#[tokio::test]
async fn every_route_needs_the_read_right() {
    let (server, _file) = guarded_server().await;
    assert_eq!(push_as(&server.channel().await, "push").await, Code::Ok);
    let address = server.http_address();
    let of_mine = ["GetQueue", "ListKeys", "ListWorkers", "ListHistory", "ListSchedules"];
    let of_mine = of_mine.map(|it| format!("/page/read/{it}?request=%7B%22queue%22:%22mine%22%7D"));
    let others = ["/", "/page/main.js", "/page/session", "/page/read/ListQueues?request=%7B%7D"];
    // One guard covers the whole port, and so also any route that is not listed here.
    assert_eq!(http_get(&address, "/no-such-route", &[]).await.status, 401);
    let routes = of_mine.iter().map(String::as_str).chain(others);
    for route in routes.chain(["/metrics", "/livez", "/readyz"]) {
        let get = async |token: &str| {
            http_get(&address, route, &[&format!("authorization: Bearer {token}")]).await
        };
        let anonymous = http_get(&address, route, &[]).await.status;
        if ["/livez", "/readyz"].contains(&route) {
            assert_eq!(anonymous, 200);
            continue;
        }
        assert_eq!(anonymous, 401, "{route}");
        for (token, status) in
            [("wrong", 401), ("push", 403), ("work", 403), ("read", 200), ("admin", 200)]
        {
            assert_eq!(get(token).await.status, status, "{route} with {token}");
        }
        let elsewhere = get("read-elsewhere").await;
        match of_mine.iter().any(|it| it == route) {
            true => assert_eq!(elsewhere.status, 403, "{route}"),
            false => assert!(!elsewhere.body.contains("\"mine\""), "{route}"),
        }
        let login = format!("authorization: Basic {}", BASE64_STANDARD.encode("anybody:read"));
        assert_eq!(http_get(&address, route, &[&login]).await.status, 200, "{route}");
    }
}

#[tokio::test]
async fn list_of_queues_names_no_other_queue_even_in_its_page_tokens() {
    let (server, _file) = guarded_server().await;
    let root = admin(&server, "root").await;
    for queue in ["a-secret", "b-secret", "mine-1", "mine-2", "z-secret", "zz-secret"] {
        root.create_queue(queue, &[]).await.unwrap();
    }
    let mut client = pb::admin_service_client::AdminServiceClient::new(server.channel().await);
    let (mut names, mut page_token) = (Vec::new(), String::new());
    loop {
        let request = with_token(pb::ListQueuesRequest { page_size: 1, page_token }, Some("read"));
        let page = client.list_queues(request).await.unwrap().into_inner();
        assert!(!page.next_page_token.contains("secret"));
        names.extend(page.queues.into_iter().map(|queue| queue.name));
        page_token = page.next_page_token;
        if page_token.is_empty() {
            break;
        }
    }
    assert_eq!(names, ["mine-1", "mine-2"]);
}

#[tokio::test]
async fn stream_cannot_change_to_a_forbidden_queue() {
    let (server, _file) = guarded_server().await;
    let batch = |queue: &str, sequence| pb::PushStreamRequest {
        shard: None,
        queue: queue.into(),
        events: push_of(queue, &["a"]).events,
        batch: Some(pb::BatchNumber { producer_id: vec![7; 16].into(), sequence, seen: 0 }),
        ..Default::default()
    };
    let request =
        with_token(tokio_stream::iter([batch("mine", 1), batch("other", 2)]), Some("push"));
    let mut producer = ProducerServiceClient::new(server.channel().await);
    let mut answers = producer.push_stream(request).await.unwrap().into_inner();
    while answers.message().await.is_ok_and(|answer| answer.expect("a refusal").sequence < 2) {}
    let queues = admin(&server, "root").await.queues().all().await.unwrap();
    assert_eq!(
        queues.iter().map(|queue| (&*queue.name, queue.pending)).collect::<Vec<_>>(),
        [("mine", 1)]
    );
}

async fn create_token(file: &Path, args: &[&str]) -> String {
    let output =
        keylane().args(["token", "create"]).args(args).arg("--tokens").arg(file).output().await;
    String::from_utf8(output.unwrap().stdout).unwrap().trim().into()
}

#[tokio::test]
async fn tokens_come_and_go_without_a_restart_and_never_reach_the_log() {
    let file = NamedTempFile::new().unwrap();
    let shop = create_token(file.path(), &["shop", "--push", "mine", "--work", "mine"]).await;
    let only_shop = fs::read_to_string(&file).unwrap();
    assert!(shop.len() > 64 && !only_shop.contains(&shop));
    let server =
        Process::start_with(&["--tokens", file.path().to_str().unwrap(), "--log-level", "trace"])
            .await;
    let channel = server.channel().await;
    for key in ["a", "b"] {
        let mut request = push_of("mine", &[key]);
        request.events[0].payload = "card number 4242".into();
        ProducerServiceClient::new(channel.clone())
            .push(with_token(request, Some(&shop)))
            .await
            .unwrap();
    }
    let mut staying = OpenWorker::with_lease(server.channel().await, "mine", Some(&shop)).await;

    let guest = create_token(file.path(), &["guest", "--admin", "m*"]).await;
    let guests = server.channel().await;
    eventually("the new token", async || {
        (push_as(&guests, &guest).await == Code::Ok).then_some(())
    })
    .await;
    let mut request = push_of("mine-too", &["a"]);
    request.events[0].payload = "card number 4242".into();
    ProducerServiceClient::new(guests.clone())
        .push(with_token(request, Some(&guest)))
        .await
        .unwrap();
    let leaving = OpenWorker::with_lease(guests, "mine-too", Some(&guest)).await;

    fs::write(&file, format!("{only_shop}\n[[token]]\nname = 'oops'\nsha256 = '{guest}'")).unwrap();
    eventually("the complaint", async || {
        server.log().contains("keeping the tokens as before").then_some(())
    })
    .await;
    assert_eq!(push_as(&server.channel().await, &guest).await, Code::Ok);

    fs::write(&file, only_shop).unwrap();
    leaving.ended().await;
    assert_eq!(push_as(&server.channel().await, &guest).await, Code::Unauthenticated);
    assert_eq!(push_as(&channel, &shop).await, Code::Ok);
    while let Some(arrived) = futures_util::FutureExt::now_or_never(staying.responses.message()) {
        assert!(matches!(arrived, Ok(Some(_))), "a stream whose token did not change has ended");
    }
    let log = server.log();
    assert!(![&*shop, &*guest, "card number"].iter().any(|secret| log.contains(secret)), "{log}");
}

#[tokio::test]
async fn bad_tokens_file_is_refused_with_its_fault() {
    let (file, data) = (NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
    for (text, expected) in [
        (entry("a", "push", "*") + &entry("a", "work", "*"), "two tokens are named \"a\""),
        (entry("a", "write", "*"), "line 4: unknown field `write`"),
        (entry("a", "push", "*-orders"), "neither a queue's name nor a prefix"),
        ("[[token]]\nname = 'a'\nsha256 = kl_secret".into(), "line 3"),
    ] {
        fs::write(&file, text).unwrap();
        let mut serve = keylane();
        serve
            .args(["serve", "--listen", "127.0.0.1:0", "--data"])
            .arg(data.path())
            .arg("--tokens")
            .arg(file.path());
        let (status, error) = refused_start(&mut serve).await;
        assert!(status == 2 && error.contains(expected) && !error.contains("kl_secret"), "{error}");
    }
}
