//! Gives a data directory its identity, before Raft starts on it.

use std::{collections::BTreeMap, path::Path};

use keylane_storage::{Directory, Storage};
use openraft::{EntryPayload, storage::RaftLogStorageExt};

use super::{
    convert::{self, pb},
    error::{Alarm, Error},
    log::Log,
    types::{Entry, Membership},
};

/// A node's or a cluster's id. Never 0, which stands for none.
pub fn new_id() -> u64 {
    fastrand::u64(1..)
}

/// Makes a stopped node's data that of a single server, whatever cluster it was in.
pub async fn recover(data: &Path) -> Result<(), Error> {
    let directory = Directory::open_existing(data)?;
    for shard in directory.shards()? {
        let storage = Storage::open(directory.shard(shard)?, Default::default())?;
        // A replica that was never filled must not come to stand for its shard.
        let waits = shard > 0 && storage.last().is_none();
        storage.save_vote(Default::default()).await?;
        settle(&mut Log::open(storage.clone(), Alarm::default())?, &storage, waits).await?;
    }
    Ok(())
}

/// `seeded` is whether the node was told of a cluster.
pub async fn settle(log: &mut Log, storage: &Storage, seeded: bool) -> Result<(), Error> {
    let identity = log.identity();
    let node = if identity.node == 0 { new_id() } else { identity.node };
    match storage.last() {
        None if identity.vote.is_none() => {
            let cluster = if seeded { 0 } else { new_id() };
            log.amend(|identity| *identity = pb::Identity { cluster, node, ..Default::default() }).await
        }
        Some(_) if identity.node == 0 && seeded => Err(Error::Refused(
            "the data directory was restored or repaired, and so belongs to no cluster: empty it to \
             rejoin one, or run `keylane cluster recover` to begin a new one from this data"
                .into(),
        )),
        // The data may come from a cluster whose other nodes are gone, so it leaves them behind. The
        // identity is written last: after a crash, this is simply done again.
        Some(last) if identity.node == 0 => {
            let alone = Membership::from(BTreeMap::from([(node, String::new())]));
            let log_id = convert::log_id(last.term + 1, last.index + 1);
            let entry = Entry { log_id, payload: EntryPayload::Membership(alone) };
            log.blocking_append([entry]).await.map_err(|cause| Error::Internal(cause.to_string()))?;
            let vote = Some(pb::Vote { term: last.term + 1, node, won: false });
            let own = pb::Identity { cluster: new_id(), node, vote, ..Default::default() };
            log.amend(|identity| *identity = own).await
        }
        _ => Ok(()),
    }
}
