//! What `top` knows: the server's last answer, each queue's recent past, and what is selected.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use keylane::{
    Admin, Error, ErrorKind,
    admin::{Key, KeyOrder, Queue, Worker},
};

/// Points in a plot: more than a screen is wide.
const POINTS: usize = 256;
/// Workers and keys that are fetched: more than a screen is high.
const ROWS: u32 = 100;
/// A rate over less time than this would be mostly noise.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(90);

/// What to fetch, given what is selected.
#[derive(PartialEq)]
pub struct Question {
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

impl Question {
    pub async fn ask(self, admin: &Admin) -> Result<Snapshot, Error> {
        let queues = admin.queues().all().await?;
        let at = Instant::now();
        let asked = queues.iter().find(|queue| Some(&queue.name) == self.queue.as_ref());
        let queue = asked.or(queues.first()).map(|queue| queue.name.clone());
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
    /// Per second.
    pub pushed: f64,
    pub acked: f64,
    pub pending: u64,
}

/// A queue's points, newest first, and the counters that the next is measured from.
struct Past {
    points: VecDeque<Point>,
    at: Instant,
    pushed: u64,
    acked: u64,
}

pub struct Model {
    pub server: String,
    pub queues: Vec<Queue>,
    pub workers: Vec<Worker>,
    pub keys: Vec<Key>,
    pub order: KeyOrder,
    /// The arrows move among keys, not among queues.
    pub on_keys: bool,
    /// Why the figures are not fresh.
    pub trouble: Option<String>,
    /// Selections are names, so that they follow their rows when the order changes.
    queue: Option<String>,
    key: Option<String>,
    pasts: HashMap<String, Past>,
}

impl Model {
    pub fn new(server: &str, queue: Option<String>) -> Self {
        Self {
            server: server.into(),
            queues: Vec::new(),
            workers: Vec::new(),
            keys: Vec::new(),
            order: KeyOrder::Depth,
            on_keys: false,
            trouble: None,
            queue,
            key: None,
            pasts: HashMap::new(),
        }
    }

    pub fn question(&self) -> Question {
        Question { queue: self.queue.clone(), order: self.order }
    }

    pub fn take(&mut self, answer: Result<Snapshot, Error>) {
        self.trouble = answer.as_ref().err().map(Error::to_string);
        let Ok(Snapshot { at, queues, queue, workers, keys }) = answer else { return };
        let mut pasts = std::mem::take(&mut self.pasts);
        for queue in &queues {
            let counters = queue.counters.unwrap_or_default();
            let (pushed, acked) = (counters.pushed, counters.acked);
            let new = || Past { points: VecDeque::new(), at, pushed, acked };
            let mut past = pasts.remove(&queue.name).unwrap_or_else(new);
            if at - past.at >= SHORTEST_SAMPLE {
                // Counters start again from zero when the server does.
                let rate =
                    |now: u64, then| now.saturating_sub(then) as f64 / (at - past.at).as_secs_f64();
                let point = Point {
                    pushed: rate(pushed, past.pushed),
                    acked: rate(acked, past.acked),
                    pending: queue.pending,
                };
                past.points.truncate(POINTS - 1);
                past.points.push_front(point);
                (past.at, past.pushed, past.acked) = (at, pushed, acked);
            }
            self.pasts.insert(queue.name.clone(), past);
        }
        (self.queues, self.queue, self.workers, self.keys) = (queues, queue, workers, keys);
    }

    /// Newest first.
    pub fn points(&self, queue: &str) -> impl Iterator<Item = Point> {
        self.pasts.get(queue).into_iter().flat_map(|past| past.points.iter().copied())
    }

    pub fn queue_row(&self) -> usize {
        self.queues.iter().position(|queue| Some(&queue.name) == self.queue.as_ref()).unwrap_or(0)
    }

    pub fn key_row(&self) -> usize {
        self.keys.iter().position(|key| Some(&key.key) == self.key.as_ref()).unwrap_or(0)
    }

    /// Moves the selection by `rows`, unless that leaves the table.
    pub fn step(&mut self, rows: isize) {
        if self.on_keys {
            if let Some(key) = self.keys.get(self.key_row().wrapping_add_signed(rows)) {
                self.key = Some(key.key.clone());
            }
        } else if let Some(queue) = self.queues.get(self.queue_row().wrapping_add_signed(rows)) {
            self.queue = Some(queue.name.clone());
            (self.key, self.workers, self.keys) = Default::default();
        }
    }

    pub fn flip_order(&mut self) {
        self.order = if self.order == KeyOrder::Depth { KeyOrder::Age } else { KeyOrder::Depth };
        self.key = None;
    }
}
