//! Makes the shards of a backup agree with its catalog.

use std::collections::BTreeMap;

use keylane_core::{
    catalog::{CatalogChange, Stage},
    ledger::{EventId, Ledger, Queue, QueueChange, Record},
};

/// A backup copies the catalog before the other shards. This drops the queues that were created or deleted in
/// between, and returns a number above all their ids and tokens.
pub(super) fn reconcile(ledgers: BTreeMap<u32, &mut Ledger>) -> u64 {
    let mut highest = 0;
    let mut queues = (*ledgers[&0].catalog().queues).clone();
    let has_part = |shard: &u32, name: &str, generation: u64| {
        let queue = ledgers.get(shard).and_then(|ledger| ledger.queue(ledger.find(name).ok()?));
        queue.is_some_and(|it| it.partition().generation == generation && !it.partition().retired)
    };
    let incomplete = queues.extract_if(.., |name, it| {
        it.stage != Stage::Ready || !it.shards.iter().all(|at| has_part(at, name, it.generation))
    });
    let (mut removals, catalog) = (Vec::new(), ledgers[&0].catalog().clone());
    for (name, layout) in incomplete {
        let (name, generation) = (name.to_string(), layout.generation);
        removals.push(Record::Catalog(CatalogChange::SetStage { name, generation, to: None }));
    }
    for (shard, ledger) in ledgers {
        let is_unmapped = |queue: &&Queue| {
            queues.get(queue.name()).is_none_or(|it| it.generation != queue.partition().generation)
                // It is from a growth that began after the catalog's snapshot.
                || !catalog.shards_of(queue.name()).contains(&shard)
        };
        let mut records = if shard == 0 { std::mem::take(&mut removals) } else { Vec::new() };
        for queue in
            ledger.queues().filter(is_unmapped).filter(|it| !it.partition().is_unpartitioned())
        {
            let floor = ledger.floor(queue.partition());
            highest = highest.max(floor.id).max(floor.token);
            records.push(Record::Queue(queue.id(), QueueChange::Delete));
        }
        for record in records {
            ledger.apply(record, EventId(0), &mut Vec::new());
        }
    }
    highest
}

#[cfg(test)]
mod tests {
    use keylane_core::{
        catalog::Floor,
        ledger::{Answer, Partition, VERSION},
    };

    use super::*;

    fn apply(ledger: &mut Ledger, record: Record<'_>) -> Answer {
        ledger.apply(record, EventId(1), &mut Vec::new()).answer.unwrap()
    }

    #[test]
    fn new_partition_is_kept_only_if_the_catalog_knows_of_its_growth() {
        for is_known in [false, true] {
            let [mut zero, mut parent, mut child] = [0; 3].map(Ledger::new);
            for ledger in [&mut zero, &mut parent, &mut child] {
                apply(ledger, Record::Version(VERSION));
            }
            let name = || "q".to_owned();
            let mut change = |change| apply(&mut zero, Record::Catalog(change));
            let begin = CatalogChange::BeginCreate { name: name(), shards: vec![1] };
            let Answer::Count(generation) = change(begin) else { panic!("no generation") };
            change(CatalogChange::SetStage { name: name(), generation, to: Some(Stage::Ready) });
            if is_known {
                change(CatalogChange::BeginGrowth { name: name(), added: vec![2], goal: 2 });
            }
            let floor = Floor::default();
            let partition = Partition::new(generation, 0, 1, floor, floor);
            apply(&mut parent, Record::CreateQueue { name: "q", settings: Vec::new(), partition });
            let partition = Partition::new(generation, 1, 2, floor, floor);
            apply(&mut child, Record::CreateChild { name: "q", partition });

            reconcile([(0, &mut zero), (1, &mut parent), (2, &mut child)].into());
            assert!(parent.find("q").is_ok());
            assert_eq!(child.find("q").is_ok(), is_known);
        }
    }
}
