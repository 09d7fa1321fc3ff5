//! Looking at keys and their assignments, a slice of the lanes at a time.

use keylane_core::balancer::KeyReport;
use keylane_core::ledger::{Key, Lane, Refusal, Time};

use super::{Admin, describe, page};
use crate::proto::{self, KeyOrder, KeyStatus};

impl Admin {
    pub(super) async fn key(&self, queue: String, key: String) -> Result<proto::Key, Refusal> {
        self.look(queue, move |queue, balancer, now| {
            let Some(id) = queue.lanes().find(Key::Named(&key)) else {
                return Ok(proto::Key {
                    key,
                    status: KeyStatus::Empty.into(),
                    ..proto::Key::default()
                });
            };
            let (lane, report) = (
                &queue.lanes()[id],
                balancer.key(queue, id, balancer.lowest_priority_taken(), now),
            );
            let state = lane.state(queue.settings().state_ttl, now).cloned().unwrap_or_default();
            Ok(proto::Key { state, ..describe::key(queue, lane, &report, now) })
        })
        .await
    }

    pub(super) async fn keys(
        &self,
        request: proto::ListKeysRequest,
    ) -> Result<proto::ListKeysResponse, Refusal> {
        let (status, order, size) =
            (request.status(), request.order(), page::size(request.page_size));
        let (mut keys, mut next) = (Vec::new(), Some(page::position(&request.page_token)?));
        while let Some(start) = next.filter(|_| order != KeyOrder::Unspecified || keys.len() < size)
        {
            // Only what would make it into the top so far is described.
            let bar = keys.get(size - 1).map(|(score, _)| *score);
            let wanted =
                if order == KeyOrder::Unspecified { size - keys.len() } else { usize::MAX };
            let slice = self.look(request.queue.clone(), move |queue, balancer, now| {
                let lowest_taken = balancer.lowest_priority_taken();
                let report = |id| balancer.key(queue, id, lowest_taken, now);
                let (mut found, next) = page::of_lanes(queue, start, wanted, |id, lane| {
                    let score = Some(score(order, lane))
                        .filter(|score| !lane.is_vacant() && Some(*score) > bar)?;
                    (status == KeyStatus::Unspecified
                        || describe::key_status(report(id).status) == status)
                        .then_some((score, id))
                });
                keep_top(&mut found, size);
                let described = found.into_iter().map(|(score, id)| {
                    (score, describe::key(queue, &queue.lanes()[id], &report(id), now))
                });
                Ok((described.collect::<Vec<_>>(), next))
            });
            let (found, rest) = slice.await?;
            keys.extend(found);
            keep_top(&mut keys, size);
            next = rest;
        }
        Ok(proto::ListKeysResponse {
            keys: keys.into_iter().map(|(_, key)| key).collect(),
            next_page_token: page::token(next),
        })
    }

    pub(super) async fn assignments(
        &self,
        request: proto::ListAssignmentsRequest,
    ) -> Result<proto::ListAssignmentsResponse, Refusal> {
        let proto::ListAssignmentsRequest { queue, worker, key, page_size, page_token } = request;
        let (size, mut next, mut assignments) =
            (page::size(page_size), Some(page::position(&page_token)?), Vec::new());
        while let Some(start) = next.filter(|_| assignments.len() < size) {
            let (worker, key, wanted) = (worker.clone(), key.clone(), size - assignments.len());
            let slice = self.look(queue.clone(), move |queue, balancer, now| {
                let lowest_taken = balancer.lowest_priority_taken();
                let pick = |id, lane: &Lane| {
                    let owner = balancer
                        .owner(id)
                        .filter(|owner| worker.is_empty() || owner.name == worker)?;
                    Some(assignment(lane, &owner.name, &balancer.key(queue, id, lowest_taken, now)))
                };
                if key.is_empty() {
                    return Ok(page::of_lanes(queue, start, wanted, pick));
                }
                Ok((
                    queue
                        .lanes()
                        .find(Key::Named(&key))
                        .and_then(|id| pick(id, &queue.lanes()[id]))
                        .into_iter()
                        .collect(),
                    None,
                ))
            });
            let (found, rest) = slice.await?;
            assignments.extend(found);
            next = rest;
        }
        Ok(proto::ListAssignmentsResponse { assignments, next_page_token: page::token(next) })
    }
}

/// Higher ranks first.
fn score(order: KeyOrder, lane: &Lane) -> u64 {
    match order {
        KeyOrder::Unspecified => 0,
        KeyOrder::Depth => lane.depth() as u64,
        KeyOrder::Age => u64::MAX - lane.oldest().unwrap_or(Time::MAX).as_micros(),
    }
}

fn keep_top<T>(scored: &mut Vec<(u64, T)>, count: usize) {
    scored.sort_by_key(|(score, _)| std::cmp::Reverse(*score));
    scored.truncate(count);
}

fn assignment(lane: &Lane, worker: &str, report: &KeyReport<'_>) -> proto::Assignment {
    proto::Assignment {
        key: lane.key().as_str().to_owned(),
        worker: worker.to_owned(),
        status: describe::key_status(report.status).into(),
        pending: lane.depth() as u64,
    }
}
