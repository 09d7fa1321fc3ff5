//! What a worker has yet to tell the server, and what it has told and awaits confirmation of.

use std::{collections::VecDeque, mem::take};

use bytes::Bytes;
use prost::Message;
use tokio::time::Instant;

use super::{Failure, failure::Remedy, lease::Lease};
use crate::{
    client::to_wire,
    limits::{BATCH_EVENTS, REQUEST_BYTES},
    proto as pb,
};

/// So many entries fit a request even with the longest keys and states.
const SAFE_ENTRIES: usize = 500;

/// The reports of one stream.
#[derive(Default)]
pub(super) struct Reports {
    draft: pb::WorkRequest,
    effects: Effects,
    /// The draft is to be sent, even if it is empty.
    due: bool,
    sent: u64,
    unconfirmed: VecDeque<(u64, Instant, Effects)>,
}

/// What holds once a request is confirmed.
#[derive(Default)]
pub(super) struct Effects {
    pub acked_events: u64,
    /// Tokens whose last event it acks.
    pub finished: Vec<u64>,
    pub renewed: Vec<u64>,
}

/// Where a lease's latest ack stands: in which request, and at which index.
#[derive(Clone, Copy, Default)]
pub(super) struct AckPlace {
    pub sequence: u64,
    index: usize,
}

impl Reports {
    pub fn is_due(&self) -> bool {
        self.due
    }

    pub fn is_settled(&self) -> bool {
        !self.due && self.unconfirmed.is_empty()
    }

    pub fn unconfirmed_events(&self) -> u64 {
        let sent = self.unconfirmed.iter().map(|(_, _, effects)| effects.acked_events);
        self.effects.acked_events + sent.sum::<u64>()
    }

    /// Acks `events` more of a lease. Acks of one lease that go out together become one.
    pub fn ack(
        &mut self,
        lease: &Lease,
        place: &mut AckPlace,
        events: usize,
        through_id: u64,
        state: Option<Bytes>,
    ) {
        self.due = true;
        self.effects.acked_events += events as u64;
        if place.sequence == self.sent + 1 {
            let ack = &mut self.draft.acks[place.index];
            ack.through_id = through_id;
            ack.state = state.or(ack.state.take());
        } else {
            *place = AckPlace { sequence: self.sent + 1, index: self.draft.acks.len() };
            let key = lease.key.clone();
            self.draft.acks.push(pb::Ack { key, token: lease.token, through_id, state });
        }
    }

    pub fn finished(&mut self, token: u64) {
        self.effects.finished.push(token);
    }

    pub fn fail(&mut self, lease: &Lease, id: u64, failure: Failure) {
        self.due = true;
        let Failure { remedy, reason, delay } = failure;
        let (key, token, delay) = (lease.key.clone(), lease.token, delay.map(to_wire));
        if remedy == Remedy::Postpone {
            self.draft.releases.push(pb::Release { key, token, delay, unstarted: false });
        } else {
            let no_retry = remedy == Remedy::GiveUp;
            self.draft.nacks.push(pb::Nack {
                key,
                token,
                id,
                delay,
                reason,
                no_retry,
                shared: false,
            });
        }
    }

    pub fn release(&mut self, lease: &Lease) {
        self.due = true;
        self.draft.releases.push(pb::Release {
            key: lease.key.clone(),
            token: lease.token,
            delay: None,
            unstarted: false,
        });
    }

    pub fn renew(&mut self, lease: &Lease) {
        self.due = true;
        self.effects.renewed.push(lease.token);
        self.draft.renewals.push(pb::Renewal { key: lease.key.clone(), token: lease.token });
    }

    pub fn drain(&mut self) {
        (self.due, self.draft.drain) = (true, true);
    }

    /// Shows the server that this worker is alive.
    pub fn ping(&mut self) {
        self.due = true;
    }

    /// The request to send now, if any.
    pub fn take(&mut self, now: Instant) -> Option<pb::WorkRequest> {
        take(&mut self.due).then(|| {
            self.sent += 1;
            self.unconfirmed.push_back((self.sent, now, take(&mut self.effects)));
            let request = pb::WorkRequest { sequence: self.sent, ..take(&mut self.draft) };
            self.draft.acks.reserve(request.acks.len());
            request
        })
    }

    /// The next request that is confirmed by `confirmed`: its sequence, when it was sent, and its effects.
    pub fn confirm(&mut self, confirmed: u64) -> Option<(u64, Instant, Effects)> {
        self.unconfirmed.pop_front_if(|(sequence, ..)| *sequence <= confirmed)
    }
}

/// Sends a request, in pieces if it is over the server's limits. Its entries keep their order.
pub(super) fn send_within_limits(
    mut request: pb::WorkRequest,
    mut send: impl FnMut(pb::WorkRequest),
) {
    let pb::WorkRequest { acks, nacks, releases, renewals, .. } = &request;
    let entries = acks.len() + nacks.len() + releases.len() + renewals.len();
    if entries > SAFE_ENTRIES
        && (entries > BATCH_EVENTS || request.encoded_len() > REQUEST_BYTES / 2)
    {
        let empty = pb::WorkRequest::default;
        for acks in take(&mut request.acks).chunks(SAFE_ENTRIES) {
            send(pb::WorkRequest { acks: acks.into(), ..empty() });
        }
        for nacks in take(&mut request.nacks).chunks(SAFE_ENTRIES) {
            send(pb::WorkRequest { nacks: nacks.into(), ..empty() });
        }
        for releases in take(&mut request.releases).chunks(SAFE_ENTRIES) {
            send(pb::WorkRequest { releases: releases.into(), ..empty() });
        }
        for renewals in take(&mut request.renewals).chunks(SAFE_ENTRIES) {
            send(pb::WorkRequest { renewals: renewals.into(), ..empty() });
        }
    }
    send(request);
}
