//! Records and checks what SQS consumers saw: a key in flight goes to nobody else, and a deleted event stays gone.

use std::time::Duration;

use super::{At, Case, History, Lane, Lease, Run, Sent, lane, require};

/// A request to delete a received event, or to change its visibility timeout.
#[derive(Debug)]
pub(super) struct ClaimChange {
    pub lane: Lane,
    pub id: u64,
    pub token: u64,
    /// `None` deletes the event.
    pub visibility: Option<Duration>,
    sent: At,
    /// Whether it changed anything, and by when.
    answer: Option<(bool, At)>,
}

impl ClaimChange {
    fn accepted(&self) -> Option<At> {
        self.answer.filter(|(accepted, _)| *accepted).map(|(_, at)| at)
    }

    pub fn may_count(&self) -> bool {
        self.answer.is_none_or(|(accepted, _)| accepted)
    }
}

impl History {
    /// One key's events in the response to a receive. The run's `ttl` is the visibility timeout, which began at some
    /// time `between`. An event's `attempt` is its receive count.
    pub fn received(&mut self, queue: &str, run: &Run, between: (At, At)) {
        let receive = self.identify_run(queue, run, between);
        self.receives.push(receive);
    }

    /// Records a change before it is sent. Returns the number to pass to [`Self::claim_changed`].
    pub fn changing_claim(
        &mut self,
        (queue, key): (&str, &str),
        (id, token): (u64, u64),
        visibility: Option<Duration>,
        sent: At,
    ) -> usize {
        let lane = lane(queue, key);
        self.claim_changes.push(ClaimChange { lane, id, token, visibility, sent, answer: None });
        self.claim_changes.len() - 1
    }

    pub fn claim_changed(&mut self, change: usize, accepted: bool, at: At) {
        self.claim_changes[change].answer = Some((accepted, at));
    }
}

impl Case<'_> {
    pub(super) fn check_claims(&self) -> Result<(), String> {
        for delivery in self.deliveries() {
            let (token, at) = (delivery.token, delivery.sent.1);
            for change in self.of_key.claim_changes.iter().filter(|it| it.visibility.is_none()) {
                let is_later =
                    |sent: &Sent| change.accepted().is_some_and(|it| it < sent.between.1);
                let again = delivery.events.iter().any(|it| it.id == change.id && is_later(it));
                require!(
                    !again,
                    "undone: {change:?} was accepted, and the event came under {token}"
                );
            }
            for receive in self.before(&self.of_key.receives, delivery) {
                let in_flight = receive.events.iter().find(|it| self.is_in_flight(receive, it, at));
                require!(in_flight.is_none(), "two holders: {token} came during {in_flight:?}");
            }
        }
        for receive in &self.of_key.receives {
            let (token, at) = (receive.token, receive.sent.1);
            if let Some(lease) = self.before(&self.of_key.leases, receive).last() {
                require!(self.may_be_over(lease, at), "two holders: {token} came during {lease:?}");
            }
            for earlier in self.before(&self.of_key.receives, receive).flat_map(|it| &it.events) {
                let again = receive.events.iter().find(|it| it.id == earlier.id);
                let counted = again.is_none_or(|again| again.attempt > earlier.attempt);
                require!(counted, "attempt: {again:?} came under {token} after {earlier:?}");
            }
        }
        for change in self.of_key.claim_changes.iter().filter(|it| it.accepted().is_some()) {
            let mut later = self.of_key.receives.iter().filter(|it| it.token > change.token);
            let superseded = later
                .any(|it| it.sent.1 < change.sent && it.events.iter().any(|it| it.id == change.id));
            require!(!superseded, "stale: {change:?} was accepted after a later receive");
        }
        Ok(())
    }

    /// Those of `all` that are on the same lane as `later`, with a lower token.
    fn before<'a>(&self, all: &'a [&'a Lease], later: &Lease) -> impl Iterator<Item = &'a Lease> {
        // Events without a key have a lane each.
        let same_lane =
            |it: &Lease| !self.lane.key.is_empty() || it.events[0].id == later.events[0].id;
        all.iter().copied().filter(move |it| it.token < later.token && same_lane(it))
    }

    /// Whether the event was certainly still in flight under this receive.
    fn is_in_flight(&self, receive: &Lease, event: &Sent, at: At) -> bool {
        let mut until = receive.sent.0 + receive.ttl;
        let changes = self.of_key.claim_changes.iter().filter(|it| it.may_count() && it.sent <= at);
        for change in changes.filter(|it| (it.id, it.token) == (event.id, receive.token)) {
            let Some(end) = change.visibility.map(|it| change.sent + it) else { return false };
            until = if change.accepted().is_some() { end } else { until.min(end) };
        }
        at < until && !self.was_interrupted(receive, at)
    }
}
