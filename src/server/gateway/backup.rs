//! `BackupService`: one shard's snapshot after another. No key is on two, so each key is as it was at one moment.

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use keylane_core::limits::BACKUP_READ_TIMEOUT;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{ELECTION, Gateway, Way};
use crate::{
    cluster::{Traffic, pb::CopyRequest},
    proto::{BackupRequest, BackupResponse, backup_service_server::BackupService},
};

type Piece = Result<BackupResponse, Status>;

impl Gateway {
    async fn copy(&self, shard: u32) -> Result<BoxStream<'static, Piece>, Status> {
        let Way::There(remote) = self.way(shard, 5 * ELECTION).await? else {
            return Ok(self.shards.copier(shard).copy().await?.boxed());
        };
        let pieces = remote.client(Traffic::Calls)?.copy(CopyRequest { shard }).await;
        let pieces = pieces.map_err(|status| remote.failed(status))?.into_inner();
        let pieces = pieces.map_ok(|it| it.piece.unwrap_or_default());
        Ok(pieces.map_err(move |status| remote.failed(status)).boxed())
    }

    async fn copy_all(
        &self,
        home: BoxStream<'_, Piece>,
        out: &mpsc::Sender<Piece>,
    ) -> Result<(), Status> {
        pass_on(home, out).await?;
        // Only now, so that every shard is among them that the copy of the map names.
        for shard in self.shards.map().pool.plan.keys() {
            pass_on(self.copy(*shard).await?, out).await?;
        }
        Ok(())
    }
}

async fn pass_on(
    mut pieces: BoxStream<'_, Piece>,
    out: &mpsc::Sender<Piece>,
) -> Result<(), Status> {
    while let Some(piece) = pieces.try_next().await? {
        let sent = out.send_timeout(Ok(piece), BACKUP_READ_TIMEOUT).await;
        sent.map_err(|_| Status::aborted("the backup was not read, and has been given up"))?;
    }
    Ok(())
}

#[tonic::async_trait]
impl BackupService for Gateway {
    type BackupStream = ReceiverStream<Piece>;

    async fn backup(
        &self,
        request: Request<BackupRequest>,
    ) -> Result<Response<Self::BackupStream>, Status> {
        let turn = self.common.backup.clone().try_acquire_owned().map_err(|_| {
            Status::resource_exhausted("another backup is being made: wait for it to end")
        })?;
        let this = self.serving(&request);
        let (home, (out, pieces)) = (this.copy(0).await?, mpsc::channel(2));
        tokio::spawn(async move {
            let copied = this.copy_all(home, &out).await;
            drop(turn);
            // Without this, a backup that ends between two shards would look whole.
            if let Err(status) = copied {
                drop(out.send(Err(status)).await);
            }
        });
        Ok(Response::new(ReceiverStream::new(pieces)))
    }
}
