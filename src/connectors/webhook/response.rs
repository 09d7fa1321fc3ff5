//! Reads a receiver's response, and decides what it means for the event.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, StatusCode, header, response::Parts};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use keylane_core::limits::{WEBHOOK_BODY_TIMEOUT, WEBHOOK_RESPONSE_BYTES, WEBHOOK_RETRY_AFTER};
use tokio::time::timeout;

use super::connector::Connection;

/// How much of a body `--response-in-reason` shows.
const QUOTED_BYTES: usize = 200;
/// The statuses after which Standard Webhooks asks a sender to slow down.
const OVERLOADED: [StatusCode; 3] =
    [StatusCode::TOO_MANY_REQUESTS, StatusCode::BAD_GATEWAY, StatusCode::GATEWAY_TIMEOUT];

pub enum Outcome {
    Accepted,
    /// The receiver wants no more webhooks.
    Gone {
        reason: String,
    },
    /// With `is_overloaded`, the receiver's other webhooks should wait too.
    Refused {
        reason: String,
        retry_after: Option<Duration>,
        is_overloaded: bool,
    },
}

pub struct Body {
    /// The first [`QUOTED_BYTES`].
    pub start: Vec<u8>,
    /// The body ended within the limits, and the connection can take another request.
    pub is_complete: bool,
}

/// Reads a body so that its connection can be used again. The outcome does not depend on it.
pub async fn read_body(mut body: Incoming, connection: &mut Connection) -> Body {
    let mut start = Vec::new();
    let read = async {
        let mut size = 0;
        while let Some(frame) = body.frame().await {
            let data = frame.ok()?.into_data().unwrap_or_default();
            start.extend(data.iter().take(QUOTED_BYTES - start.len()));
            size += data.len();
            if size > WEBHOOK_RESPONSE_BYTES {
                return None;
            }
        }
        connection.sender.ready().await.ok()
    };
    let is_complete = matches!(timeout(WEBHOOK_BODY_TIMEOUT, read).await, Ok(Some(())));
    Body { start, is_complete }
}

/// The reason has no text from the receiver except `quoted_body`. Error pages and `Location`
/// headers often repeat the URL or the payload.
pub fn outcome(head: &Parts, quoted_body: Option<&[u8]>) -> Outcome {
    if head.status.is_success() {
        return Outcome::Accepted;
    }
    let mut reason = format!("status {}", head.status.as_u16());
    if let Some(phrase) = head.status.canonical_reason() {
        reason += &format!(" {phrase}");
    }
    if head.status.is_redirection() {
        reason += ", and redirects are not followed";
    }
    let is_gone = head.status == StatusCode::GONE;
    let retry_after = retry_after(&head.headers, SystemTime::now()).filter(|_| !is_gone);
    if let Some(delay) = retry_after {
        reason += &format!(", retry after {}", humantime::format_duration(delay));
    }
    if let Some(body) = quoted_body.map(<[u8]>::trim_ascii).filter(|body| !body.is_empty()) {
        reason += &format!(": {}", String::from_utf8_lossy(body));
    }
    if is_gone {
        return Outcome::Gone { reason };
    }
    Outcome::Refused { reason, retry_after, is_overloaded: OVERLOADED.contains(&head.status) }
}

/// The delay that `Retry-After` asks for. `None` leaves the delay to the queue's backoff, so a
/// delay of 0 cannot use up all of an event's attempts at once.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name: HeaderName| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let value = text(header::RETRY_AFTER).filter(|value| !value.is_empty())?;
    let seconds = if value.bytes().all(|it| it.is_ascii_digit()) {
        value.parse().unwrap_or(u64::MAX)
    } else {
        // Counted by the receiver's own clock if it gives that, since the two clocks may differ.
        let wait = date(header::RETRY_AFTER)?.duration_since(date(header::DATE).unwrap_or(now));
        wait.ok()?.as_secs_f64().ceil() as u64
    };
    (seconds > 0).then(|| Duration::from_secs(seconds).min(WEBHOOK_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOON: &str = "Sun, 06 Nov 1994 12:00:00 GMT";

    fn seconds(value: &str, date: Option<&str>) -> Option<u64> {
        let mut headers = HeaderMap::from_iter([(header::RETRY_AFTER, value.parse().unwrap())]);
        headers.extend(date.map(|date| (header::DATE, date.parse().unwrap())));
        let now = httpdate::parse_http_date(NOON).unwrap() + Duration::from_millis(500);
        retry_after(&headers, now).map(|delay| delay.as_secs())
    }

    #[test]
    fn retry_after_is_a_number_of_seconds_or_a_date() {
        assert_eq!(seconds("120", None), Some(120));
        assert_eq!(seconds("Sun, 06 Nov 1994 12:02:00 GMT", None), Some(120));
        assert_eq!(seconds("Sunday, 06-Nov-94 12:02:00 GMT", None), Some(120));
        assert_eq!(seconds("Sun Nov  6 12:02:00 1994", None), Some(120));
        assert_eq!(seconds(NOON, Some("Sun, 06 Nov 1994 11:59:30 GMT")), Some(30));
    }

    #[test]
    fn retry_after_is_limited() {
        for value in ["3601", "99999999999999999999999", "Fri, 31 Dec 9999 23:59:59 GMT"] {
            assert_eq!(seconds(value, None), Some(3600), "{value}");
        }
    }

    #[test]
    fn a_retry_after_that_is_past_or_malformed_is_ignored() {
        for value in ["0", "", "-5", "1.5", "soon", NOON] {
            assert_eq!(seconds(value, None), None, "{value}");
        }
    }
}
