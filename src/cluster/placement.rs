//! Computes which nodes should hold each shard of the pool. The first node in a shard's list should lead it. There is
//! no I/O here.

use std::collections::{BTreeMap, VecDeque};

use keylane_core::catalog::Plan;

/// Makes the smallest change that puts each shard on `replicas` of `nodes`, or on all of them if there are fewer. A new
/// replica goes to the node that holds the fewest shards, and on a tie to the earliest in `nodes`.
pub fn repair(plan: &Plan, nodes: &[String], replicas: usize) -> Plan {
    let (mut repaired, wanted) = (plan.clone(), replicas.min(nodes.len()));
    for holders in repaired.values_mut() {
        holders.retain(|holder| nodes.contains(holder));
        holders.truncate(wanted);
    }
    for (number, before) in plan {
        while repaired[number].len() < wanted {
            let free = nodes.iter().filter(|node| !repaired[number].contains(node));
            let emptiest =
                free.min_by_key(|node| replica_count(&repaired, node)).expect("there are enough");
            repaired.entry(*number).or_default().push(emptiest.clone());
        }
        if before.first() != repaired[number].first() {
            let mut holders = std::mem::take(repaired.entry(*number).or_default());
            holders.sort_by_key(|node| leader_count(&repaired, node));
            repaired.insert(*number, holders);
        }
    }
    repaired
}

/// Runs [`repair`], and then moves as little as possible until the numbers of shards that any two nodes hold, and lead,
/// differ by at most one.
pub fn even_out(plan: &Plan, nodes: &[String], replicas: usize) -> Plan {
    let mut plan = repair(plan, nodes, replicas);
    while let Some(fullest) = nodes.iter().max_by_key(|node| replica_count(&plan, node))
        && let Some(emptiest) = nodes.iter().min_by_key(|node| replica_count(&plan, node))
        && replica_count(&plan, fullest) > replica_count(&plan, emptiest) + 1
    {
        // Prefer a shard that the fullest node does not lead, so that the move changes no leader.
        let movable = plan.values_mut().filter(|it| it.contains(fullest) && !it.contains(emptiest));
        let holders = movable.min_by_key(|it| it[0] == *fullest).expect("it holds more");
        holders.iter_mut().filter(|it| *it == fullest).for_each(|it| it.clone_from(emptiest));
    }
    while nodes.iter().any(|node| move_one_leadership(&mut plan, node)) {}
    plan
}

fn replica_count(plan: &Plan, node: &String) -> usize {
    plan.values().filter(|holders| holders.contains(node)).count()
}

fn leader_count(plan: &Plan, node: &String) -> usize {
    plan.values().filter(|holders| holders.first() == Some(node)).count()
}

/// Takes one leadership away from `start`. A breadth-first search finds a chain of leadership transfers that ends at a
/// node which leads at least two shards fewer. Returns whether there was such a chain.
fn move_one_leadership(plan: &mut Plan, start: &String) -> bool {
    let mut reached: BTreeMap<String, Option<(u32, String)>> = [(start.clone(), None)].into();
    let mut next = VecDeque::from([start.clone()]);
    while let Some(mut node) = next.pop_front() {
        if leader_count(plan, &node) + 1 < leader_count(plan, start) {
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
