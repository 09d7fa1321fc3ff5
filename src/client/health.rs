//! The standard gRPC health check, for `keylane health`.

use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{Client, Error};

impl Client {
    /// Whether the first server that accepts a connection can answer requests.
    pub async fn is_serving(&self) -> Result<bool, Error> {
        let check = |transport| async {
            HealthClient::new(transport).check(HealthCheckRequest::default()).await
        };
        Ok(self.call_once(check).await??.status() == ServingStatus::Serving)
    }
}
