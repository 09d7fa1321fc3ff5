use std::collections::BTreeMap;

use super::*;

/// The window changes, digests come back after they expire, and the list is often rebuilt as from a checkpoint.
#[test]
fn remembers_the_same_digests_as_a_plain_map() {
    let (mut random, mut dedup) = (fastrand::Rng::with_seed(1), Dedup::new(1));
    let (mut by_id, mut by_digest) = (BTreeMap::<u64, Entry>::new(), BTreeMap::new());
    let (mut now, mut window) = (Time::ZERO, Duration::ZERO);
    let (mut duplicates, mut replaced, mut most) = (0, 0, 0);
    for id in 1..120_000 {
        now = now + Duration::from_micros(1);
        if id % 20_000 == 1 {
            window = Duration::from_micros([15_000, 10, 9000][id as usize / 20_000 % 3]);
        }
        if random.u32(..50) == 0 {
            let limit = random.usize(..100);
            dedup.expire(window, now, limit);
            for _ in 0..limit {
                let first = by_id.first_entry().filter(|it| it.get().stored + window <= now);
                first.map(|first| by_digest.remove(&first.remove().digest.0));
            }
        }
        if id % 7001 == 0 {
            let entries = std::mem::replace(&mut dedup, Dedup::new(id)).entries;
            entries.iter().for_each(|entry| dedup.insert(*entry));
        }

        let digest = Digest::new("key", &random.u32(..30_000).to_string());
        let known = by_digest.get(&digest.0).map(|id| by_id[id]);
        let original = known.filter(|it| now < it.stored + window).map(|it| it.id);
        assert_eq!(dedup.original(digest, window, now), original, "event {id}");
        duplicates += u32::from(original.is_some());
        if original.is_none() {
            let entry = Entry::new(digest, "", EventId(id), now);
            dedup.insert(entry);
            by_id.insert(id, entry);
            let old = by_digest.insert(digest.0, id).and_then(|old| by_id.remove(&old));
            replaced += u32::from(old.is_some());
        }
        assert_eq!(dedup.count(), by_id.len() as u64);
        most = most.max(by_id.len());
    }
    assert!(duplicates > 1000 && replaced > 1000 && most > 2 * CHUNK);

    dedup.expire(Duration::ZERO, now, usize::MAX);
    assert_eq!((dedup.count(), dedup.entries.chunks.len()), (0, 0));
    assert_eq!(dedup.next_expiry(window), Time::MAX);
}
