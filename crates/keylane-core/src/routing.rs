//! Which of a queue's shards an event belongs to. Stored data and other languages' clients depend on it, so it
//! never changes: `docs/shards.md` defines it, and `tests/routing.json` holds the cases that all must pass.

/// What decides an event's shard.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route<'a> {
    pub key: &'a [u8],
    pub dedup_id: &'a [u8],
    /// A source, and an offset in it.
    pub position: Option<(&'a [u8], u64)>,
}

impl Route<'_> {
    /// From 0 to below `count`. `None` if any will do: nothing is kept in order with the event, and nothing can
    /// be its duplicate.
    pub fn shard(self, count: u32) -> Option<u32> {
        let hash = match self {
            Self { key: key @ [_, ..], .. } => crc32fast::hash(group(key)),
            Self { dedup_id: id @ [_, ..], .. } => crc32fast::hash(id),
            Self { position, .. } => {
                let (source, offset) = position?;
                crc32fast::hash(&[source, offset.to_string().as_bytes()].concat())
            }
        };
        Some(hash % count)
    }
}

/// The group is part of the key, so one key cannot be in two.
fn group(key: &[u8]) -> &[u8] {
    let Some(rest) = key.strip_prefix(b"{") else { return key };
    match rest.iter().position(|byte| *byte == b'}') {
        Some(end @ 1..) => &rest[..end],
        _ => key,
    }
}
