//! Writes the ledger to a checkpoint, and reads it back. Another thread does the writing while the shard keeps
//! running.
//!
//! A checkpoint is a series of `Item`s. Each is a little-endian `u32` length followed by the item in postcard's
//! wire format. Storage adds the checksums. As with records, add variants at the end and never change one.
//!
//! A checkpoint holds only the items of its ledger's version, because it may be sent to a node that knows no newer
//! ones.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::dead::Undelivered;
use super::imports::Span;
use super::lane::Extra;
use super::lanes::Page;
use super::lineage::Lineage;
use super::marks::Marks;
use super::receipt::Producer;
use super::record::append;
use super::replacements::{Replacement, Replacements};
use super::sorted_chunks::SortedChunks;
use super::transfer::{Sender, Senders};
use super::{
    Arrival, Claims, Counters, DeadLetter, DeadLetters, Digest, EventId, GROWTH_VERSION,
    HANDOVER_VERSION, HolderChange, Holders, Key, Lane, LanePosition, Ledger, Outbox, OutboxEvent,
    Overrides, Partition, Queue, QueueId, Schedule, SenderName, Setting, Settings, Slot, Split,
    TenantSetting, Time, Timer, VERSION, dedup,
};
use crate::catalog::{Catalog, Growth};

#[derive(Serialize, Deserialize)]
enum Item<'a> {
    Counters(Counters),
    /// The items that follow belong to this queue.
    Queue(QueueHeader),
    Lane(Cow<'a, Lane>),
    Dead(Cow<'a, DeadLetter>),
    Dedup(EventId, Digest, Time),
    Producer([u8; 16], Arc<Producer>),
    Source(CompactString, u64),
    End,
    Catalog(Catalog),
    Partition(Partition),
    Version(u32),
    Settings(Vec<Setting>),
    Holder(HolderChange),
    /// Comes after the `Lane` item with this key.
    Sent(#[serde(borrow)] Key<'a>, Cow<'a, LanePosition>),
    /// Comes after the `Lane` item with this key.
    Claims(#[serde(borrow)] Key<'a>, Cow<'a, Claims>),
    Downtime(Duration),
    /// Comes after the `Lane` item with this key.
    Marks(#[serde(borrow)] Key<'a>, Cow<'a, Marks>),
    Tenant(&'a str, Vec<TenantSetting>),
    Throttle(&'a str, Time),
    Timer {
        key: &'a str,
        name: &'a str,
        slot: Slot,
    },
    Schedule(Arc<Schedule>, Time),
    /// An event of the outbox, with its target. Those of one target come oldest first.
    Outbox(&'a str, Cow<'a, OutboxEvent>),
    /// Comes after the `Dead` item with this id.
    Undelivered(EventId, Cow<'a, Undelivered>),
    Sender(Cow<'a, SenderName>, Cow<'a, Sender>),
    /// Comes before the queues.
    Replacement(EventId, Cow<'a, Replacement>),
    /// A `Dedup` with the hash that decides its key's partition.
    RoutedDedup(EventId, Digest, Time, u32),
    /// Comes after the `Catalog`.
    Growth(&'a str, Cow<'a, Growth>),
    Lineage(Cow<'a, Lineage>),
    /// Comes after the `Lineage`.
    Imported(Cow<'a, Span>),
    Split(Cow<'a, Split>),
    Arrival(Cow<'a, Arrival>),
}

#[derive(Serialize, Deserialize)]
struct QueueHeader {
    id: QueueId,
    name: String,
    /// Used only by version 1. Later versions write an `Item::Settings` instead.
    settings: Vec<(String, String)>,
    paused: bool,
    classes: Vec<String>,
    longest_lease: Duration,
    old_leases_end: Time,
}

/// A copy-on-write view of the ledger at one moment.
pub struct Frozen {
    version: u32,
    counters: Counters,
    catalog: Catalog,
    replacements: Replacements,
    queues: Vec<FrozenQueue>,
}

struct FrozenQueue {
    header: QueueHeader,
    settings: Vec<Setting>,
    holders: Holders,
    downtime: Duration,
    partition: Partition,
    lanes: Vec<triomphe::Arc<Page>>,
    dead: DeadLetters,
    tenants: Arc<BTreeMap<CompactString, Overrides>>,
    throttles: Arc<BTreeMap<CompactString, Time>>,
    timers: SortedChunks<Timer>,
    schedules: Vec<(Arc<Schedule>, Time)>,
    dedup: dedup::Entries,
    producers: BTreeMap<[u8; 16], Arc<Producer>>,
    sources: Arc<BTreeMap<CompactString, u64>>,
    outbox: Outbox,
    senders: Senders,
    lineage: Option<Box<Lineage>>,
    split: Option<Box<Split>>,
    arrival: Option<Box<Arrival>>,
}

impl Frozen {
    /// Writes the checkpoint, and calls `live` with the id and length of each body that is still needed.
    pub fn write(self, out: &mut dyn Write, live: &mut dyn FnMut(u64, u32)) -> io::Result<()> {
        const FLUSH_AT: usize = 256 << 10;
        let mut buffer = Vec::new();
        let mut put = |item: Item<'_>| {
            let start = buffer.len();
            buffer.extend([0; 4]);
            append(&item, &mut buffer);
            let length = u32::try_from(buffer.len() - start - 4).map_err(io::Error::other)?;
            buffer[start..start + 4].copy_from_slice(&length.to_le_bytes());
            if buffer.len() >= FLUSH_AT || matches!(item, Item::End) {
                out.write_all(&buffer)?;
                buffer.clear();
            }
            io::Result::Ok(())
        };
        if self.version > 1 {
            put(Item::Version(self.version))?;
        }
        put(Item::Counters(self.counters))?;
        if self.catalog != Catalog::default() {
            put(Item::Catalog(self.catalog.clone()))?;
        }
        for (name, growth) in self.catalog.growths.iter() {
            put(Item::Growth(name, Cow::Borrowed(growth)))?;
        }
        for (id, replacement) in &self.replacements.0 {
            put(Item::Replacement(*id, Cow::Borrowed(replacement)))?;
        }
        for queue in self.queues {
            let mut live = |slot: Slot| {
                let id = self.replacements.body_of(slot.id());
                let imported = queue.lineage.as_ref().and_then(|it| it.imports.body_of(id));
                live(imported.unwrap_or(id).0, slot.size())
            };
            if self.version >= HANDOVER_VERSION {
                put(Item::Queue(queue.header))?;
                put(Item::Settings(queue.settings))?;
            } else {
                let known = queue.settings.iter().filter(|it| it.version() <= self.version);
                put(Item::Queue(QueueHeader {
                    settings: known.map(Setting::show).collect(),
                    ..queue.header
                }))?;
            }
            queue.holders.changes().try_for_each(|change| put(Item::Holder(change)))?;
            if !queue.downtime.is_zero() {
                put(Item::Downtime(queue.downtime))?;
            }
            if !queue.partition.is_unpartitioned() {
                put(Item::Partition(queue.partition))?;
            }
            if let Some(lineage) = &queue.lineage {
                put(Item::Lineage(Cow::Borrowed(lineage)))?;
                let mut spans = lineage.imports.spans();
                spans.try_for_each(|span| put(Item::Imported(Cow::Borrowed(span))))?;
            }
            if let Some(split) = &queue.split {
                split.parcels().flat_map(|parcel| parcel.slots()).for_each(&mut live);
                put(Item::Split(Cow::Borrowed(split)))?;
            }
            if let Some(arrival) = &queue.arrival {
                put(Item::Arrival(Cow::Borrowed(arrival)))?;
            }
            // Each page is dropped as soon as it is written, so that the shard can change it without copying it.
            for page in queue.lanes {
                for lane in page.lanes().filter(|lane| !lane.is_vacant()) {
                    lane.slots().for_each(&mut live);
                    put(Item::Lane(Cow::Borrowed(lane)))?;
                    if let Some(sent) = lane.sent() {
                        put(Item::Sent(lane.key(), Cow::Borrowed(sent)))?;
                    }
                    if let Some(claims) = lane.claims() {
                        put(Item::Claims(lane.key(), Cow::Borrowed(claims)))?;
                    }
                    if let Some(marks) = lane.marks() {
                        put(Item::Marks(lane.key(), Cow::Borrowed(marks)))?;
                    }
                }
            }
            for (id, letter) in queue.dead.iter() {
                live(letter.slot);
                put(Item::Dead(Cow::Borrowed(letter)))?;
                if let Some(undelivered) = queue.dead.undelivered(id) {
                    put(Item::Undelivered(id, Cow::Borrowed(undelivered)))?;
                }
            }
            for (target, backlog) in queue.outbox.targets() {
                for event in backlog.iter() {
                    live(event.slot);
                    put(Item::Outbox(target, Cow::Borrowed(event)))?;
                }
            }
            for (name, sender) in queue.senders.iter() {
                put(Item::Sender(Cow::Borrowed(name), Cow::Borrowed(sender)))?;
            }
            for timer in queue.timers.iter() {
                live(timer.slot);
                put(Item::Timer { key: timer.key(), name: timer.name(), slot: timer.slot })?;
            }
            let tenants = queue.tenants.iter().map(|(name, it)| Item::Tenant(name, it.all()));
            let throttles = queue.throttles.iter().map(|(name, end)| Item::Throttle(name, *end));
            let schedules = queue.schedules.into_iter().map(|(it, next)| Item::Schedule(it, next));
            tenants.chain(throttles).chain(schedules).try_for_each(&mut put)?;
            let dedup = queue.dedup.iter().map(|it| match self.version {
                GROWTH_VERSION.. => Item::RoutedDedup(it.id, it.digest, it.stored, it.route),
                _ => Item::Dedup(it.id, it.digest, it.stored),
            });
            let producers = queue.producers.into_iter().map(|(id, it)| Item::Producer(id, it));
            let sources = queue.sources.iter().map(|(name, at)| Item::Source(name.clone(), *at));
            dedup.chain(producers).chain(sources).try_for_each(&mut put)?;
        }
        put(Item::End)
    }
}

impl Ledger {
    pub fn freeze(&self) -> Frozen {
        let queues = self.queues.values().map(|queue| FrozenQueue {
            header: QueueHeader {
                id: queue.id,
                name: queue.name.clone(),
                settings: Vec::new(),
                paused: queue.paused,
                classes: queue.classes.clone(),
                longest_lease: queue.longest_lease,
                old_leases_end: queue.old_leases_end,
            },
            settings: queue.settings.all(),
            holders: queue.holders.clone(),
            downtime: queue.downtime,
            partition: queue.partition,
            lanes: queue.lanes.freeze(),
            dead: queue.dead.clone(),
            tenants: queue.lanes.tenants().overrides().clone(),
            throttles: queue.throttles.clone(),
            timers: queue.timers.freeze(),
            schedules: queue.schedules.by_name().values().cloned().collect(),
            dedup: queue.dedup.entries.clone(),
            producers: queue.producers.clone(),
            sources: queue.sources.clone(),
            outbox: queue.outbox.clone(),
            senders: queue.senders.clone(),
            lineage: queue.lineage.clone(),
            split: queue.split.clone(),
            arrival: queue.arrival.clone(),
        });
        Frozen {
            version: self.version,
            counters: self.counters,
            catalog: self.catalog.clone(),
            replacements: self.live_replacements(),
            queues: queues.collect(),
        }
    }

    /// Reads what [`Frozen::write`] wrote, and nothing after it.
    pub fn read(input: &mut dyn Read, seed: u64) -> io::Result<Self> {
        let mut ledger = Self::new(seed);
        let (mut buffer, mut current) = (Vec::new(), None);
        loop {
            let mut length = [0; 4];
            input.read_exact(&mut length)?;
            buffer.clear();
            // The buffer grows only with the bytes that are present, so a corrupt length cannot exhaust memory.
            (&mut *input).take(u32::from_le_bytes(length).into()).read_to_end(&mut buffer)?;
            match postcard::from_bytes(&buffer).map_err(invalid)? {
                Item::End => {
                    ledger.index_importers();
                    return Ok(ledger);
                }
                Item::Version(version @ 1..=VERSION) => ledger.version = version,
                Item::Version(version) => {
                    return Err(invalid(format!(
                        "it needs version {version}, and this is {VERSION}: upgrade Keylane"
                    )));
                }
                Item::Counters(counters) if current.is_none() => ledger.counters = counters,
                Item::Catalog(catalog) if catalog.queues.values().all(|it| it.count() > 0) => {
                    ledger.catalog = catalog
                }
                Item::Catalog(_) => return Err(invalid("a queue has no shards")),
                Item::Growth(name, growth) if (1..growth.count()).contains(&growth.from) => {
                    Arc::make_mut(&mut ledger.catalog.growths)
                        .insert(name.into(), growth.into_owned());
                }
                Item::Replacement(id, replacement) => {
                    ledger.replacements.0.insert(id, replacement.into_owned());
                }
                Item::Queue(header) => current = Some(ledger.read_queue(header)?),
                item => {
                    let queue = current.and_then(|id| ledger.queues.get_mut(&id));
                    queue
                        .ok_or_else(|| invalid("an item comes before its queue"))?
                        .read_item(item)?;
                }
            }
        }
    }

    fn read_queue(&mut self, header: QueueHeader) -> io::Result<QueueId> {
        let QueueHeader { id, name, settings, paused, classes, longest_lease, old_leases_end } =
            header;
        // A queue from before tenants has no limit for them.
        let defaults = Settings { max_pending_per_tenant: None, ..Settings::default() };
        let settings = defaults.with(&settings).map_err(invalid)?;
        let queue = Queue {
            settings,
            paused,
            classes,
            longest_lease,
            old_leases_end,
            ..Queue::new(id, &name, self.seed)
        };
        if id.0 >= self.counters.next_queue
            || self.names.insert(name, id).is_some()
            || self.queues.insert(id, queue).is_some()
        {
            return Err(invalid("a queue's name or id is used twice"));
        }
        Ok(id)
    }
}

impl Queue {
    fn read_item(&mut self, item: Item<'_>) -> io::Result<()> {
        match item {
            Item::Lane(lane) if lane.is_consistent() && self.lanes.find(lane.key()).is_none() => {
                self.lanes.insert(lane.into_owned());
            }
            Item::Partition(partition) => self.partition = partition,
            Item::Settings(all) => self.settings = self.settings.changed(all).map_err(invalid)?,
            Item::Holder(change) => self.holders.change(change),
            Item::Downtime(downtime) => self.downtime = downtime,
            Item::Sent(key, sent) => self.read_extra(key, |it| it.sent = sent.into_owned())?,
            Item::Claims(key, claims) => {
                self.read_extra(key, |it| it.claims = Some(Box::new(claims.into_owned())))?
            }
            Item::Marks(key, marks) => {
                self.read_extra(key, |it| it.marks = Some(Box::new(marks.into_owned().reindex())))?
            }
            Item::Tenant(name, all) if !name.is_empty() => {
                self.configure_tenant(name, &all).map_err(invalid)?
            }
            Item::Throttle(name, until) => {
                _ = Arc::make_mut(&mut self.throttles).insert(name.into(), until)
            }
            Item::Timer { key, name, slot } if !self.timers.contains(key, name, slot) => {
                self.timers.insert(key, name, slot)
            }
            Item::Schedule(schedule, next) => self.schedules.insert(schedule, next),
            Item::Dead(letter) => self.dead.insert(letter.into_owned()),
            Item::Undelivered(id, undelivered) if self.dead.get(id).is_some() => {
                self.dead.set_undelivered(id, undelivered.into_owned())
            }
            Item::Outbox(target, event)
                if self.outbox.targets().get(target).and_then(|it| it.last_id())
                    < Some(event.id()) =>
            {
                self.outbox.push(target, event.into_owned());
            }
            Item::Sender(name, sender) => {
                self.senders.insert(name.into_owned(), sender.into_owned())
            }
            Item::Dedup(id, digest, stored) => {
                self.dedup.insert(dedup::Entry { digest, id, stored, route: 0 })
            }
            Item::RoutedDedup(id, digest, stored, route) => {
                self.dedup.insert(dedup::Entry { digest, id, stored, route })
            }
            Item::Lineage(lineage) => self.lineage = Some(Box::new(lineage.into_owned())),
            Item::Imported(span) if self.has_grown() => {
                self.lineage_mut().imports.push(span.into_owned())
            }
            Item::Split(split) if split.count > 0 => {
                self.split = Some(Box::new(split.into_owned()))
            }
            Item::Arrival(arrival) => self.arrival = Some(Box::new(arrival.into_owned())),
            Item::Producer(id, producer) => {
                self.producer_memory += producer.memory();
                self.producers.insert(id, producer);
            }
            Item::Source(source, offset) => {
                Arc::make_mut(&mut self.sources).insert(source, offset);
            }
            _ => return Err(invalid("an item contradicts itself or another")),
        }
        Ok(())
    }

    fn read_extra(&mut self, key: Key<'_>, set: impl FnOnce(&mut Extra)) -> io::Result<()> {
        let lane = self.lanes.find(key).ok_or_else(|| invalid("a lane is missing"))?;
        self.lanes.edit(lane, |lane| lane.edit(set));
        match self.lanes[lane].has_valid_marks() {
            true => Ok(()),
            false => Err(invalid("a lane lacks a marked event")),
        }
    }
}

fn invalid(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the checkpoint cannot be read: {cause}"))
}
