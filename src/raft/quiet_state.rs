//! What a group keeps in order to become [quiet](super::quiet).

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::convert::pb;

pub struct Quiet {
    pub state: Mutex<State>,
    pub is_quiet: watch::Sender<bool>,
}

pub struct State {
    /// The index of the log's last entry, and since when it has been the last.
    pub log_end: (Option<u64>, Instant),
    pub driver_ran: Instant,
    /// On the leader: the listing for each follower, with the follower's address. Empty unless the group is idle.
    pub listings: Vec<(String, pb::QuietGroup)>,
    /// On a follower: when it last accepted a listing.
    pub accepted: Option<Instant>,
}

impl Default for Quiet {
    fn default() -> Self {
        let now = Instant::now();
        let state =
            State { log_end: (None, now), driver_ran: now, listings: Vec::new(), accepted: None };
        Self { state: Mutex::new(state), is_quiet: watch::Sender::new(false) }
    }
}
