//! Formats an event for `peek`, `work`, `key show` and `dead show`.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use keylane::{Delivery, admin::StoredEvent};
use serde::Serialize;

use super::{output::ListItem, render, text};

/// How many characters of a payload a table shows.
const PREVIEW_CHARS: usize = 80;

/// An event as JSON. Empty members are left out, except for the key and the payload.
#[derive(Serialize)]
pub struct Json<'a> {
    key: &'a str,
    id: u64,
    attempt: u32,
    /// Set for deliveries, and not for stored events.
    #[serde(skip_serializing_if = "Option::is_none")]
    redelivered: Option<bool>,
    #[serde(rename = "type", skip_serializing_if = "str::is_empty")]
    event_type: &'a str,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    headers: &'a BTreeMap<String, String>,
    #[serde(skip_serializing_if = "str::is_empty")]
    dedup_id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    push_time: Option<String>,
    #[serde(flatten)]
    payload: Payload<'a>,
}

#[derive(Serialize)]
enum Payload<'a> {
    #[serde(rename = "payload")]
    Text(&'a str),
    #[serde(rename = "payload_base64")]
    Binary(String),
}

impl<'a> Payload<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes)
            .map_or_else(|_| Self::Binary(BASE64_STANDARD.encode(bytes)), Self::Text)
    }
}

impl<'a> From<&'a Delivery> for Json<'a> {
    fn from(event: &'a Delivery) -> Self {
        Self {
            key: event.key(),
            id: event.id(),
            attempt: event.attempt(),
            redelivered: Some(event.redelivered()),
            event_type: event.event_type(),
            headers: event.headers(),
            dedup_id: event.dedup_id(),
            push_time: None,
            payload: Payload::new(event.payload()),
        }
    }
}

impl ListItem for StoredEvent {
    const HEADING: &[&str] = &["KEY", "ID", "ATTEMPT", "TYPE", "PUSHED", "PAYLOAD"];

    fn row(&self) -> Vec<String> {
        vec![
            self.key.clone(),
            self.id.to_string(),
            self.attempt.to_string(),
            self.r#type.clone(),
            render::time(self.push_time).unwrap_or_default(),
            preview(&self.payload),
        ]
    }

    fn json(&self) -> serde_json::Value {
        serde_json::json!(Json {
            key: &self.key,
            id: self.id,
            attempt: self.attempt,
            redelivered: None,
            event_type: &self.r#type,
            headers: &self.headers,
            dedup_id: &self.dedup_id,
            push_time: render::time(self.push_time),
            payload: Payload::new(&self.payload),
        })
    }
}

/// The first characters of a payload or of a key's state.
pub fn preview(bytes: &[u8]) -> String {
    text::truncate(&render::bytes(bytes), PREVIEW_CHARS).into_owned()
}
