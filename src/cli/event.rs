//! Formats an event for `peek`, `work`, `key show` and `dead show`.

use std::collections::BTreeMap;

use keylane::{Delivery, admin::StoredEvent};
use serde::Serialize;

use super::{
    output::{Column, ListItem},
    render::{self, JsonBytes},
};
use crate::text;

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
    payload: JsonBytes<'a>,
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
            payload: JsonBytes("payload", event.payload()),
        }
    }
}

impl ListItem for StoredEvent {
    const COLUMNS: &[Column<Self>] = &[
        ("KEY", |it| it.key.clone()),
        ("ID", |it| it.id.to_string()),
        ("ATTEMPT", |it| it.attempt.to_string()),
        ("TYPE", |it| it.r#type.clone()),
        ("PUSHED", |it| render::time(it.push_time).unwrap_or_default()),
        ("PAYLOAD", |it| preview(&it.payload)),
    ];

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
            payload: JsonBytes("payload", &self.payload),
        })
    }
}

/// The first characters of a payload or of a key's state.
pub fn preview(bytes: &[u8]) -> String {
    text::truncate(&render::bytes(bytes), PREVIEW_CHARS).into_owned()
}
