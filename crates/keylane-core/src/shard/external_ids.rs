//! Converts the ids and tokens in messages, between a shard's local ones and the external ones that users see.

use super::mailbox::Delivery;
use crate::balancer::{ClaimChange, Resume, Settlement, Token};
use crate::ledger::{NotStored, Partition, Receipt};

pub(super) fn token_to_external(partition: &Partition, token: Token) -> Token {
    Token(partition.tokens.to_external(token.0))
}

pub(super) fn deliveries_to_external(partition: &Partition, deliveries: &mut [Delivery]) {
    for Delivery { run, .. } in deliveries.iter_mut().filter(|_| !partition.is_unpartitioned()) {
        run.token = token_to_external(partition, run.token);
        for id in run.events.iter_mut().chain(&mut run.follows) {
            id.0 = partition.external_id(*id);
        }
    }
}

/// Converts the ids in a receipt. The external ids of consecutive events are [`Partition::count`] apart.
pub(super) fn receipt_to_external(partition: &Partition, receipt: &mut Receipt) {
    let originals = receipt.not_stored.iter_mut().filter_map(|(_, reason)| match reason {
        NotStored::Duplicate(original) => original.as_mut(),
        _ => None,
    });
    originals.chain([&mut receipt.first_id]).for_each(|id| id.0 = partition.external_id(*id));
}

/// Converts a worker's leases, and drops those of other partitions.
pub(super) fn resume_to_local(partition: &Partition, resume: &mut Resume) {
    resume.leases.retain_mut(|lease| {
        lease.ids.iter_mut().for_each(|id| *id = partition.local_id(id.0));
        partition.tokens.to_local(lease.token).map(|token| lease.token = token).is_some()
    });
}

pub(super) fn claim_change_to_local(partition: &Partition, change: &mut ClaimChange) {
    change.id = partition.local_id(change.id.0);
    change.token.0 = partition.tokens.to_local(change.token.0).unwrap_or(0);
}

/// Converts a settlement. A token of another partition becomes 0, which no lease has.
pub(super) fn settlement_to_local(partition: &Partition, settlement: &mut Settlement) {
    if partition.is_unpartitioned() {
        return;
    }
    let to_local = |token: &mut Token| token.0 = partition.tokens.to_local(token.0).unwrap_or(0);
    for ack in &mut settlement.acks {
        to_local(&mut ack.token);
        ack.through = partition.local_id(ack.through.0);
    }
    for nack in &mut settlement.nacks {
        to_local(&mut nack.token);
        nack.id = partition.local_id(nack.id.0);
    }
    settlement.releases.iter_mut().for_each(|it| to_local(&mut it.token));
    settlement.renewals.iter_mut().for_each(|it| to_local(&mut it.token));
}
