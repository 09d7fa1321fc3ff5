//! The admin calls that only the console needs.

use super::audit;
use crate::{broker::Broker, proto::*, wire::Result};

impl Broker {
    pub(super) async fn push_test_event(
        &self,
        request: PushTestEventRequest,
    ) -> Result<PushTestEventResponse> {
        let PushTestEventRequest { queue, key, payload, r#type, headers } = request.clone();
        let event = Event { key, payload, r#type, headers, ..Event::default() };
        let id = self.push_one(queue, event).await?.id;
        self.audit(&request, audit::key(&request.key, format!("event {id}")));
        Ok(PushTestEventResponse { id })
    }
}
