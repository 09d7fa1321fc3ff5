//! Three headers and a dedup id, as `keylane bench --headers 3 --dedup` sends them. They follow
//! from an event's stamp, so a consumer can check them.

use crate::event::Stamp;

/// A W3C trace context that is different for each event.
pub struct Metadata([u8; 55]);

impl Metadata {
    pub fn of(stamp: Stamp) -> Self {
        let mut text = *b"00-00000000000000000000000000000000-0000000000000000-01";
        let mut random =
            fastrand::Rng::with_seed(u64::from(stamp.key) << 32 | u64::from(stamp.sequence));
        for start in [3, 19, 36] {
            let number = random.u64(..);
            for (place, digit) in text[start..start + 16].iter_mut().enumerate() {
                *digit = b"0123456789abcdef"[(number >> (4 * place)) as usize % 16];
            }
        }
        Self(text)
    }

    pub fn headers(&self) -> [(&'static str, &str); 3] {
        [
            ("content-type", "application/json"),
            ("source", "checkout-service"),
            ("traceparent", self.traceparent()),
        ]
    }

    /// The trace's id.
    pub fn dedup_id(&self) -> &str {
        &self.traceparent()[3..35]
    }

    fn traceparent(&self) -> &str {
        str::from_utf8(&self.0).expect("it is ASCII")
    }
}
