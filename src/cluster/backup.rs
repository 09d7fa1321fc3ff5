//! Streams a snapshot of a fresh checkpoint to an operator.

use std::sync::{Arc, Weak};

use openraft::ReadPolicy;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{Node, group::Group, service::stopped};
use crate::{
    limits::BACKUP_PATIENCE,
    proto::{BackupRequest, BackupResponse, backup_service_server::BackupService},
    storage::{self, Export, Storage},
};

type Chunk = Result<BackupResponse, Status>;

#[derive(Clone)]
pub struct Backups {
    group: Weak<Group>,
    /// A backup keeps files that compaction is done with, so there is one at a time.
    turn: Arc<Semaphore>,
}

impl Node {
    pub fn backups(&self) -> Backups {
        Backups { group: self.group.clone(), turn: Arc::new(Semaphore::new(1)) }
    }
}

#[tonic::async_trait]
impl BackupService for Backups {
    type BackupStream = ReceiverStream<Chunk>;

    async fn backup(
        &self,
        _: Request<BackupRequest>,
    ) -> Result<Response<Self::BackupStream>, Status> {
        let group = self.group.upgrade().ok_or_else(|| stopped(()))?;
        let turn = self.turn.clone().try_acquire_owned().map_err(|_| {
            Status::resource_exhausted("another backup is being made: wait for it to end")
        })?;
        // A leader that has been deposed may lack what its successor has confirmed.
        group.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map_err(|_| {
            Status::unavailable("no backup can be made while no leader has a majority: try again")
        })?;
        let (chunks, stream) = mpsc::channel(2);
        tokio::spawn(async move {
            let backup = async {
                group.machine.freeze().await.write().await?;
                let storage = group.storage.clone();
                drop(group);
                let export = storage.blocking(|store| store.export()).await??;
                send(&storage, export.expect("a leader has applied an entry"), &chunks).await
            };
            let result = backup.await;
            drop(turn);
            if let Err(error) = result {
                let _ = chunks.send_timeout(Err(status(&error)), BACKUP_PATIENCE).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

/// Gives up on a caller that has gone or does not read. It will find the snapshot cut short.
async fn send(
    storage: &Storage,
    mut export: Export,
    chunks: &mpsc::Sender<Chunk>,
) -> storage::Result<()> {
    while let (Some(chunk), rest) = storage.blocking(|_| (export.next(), export)).await? {
        export = rest;
        if chunks.send_timeout(Ok(BackupResponse { chunk: chunk? }), BACKUP_PATIENCE).await.is_err()
        {
            break;
        }
    }
    Ok(())
}

fn status(error: &storage::Error) -> Status {
    let message = format!("no backup can be made: {error}");
    match error {
        storage::Error::Damaged(_) => Status::data_loss(message),
        storage::Error::Full(_) => Status::resource_exhausted(message),
        _ => Status::unavailable(message),
    }
}
