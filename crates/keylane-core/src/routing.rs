//! Decides which tenant a key belongs to, and which of a queue's shards an event belongs to.
//!
//! Stored data and the clients in other languages depend on this function, so it must never change.
//! `docs/shards.md` defines it, and `tests/routing.json` holds the cases that every implementation must pass.

/// The fields of an event that decide its shard.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route<'a> {
    pub key: &'a [u8],
    pub dedup_id: &'a [u8],
    /// A source, and an offset in it.
    pub position: Option<(&'a [u8], u64)>,
}

impl<'a> Route<'a> {
    /// The route of a key's events. The empty key has no shard.
    pub fn of_key(key: &'a str) -> Self {
        Self { key: key.as_bytes(), ..Self::default() }
    }

    /// The index of the shard, in `0..count`. Returns `None` if any shard will do, because the event has no key and
    /// cannot have a duplicate.
    pub fn shard(self, count: u32) -> Option<u32> {
        Some(self.hash()? % count)
    }

    pub fn hash(self) -> Option<u32> {
        Some(match self {
            Self { key: key @ [_, ..], .. } => crc32fast::hash(group(key)),
            Self { dedup_id: id @ [_, ..], .. } => crc32fast::hash(id),
            Self { position, .. } => {
                let (source, offset) = position?;
                crc32fast::hash(&[source, offset.to_string().as_bytes()].concat())
            }
        })
    }
}

/// A key's tenant: the `name` of a key that starts with `{name}`, or else the whole key.
pub fn tenant(key: &str) -> &str {
    match group(key.as_bytes()).len() {
        length if length == key.len() => key,
        length => &key[1..=length],
    }
}

fn group(key: &[u8]) -> &[u8] {
    let Some(rest) = key.strip_prefix(b"{") else { return key };
    match rest.iter().position(|byte| *byte == b'}') {
        Some(end @ 1..) => &rest[..end],
        _ => key,
    }
}
