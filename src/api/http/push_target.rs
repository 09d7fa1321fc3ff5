//! Reads the URL of a raw push: `/v1/queues/QUEUE/events?key=KEY&type=TYPE&delay=DELAY`.

use std::time::Duration;

use keylane_core::ledger::Refusal;
use percent_encoding::percent_decode_str;

pub struct PushTarget {
    pub queue: String,
    pub key: String,
    pub kind: String,
    pub delay: Option<Duration>,
}

/// The queue's name, still percent-encoded, if `path` is that of a raw push.
pub fn queue_in(path: &str) -> Option<&str> {
    path.strip_prefix("/v1/queues/")?.strip_suffix("/events")
}

impl PushTarget {
    pub fn parse(path: &str, query: &str) -> Result<Self, Refusal> {
        let (mut key, mut kind, mut delay) = (None, None, None);
        for parameter in query.split('&').filter(|it| !it.is_empty()) {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            let place = match name {
                "key" => &mut key,
                "type" => &mut kind,
                "delay" => &mut delay,
                _ => {
                    return Err(Refusal::invalid(format!(
                        "there is no parameter `{name:.64}`: use key, type and delay, and write & in a value as %26"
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
            delay: delay.as_deref().map(parse_delay).transpose()?,
        })
    }
}

/// Refuses what is not UTF-8. Replacing such bytes would make different keys equal.
fn decode(what: &str, encoded: &str) -> Result<String, Refusal> {
    let text = percent_decode_str(encoded).decode_utf8().map(String::from);
    text.map_err(|_| Refusal::invalid(format!("{what} is not UTF-8: percent-encode it as UTF-8")))
}

fn parse_delay(text: &str) -> Result<Duration, Refusal> {
    humantime::parse_duration(text).map_err(|_| {
        Refusal::invalid("delay is not a duration: give it with a unit, such as 500ms, 30s or 2h")
    })
}
