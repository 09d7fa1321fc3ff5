//! Partition 0's side of the queue's limits: it lends events and keys to all partitions in turn. See `peer.rs`.
//!
//! A loan counts in full until it is repaid. A partition's busy keys count until it reports fewer, even if it is
//! down, because their handlers may still run.

use std::collections::VecDeque;

use super::bucket::Bucket;
use super::peer::{LOAN_TIME, Loan, REPEAT, Serial, Usage};
use super::{ActiveBalancer, Effect, Limit, PeerMessage};
use crate::ledger::{Settings, Time};

#[derive(Default)]
pub(super) struct Lender {
    /// One for each partition, once there has been a limit or a message.
    accounts: Vec<Account>,
    /// The partitions that want a loan and have none, longest waiting first.
    waiting: VecDeque<u32>,
    bucket: Bucket,
    loans_made: u64,
    /// Whether the queue had a rate and a concurrency in the last step.
    limits: (bool, bool),
    /// After a takeover: until when the former leader's loans may be in use.
    old_loans_end: Option<Time>,
    pub next_wake: Option<Time>,
}

#[derive(Clone, Default)]
struct Account {
    usage: Usage,
    /// When `usage` arrived.
    heard: Time,
    /// It has repaid one of this lender's loans, so `usage` is current and it uses no older loan.
    is_known: bool,
    loan: Option<OpenLoan>,
    /// It has been told that it must wait.
    is_denied: bool,
}

#[derive(Clone, Copy)]
struct OpenLoan {
    loan: Loan,
    /// Its events that are reserved in the bucket, and when they expire on the lender's clock.
    reserved: u32,
    expires: Time,
    sent: Time,
}

impl Lender {
    pub fn take_over(&mut self, now: Time) {
        self.old_loans_end = Some(now + LOAN_TIME);
    }

    /// The events and keys that may be lent now, or the limit that allows none.
    fn available(&self, settings: &Settings, now: Time) -> Result<(u32, u32), Limit> {
        let lent = |it: &Account| it.loan.map_or(0, |open| u64::from(open.loan.keys));
        let busy: u64 =
            self.accounts.iter().map(|it| u64::from(it.usage.busy_keys) + lent(it)).sum();
        let keys = match settings.concurrency_per_queue {
            Some(_) if !self.knows_all() => 0,
            Some(limit) => u64::from(limit).saturating_sub(busy) as u32,
            None => u32::MAX,
        };
        let events = match settings.rate_per_queue {
            Some(_) if self.old_loans_end.is_some() => 0,
            Some(rate) => self.bucket.available(rate, now),
            None => u32::MAX,
        };
        match (events, keys) {
            (_, 0) => Err(Limit::QueueConcurrency),
            (0, _) => Err(Limit::QueueRate),
            both => Ok(both),
        }
    }

    fn knows_all(&self) -> bool {
        self.accounts.iter().all(|account| account.is_known)
    }
}

