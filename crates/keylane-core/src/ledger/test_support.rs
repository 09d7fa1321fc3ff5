//! Checks that a ledger is consistent. Tests call this after every step.

use std::collections::BTreeMap;

use super::{Lanes, Ledger, OutboxSize, TenantId, TimerCursor, Totals};
use crate::routing;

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
            assert!(!queue.settings.fans_out() || queue.lanes.totals().events == 0);
            let mut outbox = OutboxSize::default();
            for backlog in queue.outbox.targets().values() {
                assert_eq!(backlog.size().events, backlog.iter().count().max(1) as u64);
                assert!(backlog.iter().is_sorted_by(|a, b| a.id() < b.id()));
                backlog.iter().for_each(|event| outbox.add(event));
            }
            assert_eq!(outbox, queue.outbox.size());
            let timers = queue.timers.by_due(TimerCursor::default());
            let sizes: Vec<_> = timers.map(|(_, timer)| u64::from(timer.slot.size())).collect();
            assert_eq!(
                (queue.timers.count(), queue.timers.bytes()),
                (sizes.len() as u64, sizes.iter().sum())
            );
        }
    }
}

impl Lanes {
    fn check_invariants(&self) {
        let (mut totals, tenants) = (Totals::default(), self.tenants());
        let mut backlogs = BTreeMap::<_, (u64, u32)>::new();
        for (id, lane) in self.iter() {
            assert!(lane.is_consistent(), "{lane:?}");
            assert_eq!(self.find(lane.key()), Some(id));
            assert!(lane.receive_attempt().is_none_or(|it| self.claimed_by(it).contains(&id)));
            totals.add(lane);
            let (key, name) = (lane.key().as_str(), routing::tenant(lane.key().as_str()));
            assert_eq!(tenants.of(id), tenants.find(name), "the tenant of {lane:?}");
            assert!(tenants.of(id).is_some() || name == key);
            let backlog = backlogs.entry(tenants.of(id)).or_default();
            *backlog = (backlog.0 + lane.depth() as u64, backlog.1 + u32::from(lane.depth() > 0));
        }
        for id in (0..tenants.bound() as u32).map(TenantId) {
            let counted = tenants.get(id).map(|tenant| (tenant.pending(), tenant.keys()));
            assert_eq!(counted.unwrap_or_default(), backlogs.remove(&Some(id)).unwrap_or_default());
        }
        assert_eq!(totals, *self.totals());
        assert_eq!(self.iter().count(), self.count());
    }
}
