//! Converts the ids and tokens in messages, between a shard's local ones and the external ones that users see.

use std::cell::LazyCell;

use super::mailbox::Delivery;
use crate::balancer::{ClaimChange, Resume, Settlement, Token};
use crate::ledger::{NotStored, Queue, Receipt};

pub(super) fn token_to_external(queue: &Queue, token: Token) -> Token {
    Token(queue.external_token(token.0))
}

pub(super) fn deliveries_to_external(queue: &Queue, deliveries: &mut [Delivery]) {
    if queue.partition().is_unpartitioned() {
        return;
    }
    for Delivery { run, .. } in deliveries {
        run.token = token_to_external(queue, run.token);
        for id in run.events.iter_mut().chain(&mut run.follows) {
            id.0 = queue.external_id(*id);
        }
    }
}

pub(super) fn receipt_to_external(queue: &Queue, receipt: &mut Receipt) {
    let originals = receipt.not_stored.iter_mut().filter_map(|(_, reason)| match reason {
        NotStored::Duplicate(original) => original.as_mut(),
        _ => None,
    });
    originals.chain([&mut receipt.first_id]).for_each(|id| id.0 = queue.external_id(*id));
    receipt.partitions = queue.count_at(receipt.first_id.0);
}

/// Converts a worker's leases, and drops those of other partitions.
pub(super) fn resume_to_local(queue: &Queue, resume: &mut Resume) {
    let dead = LazyCell::new(|| queue.imported_dead_letters());
    resume.leases.retain_mut(|lease| {
        for id in &mut lease.ids {
            let local = queue.local_id(&lease.key, id.0);
            let as_dead = queue.is_forgotten(local).then(|| (*dead).get(&id.0)).flatten();
            *id = as_dead.copied().unwrap_or(local);
        }
        queue.local_token(lease.token).map(|token| lease.token = token).is_some()
    });
}

pub(super) fn claim_change_to_local(queue: &Queue, change: &mut ClaimChange) {
    change.id = queue.local_id(&change.key, change.id.0);
    change.token.0 = queue.local_token(change.token.0).unwrap_or(0);
}

/// Converts a settlement. A token of another partition becomes 0, which no lease has.
pub(super) fn settlement_to_local(queue: &Queue, settlement: &mut Settlement) {
    if queue.partition().is_unpartitioned() {
        return;
    }
    let to_local = |token: &mut Token| token.0 = queue.local_token(token.0).unwrap_or(0);
    for ack in &mut settlement.acks {
        to_local(&mut ack.token);
        ack.through = queue.local_id(&ack.key, ack.through.0);
    }
    for nack in &mut settlement.nacks {
        to_local(&mut nack.token);
        nack.id = queue.local_id(&nack.key, nack.id.0);
    }
    settlement.releases.iter_mut().for_each(|it| to_local(&mut it.token));
    settlement.renewals.iter_mut().for_each(|it| to_local(&mut it.token));
}
