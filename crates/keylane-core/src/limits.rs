//! The fixed limits, each with its reason. `docs/limits.md` lists them for users.

use std::time::Duration;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

// What a request may hold.

/// Queue names appear in metrics, paths of URLs and access patterns, so they are short and plain.
pub const QUEUE_NAME_BYTES: usize = 128;
/// Every live key is held in memory, and repeated in each lease and ack.
pub const KEY_BYTES: usize = KIB;
/// Event types, dedup ids, worker names and source names.
pub const NAME_BYTES: usize = 256;
/// One event, with its headers and its key's state, fits a message with room to spare.
pub const PAYLOAD_BYTES: usize = MIB;
/// The headers of one event: their number, and their names and values together.
pub const HEADERS: usize = 64;
pub const HEADER_BYTES: usize = 16 * KIB;
/// Key state is held in memory and sent with every lease.
pub const STATE_BYTES: usize = 16 * KIB;
/// A failure's reason is kept in memory. Longer ones are cut, since a nack must not fail for it.
pub const REASON_BYTES: usize = KIB;
/// Events in a push, and entries in an ack or the like: a few milliseconds of the shard's time.
pub const BATCH_EVENTS: usize = 100_000;
/// One request, encoded.
pub const REQUEST_BYTES: usize = 16 * MIB;
/// A request for health, reflection, the cluster or a backup. These are never refused for load.
pub const CONTROL_REQUEST_BYTES: usize = 16 * KIB;
/// What decoding any request may take, beyond four times its size: room for some thousands of tiny entries.
pub const FREE_DECODING_BYTES: usize = MIB;
/// What one may borrow beyond that: enough for the longest list of the smallest entries.
pub const DECODING_BYTES: usize = 16 * MIB;
/// What all may borrow together. Further ones wait.
pub const SHARED_DECODING_BYTES: usize = 64 * MIB;
/// Responses are filled to this, which keeps them under the 4 MiB that gRPC clients accept by default.
pub const RESPONSE_BYTES: usize = 2 * MIB;
/// Refused events of one push that get a whole message. With one for each, the answer could pass 4 MiB.
pub const EXPLAINED_REFUSALS: usize = 1000;
/// Delays and durations in settings. Far enough for any plan, near enough that no sum overflows.
pub const LONGEST_DURATION: Duration = Duration::from_secs(10 * 366 * 24 * 3600);
/// A pull that asks to wait longer is answered, empty, after this.
pub const PULL_WAIT: Duration = Duration::from_secs(300);
/// Priorities run from 0 to this.
pub const TOP_PRIORITY: u8 = 9;
/// Entries in a page of a list, and how many when the request does not say.
pub const PAGE_SIZE: usize = 1000;
pub const DEFAULT_PAGE_SIZE: usize = 100;

// Producers.

/// How far a batch's `sequence` may be ahead of its `seen`: the ledger keeps that many results.
pub const UNSEEN_BATCHES: u64 = 64;
/// Batches that a stream may have unanswered: enough to keep the disk busy.
pub const STREAM_CREDIT: u32 = 16;
/// The streams to a queue's shards divide that credit, down to this.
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
/// Assignments of keys with nothing unfinished, per queue. Beyond this the longest idle go early.
pub const IDLE_ASSIGNMENTS: usize = 100_000;
/// Purges and resumes of a whole queue that are under way or wait their turn.
pub const JOBS: usize = 64;

// Backup and restore.

/// A backup whose caller reads nothing for this long is given up, and lets go of its files.
pub const BACKUP_READ_TIMEOUT: Duration = Duration::from_secs(60);
/// How far a restore moves ids and tokens ahead: twelve days' worth at a million a second, and further
/// for each second of the backup's age. Some thousands of restores still leave them below 2^53.
pub const RESTORE_GAP: u64 = 1 << 40;
pub const RESTORE_GAP_PER_SECOND: u64 = 4_000_000;

// Files that `keylane push` reads.

/// Lines of title above a table's header. Beyond this, the key field is taken to be missing.
pub const TITLE_LINES: usize = 100;
/// Columns of a table: as many as a spreadsheet can have.
pub const TABLE_COLUMNS: usize = 16_384;
/// Rows that have been sent and whose outcome has not been counted yet.
pub const UNCOUNTED_ROWS: usize = 65_536;
// Queues.

/// Types with a priority, and types with a time to live: an event in memory has one byte to name its type.
pub const TYPE_SETTINGS: usize = 255;

// The shard.

