//! A queue's settings, as the SQS API reads them. `ledger/labels.rs` in the core checks their values.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use keylane_core::{
    ledger::{Size, Value},
    limits::{MIB, NAME_BYTES},
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{unix_millis, uuid};
use crate::{broker::DedupScope, wire::field};

pub const FIFO_SUFFIX: &str = ".fifo";

pub type Settings = BTreeMap<String, String>;

/// The names of settings.
pub mod setting {
    pub const CONTENT_DEDUP: &str = "sqs.content_dedup";
    pub const CREATED: &str = "sqs.created";
    pub const DEAD_LETTER_QUEUE: &str = "sqs.dead_letter_queue";
    pub const DEAD_LETTER_SOURCES: &str = "sqs.dead_letter_sources";
    pub const DEDUP_SCOPE: &str = "sqs.dedup_scope";
    pub const DELAY: &str = "sqs.delay";
    pub const MAX_MESSAGE_SIZE: &str = "sqs.max_message_size";
    pub const MAX_RECEIVES: &str = "sqs.max_receives";
    pub const MODIFIED: &str = "sqs.modified";
    pub const MOVE_TASKS: &str = "sqs.move_tasks";
    pub const RETENTION: &str = "retention";
    pub const THROUGHPUT_LIMIT: &str = "sqs.throughput_limit";
    pub const VISIBILITY_TIMEOUT: &str = "sqs.visibility_timeout";
    pub const WAIT: &str = "sqs.wait";

    /// The value that removes a setting.
    pub const DEFAULT: &str = "default";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The name ends in `.fifo`.
    Fifo,
    /// The SQS API created the queue. Its messages have no key, and so no order.
    Standard,
    /// Another API created the queue. A message may have a key and a dedup id, as any event may.
    Native,
}

/// The queues that may have a queue as their dead-letter queue.
#[derive(Debug)]
pub enum Sources {
    All,
    None,
    /// Names or ARNs.
    Only(Vec<String>),
}

#[derive(Debug)]
pub struct SqsQueue {
    pub name: String,
    pub kind: Kind,
    pub shards: u32,
    /// In milliseconds since the Unix epoch.
    pub created: Option<u64>,
    pub modified: Option<u64>,
    pub visibility_timeout: Duration,
    pub delay: Duration,
    pub wait: Duration,
    pub retention: Option<Duration>,
    pub max_message_bytes: u64,
    pub content_dedup: bool,
    pub dedup_scope: DedupScope,
    /// Only remembered, since there is no limit on throughput.
    pub throughput_per_key: bool,
    /// A name or an ARN.
    pub dead_letter_queue: Option<String>,
    pub max_receives: u32,
    pub dead_letter_sources: Option<Sources>,
    /// Keeps this queue's message ids apart from those of other queues.
    id_seed: u64,
}

impl SqsQueue {
    pub fn new(name: &str, settings: &Settings) -> Self {
        fn parsed<T: Value>(settings: &Settings, name: &str) -> Option<T> {
            T::parse(settings.get(name)?).ok()
        }
        let text = |name| settings.get(name).map(String::as_str);
        let time = |name| humantime::parse_rfc3339(text(name)?).ok().map(unix_millis);
        let (created, shards) = (time(setting::CREATED), parsed(settings, "shards").unwrap_or(1));
        let kind = match created {
            _ if is_fifo(name) => Kind::Fifo,
            Some(_) => Kind::Standard,
            None => Kind::Native,
        };
        let dedup_scope = match text(setting::DEDUP_SCOPE) {
            Some("queue") => DedupScope::Queue,
            None if kind == Kind::Fifo && shards == 1 => DedupScope::Queue,
            _ => DedupScope::Key,
        };
        let sources = text(setting::DEAD_LETTER_SOURCES).map(|sources| match sources {
            "all" => Sources::All,
            "none" => Sources::None,
            _ => Sources::Only(sources.split(',').map(|it| it.trim().to_owned()).collect()),
        });
        let max_message_size: Option<Size> = parsed(settings, setting::MAX_MESSAGE_SIZE);
        Self {
            name: name.to_owned(),
            kind,
            shards,
            created,
            modified: time(setting::MODIFIED),
            visibility_timeout: parsed(settings, setting::VISIBILITY_TIMEOUT)
                .unwrap_or(Duration::from_secs(30)),
            delay: parsed(settings, setting::DELAY).unwrap_or_default(),
            wait: parsed(settings, setting::WAIT).unwrap_or_default(),
            retention: parsed(settings, setting::RETENTION),
            max_message_bytes: max_message_size.map_or(MIB as u64, |size| size.0),
            content_dedup: text(setting::CONTENT_DEDUP) == Some("true"),
            dedup_scope,
            throughput_per_key: text(setting::THROUGHPUT_LIMIT) == Some("key"),
            dead_letter_queue: text(setting::DEAD_LETTER_QUEUE).map(str::to_owned),
            max_receives: parsed(settings, setting::MAX_RECEIVES).unwrap_or(10),
            dead_letter_sources: sources,
            id_seed: xxh3_64_with_seed(name.as_bytes(), created.unwrap_or_default()),
        }
    }

    /// The `MessageId` of an event that was sent to this queue. It is computed, so that a duplicate gets the id of its
    /// original, and it ends in the event's id.
    pub fn message_id(&self, event_id: u64) -> String {
        uuid(xxh3_64_with_seed(&event_id.to_le_bytes(), self.id_seed), event_id)
    }

    pub(super) fn dead_letters_go_to(&self, queue: &str) -> bool {
        self.dead_letter_queue.as_deref().map(queue_name) == Some(queue)
    }

    pub(super) fn takes_dead_letters_of(&self, queue: &str) -> bool {
        match &self.dead_letter_sources {
            None | Some(Sources::All) => true,
            Some(Sources::None) => false,
            Some(Sources::Only(sources)) => sources.iter().any(|it| queue_name(it) == queue),
        }
    }
}

pub fn is_fifo(queue: &str) -> bool {
    queue.ends_with(FIFO_SUFFIX)
}

/// The settings of a queue that the SQS API creates: SQS's defaults, and none of the limits that SQS lacks.
pub fn initial_settings(now: SystemTime) -> Settings {
    let created = humantime::format_rfc3339_millis(now).to_string();
    let settings = [
        (setting::CREATED, created.as_str()),
        (setting::RETENTION, "4d"),
        // An expired message becomes one of the queue's own dead letters, where an operator can still save it.
        ("dead_ttl", "1d"),
        ("dedup_window", "5m"),
        ("max_dedup_ids", "1000000000"),
        ("max_pending_per_key", "1000000000"),
        ("max_bytes_per_key", "1024TiB"),
    ];
    settings.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// The name in `arn:PARTITION:sqs:REGION:ACCOUNT:NAME`.
pub fn queue_in_arn(arn: &str) -> Option<&str> {
    let is_plain = arn.len() <= NAME_BYTES
        && arn.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte));
    match Vec::from_iter(arn.splitn(6, ':'))[..] {
        ["arn", _, "sqs", _, _, name] if is_plain && field::queue(name).is_ok() => Some(name),
        _ => None,
    }
}

/// The queue that a setting refers to, by its ARN or by its name.
pub(super) fn queue_name(reference: &str) -> &str {
    queue_in_arn(reference).unwrap_or(reference)
}
