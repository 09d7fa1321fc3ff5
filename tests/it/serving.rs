//! The server's shell: starting, stopping, health, reflection and keepalive.

use std::time::Duration;

use keylane::{
    proto::{self as pb, producer_service_client::ProducerServiceClient},
    server::{Config, Error, Http, Server, TestServer},
};
use keylane_core::limits;
use rustix::process::Signal;
use tokio::net::{TcpListener, TcpStream};
use tokio_stream::StreamExt;
use tonic::{Code, transport::Channel};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_types::StatusExt;

use crate::support::{
    Embedded, Process,
    calls::{OpenWorker, http_get, pull, push, push_of},
    keylane, within,
};

async fn connect(address: impl std::fmt::Display) -> Channel {
    Channel::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap()
}

/// Runs a `serve` that must fail, and gives its exit status and its one line.
pub async fn refused_start(command: &mut tokio::process::Command) -> (i32, String) {
    let output = within("serve to give up", command.output()).await.unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!((error.lines().count(), output.stdout.len()), (1, 0), "{error}");
    (output.status.code().unwrap(), error)
}

#[tokio::test]
async fn test_server_serves_and_leaves_nothing_behind() {
    let mut data = Default::default();
    let server = TestServer::start_with(|config| data = config.data.clone()).await.unwrap();
    let channel = connect(server.address()).await;
    push(&channel, "q", &["a"]).await.unwrap();
    assert_eq!(pull(&channel, "q", "").await.key, "a");
    drop(server);
    assert!(!data.exists());
    assert!(push(&channel, "q", &["a"]).await.is_err());
}

#[tokio::test]
async fn caller_hands_in_listener_and_shutdown_signal() {
    let directory = tempfile::tempdir().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let server = Server::start_on(Config::new(directory.path()), listener).await.unwrap();
    let (stop, stopped) = tokio::sync::oneshot::channel();
    let running = tokio::spawn(server.run_until(async { stopped.await.unwrap() }));

    push(&connect(address).await, "q", &["a"]).await.unwrap();
    stop.send(()).unwrap();
    within("the server to stop", running).await.unwrap().unwrap();
}

#[tokio::test]
async fn signal_stops_the_server_despite_open_streams_and_uses_no_attempt() {
    let mut server = Process::start().await;
    push(&server.channel().await, "q", &["a"]).await.unwrap();
    for signal in [Signal::TERM, Signal::INT] {
        let worker = OpenWorker::with_lease(server.channel().await, "q", None).await;
        let mut health = HealthClient::new(server.channel().await);
        let mut watch = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
        assert_eq!(watch.next().await.unwrap().unwrap().status(), ServingStatus::Serving);
        let _silent = TcpStream::connect(server.address()).await.unwrap();
        let _silent = TcpStream::connect(server.http_address()).await.unwrap();

        server.signal(signal);
        assert!(server.wait().await.success());
        assert_eq!(watch.next().await.unwrap().unwrap().status(), ServingStatus::NotServing);
        worker.ended().await;
        server.restart().await;
    }
    assert_eq!(pull(&server.channel().await, "q", "").await.events[0].attempt, 1);
}

#[tokio::test]
async fn servers_on_one_machine_get_ports_of_their_own() {
    let (first, second) = tokio::join!(Process::start(), Process::start());
    assert_ne!(first.http_address(), second.http_address());
    for server in [first, second] {
        assert_eq!(http_get(server.http_address(), "/livez", &[]).await.status, 200);
        assert_eq!(http_get(server.http_address(), "/readyz", &[]).await.status, 200);
        let health = keylane().args(["health", "--server", server.address()]).output().await;
        assert_eq!(health.unwrap().stdout, b"ready\n");
    }
}

#[tokio::test]
async fn taken_port_or_directory_is_refused_in_one_line() {
    let (server, spare) = (Embedded::start().await, tempfile::tempdir().unwrap());
    let (taken, free) = (server.address(), "127.0.0.1:0");
    for (data, listen, http, expected) in [
        (
            spare.path(),
            taken,
            "off",
            "the port is in use; stop the program that has it, or pick another with --listen",
        ),
        (spare.path(), free, taken, "pick another with --http"),
        (spare.path(), "7420", "off", "give HOST:PORT to --listen"),
        (server.data(), free, "off", "in use"),
    ] {
        let mut serve = keylane();
        serve.args(["serve", "--listen", listen, "--http", http, "--data"]).arg(data);
        let (status, error) = refused_start(&mut serve).await;
        assert!(status == 1 && error.contains(expected), "{status}: {error}");
    }
    assert_eq!(spare.path().read_dir().unwrap().count(), 0);
    push(&server.channel().await, "q", &["a"]).await.unwrap();
}

