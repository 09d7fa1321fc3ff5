//! Lets an idle group stop its own heartbeats, so that its threads can sleep.
//!
//! Once every follower has the whole log, and the log has stopped growing, the leader lists its group in its node's
//! heartbeat (`node_heartbeat.rs`). A follower that accepts the listing makes the same promise as for a heartbeat of
//! Raft: it votes for no other node for a while. So the leader keeps its leader lease. The follower answers on the
//! server's runtime, without waking its replica.
//!
//! A follower is *quiet* while it keeps accepting. The leader is quiet while all followers do, and its driver then
//! turns Raft's heartbeats off. No message ends that state. A new entry, a refusal and silence all end it in the same
//! way, by failing to renew it.

use std::time::Duration;

use openraft::{LinearizerOption, LogIdOptionExt, async_runtime::WatchReceiver};
use tokio::{sync::watch, time::Instant};

use super::{
    convert::pb,
    group::Group,
    quiet_state::State,
    types::{ELECTION_TIMEOUT_MIN, LEADER_LEASE, Metrics, NodeId},
};

/// A leader lists its group once the log has not grown for this long.
const QUIET_AFTER: Duration = Duration::from_secs(2);
/// An accepted listing keeps the group quiet for this long. The next check after that still comes before the end of
/// the [`LEADER_LEASE`], so Raft's heartbeats resume in time.
const QUIET_FOR: Duration = Duration::from_millis(500);
/// The first write to a quiet group takes one more round trip, so a group with a longer one is never quiet.
const MAX_ROUND_TRIP: Duration = Duration::from_millis(20);
/// A replica whose driver has not run for this long neither lists its group nor accepts a listing. The group then
/// wakes, and the watchdog in `executor.rs` decides whether the replica hangs. An idle driver runs every 4 s.
const MAX_DRIVER_PAUSE: Duration = Duration::from_secs(6);

impl Group {
    pub fn is_quiet(&self) -> bool {
        *self.quiet.is_quiet.borrow()
    }

    pub(super) fn watch_quiet(&self) -> watch::Receiver<bool> {
        self.quiet.is_quiet.subscribe()
    }

    /// Returns once the group is not quiet.
    pub(super) async fn awake(&self) {
        _ = self.watch_quiet().wait_for(|quiet| !quiet).await;
    }

    /// Starts or stops listing the group. The driver calls it in each step. `serving` means that this replica leads, has
    /// a majority, and is not stepping down.
    pub(super) fn update_quiet(&self, metrics: &Metrics, serving: bool) {
        let (mut state, now) = (self.quiet.state.lock(), Instant::now());
        state.driver_ran = now;
        if state.log_end.0 != metrics.last_log_index {
            (state.log_end, state.accepted) = ((metrics.last_log_index, now), None);
        }
        let idle = serving && now >= state.log_end.1 + QUIET_AFTER;
        state.listings = idle.then(|| self.build_listings(metrics)).flatten().unwrap_or_default();
        self.publish_quiet(&state);
    }

    /// Returns `None` while Raft has work to do for any follower.
    fn build_listings(&self, metrics: &Metrics) -> Option<Vec<(String, pb::QuietGroup)>> {
        let members = metrics.membership_config.membership();
        let last =
            metrics.last_applied.filter(|last| Some(last.index) == metrics.last_log_index)?;
        let listing = |(id, address): (&NodeId, &String)| {
            let follower = self.followers.lock().get(*id)?;
            let ready = follower.voter
                && follower.matched == metrics.last_applied.index()
                && follower.last_contact?.elapsed() < ELECTION_TIMEOUT_MIN
                && self.network.connections.round_trip(address)? <= MAX_ROUND_TRIP;
            let listing = pb::QuietGroup {
                recipient: Some(self.network.recipient(*id)),
                vote: Some(metrics.vote.into()),
                last: Some(last.into()),
            };
            ready.then(|| (address.clone(), listing))
        };
        let followers = members.nodes().filter(|(id, _)| **id != self.id);
        (members.get_joint_config().len() == 1).then(|| followers.map(listing).collect())?
    }

    /// Returns whether the group has just become quiet, or has just stopped being quiet.
    fn publish_quiet(&self, state: &State) -> bool {
        let accepted = match state.listings.is_empty() {
            true => state.accepted,
            false => self.followers.lock().all_accepted(),
        };
        let quiet = accepted.is_some_and(|at| at.elapsed() < QUIET_FOR);
        self.quiet.is_quiet.send_if_modified(|was| std::mem::replace(was, quiet) != quiet)
    }

    /// Wakes the driver if the quiet state has run out. A quiet driver has no timer for that.
    pub(super) fn check_quiet(&self) {
        if self.publish_quiet(&self.quiet.state.lock()) {
            // The driver may be busy for long, and the followers must not wait for it.
            if !self.is_quiet() {
                self.raft.runtime_config().tick(true);
            }
            self.machine.changed.notify_one();
        }
    }

    /// On the leader: the listings to send now. The leader counts toward its own majority, so it locks its vote too.
    pub(super) fn listings(&self) -> Vec<(String, pb::QuietGroup)> {
        let state = self.quiet.state.lock();
        let vote = state.listings.first().and_then(|(_, listing)| listing.vote);
        // A listing carries no latency margin, so the lease must not count on one.
        match self.margin().is_zero() && vote.is_some_and(|vote| self.support(&state, vote)) {
            true => state.listings.clone(),
            false => Vec::new(),
        }
    }

    /// On a follower: accepts a listing if a heartbeat of Raft would change nothing here.
    pub(super) fn accept_listing(&self, listing: &pb::QuietGroup) -> bool {
        let applied = self.raft.metrics().borrow_watched().last_applied.map(pb::LogId::from);
        // After a restart or a silence this replica may be taking part in an election, so Raft must hear the leader.
        let in_contact =
            self.last_contact.lock().is_some_and(|at| at.elapsed() < ELECTION_TIMEOUT_MIN);
        let mut state = self.quiet.state.lock();
        let accepted = in_contact
            && listing.recipient == Some(self.network.recipient(self.id))
            && listing.last == applied
            && listing.vote.is_some_and(|vote| self.support(&state, vote));
        if accepted {
            state.accepted = Some(Instant::now());
            *self.last_contact.lock() = state.accepted;
            self.catch_up.lock().record(listing.last.map(Into::into), true);
        }
        accepted
    }

    /// Locks this replica's vote to the leader that won `vote`. Fails if it has voted since, or no longer works.
    fn support(&self, state: &State, vote: pb::Vote) -> bool {
        // The stored vote is read under this lock, and a vote is granted only if the vote lock still allows it after it
        // was stored. So a listing and a rival's request that arrive together cannot both succeed.
        let mut timing = self.network.timing.lock();
        vote.won
            && self.log.identity().vote == Some(vote)
            && self.fatal_error.get().is_none()
            && state.driver_ran.elapsed() < MAX_DRIVER_PAUSE
            && timing.lock_vote_while_quiet(vote.node)
    }

    /// Has Raft send a heartbeat, unless a majority has answered one lately. Returns whether a majority has now.
    ///
    /// Raft knows nothing of listings, and rejects a write if it has not heard from a majority for a second.
    pub(super) async fn renew_raft_lease(&self) -> bool {
        let check = LinearizerOption::new(Some(LEADER_LEASE), true);
        self.raft.get_read_linearizer(check).await.is_ok()
    }
}
