//! The state of `top`: the server's last response, each queue's recent rates, and the selection.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use keylane::{
    Admin, Error, ErrorKind,
    admin::{Key, KeyOrder, Queue, Worker},
};

/// How many points a plot keeps. It is more than a screen is wide.
const POINTS: usize = 256;
/// How many workers and keys are fetched. It is more than a screen is high.
const ROWS: u32 = 100;
/// A rate over less time than this would be mostly noise.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(90);

/// What to fetch from the server for the current selection.
#[derive(PartialEq)]
pub struct Query {
    queue: Option<String>,
    order: KeyOrder,
}

pub struct Snapshot {
    at: Instant,
    queues: Vec<Queue>,
    /// The queue that the workers and keys belong to.
    queue: Option<String>,
    workers: Vec<Worker>,
    keys: Vec<Key>,
}

impl Query {
    pub async fn fetch(self, admin: &Admin) -> Result<Snapshot, Error> {
        let queues = admin.queues().all().await?;
        let at = Instant::now();
        let selected = queues.iter().find(|queue| Some(&queue.name) == self.queue.as_ref());
        let queue = selected.or(queues.first()).map(|queue| queue.name.clone());
        let details = match &queue {
            None => Ok(Default::default()),
            Some(queue) => tokio::try_join!(
                admin.workers(queue).first(ROWS as usize),
                admin.top_keys(queue, None, self.order, ROWS)
            ),
        };
        let (workers, keys) = match details {
            Err(error) if error.kind() == ErrorKind::QueueNotFound => Default::default(),
            details => details?,
        };
        Ok(Snapshot { at, queues, queue, workers, keys })
    }
}

#[derive(Clone, Copy, Default)]
pub struct Point {
    /// Events pushed and acked per second.
    pub pushed: f64,
    pub acked: f64,
    pub pending: u64,
}

/// A queue's points, newest first, and the counters from which the next point is measured.
struct Series {
    points: VecDeque<Point>,
    at: Instant,
    pushed: u64,
    acked: u64,
}

#[derive(Default)]
pub struct Model {
    pub server: String,
    pub queues: Vec<Queue>,
    pub workers: Vec<Worker>,
    pub keys: Vec<Key>,
    pub order: KeyOrder,
    /// Whether the arrow keys move the selection among keys, rather than among queues.
    pub keys_focused: bool,
    /// Why the last refresh failed, if it did.
    pub error: Option<String>,
    /// The selection is kept by name, so that it follows its row when the order changes.
    queue: Option<String>,
    key: Option<String>,
    series_by_queue: HashMap<String, Series>,
}

impl Model {
    pub fn new(server: &str, queue: Option<String>) -> Self {
        Self { server: server.into(), queue, order: KeyOrder::Depth, ..Self::default() }
    }

    pub fn query(&self) -> Query {
        Query { queue: self.queue.clone(), order: self.order }
    }

    pub fn update(&mut self, response: Result<Snapshot, Error>) {
        self.error = response.as_ref().err().map(Error::to_string);
        let Ok(Snapshot { at, queues, queue, workers, keys }) = response else { return };
        let mut series_by_queue = std::mem::take(&mut self.series_by_queue);
        for queue in &queues {
            let counters = queue.counters.unwrap_or_default();
            let (pushed, acked) = (counters.pushed, counters.acked);
            let new = || Series { points: VecDeque::new(), at, pushed, acked };
            let mut series = series_by_queue.remove(&queue.name).unwrap_or_else(new);
            if at - series.at >= SHORTEST_SAMPLE {
                // The counters return to zero when the server restarts.
                let rate = |now: u64, then| {
                    now.saturating_sub(then) as f64 / (at - series.at).as_secs_f64()
                };
                let point = Point {
                    pushed: rate(pushed, series.pushed),
                    acked: rate(acked, series.acked),
                    pending: queue.pending,
                };
                series.points.truncate(POINTS - 1);
                series.points.push_front(point);
                (series.at, series.pushed, series.acked) = (at, pushed, acked);
            }
            self.series_by_queue.insert(queue.name.clone(), series);
        }
        (self.queues, self.queue, self.workers, self.keys) = (queues, queue, workers, keys);
    }

    /// A queue's points, newest first.
    pub fn points(&self, queue: &str) -> impl Iterator<Item = Point> {
        self.series_by_queue.get(queue).into_iter().flat_map(|series| series.points.iter().copied())
    }

    pub fn queue_row(&self) -> usize {
        self.queues.iter().position(|queue| Some(&queue.name) == self.queue.as_ref()).unwrap_or(0)
    }

    pub fn key_row(&self) -> usize {
        self.keys.iter().position(|key| Some(&key.key) == self.key.as_ref()).unwrap_or(0)
    }

    /// Moves the selection by `rows`, unless that leaves the table.
    pub fn move_selection(&mut self, rows: isize) {
        if self.keys_focused {
            if let Some(key) = self.keys.get(self.key_row().wrapping_add_signed(rows)) {
                self.key = Some(key.key.clone());
            }
        } else if let Some(queue) = self.queues.get(self.queue_row().wrapping_add_signed(rows)) {
            self.queue = Some(queue.name.clone());
            (self.key, self.workers, self.keys) = Default::default();
        }
    }

    pub fn toggle_order(&mut self) {
        self.order = if self.order == KeyOrder::Depth { KeyOrder::Age } else { KeyOrder::Depth };
        self.key = None;
    }
}