#[tokio::test]
async fn listening_beyond_loopback_must_be_secured() {
    let directory = tempfile::tempdir().unwrap();
    let mut grpc = Config::new(directory.path());
    grpc.listen = "0.0.0.0:0".into();
    let mut http = Config::new(directory.path());
    (http.listen, http.http) = ("127.0.0.1:0".into(), Http::At("0.0.0.0:0".into()));
    let mut tokens_in_the_clear = grpc.clone();
    let tokens = tempfile::NamedTempFile::new().unwrap();
    tokens_in_the_clear.tokens = Some(tokens.path().into());
    for config in [grpc, http, tokens_in_the_clear] {
        let error = Server::start(config).await.err().expect("a refusal");
        assert!(matches!(&error, Error::Config(line) if line.contains("--insecure")), "{error}");
    }
}

#[tokio::test]
async fn both_versions_of_reflection_list_the_services() {
    let server = Embedded::start().await;
    macro_rules! services {
        ($version:ident) => {{
            use tonic_reflection::pb::$version::{
                ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
                server_reflection_request::MessageRequest,
            };
            let message_request = Some(MessageRequest::ListServices(String::new()));
            let request = tokio_stream::once(ServerReflectionRequest {
                message_request,
                host: String::new(),
            });
            let mut client = ServerReflectionClient::new(server.channel().await);
            format!(
                "{:?}",
                client.server_reflection_info(request).await.unwrap().into_inner().next().await
            )
        }};
    }
    for listed in [services!(v1), services!(v1alpha)] {
        for service in
            ["keylane.v1.ProducerService", "keylane.v1.WorkerService", "grpc.health.v1.Health"]
        {
            assert!(listed.contains(service), "{listed}");
        }
    }
}

#[tokio::test]
async fn oversized_request_is_refused_with_its_size_and_the_limit() {
    let server = Embedded::start().await;
    let mut producer = ProducerServiceClient::new(server.channel().await);
    let event = pb::Event { payload: vec![0; limits::PAYLOAD_BYTES].into(), ..Default::default() };
    let events = vec![event; limits::REQUEST_BYTES / limits::PAYLOAD_BYTES];

    let unary =
        producer.push(pb::PushRequest { events: events.clone(), ..push_of("q", &[]) }).await;
    let batch = |sequence, events| pb::PushStreamRequest {
        shard: None,
        queue: "q".into(),
        events,
        batch: Some(pb::BatchNumber { producer_id: vec![7; 16].into(), sequence, seen: 0 }),
        ..Default::default()
    };
    let batches = [batch(1, push_of("q", &["a"]).events), batch(2, events.clone())];
    let answers = producer.push_stream(tokio_stream::iter(batches)).await.unwrap().into_inner();
    let mut answers: Vec<_> = answers.collect().await;
    let streamed = answers.pop().unwrap().unwrap_err();
    assert_eq!(answers.pop().unwrap().unwrap().sequence, 1);

    for status in [unary.unwrap_err(), streamed] {
        assert_eq!(status.code(), Code::InvalidArgument, "{status}");
        assert!(status.message().contains("the limit is 16 MiB"), "{status}");
        assert_eq!(status.get_details_error_info().unwrap().reason, "INVALID");
    }
    let just_fits = pb::PushRequest { events: events[1..].to_vec(), ..push_of("q", &[]) };
    producer.push(just_fits).await.unwrap();
}

#[tokio::test]
async fn silent_worker_loses_its_keys_long_before_its_lease_ends() {
    let server = Embedded::start_with(|config| config.keepalive = Duration::from_secs(3)).await;
    let admin = keylane::Client::connect(server.address()).await.unwrap().admin();
    admin.create_queue("q", &[("lease_timeout", "10m")]).await.unwrap();
    push(&server.channel().await, "q", &["a"]).await.unwrap();

    // A relay that stops relaying and closes nothing, as when a machine loses power.
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let relay_address = relay.local_addr().unwrap();
    let (worker, accepted) = tokio::join!(connect(relay_address), relay.accept());
    let (mut near, mut far) =
        (accepted.unwrap().0, TcpStream::connect(server.address()).await.unwrap());
    let _worker = tokio::select! {
        worker = OpenWorker::with_lease(worker, "q", None) => worker,
        ended = tokio::io::copy_bidirectional(&mut near, &mut far) => panic!("{ended:?}"),
    };

    let lease = pull(&server.channel().await, "q", "").await;
    assert_eq!((&*lease.key, lease.events[0].attempt), ("a", 2));
}
