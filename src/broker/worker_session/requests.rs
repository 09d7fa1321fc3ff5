//! Splits a worker's requests among the partitions, and sends each partition its allowance.

use std::mem::take;

use prost::Message;
use tokio::time::Instant;

use super::{WorkerSession, inbox::Entry, partition::Unconfirmed};
use crate::{
    broker::partition_of,
    proto::WorkRequest,
    wire::{self, Result, internal::AttendRequest},
};

/// One partition's share of a worker's request.
#[derive(Clone, Default)]
pub(super) struct Report {
    request: WorkRequest,
    /// The leases that have no unfinished event after this report.
    ended: Vec<u64>,
}

impl WorkerSession {
    pub(super) fn on_request(&mut self, request: WorkRequest) -> Result<()> {
        wire::work::check_report(&request)?;
        self.advance_clock();
        let WorkRequest { sequence, acks, nacks, releases, renewals, drain, .. } = request;
        (self.silent, self.draining) = (false, self.draining || drain);
        // A worker that does not resume trusts all its leases for as long as heartbeats are confirmed,
        // even a lease that is still on its way. So every partition that can send one must confirm them.
        let is_heartbeat =
            sequence > 0 && acks.is_empty() && nacks.is_empty() && releases.is_empty();
        if is_heartbeat && !self.resumes() {
            let up = self.partitions.iter_mut().filter(|partition| partition.grace().is_some());
            up.for_each(|partition| partition.wants_next_request = true);
        }

        let request = WorkRequest { drain, ..Default::default() };
        let mut reports = vec![Report { request, ended: Vec::new() }; self.partitions.len()];
        let mut lost = Vec::new();
        for ack in acks {
            if let Some(to) =
                self.route(ack.token, Entry::Ack(ack.through_id), &mut reports, &mut lost)
            {
                to.acks.push(ack);
            }
        }
        for nack in nacks {
            if let Some(to) = self.route(nack.token, Entry::Nack, &mut reports, &mut lost) {
                to.nacks.push(nack);
            }
        }
        for release in releases {
            if let Some(to) = self.route(release.token, Entry::Release, &mut reports, &mut lost) {
                to.releases.push(release);
            }
        }
        for renewal in renewals {
            if let Some(to) = self.route(renewal.token, Entry::Renewal, &mut reports, &mut lost) {
                to.renewals.push(renewal);
            }
        }
        if sequence > 0 {
            self.unconfirmed.push_back((self.round, sequence));
        }
        self.send_round(reports, sequence);
        self.report_lost(lost);
        Ok(())
    }

    /// Accounts for one entry, and returns the request to add it to. If it cannot be passed on,
    /// the token is added to `lost` instead.
    fn route<'a>(
        &mut self,
        token: u64,
        entry: Entry,
        reports: &'a mut [Report],
        lost: &mut Vec<u64>,
    ) -> Option<&'a mut WorkRequest> {
        let index = partition_of(token, self.partitions.len());
        if matches!(entry, Entry::Nack | Entry::Release) {
            self.unreleased.remove(&token);
        }
        // The partition may still have such a lease, and may have missed an earlier ack. This entry would then finish
        // that ack's events without what it emits.
        let is_abandoned = token <= self.partitions[index].abandoned_through
            && matches!(entry, Entry::Ack(_) | Entry::Nack);
        if is_abandoned || self.partitions[index].is_unreachable() {
            // A resuming worker answers `lost` with a release, so repeating it would never end.
            lost.extend((entry != Entry::Release || !self.resumes()).then_some(token));
            return None;
        }
        let (freed, has_ended) = self.partitions[index].inbox.apply(token, entry, self.round);
        let handled = match entry {
            Entry::Ack(_) => freed.events,
            Entry::Nack => freed.events.min(1),
            Entry::Release | Entry::Renewal => 0,
        };
        self.allocator.on_freed(index, freed.leases, freed.events, handled);
        reports[index].ended.extend(has_ended.then_some(token));
        Some(&mut reports[index].request)
    }

    /// Sends each partition its report, if it has one, and its allowance, if that has changed.
    pub(super) fn send_round(&mut self, reports: Vec<Report>, sequence: u64) {
        let now = Instant::now();
        let (round, reclaim) = (self.round, self.next_reclaim() <= now);
        self.round += 1;
        if reclaim {
            self.advance_clock();
            self.last_reclaim = now;
        }
        let accepts_work = self.unreleased.len() < self.concurrency as usize && !self.silent;
        let allowances = self.allocator.allocate(round, accepts_work, reclaim);
        let mut reports = reports.into_iter();
        for (partition, allowance) in self.partitions.iter_mut().zip(allowances) {
            let (report, ended) = reports.next().map(|it| (it.request, it.ended)).unzip();
            let report = report.filter(|report| {
                take(&mut partition.wants_next_request) || *report != WorkRequest::default()
            });
            let has_news = report.is_some() || allowance.is_some();
            let Some(requests) = partition.requests.as_ref().filter(|_| has_news) else { continue };
            let needs_confirmation = !partition.is_unreachable()
                && (report.is_some() || allowance.is_some_and(|(_, is_reduced)| is_reduced));
            let sequence = if report.is_some() { sequence } else { 0 };
            let allowance = allowance.map(|(allowance, _)| allowance.into());
            let mut request = AttendRequest { allowance, report, ..Default::default() };
            if needs_confirmation {
                request.sequence = round;
                let bytes = request.encoded_len() + size_of::<AttendRequest>();
                self.unconfirmed_bytes += bytes;
                let ended = ended.unwrap_or_default();
                partition.unconfirmed.push_back(Unconfirmed {
                    round,
                    sent: now,
                    sequence,
                    bytes,
                    ended,
                });
            }
            if partition.resume.is_pending {
                partition.resume.replay.push(request.clone());
            }
            _ = requests.send(request);
        }
    }
}
