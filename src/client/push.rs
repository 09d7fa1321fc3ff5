//! A single push, for a caller that must decide for itself whether to send events again.

use super::{Client, Error};
use crate::proto::{PushRequest, PushResult, producer_service_client::ProducerServiceClient};

impl Client {
    /// Sends one push and never retries it. Returns, for each event, whether it was a duplicate or
    /// why it was refused. Most programs should use a [`Producer`](super::Producer) instead.
    pub async fn push_once(&self, request: PushRequest) -> Result<Vec<Result<bool, Error>>, Error> {
        let call = |transport| async { ProducerServiceClient::new(transport).push(request).await };
        let outcome = |result: PushResult| match result.error {
            Some(refusal) => Err(Error::from_refusal(refusal)),
            None => Ok(result.duplicate),
        };
        Ok(self.call_once(call).await??.results.into_iter().map(outcome).collect())
    }
}
