//! Taking a backup.

use futures_util::{Stream, TryStreamExt};

use super::{Admin, Error};
use crate::proto::{BackupRequest, BackupResponse, backup_service_client::BackupServiceClient};

impl Admin {
    /// Streams the chunks of a backup. `keylane backup` writes them to a file that can be restored.
    pub async fn backup(
        &self,
    ) -> Result<impl Stream<Item = Result<BackupResponse, Error>> + use<>, Error> {
        let call = |transport| async {
            BackupServiceClient::new(transport).backup(BackupRequest {}).await
        };
        let chunks = self.client.call(call).await?;
        Ok(chunks.map_err(|status| Error::from_status(&status, "the server")))
    }
}
