//! Writes a new checkpoint of one shard, and streams it as a snapshot.

use std::{pin::pin, sync::Arc};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use keylane_storage::{Export, Storage};
use openraft::{LinearizerOption, ReadPolicy};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{group::Group, types::ELECTION_TIMEOUT_MAX};
use crate::{
    proto::BackupResponse,
    wire::{Responses, Result},
};

impl Group {
    /// Fails unless this replica leads.
    pub async fn backup(self: Arc<Self>) -> Result<Responses<BackupResponse>> {
        let (shard, group) = (self.options.number, self);
        // Check that this replica still leads. A deposed leader may lack events that its successor has confirmed.
        let check = LinearizerOption::from(ReadPolicy::ReadIndex)
            .with_wait_timeout(ELECTION_TIMEOUT_MAX + group.margin());
        group.raft.ensure_linearizable(check).await.map_err(|_| {
            Status::unavailable("no backup can be made while no leader has a majority: try again")
        })?;
        let (responses, unread) = mpsc::channel(2);
        tokio::spawn(async move {
            let backup = async {
                group.machine.freeze().await.write().await?;
                let storage = group.storage.clone();
                drop(group);
                let export = storage.blocking(|store| store.export()).await??;
                let mut chunks =
                    pin!(read_chunks(storage, export.expect("a leader has applied an entry")));
                while let Some(chunk) = chunks.try_next().await? {
                    let response = Ok(BackupResponse { chunk, shard });
                    // The controller drops the stream if its own caller does not read.
                    if responses.send(response).await.is_err() {
                        break;
                    }
                }
                Ok(())
            };
            if let Err(error) = backup.await {
                let error = Err(to_status(&error).into());
                _ = responses.send(error).await;
            }
        });
        Ok(ReceiverStream::new(unread).boxed())
    }
}

/// Reads the chunks of a snapshot on the storage's threads.
pub fn read_chunks(
    storage: Storage,
    export: Export,
) -> impl Stream<Item = keylane_storage::Result<Bytes>> {
    stream::try_unfold((storage, export), async |(storage, mut export)| {
        let (chunk, export) = storage.blocking(|_| (export.next(), export)).await?;
        Ok(chunk.transpose()?.map(|chunk| (chunk, (storage, export))))
    })
}

fn to_status(error: &keylane_storage::Error) -> Status {
    let message = format!("no backup can be made: {error}");
    match error {
        keylane_storage::Error::Damaged(_) => Status::data_loss(message),
        keylane_storage::Error::Full(_) => Status::resource_exhausted(message),
        _ => Status::unavailable(message),
    }
}
