//! The table of a queue's tenants, with each one's backlog and settings.
//!
//! Every `{name}` prefix that some lane has is in the table. A *plain* key, one without a prefix, is the tenant of
//! its own name, but it gets an entry only once something needs one. So a queue of plain keys pays nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use compact_str::CompactString;
use slab::Slab;

use super::hash_index::HashIndex;
use super::{LaneId, Overrides};

/// A tenant's index in its queue. It is local to this process, and is reused once the tenant is freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId(pub u32);

const NO_TENANT: TenantId = TenantId(u32::MAX);

#[derive(Debug, Default)]
pub struct Tenant {
    name: CompactString,
    serial: u32,
    lanes: u32,
    /// Lanes with events.
    keys: u32,
    /// The balancer needs the entry, even if it has no lanes.
    is_held: bool,
    plain_lane: Option<LaneId>,
    pending: u64,
    overrides: Option<Box<Overrides>>,
}

impl Tenant {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Tells apart the tenants that have had the same id. It is never 0.
    pub fn serial(&self) -> u32 {
        self.serial
    }

    /// The number of its keys that have events.
    pub fn keys(&self) -> u32 {
        self.keys
    }

    /// The number of its unfinished events.
    pub fn pending(&self) -> u64 {
        self.pending
    }

    /// The lane whose whole key is the tenant's name. It may be older than this entry.
    pub fn plain_lane(&self) -> Option<LaneId> {
        self.plain_lane
    }

    pub fn overrides(&self) -> Option<&Overrides> {
        self.overrides.as_deref()
    }
}

#[derive(Default)]
pub struct Tenants {
    table: Slab<Tenant>,
    index: HashIndex<TenantId>,
    /// Each lane's tenant. It ends after the last lane that has had one.
    of_lane: Vec<TenantId>,
    last_serial: u32,
    /// A copy of the entries' overrides, for checkpoints to share.
    overrides: Arc<BTreeMap<CompactString, Overrides>>,
}

impl Tenants {
    pub(super) fn new(seed: u64) -> Self {
        Self { index: HashIndex::new(seed), ..Self::default() }
    }

    pub fn count(&self) -> usize {
        self.table.len()
    }

    /// Every tenant's id is below this.
    pub fn bound(&self) -> usize {
        self.table.capacity()
    }

    pub fn get(&self, id: TenantId) -> Option<&Tenant> {
        self.table.get(id.0 as usize)
    }

    pub fn find(&self, name: &str) -> Option<TenantId> {
        if self.table.is_empty() {
            return None;
        }
        self.index.find(self.index.hash(name), |id| self[id].name == name)
    }

    #[inline]
    pub fn of(&self, lane: LaneId) -> Option<TenantId> {
        self.of_lane.get(lane.0 as usize).copied().filter(|id| *id != NO_TENANT)
    }

    /// The tenants that have settings of their own, or are paused.
    pub fn overrides(&self) -> &Arc<BTreeMap<CompactString, Overrides>> {
        &self.overrides
    }

    /// Keeps an entry that has no lanes, or lets it go. This changes no durable state.
    pub fn hold(&mut self, id: TenantId, is_held: bool) {
        self.table[id.0 as usize].is_held = is_held;
        self.free_if_unused(id);
    }

    /// Lets go of every entry that a balancer has held.
    pub(super) fn release_all(&mut self) {
        let held = self.table.iter().filter(|(_, tenant)| tenant.is_held);
        for id in held.map(|(id, _)| TenantId(id as u32)).collect::<Vec<_>>() {
            self.hold(id, false);
        }
    }

    /// Adds an entry for a name that has none. The caller must give it a lane or overrides, or hold it.
    pub(super) fn insert(&mut self, name: &str) -> TenantId {
        self.last_serial = self.last_serial.checked_add(1).unwrap_or(1);
        let tenant = Tenant { name: name.into(), serial: self.last_serial, ..Tenant::default() };
        let id = TenantId(self.table.insert(tenant) as u32);
        self.index.insert(self.index.hash(name), id);
        id
    }

    pub(super) fn set_overrides(&mut self, id: TenantId, overrides: Overrides) {
        let (tenant, all) = (&mut self.table[id.0 as usize], Arc::make_mut(&mut self.overrides));
        tenant.overrides = (overrides != Overrides::default()).then(|| Box::new(overrides));
        match tenant.overrides {
            Some(_) => all.insert(tenant.name.clone(), overrides),
            None => all.remove(&tenant.name),
        };
        self.free_if_unused(id);
    }

    pub(super) fn add_lane(&mut self, id: TenantId, lane: LaneId, depth: usize, is_plain: bool) {
        if self.of_lane.len() <= lane.0 as usize {
            self.of_lane.resize(lane.0 as usize + 1, NO_TENANT);
        }
        self.of_lane[lane.0 as usize] = id;
        let tenant = &mut self.table[id.0 as usize];
        tenant.lanes += 1;
        tenant.plain_lane = is_plain.then_some(lane).or(tenant.plain_lane);
        self.count_events(lane, 0, depth);
    }

    /// Notes that an empty lane has been freed.
    pub(super) fn remove_lane(&mut self, lane: LaneId) {
        let Some(id) = self.of(lane) else { return };
        self.of_lane[lane.0 as usize] = NO_TENANT;
        let tenant = &mut self.table[id.0 as usize];
        tenant.lanes -= 1;
        tenant.plain_lane.take_if(|plain| *plain == lane);
        self.free_if_unused(id);
    }

    /// Notes that a lane's depth has changed.
    #[inline]
    pub(super) fn count_events(&mut self, lane: LaneId, before: usize, after: usize) {
        let Some(id) = self.of(lane) else { return };
        let tenant = &mut self.table[id.0 as usize];
        tenant.pending = tenant.pending + after as u64 - before as u64;
        tenant.keys = tenant.keys + u32::from(after > 0) - u32::from(before > 0);
    }

    /// Frees the memory that was used for lanes from `bound` on.
    pub(super) fn shrink_to_lanes(&mut self, bound: usize) {
        self.of_lane.truncate(bound);
        self.of_lane.shrink_to_fit();
    }

    /// Loads the entries of these lanes' tenants into the CPU cache.
    pub(super) fn warm(&self, lanes: &[LaneId]) {
        if !self.table.is_empty() {
            let tenants = lanes.iter().filter_map(|lane| self.get(self.of(*lane)?));
            std::hint::black_box(
                tenants.fold(0, |all, it| all ^ it.pending ^ u64::from(it.serial)),
            );
        }
    }

    fn free_if_unused(&mut self, id: TenantId) {
        let tenant = &self[id];
        if tenant.lanes == 0 && !tenant.is_held && tenant.overrides.is_none() {
            self.index.remove(self.index.hash(tenant.name()), id);
            self.table.remove(id.0 as usize);
            if self.index.shrink() {
                self.table.shrink_to_fit();
            }
        }
    }
}

impl std::ops::Index<TenantId> for Tenants {
    type Output = Tenant;

    fn index(&self, id: TenantId) -> &Tenant {
        &self.table[id.0 as usize]
    }
}
