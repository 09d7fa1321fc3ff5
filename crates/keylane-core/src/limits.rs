//! The fixed limits, each with its reason. `docs/limits.md` lists them for users.

use std::time::Duration;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

// What a request may hold.

/// Queue names appear in metrics, paths of URLs and access patterns, so they are short and plain.
pub const QUEUE_NAME_BYTES: usize = 128;
/// Every key with unfinished events is held in memory, and is repeated in each lease and ack.
pub const KEY_BYTES: usize = KIB;
/// Event types, dedup ids, and the names of workers, sources, timers and schedules.
pub const NAME_BYTES: usize = 256;
/// One event, with its headers and its key's state, fits a message with room to spare.
pub const PAYLOAD_BYTES: usize = MIB;
/// The headers of one event: their number, and their names and values together.
pub const HEADERS: usize = 64;
pub const HEADER_BYTES: usize = 16 * KIB;
/// Key state is held in memory and sent with every lease.
pub const STATE_BYTES: usize = 16 * KIB;
/// A failure's reason is kept in memory. A longer one is truncated, because a nack must not fail over its reason.
pub const REASON_BYTES: usize = KIB;
/// Events in a push, entries in an ack, nack, release or renewal, and timers that a request's acks cancel. This many
/// take the shard a few milliseconds.
pub const BATCH_EVENTS: usize = 100_000;
/// One request, encoded.
pub const REQUEST_BYTES: usize = 16 * MIB;
/// A health, reflection, cluster or backup request. These are small because they are never refused under load.
pub const CONTROL_REQUEST_BYTES: usize = 16 * KIB;
/// The memory that decoding any request may use, on top of four times its size. It fits some thousands of tiny
/// entries.
pub const FREE_DECODING_BYTES: usize = MIB;
/// The extra memory that decoding one request may borrow: enough for the longest list of the smallest entries.
pub const DECODING_BYTES: usize = 16 * MIB;
/// The extra memory that all requests may borrow together. Further requests wait.
pub const SHARED_DECODING_BYTES: usize = 64 * MIB;
/// How deeply JSON may nest its objects and lists. No message needs half as many levels.
pub const JSON_DEPTH: usize = 16;
/// A larger message is converted to or from JSON on a thread of its own, so that it does not delay other calls.
pub const INLINE_JSON_BYTES: usize = 16 * KIB;
/// The larger messages that are being converted at one time. Each may use `DECODING_BYTES`. Further ones wait.
pub const JSON_CONVERSIONS: usize = 4;
/// Responses are filled to this, which keeps them under the 4 MiB that gRPC clients accept by default.
pub const RESPONSE_BYTES: usize = 2 * MIB;
/// The number of refused events in one push that get a full error message. Without a limit, the response could
/// exceed 4 MiB.
pub const EXPLAINED_REFUSALS: usize = 1000;
/// Delays, and durations in settings. Ten years is enough for any use, and no sum of such durations overflows.
pub const LONGEST_DURATION: Duration = Duration::from_secs(10 * 366 * 24 * 3600);
/// The longest wait of a pull. One that asks for more gets an empty response after this time.
pub const PULL_WAIT: Duration = Duration::from_secs(300);
/// Priorities run from 0 to this.
pub const TOP_PRIORITY: u8 = 9;
/// Entries in a page of a list, and how many when the request does not say.
pub const PAGE_SIZE: usize = 1000;
pub const DEFAULT_PAGE_SIZE: usize = 100;

// Producers.

/// How far a batch's `sequence` may be ahead of its `seen`. The ledger keeps that many results for each producer.
pub const UNSEEN_BATCHES: u64 = 64;
/// Batches that a stream may have unanswered: enough to keep the disk busy.
pub const STREAM_CREDIT: u32 = 16;
/// A producer's streams to the shards of a queue share that credit, but each gets at least this much.
pub const MIN_STREAM_CREDIT: u32 = 4;
/// Numbered producers that one queue remembers, and for how long after their last batch.
pub const PRODUCERS: usize = 100_000;
pub const PRODUCER_MEMORY: Duration = Duration::from_secs(3600);
/// Sources whose positions one queue remembers.
pub const SOURCES: usize = 100_000;

// Workers.

/// Events in one inbox, which also bounds a worker's concurrency and a pull's `max_keys`.
pub const INBOX_EVENTS: u32 = 100_000;
pub const DEFAULT_INBOX_EVENTS: u32 = 20_000;
/// Bytes in one inbox.
pub const INBOX_BYTES: usize = 64 * MIB;
/// Workers and open pulls of one queue.
pub const WORKERS: usize = 20_000;
/// Assignments of keys that have no unfinished events, per queue. Beyond this, the longest idle are dropped early.
pub const IDLE_ASSIGNMENTS: usize = 100_000;
/// The latest leases that were taken from workers, which a queue's partition remembers through a change of leader.
pub const TAKEN_AWAY_LEASES: usize = 1024;
/// Purges and resumes of a whole queue that are running or waiting.
pub const JOBS: usize = 64;

