//! Producers and workers behind proxies that limit the size or the age of a stream.

use std::{
    collections::HashMap,
    fs,
    process::{Child, Command},
    sync::{Arc, Mutex},
};

use keylane::ErrorKind;
use keylane_core::limits::{KIB, MIB};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{
    relay::Relay,
    runs::{LONG_GRACE, Runs},
    *,
};
use crate::support::Process;

const MANUAL: &str = include_str!("../../../docs/guides/proxy.md");

/// A real proxy in front of a test's server.
struct Proxy {
    child: Child,
    reload: Signal,
    client: Client,
    _port: Process,
    _directory: TempDir,
}

impl Proxy {
    async fn nginx(server: &str, settings: &str) -> Self {
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let paths = temporary.map(|kind| format!("{kind}_temp_path {kind};")).concat();
        let config = format!(
            "daemon off; pid pid; error_log log; worker_shutdown_timeout 200ms; events {{}}
             http {{ access_log off; {paths} {settings} }}"
        );
        Self::start(server, &config, &["nginx", "-p", ".", "-e", "log", "-c"], Signal::HUP).await
    }

    async fn haproxy(server: &str, settings: &str) -> Self {
        let config = format!("global\n  hard-stop-after 200ms\n{settings}");
        Self::start(server, &config, &["haproxy", "-W", "-q", "-f"], Signal::USR2).await
    }

    /// `config` listens on port 7430 and forwards to 7420, like the configurations in the manual.
    async fn start(server: &str, config: &str, command: &[&str], reload: Signal) -> Self {
        let (port, directory) = (Process::reserve(), TempDir::new().unwrap());
        let config = config.replace("127.0.0.1:7430", port.address());
        fs::write(directory.path().join("config"), config.replace("127.0.0.1:7420", server))
            .unwrap();
        let mut program = Command::new(command[0]);
        let child =
            program.args(&command[1..]).arg("config").current_dir(&directory).spawn().unwrap();
        let client = Client::builder(port.address()).connect_lazy().unwrap();
        let proxy = Self { child, reload, client, _port: port, _directory: directory };
        eventually("the proxy", async || proxy.client.admin().queue(QUEUE).await.ok()).await;
        proxy
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.signal(Signal::TERM);
        let _ = self.child.wait();
    }
}

/// Returns the manual's code block in this language.
fn documented(language: &str) -> &'static str {
    let (_, rest) = MANUAL.split_once(&format!("```{language}\n")).unwrap();
    rest.split_once("```").unwrap().0
}

const NGINX_DEFAULTS: &str =
    "server { listen 127.0.0.1:7430 http2; location / { grpc_pass grpc://127.0.0.1:7420; } }";

/// Sends and handles several MiB of events and acks. Checks that each event arrived once, in order and
/// at its first attempt. `midway` is called once while sending and once while handling.
async fn pass_events(setup: &Setup, client: &Client, midway: impl Fn()) {
    const EVENTS: usize = 20_000;
    const KEYS: usize = 2000;
    let producer = client.producer(QUEUE).build();
    for n in 0..EVENTS {
        let event = Event::new(format!("{:0100}", n % KEYS), format!("{n:0500}"));
        let confirmation = within("room", producer.send(event)).await.unwrap();
        if n == EVENTS / 2 {
            within("a confirmation", confirmation).await.unwrap();
            midway();
        }
    }
    within("the close", producer.close()).await.unwrap();
    assert_eq!(setup.admin.queue(QUEUE).await.unwrap().pending, EVENTS as u64);

    let handled = Arc::new(Mutex::new(Vec::new()));
    let noted = handled.clone();
    let handler = move |event: Delivery| {
        let n: usize = text(event.payload()).parse().unwrap();
        noted.lock().unwrap().push((n, event.attempt()));
        std::future::ready(event.set_state(vec![0; KIB]).map_err(Failure::from))
    };
    let worker = Running::start(client.worker(QUEUE), |it| it.run(handler));
    eventually("some calls", async || (handled.lock().unwrap().len() > KEYS).then_some(())).await;
    midway();
    setup.emptied().await;
    worker.stop.drain();
    // A cut can lose the confirmation of the last acks, which the worker then reports as an error.
    let _ = worker.ended().await;
    let mut next = HashMap::new();
    for (n, attempt) in handled.lock().unwrap().iter().copied() {
        assert_eq!((n, attempt), (next.insert(n % KEYS, n + KEYS).unwrap_or(n % KEYS), 1));
    }
    assert_eq!(handled.lock().unwrap().len(), EVENTS);
}

/// An event of the largest size, between two of its key and one of another.
async fn fail_only_the_large_event(setup: &Setup, client: &Client) {
    let producer = client.producer(QUEUE).build();
    let events = [event("a1"), Event::new("a", vec![0; MIB]), event("a3"), event("b1")];
    let results = within("the results", producer.send_batch(events).await.unwrap()).await;
    let kinds: Vec<_> = results.iter().map(|it| it.as_ref().err().map(Error::kind)).collect();
    assert_eq!(kinds, [None, Some(ErrorKind::Invalid), Some(ErrorKind::BehindRefused), None]);
    let message = results[1].as_ref().unwrap_err().to_string();
    let advice = "were cut while they carried it. If a proxy limits the size of requests, raise its \
                  limit (in nginx, client_max_body_size)";
    assert!(message.contains(advice), "{message}");
    assert_eq!(setup.stored("a").await, ["a1"]);
}

async fn run_slow_handlers_through_a_reload(setup: &Setup, proxy: &Proxy) {
    let runs = Runs::default();
    Runs::push(&setup.client, Runs::keys("k", 8), "slow").await;
    let busy = runs.start(proxy.client.worker(QUEUE));
    runs.started(8).await;
    let idle = runs.start(setup.client.worker(QUEUE));
    proxy.signal(proxy.reload);
    // Longer than the old process keeps its streams.
    tokio::time::sleep(ms(1000)).await;
    runs.finish_with_no_repeat(&setup.admin, 8).await;
    tokio::join!(busy.drain(), idle.drain());
}

#[tokio::test(flavor = "multi_thread")]
async fn events_pass_a_relay_that_limits_the_size_of_connections() {
    let setup = Setup::new(&LONG_GRACE).await;
    let relay = Relay::to(setup.server.address()).await;
    relay.limit_requests(MIB);
    pass_events(&setup, &relay.client, || {}).await;
    fail_only_the_large_event(&setup, &relay.client).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx"]
async fn events_pass_nginx_at_its_defaults() {
    for shards in ["1", "4"] {
        let setup = Setup::new(&[&LONG_GRACE[..], &[("shards", shards)]].concat()).await;
        let proxy = Proxy::nginx(setup.server.address(), NGINX_DEFAULTS).await;
        pass_events(&setup, &proxy.client, || proxy.signal(proxy.reload)).await;
        fail_only_the_large_event(&setup, &proxy.client).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx and haproxy"]
async fn events_of_any_size_pass_the_documented_proxies_while_they_reload() {
    for is_nginx in [true, false] {
        let setup = Setup::new(&LONG_GRACE).await;
        let proxy = match is_nginx {
            true => Proxy::nginx(setup.server.address(), documented("nginx")).await,
            false => Proxy::haproxy(setup.server.address(), documented("haproxy")).await,
        };
        run_slow_handlers_through_a_reload(&setup, &proxy).await;
        pass_events(&setup, &proxy.client, || proxy.signal(proxy.reload)).await;
        let producer = proxy.client.producer(QUEUE).build();
        producer.send(Event::new("a", vec![0; MIB])).await.unwrap();
        within("the large event", producer.close()).await.unwrap();
    }
}
