//! Checks that a key has one holder: tokens increase, a lease lasts as long as it should, and an old token is
//! rejected.

use super::{At, Case, Lease, Settlement, Verb, require, state_of};

impl Case<'_> {
    pub(super) fn check_fencing(&self) -> Result<(), String> {
        let leases = &self.of_key.leases;
        for (position, lease) in leases.iter().enumerate() {
            let token = lease.token;
            require!(token < 1 << 53, "token: {token} is not exact in a double");
            // Events without a key have a lane each.
            let same_lane = |other: &&&Lease| {
                !self.lane.key.is_empty() || other.events[0].id == lease.events[0].id
            };
            let later: Vec<_> = leases[position + 1..].iter().filter(same_lane).copied().collect();
            for next in &later {
                require!(next.token != token, "token: {token} was granted twice");
                require!(next.sent.1 >= lease.sent.0, "token: {token} came after {}", next.token);
            }
            if let Some(next) = later.first() {
                let (at, other) = (next.sent.1, next.token);
                require!(
                    self.may_be_over(lease, at),
                    "two holders: {other} came while {token} was valid"
                );
            }
            for settlement in self.settlements_of(lease).filter(|it| it.accepted().is_some()) {
                let over = later.iter().any(|next| next.sent.1 < settlement.sent)
                    || self.is_over(lease, settlement);
                require!(!over, "stale: {settlement:?} was accepted after its lease had ended");
            }
            self.check_state(lease)?;
        }
        for settlement in self.of_key.settlements.iter().filter(|it| it.accepted().is_some()) {
            let granted = leases.iter().any(|lease| lease.token == settlement.token);
            require!(granted, "stale: {settlement:?} was accepted with another key's token");
        }
        Ok(())
    }

    pub(super) fn may_be_over(&self, lease: &Lease, by: At) -> bool {
        let said = || self.settlements_of(lease).filter(|it| it.sent <= by);
        let renewed = said().filter(|it| it.verb == Verb::Renew && it.accepted().is_some());
        let expiry = renewed.map(|it| it.sent).fold(lease.sent.0, At::max) + lease.ttl;
        let timeout = self.guarantees.handler_timeout.map_or(At::MAX, |it| lease.sent.0 + it);
        expiry.min(timeout) <= by
            || self.was_interrupted(lease, by)
            || said().any(|it| it.gives_back() || it.finishes(lease) == lease.events.len())
    }

    /// Whether the lease had certainly ended when `settlement` was sent.
    fn is_over(&self, lease: &Lease, settlement: &Settlement) -> bool {
        let others = || self.settlements_of(lease).filter(|it| !std::ptr::eq(*it, settlement));
        let given_back = |it: &Settlement| {
            it.gives_back() && it.accepted().is_some_and(|at| at < settlement.sent)
        };
        let renewals = others().filter(|it| it.may_count() && it.sent <= settlement.sent);
        let renewed = renewals.map(|it| it.accepted().unwrap_or(settlement.sent));
        let inherited =
            self.history.takeovers.iter().any(|at| (lease.sent.0..=settlement.sent).contains(at));
        others().any(given_back)
            || (!inherited && renewed.fold(lease.sent.1, At::max) + lease.ttl < settlement.sent)
    }

    /// Checks that a lease carries the state of an earlier ack, and none older than that of the last confirmed ack.
    fn check_state(&self, lease: &Lease) -> Result<(), String> {
        let sets_state = |it: &&&Settlement| matches!(it.verb, Verb::Ack { state: true, .. });
        let acks = || {
            self.of_key.settlements.iter().filter(sets_state).filter(|it| it.token < lease.token)
        };
        let confirmed = acks().filter(|it| it.accepted().is_some()).map(|it| it.token).max();
        let mut possible = acks().filter(|it| it.may_count() && Some(it.token) >= confirmed);
        let sound = match lease.state.is_empty() {
            true => confirmed.is_none(),
            false => possible.any(|ack| state_of(ack.token) == lease.state),
        };
        let Lease { token, state, .. } = lease;
        require!(sound, "state: lease {token} brought {state:?} after an ack under {confirmed:?}");
        Ok(())
    }
}
