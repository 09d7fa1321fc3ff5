//! A group of threads with blocking listeners.

use std::{
    collections::HashMap,
    rc::Rc,
    sync::{Arc, Mutex},
};

use keylane::{Listener, proto as pb};

use super::{
    relay::Relay,
    scripted::{ScriptedStream, lease},
    *,
};

/// Reports each call to the test, and blocks in `handle` until the test replies.
struct ReportingListener {
    said: mpsc::UnboundedSender<Call<String>>,
    _not_send: Rc<()>,
}

impl ReportingListener {
    fn run(worker: Worker, threads: usize) -> (Calls<String>, Running) {
        let (said, heard) = mpsc::unbounded_channel();
        let make = move |_| Self { said: said.clone(), _not_send: Rc::new(()) };
        (Calls(heard), Running::start(worker, |worker| worker.run_threads(threads, make)))
    }

    fn report(&self, given: String) -> oneshot::Receiver<Result<(), Failure>> {
        let (result, reply) = oneshot::channel();
        let _ = self.said.send(Call { given, result });
        reply
    }
}

impl Listener for ReportingListener {
    fn handle(&mut self, event: &Delivery) -> Result<(), Failure> {
        self.report(text(event.payload())).blocking_recv().unwrap_or(Ok(()))
    }

    fn key_arrived(&mut self, key: &str) {
        self.report(format!("+{key}"));
    }

    fn key_left(&mut self, key: &str) {
        self.report(format!("-{key}"));
    }
}

/// Lets every call succeed except the last.
async fn next_reports(calls: &mut Calls<String>, expected: &str) -> Call<String> {
    let mut last = None;
    for word in expected.split(' ') {
        drop(last);
        last = Some(calls.next().await).inspect(|call| assert_eq!(call.given, word));
    }
    last.unwrap()
}

#[tokio::test]
async fn key_leaves_and_arrives_again_if_it_has_been_elsewhere_or_is_replayed() {
    let (script, (mut calls, _worker)) =
        ScriptedStream::with(|worker| ReportingListener::run(worker, 1)).await;
    let returning = |token, names| pb::Lease { returning: true, ..lease(token, names) };
    for (lease, expected) in [
        (lease(1, "a1 a2"), "+a a1 a2"),
        (returning(2, "a3"), "a3"),
        (lease(3, "a7"), "-a +a a7"),
        (returning(4, "a7"), "-a +a a7"),
    ] {
        script.grant([lease]);
        next_reports(&mut calls, expected).await;
    }
}

#[tokio::test]
async fn key_stays_between_leases_and_leaves_when_the_worker_stops() {
    let setup = Setup::new(&[]).await;
    let (mut calls, worker) = ReportingListener::run(setup.client.worker(QUEUE), 3);
    for (name, expected) in [("a1", "+a a1"), ("a2", "a2"), ("a3", "a3")] {
        setup.push(name).await;
        next_reports(&mut calls, expected).await;
        setup.emptied().await;
    }
    worker.drain().await;
    next_reports(&mut calls, "-a").await;
}

#[tokio::test]
async fn key_does_not_run_on_two_threads_at_once_across_a_reconnection() {
    // One cut may use several attempts: the key can go to a stream that is not yet known to be dead.
    let setup = Setup::new(&[("max_attempts", "1000"), ("handover", "on-disconnect")]).await;
    let relay = Relay::to(setup.server.address()).await;
    setup.push("a1").await;
    let (mut calls, worker) = ReportingListener::run(relay.client.worker(QUEUE), 3);
    let old = next_reports(&mut calls, "+a a1").await;
    let token = async || Some(setup.admin.key(QUEUE, "a").await.unwrap().lease?.token);
    // Each time, the key may come back to any of the threads.
    for _ in 0..8 {
        let before = token().await;
        relay.cut();
        eventually("a new lease", async || (token().await > before).then_some(())).await;
    }
    assert!(calls.0.is_empty());
    old.ack();
    while calls.next().await.given != "a1" {}
    setup.emptied().await;
    worker.drain().await;
}

/// Counts each key's events in a cache, which it fills from the key's state.
struct Counter {
    cache: HashMap<String, Option<u32>>,
    handled: Arc<Mutex<[u32; 4]>>,
    thread: usize,
}

impl Listener for Counter {
    fn handle(&mut self, event: &Delivery) -> Result<(), Failure> {
        let cached = self.cache.get_mut(event.key()).expect("the key has arrived");
        let count = cached.get_or_insert_with(|| text(&event.state()).parse().unwrap_or(0));
        *count += 1;
        self.handled.lock().unwrap()[self.thread] += 1;
        assert!(event.attempt() > 1 || !event.id().is_multiple_of(97), "a careless listener");
        std::thread::sleep(Duration::from_micros(100 * self.thread as u64));
        Ok(event.set_state(count.to_string())?)
    }

    fn key_arrived(&mut self, key: &str) {
        self.cache.insert(key.into(), None);
    }

    fn key_left(&mut self, key: &str) {
        self.cache.remove(key);
    }
}

#[tokio::test]
async fn caches_stay_right_while_keys_move_and_listeners_panic() {
    let setup = Setup::new(&[("retry_min", "1ms"), ("inbox_target", "2ms")]).await;
    let handled = Arc::new(Mutex::new([0; 4]));
    let shared = handled.clone();
    let make = move |thread| Counter { cache: HashMap::new(), handled: shared.clone(), thread };
    let worker = Running::start(setup.client.worker(QUEUE), |worker| worker.run_threads(4, make));
    eventually("the threads", async || {
        (setup.admin.queue(QUEUE).await.ok()?.workers == 4).then_some(())
    })
    .await;
    for _ in 0..100 {
        setup.push("a b c d e f g h i j").await;
    }
    setup.emptied().await;
    worker.drain().await;
    for key in 'a'..='j' {
        assert_eq!(setup.admin.key(QUEUE, &key.to_string()).await.unwrap().state, "100");
    }
    assert!(!handled.lock().unwrap().contains(&0));
}
