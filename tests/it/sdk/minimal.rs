//! The producer and worker of `examples/minimal_worker.rs`, which implement only the required part of
//! the protocol, get the server's promises.

#[path = "../../../examples/minimal_worker.rs"]
mod example;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use keylane::proto as pb;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;

use super::{relay::Relay, *};

/// What the handlers of all workers have done.
#[derive(Default)]
struct Log {
    running: BTreeSet<String>,
    /// The keys that were started while they were already running.
    overlaps: Vec<String>,
    /// Each key's handled payloads, in order.
    handled: BTreeMap<String, Vec<String>>,
}

type SharedLog = Arc<Mutex<Log>>;

/// Marks a key as running until it is dropped.
struct RunningKey(SharedLog, String);

impl RunningKey {
    fn new(log: &SharedLog, key: String) -> Self {
        let mut locked = log.lock().unwrap();
        if !locked.running.insert(key.clone()) {
            locked.overlaps.push(key.clone());
        }
        Self(log.clone(), key)
    }
}

impl Drop for RunningKey {
    fn drop(&mut self) {
        self.0.lock().unwrap().running.remove(&self.1);
    }
}

fn channel(address: &str) -> Channel {
    Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy()
}

/// Starts a worker whose handler fails the first attempt at payload `3`, or never returns if it `hangs`.
fn start(address: &str, log: &SharedLog, hangs: bool) -> AbortOnDropHandle<tonic::Status> {
    let hello = pb::Hello { queue: QUEUE.into(), concurrency: 4, ..Default::default() };
    let log = log.clone();
    let handler = move |key: String, event: pb::LeasedEvent| {
        let running = RunningKey::new(&log, key);
        async move {
            if hangs {
                std::future::pending::<()>().await;
            }
            tokio::task::yield_now().await;
            if event.payload == "3" && event.attempt == 1 {
                return Err("a failure".into());
            }
            let RunningKey(log, key) = &running;
            log.lock().unwrap().handled.entry(key.clone()).or_default().push(text(&event.payload));
            Ok(())
        }
    };
    AbortOnDropHandle::new(tokio::spawn(example::work(channel(address), hello, handler)))
}

fn round(keys: usize, payload: usize) -> Vec<pb::Event> {
    let event = |key| pb::Event {
        key: format!("k{key}"),
        payload: payload.to_string().into(),
        ..Default::default()
    };
    (0..keys).map(event).collect()
}

#[test]
fn example_runs() {
    example::main().unwrap();
}

#[tokio::test]
async fn each_key_is_handled_once_and_in_order_through_lost_replies_and_nacks() {
    for shards in ["1", "4"] {
        let settings = [("shards", shards), ("retry_min", "1ms")];
        let setup = Setup::new(&[&runs::LONG_GRACE[..], &settings].concat()).await;
        let (log, relay) = (SharedLog::default(), Relay::to(setup.server.address()).await);
        let mut producer = example::Producer::new(channel(&relay.address), QUEUE).unwrap();
        for payload in 0..9 {
            within("a push", producer.push(round(12, payload))).await.unwrap();
        }
        // The last batch is stored, but the producer does not hear that and sends it again.
        relay.lose_replies();
        let cut_once_stored = async {
            let stored =
                async || setup.admin.queue(QUEUE).await.ok().filter(|it| it.pending == 120);
            eventually("the last batch", stored).await;
            relay.cut();
        };
        let (results, ()) =
            tokio::join!(within("a push", producer.push(round(12, 9))), cut_once_stored);
        assert!(results.unwrap().iter().all(|result| result.error.is_none()));

        let _workers = [(); 2].map(|()| start(setup.server.address(), &log, false));
        setup.emptied().await;
        let log = log.lock().unwrap();
        let expected: Vec<_> = (0..10).map(|payload| payload.to_string()).collect();
        assert_eq!((log.handled.len(), &log.overlaps), (12, &Vec::new()));
        assert!(log.handled.values().all(|payloads| *payloads == expected), "{:?}", log.handled);
    }
}

#[tokio::test]
async fn handlers_stop_before_their_keys_move_when_the_stream_breaks_or_goes_silent() {
    let cases = [("1", true), ("1", false), ("4", true), ("4", false)];
    let run = async |(shards, is_silent)| {
        // The lease timeout is shorter than the default grace, so it is what the worker must count with.
        let settings = [("shards", shards), ("lease_timeout", "2s"), ("max_attempts", "1000")];
        let setup = Setup::new(&settings).await;
        let (log, relay) = (SharedLog::default(), Relay::to(setup.server.address()).await);
        let mut producer = example::Producer::new(setup.server.channel().await, QUEUE).unwrap();
        within("a push", producer.push(round(4, 0))).await.unwrap();

        let _cut_off = start(&relay.address, &log, true);
        let all_running = async || (log.lock().unwrap().running.len() == 4).then_some(());
        eventually("the first worker's handlers", all_running).await;
        let _other = start(setup.server.address(), &log, false);
        if is_silent {
            relay.stall()
        } else {
            relay.set_down(true)
        }
        setup.emptied().await;
        let log = log.lock().unwrap();
        assert_eq!((log.handled.len(), &log.overlaps), (4, &Vec::new()));
    };
    futures_util::future::join_all(cases.map(run)).await;
}

/// That release would send runs and extensions, which this worker would ack without handling them.
#[tokio::test]
#[ignore = "needs the previous release"]
async fn previous_release_gets_no_handler_started() {
    let mut server = crate::support::Process::reserve();
    server.use_previous_release(true);
    server.restart().await;
    let mut producer = example::Producer::new(channel(server.address()), QUEUE).unwrap();
    for payload in 0..3 {
        producer.push(round(4, payload)).await.unwrap();
    }
    let log = SharedLog::default();
    let _worker = start(server.address(), &log, false);
    let admin = Client::connect(server.address()).await.unwrap().admin();
    eventually("the worker to connect again", async || {
        assert_eq!(log.lock().unwrap().handled, BTreeMap::new());
        let history = admin.history(QUEUE, Default::default()).all().await.unwrap();
        (history.iter().filter(|entry| entry.kind == "joined").count() > 1).then_some(())
    })
    .await;
}