// The SQS API.

/// The payload and headers of one message. SQS allows 1 MiB, and a binary attribute grows by a third as a header.
pub const SEND_BYTES: usize = 3 * MIB / 2;
/// How long a receive can be repeated with the same attempt id. SQS has the same limit.
pub const RECEIVE_ATTEMPT_MEMORY: Duration = Duration::from_secs(300);
/// The body of one request. JSON's escapes can make a message of 1 MiB six times as long.
pub const SQS_REQUEST_BYTES: usize = 8 * MIB;
/// The values in a request, and its levels. The largest valid batch has under a thousand values, on seven levels.
pub const SQS_VALUES: usize = 4096;
pub const SQS_DEPTH: usize = 8;
/// A message's `AWSTraceHeader`, which does not count towards its size.
pub const SQS_TRACE_BYTES: usize = 4 * KIB;
/// Queues whose SQS settings a node keeps in memory. Beyond this, it reads them again.
pub const SQS_CACHED_QUEUES: usize = 16_384;

// Backup and restore.

/// A backup whose caller reads nothing for this long is aborted, which releases its files.
pub const BACKUP_READ_TIMEOUT: Duration = Duration::from_secs(60);
/// How far a restore moves ids and tokens ahead: twelve days' worth at a million a second, plus more for each
/// second of the backup's age. They stay below 2^53 through some thousands of restores.
pub const RESTORE_GAP: u64 = 1 << 40;
pub const RESTORE_GAP_PER_SECOND: u64 = 4_000_000;

// Files that `keylane push` reads.

/// Title lines above a table's header. If there is no header within these, the key field is reported as missing.
pub const TITLE_LINES: usize = 100;
/// Columns of a table: as many as a spreadsheet can have.
pub const TABLE_COLUMNS: usize = 16_384;
/// Rows that have been sent and whose outcome has not been counted yet.
pub const UNCOUNTED_ROWS: usize = 65_536;

// Tenants, timers and schedules.

/// The highest weight. A tenant's turn can be this many times as long as another's.
pub const TOP_WEIGHT: u32 = 1000;
/// Tenants with settings of their own, and tenants whose throttle is logged, in one partition of a queue.
pub const TENANT_OVERRIDES: usize = 100_000;
/// Unfinished events and dead letters of one shard whose payloads were replaced. Each checkpoint looks all of them up.
pub const REPLACED_EVENTS: usize = 10_000;
/// Schedules in one partition of a queue, and the payload of each, which is held in memory.
pub const SCHEDULES: usize = 10_000;
pub const SCHEDULE_PAYLOAD_BYTES: usize = 64 * KIB;
/// The largest queues, and the largest tenants of each, that have metrics.
pub const QUEUES_WITH_TENANT_METRICS: usize = 20;
pub const TENANTS_WITH_METRICS: u32 = 10;
/// Messages between partitions that wait to be sent, and as many that are on their way. Further ones are dropped,
/// and repeated later.
pub const PEER_MESSAGES: usize = 4096;

// Pipelines.

/// What a handler may emit for one event, in the SDKs. With these, an ack always fits in a request.
pub const EMITS: usize = 1000;
pub const EMIT_BYTES: usize = 4 * MIB;
/// The Rust SDK's worker starts no handler while the server has not confirmed this much of what it has emitted.
pub const UNCONFIRMED_EMIT_BYTES: usize = 32 * MIB;
/// The queues in one `fan_out` setting. Each of them costs the outbox a place for every event.
pub const FAN_OUT_TARGETS: usize = 64;
/// The bytes that may wait in a partition's outbox for one queue, before the keys that emit to it are slowed.
pub const OUTBOX_BYTES: u64 = 256 * MIB as u64;
/// One transfer from an outbox to a partition. The target stores it in a few milliseconds.
pub const TRANSFER_EVENTS: usize = 16_384;
pub const TRANSFER_BYTES: usize = 2 * MIB;
/// The transfers that one shard has on their way.
pub const TRANSFERS_BYTES: usize = 64 * MIB;
/// The partitions whose last transfers a queue remembers. At this limit, one that has been silent for
/// `SENDER_MEMORY` is forgotten.
pub const SENDERS: usize = 100_000;
pub const SENDER_MEMORY: Duration = Duration::from_secs(7 * 24 * 3600);
/// The targets that a queue's description lists.
pub const LISTED_TARGETS: usize = 100;
/// The rows and bytes that the PostgreSQL source copies at once. They bound its memory.
pub const POSTGRES_BATCH_ROWS: usize = 8192;
pub const POSTGRES_BATCH_BYTES: usize = 4 * MIB;
/// The `headers` column of a row, as JSON text. Escapes can make it six times as long as the headers.
pub const POSTGRES_HEADERS_BYTES: usize = 8 * HEADER_BYTES;
/// Keys that the PostgreSQL source passes over. Each read lists them all. At this limit it waits.
pub const POSTGRES_BLOCKED_KEYS: usize = 100_000;
/// PostgreSQL's 63 bytes, less the suffix of the table that records the source's progress.
pub const POSTGRES_TABLE_NAME_BYTES: usize = 54;
/// The connections that a source's metrics port serves at once, and how long each may last.
pub const SOURCE_METRICS_CONNECTIONS: usize = 16;
pub const SOURCE_METRICS_TIMEOUT: Duration = Duration::from_secs(10);

