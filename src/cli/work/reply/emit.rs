//! A line of a reply that emits an event. It is a JSON object, so its key and payload can hold any text.
//!
//! The members are named after the flags of `keylane push`.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use keylane::{Delivery, Event, Timer};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::cli::{input::normalize_number, push::timer::parse_time};

const TRACEPARENT: &str = "traceparent";
const TRACESTATE: &str = "tracestate";

/// A member that is `null` counts as missing.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    queue: String,
    key: Box<RawValue>,
    payload: Option<Box<RawValue>>,
    payload_base64: Option<String>,
    r#type: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    dedup_id: Option<Box<RawValue>>,
    delay: Option<String>,
    after: Option<String>,
    at: Option<String>,
    timer: Option<String>,
}

/// Emits the event that `line` describes, with the ack of `handled`.
pub fn apply(line: &str, handled: &Delivery) -> Result<()> {
    let line: Line = serde_json::from_str(line).map_err(|error| match error.is_eof() {
        true => anyhow!("write the whole object on one line, as `jq -c` does"),
        false => error.into(),
    })?;
    let mut event = line.event()?;
    // A command has no span of its own, so the emitted event continues the handled event's trace.
    if let Some(parent) = handled.header(TRACEPARENT)
        && !event.headers_mut().contains_key(TRACEPARENT)
    {
        let state = handled.header(TRACESTATE).map(|state| (TRACESTATE, state));
        event = event.headers([(TRACEPARENT, parent)]).headers(state);
    }
    Ok(handled.emit_event(&line.queue, event)?)
}

impl Line {
    fn event(&self) -> Result<Event> {
        let mut event = Event::new(identifier("key", &self.key)?, self.payload()?)
            .event_type(self.r#type.clone().unwrap_or_default())
            .headers(self.headers.iter().flatten());
        if let Some(id) = &self.dedup_id {
            event = event.dedup_id(identifier("dedup_id", id)?);
        }
        if let Some(delay) = &self.delay {
            event = event.delay(duration("delay", delay)?);
        }
        if let Some(timer) = self.timer()? {
            event = event.timer(timer);
        }
        Ok(event)
    }

    /// A string stands for its text, and any other value for its JSON.
    fn payload(&self) -> Result<Vec<u8>> {
        match (self.payload.as_deref().map(RawValue::get), &self.payload_base64) {
            (Some(json), None) if json.starts_with('"') => Ok(string("payload", json)?.into()),
            (Some(json), None) => Ok(json.into()),
            // The `base64` command wraps its output in lines.
            (None, Some(encoded)) => BASE64_STANDARD
                .decode(encoded.replace(['\r', '\n'], ""))
                .context("`payload_base64` is not base64"),
            _ => bail!("give exactly one of `payload` and `payload_base64`, and not as null"),
        }
    }

    fn timer(&self) -> Result<Option<Timer>> {
        ensure!(self.timer.as_deref() != Some(""), "`timer` is empty: name it, or leave it out");
        let timer = match (&self.after, &self.at) {
            (None, None) if self.timer.is_none() => return Ok(None),
            (Some(wait), None) => Timer::after(duration("after", wait)?),
            (None, Some(time)) => Timer::at(
                parse_time(time).map_err(|remedy| anyhow!("`at` is not a time: {remedy}"))?,
            ),
            _ => bail!("a timer needs one time: give either `after` or `at`"),
        };
        Ok(Some(timer.name(self.timer.clone().unwrap_or_default())))
    }
}

/// Reads a string or a number, as `keylane push` reads a key.
fn identifier(member: &str, value: &RawValue) -> Result<String> {
    match value.get().as_bytes() {
        [b'"', ..] => string(member, value.get()),
        [b'-' | b'0'..=b'9', ..] => Ok(normalize_number(value.get())),
        _ => bail!("`{member}` must be a string or a number"),
    }
}

fn string(member: &str, json: &str) -> Result<String> {
    serde_json::from_str(json).map_err(|_| anyhow!("`{member}` has half of a surrogate pair"))
}

fn duration(member: &str, text: &str) -> Result<Duration> {
    humantime::parse_duration(text)
        .map_err(|_| anyhow!("`{member}` is not a duration: write one such as \"30s\""))
}
