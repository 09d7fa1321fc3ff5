//! Streams a snapshot of a fresh checkpoint of one shard.

use std::sync::Arc;

use futures_util::StreamExt;
use keylane_core::limits::BACKUP_READ_TIMEOUT;
use keylane_storage::{Export, Storage};
use openraft::{LinearizerOption, ReadPolicy};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{group::Group, types::LOYALTY};
use crate::{
    proto::BackupResponse,
    wire::{Responses, Result},
};

type Chunk = Result<BackupResponse>;

impl Group {
    /// Fails unless this replica leads.
    pub async fn backup(self: Arc<Self>) -> Result<Responses<BackupResponse>> {
        let (shard, group) = (self.options.number, self);
        // A leader that has been deposed may lack what its successor has confirmed.
        let check = LinearizerOption::from(ReadPolicy::ReadIndex)
            .with_wait_timeout(LOYALTY + group.slack());
        group.raft.ensure_linearizable(check).await.map_err(|_| {
            Status::unavailable("no backup can be made while no leader has a majority: try again")
        })?;
        let (chunks, stream) = mpsc::channel(2);
        tokio::spawn(async move {
            let backup = async {
                group.machine.freeze().await.write().await?;
                let storage = group.storage.clone();
                drop(group);
                let export = storage.blocking(|store| store.export()).await??;
                send(&storage, shard, export.expect("a leader has applied an entry"), &chunks).await
            };
            if let Err(error) = backup.await {
                let _ = chunks.send_timeout(Err(status(&error).into()), BACKUP_READ_TIMEOUT).await;
            }
        });
        Ok(ReceiverStream::new(stream).boxed())
    }
}

/// Gives up on a caller that has gone or does not read. It will find the snapshot cut short.
async fn send(
    storage: &Storage,
    shard: u32,
    mut export: Export,
    chunks: &mpsc::Sender<Chunk>,
) -> keylane_storage::Result<()> {
    while let (Some(chunk), rest) = storage.blocking(|_| (export.next(), export)).await? {
        export = rest;
        if chunks
            .send_timeout(Ok(BackupResponse { chunk: chunk?, shard }), BACKUP_READ_TIMEOUT)
            .await
            .is_err()
        {
            break;
        }
    }
    Ok(())
}

fn status(error: &keylane_storage::Error) -> Status {
    let message = format!("no backup can be made: {error}");
    match error {
        keylane_storage::Error::Damaged(_) => Status::data_loss(message),
        keylane_storage::Error::Full(_) => Status::resource_exhausted(message),
        _ => Status::unavailable(message),
    }
}
