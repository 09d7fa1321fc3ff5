//! Stops granting while workers have not read earlier grants, so that replies stay within the node's budget.

use std::time::Duration;

use super::{ActiveBalancer, WorkerId};
use crate::limits::KIB;

/// A balancer is not notified when a reply is read, so it polls at this interval while it waits.
const RECHECK: Duration = Duration::from_millis(10);
/// One worker may use `1 / SHARES` of the free budget, so that a few workers that do not read cannot block the
/// rest.
const SHARES: usize = 8;
/// A worker that has read everything may be sent this much, even if the budget is almost used up.
const MIN_WINDOW: usize = 256 * KIB;

impl ActiveBalancer<'_> {
    /// Reads the free budget, and rechecks the workers that were backed up. It runs before each dispatch.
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

    /// Sets the timer for the next check, if the dispatch was held back.
    pub(super) fn await_reply_room(&mut self) {
        let waits = self.state.reply_room == 0 || !self.state.backed_up.is_empty();
        let has_work =
            waits && self.queue.lanes().totals().events > 0 && self.state.workers.count() > 0;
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
