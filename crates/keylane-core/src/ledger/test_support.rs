//! Checks that a ledger is consistent. Tests call this after every step.

use super::{Lanes, Ledger, Totals};

impl Ledger {
    pub fn check_invariants(&self) {
        assert_eq!(self.names.len(), self.queues.len());
        for queue in self.queues() {
            assert_eq!(self.names.get(&queue.name), Some(&queue.id));
            assert_eq!(
                queue.dead.bytes(),
                queue.dead.iter().map(|(_, it)| u64::from(it.slot.size())).sum::<u64>()
            );
            queue.lanes.check_invariants();
        }
    }
}

impl Lanes {
    fn check_invariants(&self) {
        let mut totals = Totals::default();
        for (id, lane) in self.iter() {
            assert!(lane.is_consistent(), "{lane:?}");
            assert_eq!(self.find(lane.key()), Some(id));
            assert!(lane.receive_attempt().is_none_or(|it| self.claimed_by(it).contains(&id)));
            totals.add(lane);
        }
        assert_eq!(totals, *self.totals());
        assert_eq!(self.iter().count(), self.count());
    }
}
