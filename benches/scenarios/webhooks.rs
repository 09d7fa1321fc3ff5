//! How many signed webhooks `keylane work` sends to a local receiver, alone and beside one that hangs.

use std::{collections::HashMap, future::pending, io::Write, sync::Arc, time::Instant};

use axum::{Router, http::HeaderMap, routing::post, serve::ListenerExt};
use bytes::Bytes;
use keylane::Event;
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    site::{Site, ms},
    support::keylane,
};

const EVENTS: usize = 200_000;
const KEYS: usize = 1000;
const PAYLOAD_BYTES: usize = 512;
const HUNG_KEYS: usize = 10_000;
const BY_HEADER: [&str; 4] = ["--url-header", "url", "--allow-network", "127.0.0.1"];

/// The server, the sender and the receiver share the machine. Each rate includes the sender's start.
pub async fn webhooks() {
    let (site, receiver) = (Site::start().await, Receiver::start().await);
    let url = format!("{}/ok", receiver.origin);

    site.push("fixed", (0..EVENTS).map(event)).await;
    println!("  --url: {:.0} requests/s", receiver.rate(&site, "fixed", &["--url", &url]).await);

    let addressed = || (0..EVENTS).map(|n| event(n).header("url", &url));
    site.push("addressed", addressed()).await;
    let rate = receiver.rate(&site, "addressed", &BY_HEADER).await;
    println!("  --url-header: {rate:.0} requests/s");

    let hung = format!("{}/hung", receiver.origin);
    let hung =
        (0..HUNG_KEYS).map(|n| Event::new(format!("hung{n}"), Bytes::new()).header("url", &hung));
    site.push("mixed", hung.chain(addressed())).await;
    let rate = receiver.rate(&site, "mixed", &BY_HEADER).await;
    println!("  the same, behind {HUNG_KEYS} keys whose endpoint hangs: {rate:.0} requests/s");
}

fn event(n: usize) -> Event {
    let payload = format!(r#"{{"text":"{}"}}"#, "x".repeat(PAYLOAD_BYTES - 11));
    Event::new((n % KEYS).to_string(), payload.into_bytes())
}

struct Receiver {
    origin: String,
    seen: Arc<Mutex<Seen>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Seen {
    requests: usize,
    /// Requests that were unsigned, repeated or out of order.
    faults: usize,
    last_ids: HashMap<String, u64>,
}

impl Receiver {
    async fn start() -> Self {
        let seen = Arc::<Mutex<Seen>>::default();
        let shared = seen.clone();
        let record = async move |headers: HeaderMap, _: Bytes| {
            let text = |name| headers[name].to_str().unwrap();
            let (mut seen, id) = (shared.lock(), text("keylane-id").parse().unwrap());
            let previous = seen.last_ids.insert(text("keylane-key").into(), id);
            let is_right = previous < Some(id) && headers.contains_key("webhook-signature");
            seen.requests += 1;
            seen.faults += usize::from(!is_right);
        };
        let routes = Router::new().route("/ok", post(record)).route("/hung", post(pending::<()>));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let origin = format!("http://{}", listener.local_addr().unwrap());
        let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
        let task = tokio::spawn(async { axum::serve(listener, routes).await.unwrap() });
        Self { origin, seen, _task: AbortOnDropHandle::new(task) }
    }

    /// Runs a sender until [`EVENTS`] are acked, and returns the requests per second.
    async fn rate(&self, site: &Site, queue: &str, flags: &[&str]) -> f64 {
        let mut secret = NamedTempFile::new().unwrap();
        writeln!(secret, "whsec_{}", "A".repeat(32)).unwrap();
        let left = site.queue(queue).await.pending - EVENTS as u64;
        let mut command = keylane();
        command.args(["work", queue, "--server", site.server.address()]).args(flags);
        command.arg("--secret-file").arg(secret.path()).env("KEYLANE_LOG", "error");

        let (start, mut sender) = (Instant::now(), command.spawn().unwrap());
        while site.queue(queue).await.pending > left {
            assert!(sender.try_wait().unwrap().is_none(), "the sender has ended");
            tokio::time::sleep(ms(20)).await;
        }
        let elapsed = start.elapsed();
        sender.kill().await.unwrap();
        let seen = std::mem::take(&mut *self.seen.lock());
        assert_eq!((seen.requests, seen.faults), (EVENTS, 0));
        EVENTS as f64 / elapsed.as_secs_f64()
    }
}
