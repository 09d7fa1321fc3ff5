//! Plans spread replicas and leaders evenly, and move as little as possible.

use keylane_core::catalog::Plan;

use super::{even_out, repair};

fn nodes(range: std::ops::Range<u32>) -> Vec<String> {
    range.map(|node| format!("n{node}")).collect()
}

fn copies(before: &Plan, after: &Plan) -> usize {
    after.iter().map(|(shard, to)| to.iter().filter(|it| !before[shard].contains(it)).count()).sum()
}

fn check_even(plan: &Plan, nodes: &[String], replicas: usize) {
    for holders in plan.values() {
        let distinct = nodes.iter().filter(|node| holders.contains(node)).count();
        assert_eq!((holders.len(), distinct), (replicas.min(nodes.len()), holders.len()));
    }
    for depth in [1, replicas] {
        let count =
            |node| plan.values().filter(|it| it.iter().take(depth).any(|it| it == node)).count();
        let counts: Vec<_> = nodes.iter().map(count).collect();
        assert!(
            counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1,
            "{counts:?} of {plan:?}"
        );
    }
}

#[test]
fn replicas_and_leaders_are_even_through_any_change_of_members() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (replicas, shards) = (rng.usize(1..=5), rng.u32(1..=64));
        let mut plan: Plan = (1..=shards).map(|shard| (shard, Vec::new())).collect();
        for _ in 0..4 {
            let first = rng.u32(..4);
            let nodes = nodes(first..first + rng.u32(1..=9));
            plan = even_out(&plan, &nodes, replicas);
            check_even(&plan, &nodes, replicas);
            assert_eq!(even_out(&plan, &nodes, replicas), plan);
        }
    }
}

#[test]
fn nothing_moves_that_need_not() {
    let three = even_out(&(1..=8).map(|shard| (shard, Vec::new())).collect(), &nodes(0..3), 3);
    assert_eq!(repair(&three, &nodes(0..5), 3), three);
    let five = even_out(&three, &nodes(0..5), 3);
    assert_eq!(copies(&three, &five), 9);
    let lost = five.values().filter(|holders| holders.contains(&"n0".into())).count();
    assert_eq!(copies(&five, &repair(&five, &nodes(1..5), 3)), lost);
    assert!(repair(&five, &[], 3).values().all(Vec::is_empty));
}
