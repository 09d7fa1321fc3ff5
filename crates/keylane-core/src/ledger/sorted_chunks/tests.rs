use std::collections::BTreeSet;

use super::*;

impl Sorted for u32 {
    type Position = Self;

    fn position(&self) -> Self {
        *self
    }
}

#[test]
fn behaves_like_an_ordered_set_and_leaves_its_clones_unchanged() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut chunks, mut set) = (SortedChunks::<u32>::default(), BTreeSet::new());
    for round in 0..20 {
        let before = (chunks.clone(), set.clone());
        for _ in 0..2000 {
            let item = random.u32(..3000);
            if random.u32(..20) < round {
                assert_eq!(chunks.remove(item), set.take(&item));
            } else if set.insert(item) {
                chunks.insert(item);
            }
            let probe = random.u32(..3000);
            assert_eq!(chunks.get(probe), set.get(&probe));
            assert!(chunks.starting_at(probe).take(200).eq(set.range(probe..).take(200)));
        }
        assert!(chunks.iter().eq(&set) && before.0.iter().eq(&before.1));
    }
}

#[test]
fn appends_and_removes_many_items_at_once() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut chunks, mut set) = (SortedChunks::<u32>::default(), BTreeSet::new());
    for round in 1..40 {
        for item in (500 * round..500 * (round + 1)).step_by(2) {
            chunks.push(item);
            set.insert(item);
        }
        let odds = random.u32(1..20);
        let chosen: Vec<_> = (0..500 * (round + 2)).filter(|_| random.u32(..odds) == 0).collect();
        let mut removed = Vec::new();
        chunks.remove_all(&chosen, |item| removed.push(item));
        assert_eq!(removed, chosen.into_iter().filter(|item| set.remove(item)).collect::<Vec<_>>());
        assert!(chunks.iter().eq(&set) && chunks.last() == set.last());
    }
}