// Queues.

/// Event types with a priority, and as many with a time to live, a `keep` or a `fan_out`. An event in memory
/// identifies its type with one byte.
pub const TYPE_SETTINGS: usize = 255;
/// A queue's `tag.NAME` and `sqs.NAME` settings: their number, one name, one value, and all of them together. They
/// are held in memory, and fit the 50 tags that SQS allows.
pub const LABELS: usize = 128;
pub const LABEL_NAME_BYTES: usize = KIB;
pub const LABEL_VALUE_BYTES: usize = 8 * KIB;
pub const LABEL_BYTES: usize = 128 * KIB;

// The shard.

/// The most that an event or a lease adds to a response, beyond its own bytes.
pub const SENT_EVENT_OVERHEAD: usize = 192;
/// Requests in one group for the shard. At most three groups wait, and beyond that their senders do.
pub const QUEUED_REQUESTS: usize = 256;
/// The shard takes no more requests while this many bytes, or this many replies, wait for a proposal to be applied.
pub const UNAPPLIED_BYTES: usize = 32 * MIB;
pub const UNAPPLIED_REPLIES: usize = 65_536;
/// The bytes of the pushes among the requests that wait for the shard.
pub const QUEUED_PUSH_BYTES: usize = 32 * MIB;
/// A batch is proposed once it is this large, so that no single entry takes long to write or send.
pub const BATCH_BYTES: usize = 2 * MIB;
/// Reads of event bodies that are in progress.
pub const FETCHES: usize = 4096;
/// The bytes that may wait to be read by one worker. Only a worker that has stopped reading reaches this, and it is
/// disconnected.
pub const MAILBOX_BYTES: usize = 2 * INBOX_BYTES;
/// Notes for the history. Further notes are counted and dropped.
pub const NOTES_PER_SECOND: u32 = 2000;

// The cluster.

/// Members of a cluster. Each additional member slows every push, and seven already survive the loss of three.
pub const MEMBERS: usize = 9;
/// One message between nodes: far above the largest entry of the log.
pub const REPLICATION_BYTES: usize = 256 * MIB;
/// The log that a node keeps behind its checkpoint, so that one that restarts needs no snapshot.
pub const LOG_KEPT: u64 = 256 * MIB as u64;
/// The additional log that a leader keeps for a node that is catching up, on top of `LOG_KEPT` and twice the
/// backlog.
pub const LOG_HELD: u64 = 1024 * MIB as u64;
/// Shards of one queue, and of the pool. Each costs five threads and a Raft group on every node that holds it.
pub const SHARDS: u32 = 64;
/// Bytes that a partition sends to one new shard at a time while its queue grows. The last event may exceed it.
pub const SHIPMENT_BYTES: usize = MIB;
/// Keys that one new shard may be asking for at a time. Further keys wait until their turn to move.
pub const ASKED_KEYS: usize = 100_000;
/// Snapshots that a node sends at once, so that moving many shards does not saturate the disk.
pub const SNAPSHOTS: usize = 2;
/// Bytes of a worker's reports that its shards have not confirmed. Beyond this, the server stops reading its
/// stream.
pub const UNCONFIRMED_BYTES: usize = 32 * MIB;

// The server's ports.

