//! Slow handlers that record the intervals in which they really ran.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
    time::Instant,
};

use tokio_util::sync::CancellationToken;

use super::*;

/// Settings under which no lease runs out, however slow the machine.
pub const LONG_GRACE: [(&str, &str); 2] = [("handover_grace", "60s"), ("lease_timeout", "60s")];

/// The handler of an event whose payload is `slow` runs until `finish` is called.
#[derive(Clone, Default)]
pub struct Runs {
    log: Arc<Mutex<Vec<Run>>>,
    finished: CancellationToken,
}

#[derive(Clone, Debug)]
pub struct Run {
    pub event: Arc<Delivery>,
    pub began: Instant,
    /// When the handler returned or was dropped.
    pub ended: Option<Instant>,
}

/// Records the end of a run when it is dropped.
struct Interval(Runs, usize);

impl Drop for Interval {
    fn drop(&mut self) {
        self.0.log.lock().unwrap()[self.1].ended = Some(Instant::now());
    }
}

impl Runs {
    /// Pushes an event with this payload for each of these keys.
    pub async fn push(client: &Client, keys: impl IntoIterator<Item = String>, payload: &str) {
        let producer = client.producer(QUEUE).build();
        let events = keys.into_iter().map(|key| Event::new(key, payload.to_owned()));
        producer.send_batch(events).await.unwrap();
        within("the push", producer.close()).await.unwrap();
    }

    pub fn keys(prefix: &str, count: usize) -> Vec<String> {
        (0..count).map(|n| format!("{prefix}{n}")).collect()
    }

    pub fn start(&self, worker: Worker) -> Running {
        let runs = self.clone();
        Running::start(worker, |it| it.run(move |event| runs.clone().handle(event)))
    }

    async fn handle(self, event: Delivery) -> Result<(), Failure> {
        let is_slow = event.payload() == "slow";
        let _interval = {
            let mut log = self.log.lock().unwrap();
            log.push(Run { event: event.into(), began: Instant::now(), ended: None });
            Interval(self.clone(), log.len() - 1)
        };
        if is_slow {
            self.finished.cancelled().await;
        }
        Ok(())
    }

    /// Waits until `count` handlers have started.
    pub async fn started(&self, count: usize) -> Vec<Run> {
        let enough = async || Some(self.log.lock().unwrap().clone()).filter(|it| it.len() >= count);
        eventually("handlers to start", enough).await
    }

    pub fn finish(&self) {
        self.finished.cancel();
    }

    /// Lets the handlers finish, and checks that `count` events ran. Each must have run once, at its first
    /// attempt, and after the previous event of its key had ended.
    pub async fn finish_with_no_repeat(&self, admin: &Admin, count: usize) {
        self.finish();
        emptied(admin).await;
        let (log, mut ids) = (self.started(count).await, HashSet::new());
        for (index, run) in log.iter().enumerate() {
            assert!(ids.insert(run.event.id()), "repeated: {run:?}");
            assert_eq!(run.event.attempt(), 1, "{run:?}");
            let earlier = log[..index].iter().rfind(|it| it.event.key() == run.event.key());
            let is_apart = |earlier: &Run| earlier.ended.is_some_and(|end| end <= run.began);
            assert!(earlier.is_none_or(is_apart), "{earlier:?} overlaps {run:?}");
        }
        assert_eq!(log.len(), count);
    }
}
