//! Holds grants back while earlier ones have not been read, so that they stay within the node's reply budget.

use std::time::Duration;

use super::{ActiveBalancer, WorkerId};
use crate::limits::KIB;

/// Nothing tells a balancer when a reply has been read, so while it waits for that it looks this often.
const RECHECK: Duration = Duration::from_millis(10);
/// One worker may have unread this fraction of what is free, so that a few that do not read leave room for the rest.
const SHARES: usize = 8;
/// However little is free, a worker that has read everything is sent this much.
const MIN_WINDOW: usize = 256 * KIB;

impl ActiveBalancer<'_> {
    /// Before a dispatch.
    pub(super) fn measure_reply_room(&mut self) {
        self.state.reply_room = self.context.replies.free();
        for id in std::mem::take(&mut self.state.backed_up) {
            self.check_unread(id);
        }
    }

    /// Counts a run that has just been granted.
    pub(super) fn use_reply_room(&mut self, worker: WorkerId, bytes: usize) {
        self.state.reply_room = self.state.reply_room.saturating_sub(bytes);
        if !self.state.workers[worker].backed_up {
            self.check_unread(worker);
        }
    }

    /// After a dispatch.
    pub(super) fn await_reply_room(&mut self) {
        let waits = self.state.reply_room == 0 || !self.state.backed_up.is_empty();
        let has_work =
            waits && self.queue.lanes().totals().events > 0 && !self.state.workers.is_empty();
        self.state.recheck_unread = has_work.then(|| self.now + RECHECK);
    }

    fn check_unread(&mut self, id: WorkerId) {
        let window = (self.state.reply_room / SHARES).max(MIN_WINDOW);
        let Some(worker) = self.state.workers.get_mut(id) else { return };
        worker.backed_up =
            worker.streaming && worker.unread.bytes() + worker.outgoing_bytes >= window;
        if worker.backed_up {
            self.state.backed_up.push(id);
        }
    }
}
