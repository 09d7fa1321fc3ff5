//! The state that the balancers of one shard share, and the effects that they ask the shard to perform.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use compact_str::CompactString;
use smallvec::SmallVec;

use super::{CreditRequest, PeerMessage, PlannedTransfer, SessionId, Shipment, Token, WorkerId};
use crate::ledger::{BatchBuilder, Claim, EventId, Refusal, Schedule, Time, Timer};
use crate::limits::NOTES_PER_SECOND;
use crate::reply_budget::{Charge, ReplyBudget, Unread};

pub struct Context {
    /// The batch that new records are added to.
    pub draft: BatchBuilder,
    /// The sequence number of the last batch that was applied.
    pub applied: u64,
    /// The ledger's version once `draft` is applied. Records of a later version must not be proposed.
    pub version: u32,
    /// Fencing tokens that are reserved and not yet used.
    pub tokens: Range<u64>,
    /// Whether the Raft leader lease is valid. Leases are granted to workers only while it is.
    pub has_leader_lease: bool,
    /// Set while the shard takes no requests because its log, its reads of bodies or its followers are behind.
    /// Workers' renewals are delayed too.
    pub blocked_since: Option<Time>,
    pub replies: ReplyBudget,
    /// The bytes of the transfers that are on their way.
    pub(super) transfers: Unread,
    /// Until then nothing leaves an outbox or moves to a child, because a backup is taking its snapshots.
    pub transfers_held_until: Time,
    pub effects: Vec<Effect>,
    pub notes: Vec<Note>,
    pub(super) random: fastrand::Rng,
    note_second: u64,
    notes_taken: u32,
    notes_dropped: u64,
}

/// Something for the shard to do.
#[derive(Debug)]
pub enum Effect {
    /// Fetch the bodies and send the runs, once batch `after_batch` is applied. Call
    /// [`super::ActiveBalancer::send`] for each run as it goes out.
    Deliver {
        to: WorkerId,
        pull: Option<SessionId>,
        runs: Vec<Run>,
        after_batch: u64,
        /// The shard holds this until the runs have been written to the client.
        charge: Charge,
    },
    Lost(WorkerId, Token),
    Recall(WorkerId, Token),
    Drain(WorkerId),
    Grace(WorkerId, Duration),
    CreditRequest(WorkerId, CreditRequest),
    Disconnect(WorkerId, Refusal),
    /// The oldest job is done and durable, with this count.
    JobDone(u64),
    /// Send this to the queue's partition with this index, which may be this one.
    Peer(u32, PeerMessage),
    /// Propose to fire these, and then call [`super::ActiveBalancer::end_slice`].
    FireTimers(Vec<Timer>),
    /// The same for schedules, each with the occurrence that is due.
    FireSchedules(Vec<(Arc<Schedule>, Time)>),
    /// Read its bodies and send it, and then call [`super::ActiveBalancer::end_transfer`].
    Transfer(Box<PlannedTransfer>),
    /// Read these bodies for the child with this index, and then call
    /// [`super::ActiveBalancer::end_read_for_parcel`].
    ReadForParcel(u32, Vec<EventId>),
    /// Read the bodies that it lacks and send it, and then call [`super::ActiveBalancer::end_shipment`].
    Ship(Box<Shipment>),
}

/// Consecutive events of one key, sent either as a new lease or as an extension of an existing one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub key: CompactString,
    pub token: Token,
    pub ttl: Duration,
    pub state: Bytes,
    pub events: SmallVec<[EventId; 2]>,
    /// The attempt number of the first event. The events after it have never failed.
    pub attempt: u32,
    /// How many of the first events a handler may have seen before.
    pub redelivered: usize,
    /// For an extension: the last event that was sent under this lease before.
    pub follows: Option<EventId>,
    /// The worker should start it first, and keep a handler on it.
    pub keep_running: bool,
    /// The key's previous lease was on this stream too.
    pub returning: bool,
    /// For a pull that takes claims: the claim on each event.
    pub claims: Box<[Claim]>,
}

/// Something that happened, for the history.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Note {
    pub at: Time,
    pub queue: String,
    pub key: Option<String>,
    pub worker: Option<String>,
    pub kind: &'static str,
    pub detail: String,
}

impl Note {
    /// A key that had no worker got one.
    pub const ASSIGNED: &str = "assigned";
    /// A key went from one worker to another, or lost its worker.
    pub const MOVED: &str = "moved";
    pub const JOINED: &str = "joined";
    pub const LEFT: &str = "left";
    /// An event was nacked, or lost with its lease.
    pub const FAILED: &str = "failed";
    pub const HELD: &str = "held";
    pub const DEAD: &str = "dead";
    pub const BANNED: &str = "banned";
    /// The key's handler has slowed its tenant or its queue.
    pub const THROTTLED: &str = "throttled";
    /// A payload could not be read. There is no queue if it was read for an operator.
    pub const DAMAGED: &str = "damaged";
    /// Notes exceeded their rate limit. The detail is the number that were dropped, and there is no queue.
    pub const DROPPED: &str = "dropped";
}

impl Context {
    pub fn new(draft: BatchBuilder, seed: u64) -> Self {
        Self {
            draft,
            applied: 0,
            version: 1,
            tokens: 0..0,
            has_leader_lease: false,
            blocked_since: None,
            replies: ReplyBudget::default(),
            transfers: Unread::default(),
            transfers_held_until: Time::ZERO,
            effects: Vec::new(),
            notes: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            note_second: 0,
            notes_taken: 0,
            notes_dropped: 0,
        }
    }

    /// Applies the rate limit for notes. Common kinds reach their limit first, so that they cannot crowd out rare
    /// ones.
    pub(super) fn may_note(&mut self, kind: &'static str, now: Time) -> bool {
        let second = now.as_micros() / 1_000_000;
        if second != self.note_second {
            (self.note_second, self.notes_taken) = (second, 0);
            if self.notes_dropped > 0 {
                let detail = std::mem::take(&mut self.notes_dropped).to_string();
                self.notes.push(Note { at: now, kind: Note::DROPPED, detail, ..Note::default() });
            }
        }
        let allowance = match kind {
            Note::ASSIGNED | Note::MOVED => NOTES_PER_SECOND / 4,
            Note::FAILED | Note::THROTTLED => NOTES_PER_SECOND / 2,
            Note::DEAD => NOTES_PER_SECOND * 3 / 4,
            _ => NOTES_PER_SECOND,
        };
        let room = self.notes_taken < allowance;
        self.notes_taken += u32::from(room);
        self.notes_dropped += u64::from(!room);
        room
    }
}
