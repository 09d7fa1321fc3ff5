//! Queues that are parts of larger ones: making and removing them, and their ids and tokens as users see them.

use super::leader::Reign;
use super::{Delivery, Reply};
use crate::balancer::{Resume, Settlement, Token};
use crate::ledger::{
    Code, EventId, Exception, Floor, MapChange, Part, QueueChange, QueueId, Receipt, Record,
    Refusal,
};

/// Each names the generation of the queue that it means, so that a late one cannot harm a later queue.
#[derive(Clone, Debug)]
pub enum PartCommand {
    /// Takes the place of what is left of an earlier generation.
    Create {
        index: u32,
        count: u32,
        floor: Floor,
        settings: Vec<(String, String)>,
    },
    /// No push is admitted and no lease granted once this is applied.
    Retire,
    Delete,
}

impl Reign<'_> {
    pub fn part(&self, queue: QueueId) -> Part {
        self.ledger.queue(queue).map_or(Part::WHOLE, |queue| *queue.part())
    }

    /// Refuses a request that was routed by a map that is out of date, which could put a key on a second shard.
    pub fn check_generation(&self, name: &str, generation: u64) -> Result<(), Refusal> {
        let part = self.ledger.find(name).map_or(Part::WHOLE, |id| self.part(id));
        if part.generation == generation && !part.retired {
            return Ok(());
        }
        let message = format!("queue {name:?} has just been deleted or made again: try again");
        Err(Refusal::new(Code::Unavailable, message))
    }

    /// Returns whether it proposed anything.
    pub fn change_part(
        &mut self,
        name: &str,
        generation: u64,
        command: &PartCommand,
    ) -> Result<bool, Refusal> {
        let found = self.ledger.find(name).ok().map(|id| (id, self.part(id).generation));
        let change =
            |this: &mut Self, id, change| this.turn(id, |turn| turn.change_queue(change)).is_some();
        match (command, found) {
            (PartCommand::Retire, Some((id, it))) if it == generation => {
                Ok(change(self, id, QueueChange::Retire))
            }
            (PartCommand::Delete, Some((id, it))) if it == generation => {
                Ok(change(self, id, QueueChange::Delete))
            }
            (PartCommand::Create { index, count, floor, settings }, _)
                if found.is_none_or(|(_, it)| it < generation) =>
            {
                let next =
                    Floor { id: self.ledger.next_id().0, token: self.leader.context.tokens.start };
                let part = Part::new(generation, *index, *count, next, *floor);
                let record = self.creation(name, settings, part)?;
                found.map(|(id, _)| change(self, id, QueueChange::Delete));
                self.leader.context.draft.add(&record);
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    pub fn change_map(&mut self, change: MapChange, reply: Reply<u64>) {
        if let MapChange::Begin { name, .. } = &change
            && let Err(refusal) = self.check_room_for_queue(name)
        {
            return drop(reply.send(Err(refusal)));
        }
        let leader = &mut *self.leader;
        if let MapChange::Raise(floor) = change {
            // The leader stamps ids, and a batch's follow each other.
            leader.journal.propose(&mut leader.context.draft, self.now);
            leader.context.draft.skip_to(EventId(floor.id));
        }
        leader.context.draft.add(&Record::Map(change));
        leader.journal.ask(&leader.context.draft, super::journal::Asker::Command(reply));
    }
}

pub(super) fn show_token(part: &Part, token: Token) -> Token {
    Token(part.tokens.outward(token.0))
}

pub(super) fn show_deliveries(part: &Part, deliveries: &mut [Delivery]) {
    for Delivery { run, .. } in deliveries.iter_mut().filter(|_| !part.is_whole()) {
        run.token = show_token(part, run.token);
        for id in run.events.iter_mut().chain(&mut run.follows) {
            id.0 = part.shown_id(*id);
        }
    }
}

/// The ids after the first are then [`Part::count`] apart.
pub(super) fn show_receipt(part: &Part, receipt: &mut Receipt) {
    let originals = receipt.exceptions.iter_mut().filter_map(|(_, exception)| match exception {
        Exception::Duplicate(original) => original.as_mut(),
        _ => None,
    });
    originals.chain([&mut receipt.first_id]).for_each(|id| id.0 = part.shown_id(*id));
}

/// Leaves out the leases that are not this part's.
pub(super) fn own_resume(part: &Part, resume: &mut Resume) {
    resume.leases.retain_mut(|lease| {
        lease.ids.iter_mut().for_each(|id| *id = part.own_id(id.0));
        part.tokens.inward(lease.token).map(|token| lease.token = token).is_some()
    });
}

/// No lease has the token 0.
pub(super) fn own_settlement(part: &Part, settlement: &mut Settlement) {
    if part.is_whole() {
        return;
    }
    let own = |token: &mut Token| token.0 = part.tokens.inward(token.0).unwrap_or(0);
    for ack in &mut settlement.acks {
        own(&mut ack.token);
        ack.through = part.own_id(ack.through.0);
    }
    for nack in &mut settlement.nacks {
        own(&mut nack.token);
        nack.id = part.own_id(nack.id.0);
    }
    settlement.releases.iter_mut().for_each(|it| own(&mut it.token));
    settlement.renewals.iter_mut().for_each(|it| own(&mut it.token));
}
