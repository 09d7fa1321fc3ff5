//! Nothing confirmed is lost or undone, and a key's events go in order, without gaps and on time.

use std::collections::BTreeMap;

use super::{At, Case, Lease, Sent, Tag, Verb, require};

/// A stored event: a redrive makes another of the same tag.
struct Stored {
    tag: Tag,
    /// The lowest tokens under which an ack may have finished it, and under which one certainly did.
    maybe_acked: Option<u64>,
    acked: Option<u64>,
    /// It may have left its lane without an ack.
    excused: bool,
}

type Lane = BTreeMap<u64, Stored>;

impl Case<'_> {
    pub(super) fn check_events(&self) -> Result<(), String> {
        let lane = self.stored()?;
        self.check_storing(&lane)?;
        for (position, lease) in self.of_key.leases.iter().enumerate() {
            for (at, sent) in lease.events.iter().enumerate() {
                self.check_sending(&lane, lease, at)?;
                for earlier in &self.of_key.leases[..position] {
                    self.check_replay(earlier, lease, sent)?;
                }
            }
        }
        for receive in &self.of_key.receives {
            (0..receive.events.len()).try_for_each(|at| self.check_sending(&lane, receive, at))?;
        }
        for (id, stored) in &lane {
            let dead = self.history.dead.contains_key(id);
            require!(
                stored.maybe_acked.is_some() || stored.excused,
                "lost: event {id} was never finished"
            );
            require!(
                !dead || stored.acked.is_none(),
                "undone: event {id} was acked, and is a dead letter"
            );
            require!(
                !dead || self.guarantees.may_dead_letter,
                "lost: nothing allows event {id} to be a dead letter"
            );
        }
        Ok(())
    }

    /// Every event that is known to have been in the lane, by id.
    fn stored(&self) -> Result<Lane, String> {
        let history = self.history;
        let confirmed = self
            .of_key
            .tags
            .iter()
            .filter_map(|tag| Some((history.events[*tag].confirmed?.0, *tag)));
        let sent = self.deliveries().flat_map(|it| &it.events).map(|it| (it.id, it.tag));
        let dead = history.dead.iter().map(|(id, (tag, _))| (*id, *tag));
        let dead = dead.filter(|(_, tag)| history.events[*tag].lane == *self.lane);
        let mut lane = Lane::new();
        for (id, tag) in confirmed.filter(|(id, _)| *id != 0).chain(sent).chain(dead) {
            let excused = history.dead.contains_key(&id) || self.may_be_purged(tag);
            let known =
                lane.entry(id).or_insert(Stored { tag, maybe_acked: None, acked: None, excused });
            require!(known.tag == tag, "id: {id} names both event #{tag} and event #{}", known.tag);
        }
        for lease in &self.of_key.leases {
            for settlement in self.settlements_of(lease).filter(|it| it.may_count()) {
                for sent in &lease.events[..settlement.finishes(lease)] {
                    let stored = lane.get_mut(&sent.id).expect("it was sent");
                    stored.maybe_acked.get_or_insert(lease.token);
                    stored.acked = stored.acked.or(settlement.accepted().map(|_| lease.token));
                }
            }
        }
        let deletes = self.of_key.claim_changes.iter().filter(|it| it.visibility.is_none());
        for delete in deletes.filter(|it| it.may_count()) {
            let stored = lane.get_mut(&delete.id).expect("it was received");
            stored.maybe_acked = stored.maybe_acked.into_iter().chain([delete.token]).min();
        }
        Ok(lane)
    }

    fn may_be_purged(&self, tag: Tag) -> bool {
        let offered = self.history.events[tag].offered;
        let mut purges = self.history.purges.iter().filter(|purge| purge.reaches(self.lane));
        purges.any(|purge| offered <= purge.ended)
    }

    /// Each event is stored once if it was confirmed, never if it was refused, and in its producer's order.
    fn check_storing(&self, lane: &Lane) -> Result<(), String> {
        let mut last_ids = BTreeMap::new();
        for &tag in &self.of_key.tags {
            let event = &self.history.events[tag];
            let ids: Vec<_> =
                lane.iter().filter(|(_, it)| it.tag == tag).map(|(id, _)| *id).collect();
            let least = usize::from(event.confirmed.is_some()) + event.redrives.1;
            require!(
                ids.len() >= least || self.may_be_purged(tag),
                "lost: event #{tag} never came"
            );
            require!(
                ids.len() <= 1 + event.redrives.0,
                "stored twice: event #{tag} has the ids {ids:?}"
            );
            require!(
                ids.is_empty() || event.unrefused > 0,
                "refused: event #{tag} was stored as {ids:?}"
            );
            if let Some(id) = ids.first().filter(|_| !self.lane.key.is_empty()) {
                let last = last_ids.insert(event.producer, *id);
                require!(last < Some(*id), "order: event {id} was pushed after event {last:?}");
            }
            let sends = self.deliveries().flat_map(|it| &it.events).filter(|it| it.tag == tag);
            let first = sends.map(|sent| sent.between.0).min().unwrap_or(At::MAX);
            let deadline = event.deadline.unwrap_or(At::MAX);
            require!(
                first <= deadline,
                "waiting: event #{tag} was due by {deadline:?}, and came at {first:?}"
            );
        }
        Ok(())
    }

    fn in_order(&self, one: Tag, other: Tag) -> bool {
        let kind = |tag: Tag| &self.history.events[tag].event.kind;
        !self.lane.key.is_empty() && (!self.guarantees.by_priority || kind(one) == kind(other))
    }

    /// Whether a lease's event at this position was the right one to send.
    fn check_sending(&self, lane: &Lane, lease: &Lease, position: usize) -> Result<(), String> {
        let (Sent { id, tag, between, .. }, token) = (lease.events[position], lease.token);
        let ahead = &lease.events[..position];
        let acked = lane[&id].acked.filter(|acked| *acked < token);
        require!(
            acked.is_none(),
            "undone: event {id} came under {token} after its ack under {acked:?}"
        );
        let overtaken = ahead.iter().find(|it| it.id >= id && self.in_order(it.tag, tag));
        require!(overtaken.is_none(), "order: event {id} came behind {overtaken:?} under {token}");
        for (before, stored) in lane.range(..id).filter(|(_, it)| self.in_order(it.tag, tag)) {
            let passed = stored.excused
                || stored.maybe_acked.is_some_and(|acked| acked < token)
                || ahead.iter().any(|it| it.id == *before);
            require!(
                passed,
                "order: event {id} came under {token} before event {before} was finished"
            );
        }

        let event = &self.history.events[tag];
        let original = event.confirmed.filter(|(first, _)| *first == id).map(|(_, at)| at);
        let due = event.offered + event.event.delay;
        require!(
            between.1 >= due || self.guarantees.loose_delays || event.redrives.0 > 0,
            "early: event {id} came before {due:?}"
        );
        let is_dead = self.history.dead.get(&id).is_some_and(|(_, seen)| *seen < between.0);
        require!(!is_dead, "undone: event {id} came after it was a dead letter");
        let mut purges = self.history.purges.iter().filter(|it| it.reaches(self.lane));
        let purged = purges.any(|purge| {
            original.is_some_and(|at| at < purge.began)
                && purge.confirmed
                && purge.ended < between.0
        });
        require!(!purged, "undone: event {id} came after it was purged");
        Ok(())
    }

    /// Whether an event may come under `lease`, given what happened under an earlier one.
    fn check_replay(&self, earlier: &Lease, lease: &Lease, sent: &Sent) -> Result<(), String> {
        let (id, token, before) = (sent.id, lease.token, earlier.token);
        let Some(position) = earlier.events.iter().position(|it| it.id == id) else {
            return Ok(());
        };
        let window = self.guarantees.max_events_per_lease.unwrap_or(usize::MAX);
        let behind = earlier.events.len() - position - 1;
        require!(
            behind < window,
            "replay: event {id} came again, and {before} had {behind} behind it"
        );

        let said = || self.settlements_of(earlier);
        let given_back = said().any(|it| it.gives_back() && it.may_count());
        let mut acts = self.history.interruptions.iter().chain(&self.history.purges);
        let revoked = acts.any(|it| it.key.is_some() && it.reaches(self.lane));
        require!(
            !self.guarantees.at_most_once || given_back || revoked,
            "replay: event {id} came under {before} and {token}"
        );

        let mut attempt = earlier.events[position].attempt;
        // A nack of an event that is acked already only releases.
        let acked = said().any(|it| it.may_count() && it.finishes(earlier) > position);
        for nack in said().filter(|it| it.accepted().is_some() && !acked) {
            if let Verb::Nack { id: failed, delay } = nack.verb
                && failed == id
            {
                attempt += 1;
                let mut resumes = self.history.resumes.iter().filter(|it| it.reaches(self.lane));
                let resumed = resumes.any(|it| nack.sent <= it.ended && it.began <= sent.between.1);
                let early =
                    sent.between.1 < nack.sent + delay && !resumed && !self.guarantees.loose_delays;
                require!(
                    !early,
                    "early: event {id} came under {token} within the delay of its nack"
                );
            }
        }
        require!(
            sent.attempt >= attempt,
            "attempt: event {id} came as attempt {}, not {attempt}",
            sent.attempt
        );
        Ok(())
    }
}