/// HTTP/2 windows: how much a client may send ahead of the server's reading, and so how much memory it can occupy.
/// At 150 MB/s a stream's window lasts 25 ms. The connection's window is larger, so that one stalled stream does
/// not block others.
pub const STREAM_WINDOW: u32 = 4 * MIB as u32;
pub const CONNECTION_WINDOW: u32 = 16 * MIB as u32;
/// A batch of a thousand small events fits one HTTP/2 frame.
pub const FRAME_BYTES: u32 = 256 * KIB as u32;
/// The total size of unary requests that have been read and not answered. Beyond this, large requests are refused.
pub const WAITING_REQUEST_BYTES: usize = 256 * MIB;
/// The total size of acks and stream messages that have partly arrived. Beyond this, each connection is limited to
/// a batch or two.
pub const ARRIVING_BYTES: usize = 256 * MIB;
pub const ARRIVING_PER_CONNECTION: usize = 2 * MIB;
/// Unread replies get a quarter of the memory budget, but at least a few whole responses, and at most the inboxes
/// of eight workers.
pub const MIN_REPLY_BYTES: usize = 8 * RESPONSE_BYTES;
pub const MAX_REPLY_BYTES: usize = 8 * INBOX_BYTES;
/// When that memory runs short, a client that has read nothing of a reply for this long is disconnected.
pub const UNREAD_REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// List and look-up responses that are being built at one time. Each can be as large as a whole response.
pub const LISTS_AT_ONCE: usize = 16;
/// Connections that wait to be accepted. After a restart, every client connects at the same moment.
pub const LISTEN_BACKLOG: i32 = 4096;
/// Connections beyond `--max-connections`, for operators and other nodes, and to tell a client why it is refused.
pub const SPARE_CONNECTIONS: usize = 256;
/// The timeout for a TLS handshake, for a connection's first bytes, and for a whole exchange on the HTTP port.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the rest of a refused HTTP request is read and discarded. Many clients read the answer only after they
/// have sent everything.
pub const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);
/// Connections to the HTTP port, which serves only a few scrapers, probes and browsers.
pub const HTTP_CONNECTIONS: usize = 256;
/// File descriptors that gRPC connections leave for the log, the history and the HTTP port.
pub const RESERVED_FILES: usize = 1024;
/// Tokens or addresses whose call rate is tracked separately at one time.
pub const RATE_LIMITED_CALLERS: usize = 100_000;
/// The size of a file for `keylane apply`. It has room for the most tenants that a shard can configure.
pub const APPLY_FILE_BYTES: usize = 32 * MIB;
/// The size of a file of settings, tokens or passwords, and of each TLS file.
pub const SETTINGS_FILE_BYTES: usize = 4 * MIB;
/// The highest value of a server setting that counts something.
pub const SETTING_COUNT: usize = 10_000_000;

// The log and the history.

/// Warnings per second for each kind of problem with events, and the size of a burst, in seconds at that rate.
pub const WARNING_RATE: u32 = 1;
pub const WARNING_BURST: Duration = Duration::from_secs(10);
/// History entries per second of one kind. At this rate, a flood takes over an hour to push out older entries.
pub const HISTORY_RATE: u32 = 100;
/// The size of a burst of history entries, in seconds at that rate.
pub const HISTORY_BURST: Duration = Duration::from_secs(10);
/// History entries that wait to be written: enough for the per-minute statistics of every queue.
pub const HISTORY_BACKLOG: usize = 16_384;
pub const HISTORY_CACHE_BYTES: usize = 8 * MIB;

// Webhooks.

/// The usual limit of web servers on a request's first line.
pub const WEBHOOK_URL_BYTES: usize = 8 * KIB;
/// The highest `--timeout`. It is below the default `handler_timeout`.
pub const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(600);
/// A longer `Retry-After` is shortened to this, so that a mistake cannot stop a key for days.
pub const WEBHOOK_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// The longest that one response holds back a receiver's other keys, and so the longest that `key resume` is delayed.
pub const WEBHOOK_THROTTLE: Duration = Duration::from_secs(30);
/// The overloaded receivers that a sender remembers. They take about 3 MiB.
pub const WEBHOOK_THROTTLED_RECEIVERS: usize = 100_000;
/// The size of a response's headers, and how much of its body is read.
pub const WEBHOOK_RESPONSE_BYTES: usize = 64 * KIB;
/// A body is read only to keep its connection, which is not worth a longer wait.
pub const WEBHOOK_BODY_TIMEOUT: Duration = Duration::from_secs(1);
/// For all receivers together. With the default concurrency, it leaves room within 1,024 open files.
pub const WEBHOOK_IDLE_CONNECTIONS: usize = 512;
/// Shorter than the time after which load balancers usually forget a connection.
pub const WEBHOOK_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How many of a name's IPv4 addresses are tried, and how many of its IPv6 addresses.
pub const WEBHOOK_ADDRESSES: usize = 4;
/// Names that are being looked up. Each holds one of tokio's 512 threads for blocking calls.
pub const WEBHOOK_LOOKUPS: usize = 384;
/// Secrets that sign one webhook. A rotation needs two.
pub const WEBHOOK_SECRETS: usize = 8;
/// Enough for 100,000 tenants with two secrets each.
pub const WEBHOOK_SECRET_FILE_BYTES: usize = 16 * MIB;
