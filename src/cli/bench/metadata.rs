//! The headers and the dedup id of a benchmark's events. They follow from an event's stamp, so a
//! worker can check them.

use keylane::{Delivery, Event};

use super::checker::Stamp;

const TRACEPARENT: &str = "traceparent";
const COMMON_HEADERS: [(&str, &str); 2] =
    [("content-type", "application/json"), ("source", "checkout-service")];

#[derive(Clone)]
pub struct Metadata {
    has_traceparent: bool,
    /// The other headers, which are the same on every event.
    fixed_headers: Vec<(String, String)>,
    has_dedup_id: bool,
}

impl Metadata {
    pub fn new(headers: usize, has_dedup_id: bool) -> Self {
        let common = COMMON_HEADERS.map(|(name, value)| (name.into(), value.into()));
        let numbered = (1..).map(|n| (format!("x-header-{n}"), format!("the value of header {n}")));
        let fixed_headers = common.into_iter().chain(numbered).take(headers.saturating_sub(1));
        Self { has_traceparent: headers > 0, fixed_headers: fixed_headers.collect(), has_dedup_id }
    }

    pub fn add_to(&self, mut event: Event, stamp: Stamp) -> Event {
        if self.is_empty() {
            return event;
        }
        let trace = Traceparent::of(stamp);
        if self.has_dedup_id {
            event = event.dedup_id(trace.trace_id());
        }
        event.headers(self.headers(&trace))
    }

    /// Whether `event` has what `add_to` adds for this stamp.
    pub fn is_on(&self, event: &Delivery, stamp: Stamp) -> bool {
        if self.is_empty() {
            return true;
        }
        let trace = Traceparent::of(stamp);
        let has = |(name, value)| event.header(name) == Some(value);
        self.headers(&trace).all(has)
            && (!self.has_dedup_id || event.dedup_id() == trace.trace_id())
    }

    fn is_empty(&self) -> bool {
        !self.has_traceparent && !self.has_dedup_id
    }

    fn headers<'a>(&'a self, trace: &'a Traceparent) -> impl Iterator<Item = (&'a str, &'a str)> {
        let fixed = self.fixed_headers.iter().map(|(name, value)| (&**name, &**value));
        self.has_traceparent.then(|| (TRACEPARENT, trace.as_str())).into_iter().chain(fixed)
    }
}

/// A W3C trace context that looks random, and is different for each event.
struct Traceparent([u8; 55]);

impl Traceparent {
    fn of(stamp: Stamp) -> Self {
        let mut text = *b"00-00000000000000000000000000000000-0000000000000000-01";
        let mut number = (u64::from(stamp.key) << 32 | u64::from(stamp.sequence)).wrapping_add(1);
        for start in [3, 19, 36] {
            // Multiplying by an odd number keeps different numbers different.
            number = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            for (place, digit) in text[start..start + 16].iter_mut().enumerate() {
                *digit = b"0123456789abcdef"[(number >> (4 * place)) as usize % 16];
            }
        }
        Self(text)
    }

    fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("it has only ASCII characters")
    }

    fn trace_id(&self) -> &str {
        &self.as_str()[3..35]
    }
}
