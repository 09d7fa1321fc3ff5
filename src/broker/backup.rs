//! A backup: the snapshots of all shards, one after another. A key is on one shard only, so the backup holds each
//! key as it was at one moment.

use futures_util::{StreamExt, TryStreamExt};
use keylane_core::limits::BACKUP_READ_TIMEOUT;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{Broker, SHARD_ZERO};
use crate::{
    cluster::LEADER_WAIT,
    proto::{BackupRequest, BackupResponse},
    wire::{Responses, Result, internal::Target},
};

type Output = mpsc::Sender<Result<BackupResponse>>;

impl Broker {
    pub async fn backup(self, request: BackupRequest) -> Result<Responses<BackupResponse>> {
        // Only the controller's catalog is sure to list every shard.
        if let Some(controller) = self.remote_controller().await? {
            let request = self.caller.forward(request);
            return controller.forward("/keylane.v1.BackupService/Backup", request).await;
        }
        let permit = self.shared.backups.clone().try_acquire_owned().map_err(|_| {
            Status::resource_exhausted("another backup is being made: wait for it to end")
        })?;
        let (shard_zero, (output, chunks)) = (self.snapshot(0).await?, mpsc::channel(2));
        tokio::spawn(async move {
            let copied = self.copy_all(shard_zero, &output).await;
            drop(permit);
            // Without the error, a backup that ends between two shards would look complete.
            if let Err(error) = copied {
                drop(output.send(Err(error)).await);
            }
        });
        Ok(ReceiverStream::new(chunks).boxed())
    }

    async fn snapshot(&self, shard: u32) -> Result<Responses<BackupResponse>> {
        self.client(Target { shard, ..SHARD_ZERO }, 5 * LEADER_WAIT).await?.backup().await
    }

    async fn copy_all(&self, shard_zero: Responses<BackupResponse>, output: &Output) -> Result<()> {
        copy(shard_zero, output).await?;
        // The catalog is read after shard 0's snapshot, so it has every shard that the snapshot names.
        for shard in self.shards().catalog().pool.plan.keys() {
            copy(self.snapshot(*shard).await?, output).await?;
        }
        Ok(())
    }
}

async fn copy(mut chunks: Responses<BackupResponse>, output: &Output) -> Result<()> {
    while let Some(chunk) = chunks.try_next().await? {
        let sent = output.send_timeout(Ok(chunk), BACKUP_READ_TIMEOUT).await;
        sent.map_err(|_| Status::aborted("the backup was not read, and has been given up"))?;
    }
    Ok(())
}
