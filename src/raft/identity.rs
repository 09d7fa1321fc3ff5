//! Gives a replica its node id and cluster id before Raft starts.

use std::{collections::BTreeMap, path::Path};

use keylane_storage::{Directory, Storage};
use openraft::{EntryPayload, storage::RaftLogStorageExt};

use super::{
    convert::{self, pb},
    error::{Error, FatalError},
    log::Log,
    types::{Entry, Membership},
};

/// A random id for a node or a cluster. It is never 0, which means "none".
pub fn new_id() -> u64 {
    fastrand::u64(1..)
}

/// Turns the data directory of a stopped cluster node into that of a single server.
pub async fn recover(data: &Path) -> Result<(), Error> {
    let directory = Directory::open_existing(data)?;
    for shard in directory.shards()? {
        let storage = Storage::open(directory.shard(shard)?, Default::default())?;
        // An empty replica must not become the only member of its group, or its shard would appear to have no events.
        let is_empty = shard > 0 && storage.last().is_none();
        storage.save_vote(Default::default()).await?;
        ensure(&mut Log::open(storage.clone(), FatalError::default())?, &storage, is_empty).await?;
    }
    Ok(())
}

/// Creates the identity if there is none. `seeded` means that the replica is to join an existing or planned group.
pub async fn ensure(log: &mut Log, storage: &Storage, seeded: bool) -> Result<(), Error> {
    let identity = log.identity();
    let node = if identity.node == 0 { new_id() } else { identity.node };
    match storage.last() {
        None if identity.vote.is_none() => {
            let cluster = if seeded { 0 } else { new_id() };
            log.update_identity(|identity| *identity = pb::Identity { cluster, node, ..Default::default() }).await
        }
        Some(_) if identity.node == 0 && seeded => Err(Error::Refused(
            "the data directory was restored or repaired, and so belongs to no cluster: empty it to \
             rejoin one, or run `keylane cluster recover` to begin a new one from this data"
                .into(),
        )),
        // The data was restored or repaired. Its old cluster may be gone, so append a membership that has only this
        // node. The identity is written last, so after a crash all of this is repeated.
        Some(last) if identity.node == 0 => {
            let alone = Membership::from(BTreeMap::from([(node, String::new())]));
            let log_id = convert::log_id(last.term + 1, last.index + 1);
            let entry = Entry { log_id, payload: EntryPayload::Membership(alone) };
            log.blocking_append([entry]).await.map_err(Error::internal)?;
            let vote = Some(pb::Vote { term: last.term + 1, node, won: false });
            let own = pb::Identity { cluster: new_id(), node, vote, ..Default::default() };
            log.update_identity(|identity| *identity = own).await
        }
        _ => Ok(()),
    }
}
