//! The events for one shard that have been queued, and not yet taken by the background task.

use std::{collections::VecDeque, sync::Arc};

use tokio::time::Instant;

use super::{
    batch::{Batch, Origin},
    builder::Options,
    confirmation::Ticket,
};
use crate::Event;

#[derive(Default)]
pub(super) struct Tray {
    open: Option<Open>,
    pub sealed: VecDeque<Batch>,
    /// Whether there are other trays, so that its events' ordinals have gaps.
    has_gaps: bool,
    /// The size of the last batch: a good guess at the next one's.
    last_size: usize,
}

/// The batch that is being filled.
struct Open {
    encoded: Vec<u8>,
    count: usize,
    ordinals: Vec<u64>,
    ticket: Arc<Ticket>,
    since: Instant,
    due: Instant,
}

impl Tray {
    pub fn new(has_gaps: bool) -> Self {
        Self { has_gaps, ..Self::default() }
    }

    /// Gives the size of the event.
    pub fn add(
        &mut self,
        event: &Event,
        ordinal: u64,
        options: &Options,
        placed: impl FnOnce(&Arc<Ticket>, usize),
    ) -> usize {
        let open = self.open.get_or_insert_with(|| {
            let since = Instant::now();
            Open {
                encoded: Vec::with_capacity(self.last_size),
                count: 0,
                ordinals: Vec::new(),
                ticket: Ticket::new(ordinal),
                since,
                due: since + options.linger,
            }
        });
        let before = open.encoded.len();
        event.encode(&mut open.encoded);
        placed(&open.ticket, open.count);
        open.count += 1;
        if self.has_gaps {
            open.ordinals.push(ordinal);
        }
        let after = open.encoded.len();
        if open.count >= options.batch_events || after >= options.batch_bytes {
            self.seal(options);
        }
        after - before
    }

    pub fn seal(&mut self, options: &Options) {
        let Some(Open { mut encoded, count, ordinals, ticket, since, .. }) = self.open.take()
        else {
            return;
        };
        self.last_size = encoded.len() + encoded.len() / 16;
        if encoded.capacity() > 2 * encoded.len() {
            encoded.shrink_to_fit();
        }
        let _ = ticket.count.set(count);
        self.sealed.push_back(Batch {
            encoded: encoded.into(),
            deadline: since + options.delivery_timeout,
            origin: Origin::Whole { ticket, count, ordinals },
        });
    }

    /// When the open batch has lingered, if there is one.
    pub fn due(&self) -> Option<Instant> {
        self.open.as_ref().map(|open| open.due)
    }

    /// Ends the open batch's linger, and says whether it had any left. It is not sealed: while its
    /// shard is busy it can still grow, as room is freed.
    pub fn hurry(&mut self, now: Instant) -> bool {
        self.open.as_mut().filter(|open| open.due > now).map(|open| open.due = now).is_some()
    }

    pub fn first_ordinal(&self) -> Option<u64> {
        let open = || self.open.as_ref().map(|open| open.ticket.first_ordinal);
        self.sealed.front().map(Batch::first_ordinal).or_else(open)
    }
}
