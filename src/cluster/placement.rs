//! Which nodes should hold and lead each shard of the pool. It does no I/O.

use std::collections::{BTreeMap, VecDeque};

use keylane_core::catalog::Plan;

/// The least change that puts each shard on `replicas` of `nodes`, or on all of them if they are fewer.
/// Among nodes that hold equally many, the earlier is chosen.
pub fn mend(plan: &Plan, nodes: &[String], replicas: usize) -> Plan {
    let (mut mended, wanted) = (plan.clone(), replicas.min(nodes.len()));
    for holders in mended.values_mut() {
        holders.retain(|holder| nodes.contains(holder));
        holders.truncate(wanted);
    }
    for (number, before) in plan {
        while mended[number].len() < wanted {
            let free = nodes.iter().filter(|node| !mended[number].contains(node));
            let emptiest = free.min_by_key(|node| held(&mended, node)).expect("there are enough");
            mended.entry(*number).or_default().push(emptiest.clone());
        }
        if before.first() != mended[number].first() {
            let mut holders = std::mem::take(mended.entry(*number).or_default());
            holders.sort_by_key(|node| led(&mended, node));
            mended.insert(*number, holders);
        }
    }
    mended
}

/// [`mend`], and then as few moves as leave no node holding, or leading, two more shards than another.
pub fn even_out(plan: &Plan, nodes: &[String], replicas: usize) -> Plan {
    let mut plan = mend(plan, nodes, replicas);
    while let Some(fullest) = nodes.iter().max_by_key(|node| held(&plan, node))
        && let Some(emptiest) = nodes.iter().min_by_key(|node| held(&plan, node))
        && held(&plan, fullest) > held(&plan, emptiest) + 1
    {
        // A shard that gains its first newcomer is safer to move, and gives that one more shards to lead.
        let movable = plan.values_mut().filter(|it| it.contains(fullest) && !it.contains(emptiest));
        let holders = movable.min_by_key(|it| it[0] == *fullest).expect("it holds more");
        holders.iter_mut().filter(|it| *it == fullest).for_each(|it| it.clone_from(emptiest));
    }
    while nodes.iter().any(|node| shed_a_lead(&mut plan, node)) {}
    plan
}

fn held(plan: &Plan, node: &String) -> usize {
    plan.values().filter(|holders| holders.contains(node)).count()
}

fn led(plan: &Plan, node: &String) -> usize {
    plan.values().filter(|holders| holders.first() == Some(node)).count()
}

/// Looks for a chain of handovers from `start` to a node that leads at least two fewer, and makes them.
fn shed_a_lead(plan: &mut Plan, start: &String) -> bool {
    let mut reached: BTreeMap<String, Option<(u32, String)>> = [(start.clone(), None)].into();
    let mut next = VecDeque::from([start.clone()]);
    while let Some(mut node) = next.pop_front() {
        if led(plan, &node) + 1 < led(plan, start) {
            while let Some((number, from)) = reached[&node].clone() {
                plan.entry(number).or_default().sort_by_key(|holder| *holder != node);
                node = from;
            }
            return true;
        }
        for (number, holders) in plan.iter().filter(|(_, it)| it.first() == Some(&node)) {
            for holder in holders {
                if !reached.contains_key(holder) {
                    reached.insert(holder.clone(), Some((*number, node.clone())));
                    next.push_back(holder.clone());
                }
            }
        }
    }
    false
}

#[cfg(test)]
mod tests;
