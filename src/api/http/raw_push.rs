//! The route that pushes a request's body as one event's payload.

use axum::response::Response;
use bytes::Bytes;
use http::request::Parts;
use serde_json::json;

use super::{
    json_response,
    push_target::{Due, PushTarget},
};
use crate::{
    broker::Broker,
    proto as pb,
    wire::{Error, Result, field::wire_duration},
};

/// A push whose payload has not been read yet.
pub struct RawPush {
    queue: String,
    event: pb::Event,
}

impl RawPush {
    pub fn parse(head: &Parts) -> Result<Self> {
        let PushTarget { queue, key, kind, delay, timer } =
            PushTarget::parse(head.uri.path(), head.uri.query().unwrap_or_default())?;
        let dedup_id = head.headers.get("idempotency-key").map(|id| str::from_utf8(id.as_bytes()));
        let dedup_id = (dedup_id.unwrap_or(Ok(""))).map_err(|_| {
            Error::invalid("Idempotency-Key is not UTF-8: use text, such as a UUID")
        })?;
        let (dedup_id, delay) = (dedup_id.into(), delay.map(wire_duration));
        let timer = timer.map(|(name, due)| {
            let when = match due {
                Due::After(wait) => pb::timer::When::After(wire_duration(wait)),
                Due::At(time) => pb::timer::When::At(time),
            };
            pb::Timer { name, when: Some(when) }
        });
        let event = pb::Event { key, r#type: kind, dedup_id, delay, timer, ..Default::default() };
        Ok(Self { queue, event })
    }

    /// Fails if the event is refused, so that a client needs to check only the status.
    pub async fn send(self, broker: &Broker, payload: Bytes) -> Result<Response> {
        let result = broker.push_one(self.queue, pb::Event { payload, ..self.event }).await?;
        Ok(json_response(&json!({ "id": result.id.to_string(), "duplicate": result.duplicate })))
    }
}
