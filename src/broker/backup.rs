//! A backup: the snapshots of all shards, one after another.
//!
//! A key is on one shard only, so the backup holds each key as it was at one moment. No event leaves an outbox while
//! the snapshots are taken, so one that is on its way between two shards is neither lost nor repeated.

use futures_util::{
    StreamExt, TryStreamExt,
    future::{join_all, try_join_all},
    stream,
};
use keylane_core::{ledger::PIPELINE_VERSION, limits::BACKUP_READ_TIMEOUT, shard::HOLD_TIME};
use tokio::{sync::mpsc, time::sleep};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{Broker, SHARD_ZERO};
use crate::{
    cluster::{LEADER_WAIT, LocalShard},
    proto::{BackupRequest, BackupResponse},
    wire::{
        Error, Responses, Result,
        internal::{HoldStep, HoldTransfers, Target},
    },
};

type Snapshot = Responses<BackupResponse>;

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
        let (output, chunks) = mpsc::channel(2);
        tokio::spawn(async move {
            let copied = self.copy_all(&output).await;
            drop(permit);
            // Without the error, a backup that ends between two shards would look complete.
            if let Err(error) = copied {
                drop(output.send(Err(error)).await);
            }
        });
        Ok(ReceiverStream::new(chunks).boxed())
    }

    async fn copy_all(&self, output: &mpsc::Sender<Result<BackupResponse>>) -> Result<()> {
        if !self.shards().shard_zero()?.has_version(PIPELINE_VERSION) {
            // An older node gives up on a snapshot that is not read at once, and there are no outboxes yet.
            copy(self.snapshot(0).await?, output).await?;
            for shard in self.pool() {
                copy(self.snapshot(shard).await?, output).await?;
            }
            return Ok(());
        }
        for snapshot in self.snapshots_with_outboxes_held().await? {
            copy(snapshot, output).await?;
        }
        Ok(())
    }

    async fn snapshots_with_outboxes_held(&self) -> Result<Vec<Snapshot>> {
        let pool = self.pool();
        let take = async {
            let mut snapshots = vec![self.snapshot(0).await?];
            // The catalog is read after shard 0's snapshot, so it has every shard that the snapshot names.
            if self.pool() != pool {
                return Err(Error::unavailable(
                    "shards were added while the backup began: try again",
                ));
            }
            snapshots.extend(try_join_all(pool.iter().map(|shard| self.snapshot(*shard))).await?);
            Ok(snapshots)
        };
        if pool.is_empty() {
            return take.await;
        }
        let hold = async {
            self.hold(&pool, HoldStep::Start).await?;
            let renew = async {
                loop {
                    sleep(HOLD_TIME / 5).await;
                    self.hold(&pool, HoldStep::Renew).await?;
                }
            };
            tokio::select! {
                snapshots = take => snapshots,
                failed = renew => failed,
            }
        };
        let snapshots = hold.await;
        let ended = self.hold(&pool, HoldStep::End).await;
        snapshots.and_then(|snapshots| ended.map(|()| snapshots))
    }

    fn pool(&self) -> Vec<u32> {
        self.shards().catalog().pool.plan.keys().copied().collect()
    }

    async fn hold(&self, pool: &[u32], step: HoldStep) -> Result<()> {
        let request = HoldTransfers { step: step.into() };
        let calls = [0].iter().chain(pool).map(|shard| {
            self.call_until_available(
                Target { shard: *shard, ..SHARD_ZERO },
                request,
                LocalShard::hold_transfers,
            )
        });
        join_all(calls).await.into_iter().try_for_each(|held| held.map(drop))
    }

    /// Returns once the snapshot has been taken.
    async fn snapshot(&self, shard: u32) -> Result<Snapshot> {
        // On a shared connection, the snapshots that wait would use up the window of the one that is read.
        let connections = || self.shards().connections.with_own_connections();
        let client =
            self.shards().client(Target { shard, ..SHARD_ZERO }, 5 * LEADER_WAIT, connections);
        let mut chunks = client.await?.backup().await?;
        let first = chunks.try_next().await?;
        Ok(stream::iter(first.map(Ok)).chain(chunks).boxed())
    }
}

async fn copy(mut chunks: Snapshot, output: &mpsc::Sender<Result<BackupResponse>>) -> Result<()> {
    while let Some(chunk) = chunks.try_next().await? {
        let sent = output.send_timeout(Ok(chunk), BACKUP_READ_TIMEOUT).await;
        sent.map_err(|_| Status::aborted("the backup was not read, and has been given up"))?;
    }
    Ok(())
}
