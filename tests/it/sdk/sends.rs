//! An ack waits for the events that its handler has sent.

use keylane::{Listener, Producer};
use tokio::runtime::Handle;

use super::{relay::Relay, *};

const OUT: &str = "out";

/// Forwards every event except those of the key `z`, without waiting for the confirmation.
#[derive(Clone)]
struct Forwarder {
    producer: Producer,
    runtime: Handle,
    returned: mpsc::UnboundedSender<String>,
}

impl Forwarder {
    async fn forward(&self, events: &[Delivery]) -> Result<(), Failure> {
        let copy = |event: &Delivery| Event::new(event.key(), event.payload().clone());
        match events {
            [only] if only.key() == "z" => {}
            [only] => drop(self.producer.send(copy(only)).await?),
            _ => drop(self.producer.send_batch(events.iter().map(copy)).await?),
        }
        events.iter().for_each(|event| _ = self.returned.send(text(event.payload())));
        Ok(())
    }

    /// Starts a worker with one of the four `run` methods. Also returns the payloads that it has handled.
    fn run(
        way: u8,
        worker: Worker,
        producer: Producer,
    ) -> (Running, mpsc::UnboundedReceiver<String>) {
        let (returned, payloads) = mpsc::unbounded_channel();
        let this = Self { producer, runtime: Handle::current(), returned };
        let listener = this.clone();
        let batch = move |events: Vec<Delivery>| {
            let this = this.clone();
            async move { this.forward(&events).await }
        };
        let worker = worker.concurrency(2);
        let running = match way {
            0 => Running::start(worker, |it| it.run(move |event| batch(vec![event]))),
            1 => Running::start(worker, |it| it.run_per_key(10, batch)),
            2 => Running::start(worker, |it| it.run_batches(10, batch)),
            _ => Running::start(worker, |it| it.run_threads(2, move |_| listener.clone())),
        };
        (running, payloads)
    }
}

impl Listener for Forwarder {
    fn handle(&mut self, event: &Delivery) -> Result<(), Failure> {
        self.runtime.block_on(self.forward(std::slice::from_ref(event)))
    }
}

#[tokio::test]
async fn ack_waits_for_the_handlers_sends_and_other_keys_do_not() {
    for way in 0..4 {
        let setup = Setup::new(&runs::LONG_GRACE).await;
        let relay = Relay::to(setup.server.address()).await;
        relay.set_down(true);
        setup.push("a1 a2").await;
        let producer = relay.client.producer(OUT).linger(ms(3_600_000)).build();
        let (worker, mut returned) = Forwarder::run(way, setup.client.worker(QUEUE), producer);
        assert_eq!(within("a call", returned.recv()).await.unwrap(), "a1");

        // An ack for `a` would have gone out before the one for `z`.
        setup.push("z1").await;
        eventually("another key", async || setup.stored("z").await.is_empty().then_some(())).await;
        assert_eq!(setup.stored("a").await, ["a1", "a2"], "in way {way}");

        relay.set_down(false);
        setup.emptied().await;
        assert_eq!(setup.admin.queue(OUT).await.unwrap().pending, 2);
        worker.drain().await;
    }
}

#[tokio::test]
async fn send_that_fails_fails_the_event() {
    for way in 0..4 {
        let setup = Setup::new(&[("max_attempts", "1")]).await;
        setup.admin.create_queue(OUT, &[]).await.unwrap();
        setup.admin.ban_key(OUT, "a", None).await.unwrap();
        setup.push("a1").await;
        let producer = setup.client.producer(OUT).build();
        let _worker = Forwarder::run(way, setup.client.worker(QUEUE), producer);
        let failed = async || setup.admin.key(QUEUE, "a").await.ok().filter(|it| it.failures > 0);
        let key = eventually("the failure", failed).await;
        assert!(key.pending == 1 && key.last_failure.contains("banned"), "{key:?}");
    }
}

#[tokio::test]
async fn handler_that_has_read_a_sends_error_decides_what_it_means() {
    let setup = Setup::new(&[("max_attempts", "1"), ("on_exhausted", "skip")]).await;
    setup.admin.create_queue(OUT, &[]).await.unwrap();
    setup.admin.ban_key(OUT, "a", None).await.unwrap();
    setup.push("a1").await;
    let producer = setup.client.producer(OUT).build();
    let handler = move |_| {
        let producer = producer.clone();
        async move {
            assert!(producer.send(event("a1")).await?.await.is_err());
            assert!(producer.send_batch(["a2", "b1"].map(event)).await?.await[0].is_err());
            Ok(())
        }
    };
    let _worker = Running::start(setup.client.worker(QUEUE), |it| it.run(handler));
    assert_eq!(setup.emptied().await.dead, 0);
}
