//! Checks the internal messages about claims, and converts them to and from the core's types.

use keylane_core::{
    balancer::{ClaimChange, ClaimOutcome, ClaimRequest, Token},
    ledger::{Claim, Digest, EventId, Refusal},
    shard::PullRequest,
};

use super::{field, internal, work};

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
    let internal::ClaimChange { key, id, token, visibility } = change;
    let visibility = field::duration("the visibility timeout", visibility)?;
    Ok(ClaimChange { key, id: EventId(id), token: Token(token), visibility })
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
