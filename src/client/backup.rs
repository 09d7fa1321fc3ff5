//! Taking a backup.

use bytes::Bytes;
use futures_util::{Stream, StreamExt};

use super::{Admin, Error, ErrorKind};
use crate::proto::{BackupRequest, backup_service_client::BackupServiceClient};

impl Admin {
    /// The chunks of a backup. Only the command line knows how to make a file of them.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub(crate) async fn backup(
        &self,
    ) -> Result<impl Stream<Item = Result<Bytes, Error>> + use<>, Error> {
        let mut refused = Vec::new();
        loop {
            let link = self.client.dial().await?;
            let mut service = BackupServiceClient::new(link.transport.clone());
            match self.client.answer(&link, service.backup(BackupRequest {})).await {
                Ok(chunks) => {
                    let client = self.client.clone();
                    return Ok(chunks.into_inner().map(move |response| match response {
                        Ok(response) => Ok(response.chunk),
                        Err(status) => Err(client.failed(&link, &status)),
                    }));
                }
                // Only the leader answers, so each server is asked in turn.
                Err(error)
                    if error.kind() == ErrorKind::Unavailable
                        && !refused.contains(&link.address) =>
                {
                    refused.push(link.address);
                }
                Err(error) => return Err(error),
            }
        }
    }
}