/// What an event or a lease adds to a response, at most, beyond its own bytes.
pub const SENT_EVENT_OVERHEAD: usize = 192;
/// Requests that wait for the shard. Their senders wait beyond this.
pub const QUEUED_REQUESTS: usize = 256;
/// The shard takes no more requests while this much is proposed and not applied: bytes, and replies.
pub const UNAPPLIED_BYTES: usize = 32 * MIB;
pub const UNAPPLIED_REPLIES: usize = 65_536;
/// The bytes of the pushes among the requests that wait for the shard.
pub const QUEUED_PUSH_BYTES: usize = 32 * MIB;
/// A batch is closed once it is this large, so that one entry is never long in writing or sending.
pub const BATCH_BYTES: usize = 2 * MIB;
/// Reads of bodies that are under way.
pub const FETCHES: usize = 4096;
/// What may wait to be read by one worker. One that reads never comes near; one that does not is disconnected.
pub const OUTBOX_BYTES: usize = 2 * INBOX_BYTES;
/// Notes for the history. More are counted, not kept.
pub const NOTES_PER_SECOND: u32 = 2000;

// The cluster.

/// Members of a cluster. Each more slows every push, and seven already survive the loss of three.
pub const MEMBERS: usize = 9;
/// One message between nodes: far above the largest entry of the log.
pub const REPLICATION_BYTES: usize = 256 * MIB;
/// The log that a node keeps behind its checkpoint, so that one that restarts needs no snapshot.
pub const LOG_KEPT: u64 = 256 * MIB as u64;
/// What a leader keeps beyond that, and beyond twice the backlog, for a node that is catching up.
pub const LOG_HELD: u64 = 1024 * MIB as u64;
/// Shards of one queue, and of the pool. Each is five threads and a Raft group on every node that holds it.
pub const SHARDS: u32 = 64;
/// Snapshots that a node sends at once, so that moving many shards leaves the disk to the queues.
pub const SNAPSHOTS: usize = 2;
/// What a worker has reported and its shards have not confirmed. Beyond this its stream is not read.
pub const UNCONFIRMED_BYTES: usize = 32 * MIB;

// The server's ports.

/// HTTP/2 windows: what a client may send ahead of the server's reading, which is also the memory
/// that it can hold. At 150 MB/s a stream's window lasts 25 ms. One stalled stream leaves room for others.
pub const STREAM_WINDOW: u32 = 4 * MIB as u32;
pub const CONNECTION_WINDOW: u32 = 16 * MIB as u32;
/// A batch of a thousand small events fits one HTTP/2 frame.
pub const FRAME_BYTES: u32 = 256 * KIB as u32;
/// Unary requests that have been read and not answered, together. Beyond this, large ones are shed.
pub const WAITING_REQUEST_BYTES: usize = 256 * MIB;
/// Acks and stream messages that have partly arrived, together. Beyond this, a connection may have only a batch or two.
pub const ARRIVING_BYTES: usize = 256 * MIB;
pub const ARRIVING_PER_CONNECTION: usize = 2 * MIB;
/// Replies that have not been read get a quarter of the memory budget: at least room for a few whole responses,
/// and at most for the inboxes of eight workers.
pub const MIN_REPLY_BYTES: usize = 8 * RESPONSE_BYTES;
pub const MAX_REPLY_BYTES: usize = 8 * INBOX_BYTES;
/// When that memory runs short, a client that has read nothing of a reply for this long is disconnected.
pub const UNREAD_REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// Lists and look-ups that are being put together, each of up to a whole response.
pub const LISTS_AT_ONCE: usize = 16;
/// Connections beyond `--max-connections`, for operators and other nodes, and to tell a client why it is refused.
pub const SPARE_CONNECTIONS: usize = 256;
/// For a TLS handshake, for the start of HTTP/2, and for a whole exchange on the HTTP port.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// The HTTP port has a few scrapers, probes and people.
pub const HTTP_CONNECTIONS: usize = 256;
/// File descriptors that gRPC connections leave for the log, the history and the HTTP port.
pub const RESERVED_FILES: usize = 1024;
/// Tokens or addresses that each have a call rate of their own at one time.
pub const RATE_LIMITED_CALLERS: usize = 100_000;
/// The settings, the tokens and each TLS file.
pub const SETTINGS_FILE_BYTES: usize = 4 * MIB;
/// The highest value of a server setting that counts something.
pub const SETTING_COUNT: usize = 10_000_000;

// The log and the history.

/// Lines a second about each kind of trouble with events, and how long's worth may come at once.
pub const WARNING_RATE: u32 = 1;
pub const WARNING_BURST: Duration = Duration::from_secs(10);
/// Entries a second of one kind. At this rate a flood takes over an hour to push older entries out.
pub const HISTORY_RATE: u32 = 100;
/// After a quiet spell, this long's worth may come at once.
pub const HISTORY_BURST: Duration = Duration::from_secs(10);
/// Entries on their way to the disk: room for a minute's figures of every queue.
pub const HISTORY_BACKLOG: usize = 16_384;
pub const HISTORY_CACHE_BYTES: usize = 8 * MIB;
