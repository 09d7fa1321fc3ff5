//! `DeleteMessage`, `ChangeMessageVisibility` and their batch forms.

use std::{
    mem::take,
    time::{Duration, SystemTime},
};

use super::{
    Code, Endpoint, Error, Reply, Result, batch,
    checks::{self, VISIBILITY_SECONDS},
    protocol::request::{Batch, ChangeMessage},
    receipt::Receipt,
};
use crate::broker::{
    ClaimAction, ClaimChange, ClaimOutcome,
    sqs::{is_fifo, unix_millis},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Delete,
    Visibility,
}

impl Endpoint<'_> {
    pub(super) async fn change_message(
        &self,
        request: ChangeMessage,
        change: Change,
    ) -> Result<Reply> {
        let queue = self.queue_at(&request.queue_url)?;
        // SQS has another code for a stale handle in a batch.
        let changed = self.change(&queue, &[request], change, Code::InvalidParameterValue).await;
        changed?.swap_remove(0).map(|()| Reply::Done)
    }

    pub(super) async fn change_batch(
        &self,
        mut request: Batch<ChangeMessage>,
        change: Change,
    ) -> Result<Reply> {
        let queue = self.queue_at(&request.queue_url)?;
        let ids: Vec<_> = request.entries.iter_mut().map(|entry| take(&mut entry.id)).collect();
        batch::check_ids(&ids)?;
        let results =
            self.change(&queue, &request.entries, change, Code::ReceiptHandleIsInvalid).await?;
        Ok(Reply::ChangedBatch(change, ids, results))
    }

    /// Returns a result for each entry. `stale` is the error for a handle whose message has moved on.
    async fn change(
        &self,
        queue: &str,
        entries: &[ChangeMessage],
        change: Change,
        stale: Code,
    ) -> Result<Vec<Result<()>>> {
        let checked = entries.iter().map(|it| Ok((claim_change(queue, it, change)?, it)));
        let (changes, entries) = batch::split(checked);
        let outcomes = match changes.is_empty() {
            // A missing right or queue is reported before a bad handle.
            true => self.broker.sqs_queue(queue).await.map(|_| Vec::new())?,
            false => self.broker.change_claims(queue, changes).await?,
        };
        Ok(batch::merge(entries, outcomes, |entry, outcome| match outcome? {
            ClaimOutcome::Changed => Ok(()),
            // A delete can be repeated.
            ClaimOutcome::Gone if change == Change::Delete => Ok(()),
            // Only a FIFO queue tells a consumer that its delete came too late.
            _ if change == Change::Delete && !is_fifo(queue) => Ok(()),
            // Libraries look for these two sentences of SQS's.
            ClaimOutcome::Gone => Err(stale.because(
                "the ReceiptHandle is invalid. Reason: Message does not exist or is not available \
                 for visibility timeout change.",
            )),
            ClaimOutcome::Superseded => Err(stale.because(
                "the ReceiptHandle is invalid. Reason: The receipt handle has expired. Use the one \
                 from the message's latest receive.",
            )),
            // The message is visible already, which is what the consumer has asked for.
            ClaimOutcome::NotInFlight if entry.visibility_timeout == Some(0) => Ok(()),
            ClaimOutcome::NotInFlight => Err(Code::MessageNotInflight
                .because("the message's visibility timeout is over: receive it again")),
        }))
    }
}

fn claim_change(queue: &str, entry: &ChangeMessage, change: Change) -> Result<ClaimChange> {
    let Receipt { key, id, token, received } = Receipt::from_handle(&entry.receipt_handle, queue)?;
    if change == Change::Delete {
        return Ok(ClaimChange { key, id, token, action: ClaimAction::Delete });
    }
    let timeout =
        checks::seconds("VisibilityTimeout", entry.visibility_timeout, VISIBILITY_SECONDS)?
            .ok_or_else(|| Error::missing("VisibilityTimeout"))?;
    let now = unix_millis(SystemTime::now());
    let in_flight = Duration::from_millis(now.saturating_sub(received.unwrap_or(now)));
    let left = u64::from(*VISIBILITY_SECONDS.end()).saturating_sub(in_flight.as_secs());
    if timeout.as_secs() > left {
        return Err(Error::invalid(format!(
            "VisibilityTimeout is {}, and a receive hides a message for at most 12 hours in all: \
             ask for up to {left}",
            timeout.as_secs()
        )));
    }
    Ok(ClaimChange { key, id, token, action: ClaimAction::Hide(timeout) })
}
