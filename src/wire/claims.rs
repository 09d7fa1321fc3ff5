//! Checks the internal messages about claims, and converts them to and from the core's types.

use keylane_core::{
    balancer::{ClaimAction, ClaimChange, ClaimOutcome, ClaimRequest, Token},
    ledger::{Claim, Code, Digest, EventId, Refusal},
    shard::PullRequest,
};

use super::{
    field,
    internal::{self, Nothing, claim_change::Action},
    work,
};

pub fn pull(request: internal::ClaimPart) -> Result<PullRequest, Refusal> {
    let pull = work::pull(request.part.unwrap_or_default())?;
    let internal::ClaimTerms { visibility, attempt_id, repeat_only } =
        request.terms.unwrap_or_default();
    let claim = Some(ClaimRequest {
        visibility: field::duration("the visibility timeout", visibility)?.unwrap_or_default(),
        attempt: (!attempt_id.is_empty()).then(|| Digest::new("", &attempt_id)),
        repeat_only,
    });
    Ok(PullRequest { worker: String::new(), max_events_per_key: pull.max_keys, claim, ..pull })
}

pub fn change(change: internal::ClaimChange) -> Result<ClaimChange, Refusal> {
    let internal::ClaimChange { key, id, token, action } = change;
    let action = match action {
        Some(Action::Delete(_)) => ClaimAction::Delete,
        Some(Action::Hide(timeout)) => ClaimAction::Hide(
            field::duration("the visibility timeout", Some(timeout))?.unwrap_or_default(),
        ),
        Some(Action::DeleteMoved(_)) => ClaimAction::DeleteMoved,
        Some(Action::Release(_)) => ClaimAction::Release,
        None => return Err(Refusal::new(Code::Invalid, "a change of a claim needs an action")),
    };
    Ok(ClaimChange { key, id: EventId(id), token: Token(token), action })
}

impl From<ClaimAction> for Action {
    fn from(action: ClaimAction) -> Self {
        match action {
            ClaimAction::Delete => Self::Delete(Nothing {}),
            ClaimAction::Hide(timeout) => Self::Hide(field::wire_duration(timeout)),
            ClaimAction::DeleteMoved => Self::DeleteMoved(Nothing {}),
            ClaimAction::Release => Self::Release(Nothing {}),
        }
    }
}

impl From<&Claim> for internal::Receives {
    fn from(claim: &Claim) -> Self {
        Self { count: claim.receives, first_micros: claim.first_receive.as_micros() }
    }
}

impl From<ClaimOutcome> for internal::ClaimOutcome {
    fn from(outcome: ClaimOutcome) -> Self {
        match outcome {
            ClaimOutcome::Changed => Self::Changed,
            ClaimOutcome::Gone => Self::Gone,
            ClaimOutcome::Superseded => Self::Superseded,
            ClaimOutcome::NotInFlight => Self::NotInFlight,
        }
    }
}

impl From<internal::ClaimOutcome> for ClaimOutcome {
    fn from(outcome: internal::ClaimOutcome) -> Self {
        match outcome {
            internal::ClaimOutcome::Changed => Self::Changed,
            internal::ClaimOutcome::Gone => Self::Gone,
            internal::ClaimOutcome::Superseded | internal::ClaimOutcome::Unspecified => {
                Self::Superseded
            }
            internal::ClaimOutcome::NotInFlight => Self::NotInFlight,
        }
    }
}
