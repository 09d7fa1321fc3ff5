//! A server, and the producers, workers and gauges that the scenarios share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use keylane::admin::Queue;
use keylane::{Client, Delivery, Event, Failure, Stop};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::support::Process;

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

pub struct Site {
    pub server: Process,
    pub client: Client,
}

/// Running workers.
#[derive(Default)]
pub struct Crew {
    stop: Stop,
    workers: JoinSet<Result<(), keylane::Error>>,
}

impl Crew {
    pub async fn stop(self) {
        self.stop.drain();
        self.workers.join_all().await.into_iter().for_each(Result::unwrap);
    }
}

impl Site {
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    pub async fn start_with(flags: &[&str]) -> Self {
        let server = Process::start_with(&[&["--log-level", "warn"], flags].concat()).await;
        Self { client: Client::connect(server.address()).await.unwrap(), server }
    }

    pub async fn create(&self, queue: &str, settings: &[(&str, &str)]) {
        self.client.admin().create_queue(queue, settings).await.unwrap();
    }

    pub async fn push(&self, queue: &str, events: impl IntoIterator<Item = Event>) {
        let (producer, mut events) =
            (self.client.producer(queue).build(), events.into_iter().peekable());
        while events.peek().is_some() {
            producer.send_batch(events.by_ref().take(1000).collect::<Vec<_>>()).await.unwrap();
        }
        producer.close().await.unwrap();
    }

    /// Sends `rate` events a second for `span`.
    pub async fn push_steadily(
        &self,
        queue: &str,
        rate: u32,
        span: Duration,
        mut event: impl FnMut(u32) -> Event,
    ) {
        let (producer, start, mut sent) = (self.client.producer(queue).build(), Instant::now(), 0);
        while start.elapsed() < span {
            let due = (start.elapsed().as_secs_f64() * f64::from(rate)) as u32;
            producer.send_batch((sent..due).map(&mut event).collect::<Vec<_>>()).await.unwrap();
            sent = due;
            tokio::time::sleep(ms(1)).await;
        }
        producer.close().await.unwrap();
    }

    /// Adds a worker whose handler takes `time`, and then tells `done` how long that really was.
    pub fn hire(
        &self,
        crew: &mut Crew,
        queue: &str,
        concurrency: usize,
        time: Duration,
        done: impl Fn(&Delivery, Duration) -> Result<(), Failure> + Send + Sync + 'static,
    ) {
        let worker = self
            .client
            .worker(queue)
            .name(format!("w{}", crew.workers.len()))
            .concurrency(concurrency);
        let done = Arc::new(done);
        crew.workers.spawn(worker.stop_with(crew.stop.clone()).run(move |event: Delivery| {
            let done = done.clone();
            async move {
                if time.is_zero() {
                    return done(&event, time);
                }
                let start = Instant::now();
                tokio::time::sleep(time).await;
                done(&event, start.elapsed())
            }
        }));
    }

    pub async fn queue(&self, queue: &str) -> Queue {
        self.client.admin().queue(queue).await.unwrap()
    }

    pub async fn until(&self, queue: &str, reached: impl Fn(&Queue) -> bool) {
        while !reached(&self.queue(queue).await) {
            tokio::time::sleep(ms(5)).await;
        }
    }

    /// Works a queue off with instant handlers, and returns the events per second.
    pub async fn drain(&self, queue: &str) -> f64 {
        let (mut crew, pending, start) =
            (Crew::default(), self.queue(queue).await.pending, Instant::now());
        self.hire(&mut crew, queue, 16, Duration::ZERO, |_, _| Ok(()));
        self.until(queue, |it| it.pending == it.held_events).await;
        let rate = pending as f64 / start.elapsed().as_secs_f64();
        crew.stop().await;
        rate
    }

    /// The server's resident memory in MiB: `VmRSS` for now, `VmHWM` for its peak.
    pub fn memory(&self, field: &str) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.server.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
    }

    /// The size of the shard's files in MiB.
    pub fn disk(&self) -> u64 {
        let files = std::fs::read_dir(self.server.data().join("shard-0")).unwrap();
        files.filter_map(|file| file.ok()?.metadata().ok()).map(|file| file.len()).sum::<u64>()
            >> 20
    }
}

/// The processor time of all a process's threads that are alive.
pub fn processor_time(process: &Process) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap().flatten();
    let nanos = threads.filter_map(|thread| {
        std::fs::read_to_string(thread.path().join("schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<u64>()
            .ok()
    });
    Duration::from_nanos(nanos.sum())
}

/// An event with a payload of up to 16 KiB.
pub fn sized(key: impl ToString, size: usize) -> Event {
    static FILLER: [u8; 16 << 10] = [b'x'; 16 << 10];
    Event::new(key.to_string(), Bytes::from_static(&FILLER[..size]))
}

/// The times from the sending of [`Waits::stamped`] events to the start of their handlers.
#[derive(Clone)]
pub struct Waits(Instant, Arc<Mutex<Vec<Duration>>>);

impl Waits {
    pub fn new() -> Self {
        Self(Instant::now(), Arc::default())
    }

    pub fn stamped(&self, key: impl ToString) -> Event {
        self.stamped_for(Duration::ZERO, key)
    }

    /// An event whose wait begins only after `delay`.
    pub fn stamped_for(&self, delay: Duration, key: impl ToString) -> Event {
        let stamp = (self.0.elapsed() + delay).as_nanos() as u64;
        Event::new(key.to_string(), stamp.to_le_bytes().to_vec())
    }

    /// A `done` for [`Site::hire`].
    pub fn recorder(&self) -> impl Fn(&Delivery, Duration) -> Result<(), Failure> + use<> {
        let Self(epoch, waits) = self.clone();
        move |event, handler_time| {
            if let Ok(stamp) = event.payload()[..].try_into() {
                let start = Duration::from_nanos(u64::from_le_bytes(stamp));
                waits.lock().push((epoch.elapsed() - handler_time).saturating_sub(start));
            }
            Ok(())
        }
    }

    /// What has been recorded since the last call.
    pub fn report(&self) -> String {
        let mut waits = std::mem::take(&mut *self.1.lock());
        waits.sort();
        let at = |part: f64| waits[((waits.len() - 1) as f64 * part) as usize];
        format!(
            "p50 {:.1?}, p99 {:.1?}, p99.9 {:.1?}, longest {:.1?} of {} events",
            at(0.5),
            at(0.99),
            at(0.999),
            at(1.0),
            waits.len()
        )
    }
}
