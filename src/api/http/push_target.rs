//! Reads the URL of a raw push: `/v1/queues/QUEUE/events?key=KEY`, with `type`, `delay`, `after`, `at` and `timer`.

use std::time::Duration;

use keylane_core::ledger::Refusal;
use percent_encoding::percent_decode_str;
use prost_types::Timestamp;

pub struct PushTarget {
    pub queue: String,
    pub key: String,
    pub kind: String,
    pub delay: Option<Duration>,
    /// The timer's name, and when it is due.
    pub timer: Option<(String, Due)>,
}

pub enum Due {
    After(Duration),
    At(Timestamp),
}

/// The queue's name, still percent-encoded, if `path` is that of a raw push.
pub fn queue_in(path: &str) -> Option<&str> {
    path.strip_prefix("/v1/queues/")?.strip_suffix("/events")
}

impl PushTarget {
    pub fn parse(path: &str, query: &str) -> Result<Self, Refusal> {
        let (mut key, mut kind, mut delay) = (None, None, None);
        let (mut timer, mut after, mut at) = (None, None, None);
        for parameter in query.split('&').filter(|it| !it.is_empty()) {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            let place = match name {
                "key" => &mut key,
                "type" => &mut kind,
                "delay" => &mut delay,
                "timer" => &mut timer,
                "after" => &mut after,
                "at" => &mut at,
                _ => {
                    return Err(Refusal::invalid(format!(
                        "there is no parameter `{name:.64}`: use key, type, delay, after, at and timer, and write & in a value as %26"
                    )));
                }
            };
            if place.replace(decode(name, &value.replace('+', " "))?).is_some() {
                return Err(Refusal::invalid(format!("the URL has `{name}` twice: give it once")));
            }
        }
        Ok(Self {
            queue: decode("the queue's name", queue_in(path).unwrap_or_default())?,
            // A forgotten key would lose the events' order without a sign.
            key: key.ok_or_else(|| {
                Refusal::invalid(
                    "the URL has no key: add ?key=KEY, or an empty ?key= for an event that needs no order",
                )
            })?,
            kind: kind.unwrap_or_default(),
            delay: delay.map(|text| parse_duration("delay", &text)).transpose()?,
            timer: parse_timer(timer, after, at)?,
        })
    }
}

/// Refuses what is not UTF-8. Replacing such bytes would make different keys equal.
fn decode(what: &str, encoded: &str) -> Result<String, Refusal> {
    let text = percent_decode_str(encoded).decode_utf8().map(String::from);
    text.map_err(|_| Refusal::invalid(format!("{what} is not UTF-8: percent-encode it as UTF-8")))
}

fn parse_duration(name: &str, text: &str) -> Result<Duration, Refusal> {
    humantime::parse_duration(text).map_err(|_| {
        Refusal::invalid(format!(
            "{name} is not a duration: give it with a unit, such as 500ms, 30s or 2h"
        ))
    })
}

fn parse_timer(
    name: Option<String>,
    after: Option<String>,
    at: Option<String>,
) -> Result<Option<(String, Due)>, Refusal> {
    let when = match (after, at) {
        (None, None) if name.is_none() => return Ok(None),
        (Some(wait), None) => Due::After(parse_duration("after", &wait)?),
        // An offset's `+` that was not percent-encoded has become a space.
        (None, Some(time)) => Due::At(time.replace(' ', "+").parse().map_err(|_| {
            Refusal::invalid(
                "at is not a time: write it as in RFC 3339, such as 2027-01-31T09:00:00Z",
            )
        })?),
        _ => return Err(Refusal::invalid("a timer needs one time: give either `after` or `at`")),
    };
    Ok(Some((name.unwrap_or_default(), when)))
}