impl ActiveBalancer<'_> {
    pub(super) fn receive_usage(&mut self, usage: Usage) {
        let (lender, partition) = (&mut self.state.lender, self.queue.partition());
        lender.accounts.resize(partition.count() as usize, Account::default());
        let account = lender.accounts.get_mut(usage.from as usize);
        let Some(account) = account.filter(|it| it.usage.serial < usage.serial) else { return };
        if let Some(open) = account.loan.take_if(|open| open.loan.serial == usage.repaid) {
            let rate = self.queue.settings().rate_per_queue;
            lender.bucket.settle(open.reserved, usage.sent, rate, self.now);
            account.is_known = true;
        }
        (account.usage, account.heard, account.is_denied) = (usage, self.now, false);
        if usage.wanted_keys == 0 {
            lender.waiting.retain(|index| *index != usage.from);
        } else if account.loan.is_none() && !lender.waiting.contains(&usage.from) {
            lender.waiting.push_back(usage.from);
        }
    }

    /// Makes the loans that the limits allow, and repeats the messages that are overdue.
    #[inline]
    pub(super) fn lend(&mut self) {
        let (lender, settings) = (&mut self.state.lender, self.queue.settings());
        let limits = (settings.rate_per_queue.is_some(), settings.concurrency_per_queue.is_some());
        if std::mem::replace(&mut lender.limits, limits) != limits
            && self.queue.partition().index() == 0
        {
            // The partitions have not reported what they did without the new limit.
            lender.accounts.resize(self.queue.partition().count() as usize, Account::default());
            lender.accounts.iter_mut().for_each(|account| account.is_known = false);
        }
        if lender.accounts.is_empty() {
            lender.old_loans_end = None;
            return;
        }
        if lender.old_loans_end.is_some_and(|end| end <= self.now || lender.knows_all()) {
            lender.old_loans_end = None;
            lender.bucket.drain(self.now);
        }
        let next_repeat = self.follow_up_loans();
        self.serve_borrowers();
        let lender = &mut self.state.lender;
        let rate = self.queue.settings().rate_per_queue;
        let rate = rate
            .filter(|it| !lender.waiting.is_empty() && lender.bucket.available(*it, self.now) == 0);
        let next_token = rate.map(|rate| lender.bucket.next_token(rate, self.now));
        let has_loans = lender.accounts.iter().any(|account| account.loan.is_some());
        let next_repeat = next_repeat.or(has_loans.then(|| self.now + REPEAT));
        lender.next_wake =
            [next_repeat, next_token, lender.old_loans_end].into_iter().flatten().min();
    }

    /// Repeats unanswered loans, and asks for usages that may be out of date. Returns when to do so again.
    fn follow_up_loans(&mut self) -> Option<Time> {
        let (now, settings) = (self.now, self.queue.settings());
        let (rate, is_limited) = (settings.rate_per_queue, settings.has_queue_limit());
        let lacks_keys =
            settings.concurrency_per_queue.is_some() && !self.state.lender.waiting.is_empty();
        let mut next = Time::MAX;
        for index in 0..self.state.lender.accounts.len() as u32 {
            let Lender { accounts, bucket, .. } = &mut self.state.lender;
            let account = &mut accounts[index as usize];
            if let Some(open) = &mut account.loan {
                if open.expires <= now {
                    bucket.settle(std::mem::take(&mut open.reserved), u32::MAX, rate, now);
                }
                if open.sent + REPEAT <= now {
                    open.sent = now;
                    self.context.effects.push(Effect::Peer(index, PeerMessage::Loan(open.loan)));
                }
                next = next.min(open.sent + REPEAT);
                continue;
            }
            // The report that its keys are no longer busy may have been lost. One that waits repeats it by itself.
            let holds_keys =
                lacks_keys && account.usage.busy_keys > 0 && account.usage.wanted_keys == 0;
            let ask_at = match account.is_known {
                false if is_limited => now,
                true if holds_keys => account.heard + REPEAT,
                _ => continue,
            };
            if ask_at <= now {
                self.make_loan(index, 0, 0);
            }
            next = next.min(if ask_at <= now { now + REPEAT } else { ask_at });
        }
        next.finite()
    }

    /// Divides what is available among the partitions that wait.
    fn serve_borrowers(&mut self) {
        // A deposed leader must not lend what its successor lends too.
        while let Some(&index) =
            self.state.lender.waiting.front().filter(|_| self.context.has_leader_lease)
        {
            let lender = &mut self.state.lender;
            match lender.available(self.queue.settings(), self.now) {
                Ok((events, keys)) => {
                    let shares = lender.waiting.len() as u32;
                    let wanted = lender.accounts[index as usize].usage.wanted_keys;
                    self.make_loan(
                        index,
                        events.div_ceil(shares),
                        keys.div_ceil(shares).min(wanted),
                    );
                }
                Err(limit) => {
                    for &index in &lender.waiting {
                        if !std::mem::replace(&mut lender.accounts[index as usize].is_denied, true)
                        {
                            self.context
                                .effects
                                .push(Effect::Peer(index, PeerMessage::Denial(limit)));
                        }
                    }
                    return;
                }
            }
        }
    }

    fn make_loan(&mut self, index: u32, events: u32, keys: u32) {
        let lender = &mut self.state.lender;
        let account = &mut lender.accounts[index as usize];
        lender.loans_made += 1;
        let serial = Serial { epoch: self.context.draft.epoch(), number: lender.loans_made };
        let (to, until) = (account.usage.serial.epoch, account.usage.time + LOAN_TIME);
        let loan = Loan { serial, to, until, events, keys };
        let reserved = if self.queue.settings().rate_per_queue.is_some() { events } else { 0 };
        account.loan =
            Some(OpenLoan { loan, reserved, expires: account.heard + LOAN_TIME, sent: self.now });
        lender.bucket.reserved += reserved;
        lender.waiting.retain(|other| *other != index);
        self.effect(Effect::Peer(index, PeerMessage::Loan(loan)));
    }
}
